// Plain twins of the package's file of this name, which this one hides. The layouts are those of the PTX manual.
#pragma once
#include "runtime/jit/numbers.cuh"

// Two tiles, from all the lanes.
struct TilePair {
  unsigned long long words[32];

  TilePair(unsigned first, unsigned second) {
    memcpy(words, wait_for_warp(1ull * second << 32 | first)->values, sizeof(words));
  }

  unsigned short at(int tile, int row, int column) const {
    return words[4 * row + column / 2] >> (32 * tile + 16 * (column % 2));
  }
};

template <class T>
void multiply_tiles(float (&top)[2], float (&bottom)[2], uint4 a, uint2 b) {
  const TilePair upper(a.x, a.z), lower(a.y, a.w), right(b.x, b.y);
  const int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  const auto add = [&](float& sum, const TilePair& left, int column) {
    double exact = sum;
    for (int k = 0; k < 16; ++k) {
      exact += convert<double>(T{left.at(k / 8, row, k % 8)}) * convert<double>(T{right.at(k / 8, column, k % 8)});
    }
    sum = exact;
    if (isfinite(sum) && fabs(double(sum)) > fabs(exact)) sum = __uint_as_float(__float_as_uint(sum) - 1);
  };
  for (int at = 0; at < 2; ++at) add(top[at], upper, column + at), add(bottom[at], lower, column + at);
}

inline unsigned transposed_tile(unsigned tile) {
  const TilePair all(tile, 0);
  const int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  return all.at(0, column, row) | unsigned(all.at(0, column + 1, row)) << 16;
}
