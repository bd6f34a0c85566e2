// Elementwise work on C-order blocks of vectors. Threads take turns over the elements.
#pragma once
#include "runtime/jit/numbers.cuh"

template <class T>
struct DrawArguments {
  T* block;
  int64 count;
  uint64 seed;
};

// Uniform from -0.5 to 0.5, by the mixing function of SplitMix64.
template <class T>
__global__ void draw(const __grid_constant__ DrawArguments<T> a) {
  for (int64 at = grid_thread(); at < a.count; at += grid_stride()) {
    uint64 bits = a.seed + at * 0x9e3779b97f4a7c15ull;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ull;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebull;
    a.block[at] = convert<T>(float(bits >> 40) / (1 << 24) - 0.5f);
  }
}

constexpr int kMostBlocks = 4;

template <class T, class Out>
struct BlendArguments {
  const T* blocks[kMostBlocks];  // those that are missing come last
  const double* weights;         // a row for each block
  Out* out;                      // which may be one of them
  int64 count, columns;
};

// The sum of the blocks, each with its own weight for every column. The grid's stride is a whole number of rows.
template <class T, class Out>
__global__ void __launch_bounds__(kBlock) blend_blocks(const __grid_constant__ BlendArguments<T, Out> a) {
  constexpr int kInFlight = 2;
  const int64 column = grid_thread() % a.columns;
  T weights[kMostBlocks] = {};
#pragma unroll
  for (int b = 0; b < kMostBlocks; ++b) {
    if (a.blocks[b]) weights[b] = convert<T>(a.weights[b * a.columns + column]);
  }
  for (int64 first = grid_thread(); first < a.count; first += kInFlight * grid_stride()) {
    T sums[kInFlight] = {};
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      const int64 at = first + n * grid_stride();
#pragma unroll
      for (int b = 0; b < kMostBlocks; ++b) sums[n] = sums[n] + weights[b] * (a.blocks[b] && at < a.count ? a.blocks[b][at] : T{});
    }
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      if (first + n * grid_stride() < a.count) a.out[first + n * grid_stride()] = convert<Out>(sums[n]);
    }
  }
}
