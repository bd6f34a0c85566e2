// A sparse product with a dense result.
//
// A warp owns a slab of one row of the result, which it adds up in shared memory. If some left rows are long, their
// entries are first cut into chunks at fixed places, and each chunk that lies inside one row gets a partial row of its
// own. That shares out the work, and adds long sums in stages.
#pragma once
#include "algebra/spgemm/factors.cuh"

template <class Types, class Out>
struct SlabArguments {
  Factors<Types> factors;
  Out* out;                     // in C order
  typename Types::Sum* chunks;  // a row for each; with none, no row is cut
  int64 count;                  // of rows or chunks, times `slabs`
  int64 slabs;
  int slab, chunk_bits;
  int is_triangle;  // whether the columns left of the diagonal are left out
};

template <class Types, class Out, bool kMakesChunks>
__global__ void add_slabs(const __grid_constant__ SlabArguments<Types, Out> a) {
  using Sum = typename Types::Sum;
  const Factors<Types>& f = a.factors;
  Sum* const sums = warp_memory<Sum>(a.slab * sizeof(Sum));
  const int lane = threadIdx.x % kWarp;
  for (int64 number = grid_warp(); number < a.count; number += grid_warps()) {
    const int64 item = number / a.slabs, start = (number - item * a.slabs) * a.slab;
    const int64 row = kMakesChunks ? row_holding<int64>(item << a.chunk_bits, f.left_indptr, 0, f.rows - 1) : item;
    const int64 begin = f.left_indptr[row], end = f.left_indptr[row + 1];
    const int64 low = a.is_triangle ? max(start, row) : start, high = min(start + a.slab, f.columns);
    const int width = int(max(high - low, 0ll));
    if (!width || (kMakesChunks && (item + 1) << a.chunk_bits > end)) continue;

    const int64 first_chunk = ((begin - 1) >> a.chunk_bits) + 1, end_chunk = end >> a.chunk_bits;
    const bool is_cut = !kMakesChunks && a.chunks && first_chunk < end_chunk;
    Walk walk = {begin, is_cut ? first_chunk << a.chunk_bits : end, low, high};
    if (kMakesChunks) walk.first = item << a.chunk_bits, walk.end = (item + 1) << a.chunk_bits;
    clear_by_warp(sums, width);
#pragma unroll 1
    for (int part = 0; part <= is_cut; ++part, walk.first = end_chunk << a.chunk_bits, walk.end = end) {
      walk_terms<true, false>(f, walk, sums, [&](int, typename Types::Index column) { return int(column) - int(low); });
    }

    if constexpr (kMakesChunks) {
      for (int at = lane; at < width; at += kWarp) a.chunks[item * f.columns + low + at] = sums[at];
    } else if (!is_cut) {
      for (int at = lane; at < width; at += kWarp) a.out[row * f.columns + low + at] = convert<Out>(sums[at]);
    } else {
      constexpr int kInFlight = 8;
      for (int first = lane; first < width; first += kInFlight * kWarp) {
        Precise<Sum> totals[kInFlight];
#pragma unroll
        for (int n = 0; n < kInFlight; ++n) totals[n] = convert<Precise<Sum>>(sums[min(first + n * kWarp, width - 1)]);
#pragma unroll 2
        for (int64 chunk = first_chunk; chunk < end_chunk; ++chunk) {
#pragma unroll
          for (int n = 0; n < kInFlight; ++n) {
            const Sum partial = read_only(a.chunks + chunk * f.columns + low + min(first + n * kWarp, width - 1));
            totals[n] = totals[n] + convert<Precise<Sum>>(partial);
          }
        }
#pragma unroll
        for (int n = 0; n < kInFlight; ++n) {
          if (first + n * kWarp < width) a.out[row * f.columns + low + first + n * kWarp] = convert<Out>(totals[n]);
        }
      }
    }
  }
}

template <class T>
struct MirrorArguments {
  T* square;
  int64 side;
};

// Copies what lies above the diagonal to below it. Blocks take turns over the tiles.
template <class T>
__global__ void __launch_bounds__(kBlock) mirror(const __grid_constant__ MirrorArguments<T> a) {
  __shared__ T tile[kWarp][kWarp + 1];
  const int lane = threadIdx.x % kWarp;
  const int64 across = (a.side + kWarp - 1) / kWarp;
  for (int64 number = blockIdx.x; number < across * across; number += gridDim.x) {
    const int64 top = number / across * kWarp, left = number % across * kWarp;
    if (left < top) continue;
    for (int down = threadIdx.x / kWarp; down < kWarp; down += kBlock / kWarp) {
      if (top + down < left + lane && left + lane < a.side) tile[down][lane] = a.square[(top + down) * a.side + left + lane];
    }
    __syncthreads();
    for (int down = threadIdx.x / kWarp; down < kWarp; down += kBlock / kWarp) {
      if (top + lane < left + down && left + down < a.side) a.square[(left + down) * a.side + top + lane] = tile[lane][down];
    }
    __syncthreads();
  }
}
