// A warp's tensor-core instructions, for sm_80 and later. tests/emulator has a plain twin of each.
//
// A tile is 8 x 8, and lane 4g + t holds elements 2t and 2t + 1 of its row g: as one word, if they have 16 bits.
#pragma once
#include "runtime/jit/numbers.cuh"

// sums += a @ b, of 16 x 16 by 16 x 8. `a` is the tiles at the top left, bottom left, top right and bottom right. `b`
// is the top and bottom tiles, each transposed. The sums are truncated, not rounded.
template <class T>
__device__ void multiply_tiles(float (&top)[2], float (&bottom)[2], uint4 a, uint2 b) {
  static_assert(kIs16BitFloat<T>, "other types have other layouts");
#if __CUDA_ARCH__ >= 800
#define MULTIPLY_TILES(type)                                                        \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "       \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"    \
               : "+f"(top[0]), "+f"(top[1]), "+f"(bottom[0]), "+f"(bottom[1])       \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
  if constexpr (kSame<T, Half>) {
    MULTIPLY_TILES("f16");
  } else {
    MULTIPLY_TILES("bf16");
  }
#undef MULTIPLY_TILES
#else
  __trap();
#endif
}

__device__ inline unsigned transposed_tile(unsigned tile) {
  unsigned transposed;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(transposed) : "r"(tile));
  return transposed;
}
