// A tile of `dense` in shared memory, and the entries that use it.
//
// kLanes lanes own a run of one row's entries, and hold its sums for a slab of kRowBytes of each dense row.
// The runs of a warp make a slice, whose entries are stored step by step, four from each run, so that the
// warp's loads are contiguous. A column is a 16-bit row of the tile. Padding names the tile's extra row of
// zeros, so it never meets an Inf or NaN.
#pragma once
#include "sparse/formats/product_types.cuh"

constexpr int kStepEntries = 4;

template <class Types_, int kRowBytes_, int kLanes_>
struct TileShape {
  using Types = Types_;
  using Operand = typename Types::Operand;
  static constexpr int kRowBytes = kRowBytes_, kLanes = kLanes_;
  static constexpr int kChunkBytes = kRowBytes < 16 ? kRowBytes : 16;  // what one load takes
  static constexpr int kChunks = kRowBytes / kChunkBytes, kLoads = kChunks / kLanes;
  static constexpr int kVector = kChunkBytes / sizeof(Operand), kSlab = kChunks * kVector;
  static constexpr int kRuns = kWarp / kLanes;
  using Chunk = Pack<Operand, kVector>;
  static_assert(kLoads >= 1 && kVector >= 1, "a lane needs a chunk, and a chunk an element");

  // Neighbouring lanes start at different chunks, so that rows of 128 bytes never meet in a bank.
  static __device__ int chunk(int load) { return (threadIdx.x % kChunks) ^ (load * kLanes); }
};

struct TileArguments {
  const void* values;
  const char* dense;
  const Pack<unsigned short, kStepEntries>* columns;
  const int* dense_order;  // the dense row at each place in the tiles; null for their own order
  int64 dense_row_stride;  // in bytes
  int dense_rows, width, tile_rows;
  int chunks_are_aligned;
};

template <int kBytes>
__device__ void start_copy(void* shared, const void* global) {
#if __CUDA_ARCH__ >= 800
  const unsigned address = __cvta_generic_to_shared(shared);
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(global) : "memory");
  } else if constexpr (kBytes >= 4) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(address), "l"(global), "n"(kBytes) : "memory");
  } else
#endif
  {
    using Bits = typename Word<kBytes>::Type;
    *static_cast<Bits*>(shared) = *static_cast<const Bits*>(global);
  }
}

// After this, the whole block may read the tile that it has started to load.
__device__ inline void finish_tile() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  __syncthreads();
}

template <class Shape>
__device__ void start_tile(char* tile, const TileArguments& a, int number, int slab) {
  using Chunk = typename Shape::Chunk;
  Chunk* chunks = reinterpret_cast<Chunk*>(tile);
  const int first = number * a.tile_rows, rows = min(a.tile_rows, a.dense_rows - first);
  const int column = slab * Shape::kSlab + threadIdx.x % Shape::kChunks * Shape::kVector;
  const bool whole = a.chunks_are_aligned && column + Shape::kVector <= a.width;
#pragma unroll 4
  for (int at = threadIdx.x; at < rows * Shape::kChunks; at += blockDim.x) {
    const int place = first + at / Shape::kChunks, row = a.dense_order ? __ldg(a.dense_order + place) : place;
    const auto* source = reinterpret_cast<const typename Shape::Operand*>(a.dense + row * a.dense_row_stride) + column;
    if (whole) {
      start_copy<Shape::kChunkBytes>(chunks + at, source);
    } else {
      Chunk chunk = {};
#pragma unroll
      for (int v = 0; v < Shape::kVector; ++v) {
        if (column + v < a.width) chunk.at[v] = source[v];
      }
      chunks[at] = chunk;
    }
  }
  if (threadIdx.x < Shape::kChunks) chunks[a.tile_rows * Shape::kChunks + threadIdx.x] = {};
}

// A lane's way through its warp's entries, always one step ahead. The arrays end with spare steps.
template <class Shape>
struct Steps {
  using Types = typename Shape::Types;
  using Columns = Pack<unsigned short, kStepEntries>;
  using Values = Pack<typename Types::Value, kStepEntries>;
  using Sums = Pack<typename Types::Sum, Shape::kVector>[Shape::kLoads];
  static constexpr int kSpareSteps = 8;  // SPARE_STEPS in tiles.py

  const Columns* columns;
  const Values* values;
  Columns next_columns;
  Values next_values;
  int step;

  __device__ Steps(const TileArguments& a, int first_step) : step(first_step) {
    const int64 at = int64(step) * Shape::kRuns + threadIdx.x % kWarp / Shape::kLanes;
    columns = a.columns + at, values = static_cast<const Values*>(a.values) + at;
    fetch();
  }

  __device__ void fetch() {
    next_columns = read_only(columns);
    if constexpr (sizeof(Values) <= 16) {
      next_values = read_only(values);
    } else {
      next_values = *values;
    }
    asm volatile("prefetch.global.L2 [%0];" ::"l"(columns + (kSpareSteps - 2) * Shape::kRuns));
    asm volatile("prefetch.global.L2 [%0];" ::"l"(values + (kSpareSteps - 2) * Shape::kRuns));
  }

  __device__ void add_until(int end, const char* tile, Sums& sums) {
#pragma unroll 1
    for (; step < end; ++step) {
      const Columns step_columns = next_columns;
      const Values step_values = next_values;
      columns += Shape::kRuns, values += Shape::kRuns;
      fetch();
#pragma unroll
      for (int e = 0; e < kStepEntries; ++e) {
        const auto value = Types::term(step_values.at[e]);
        const unsigned own = step_columns.at[e] * Shape::kRowBytes + Shape::chunk(0) * Shape::kChunkBytes;
#pragma unroll
        for (int j = 0; j < Shape::kLoads; ++j) {
          const unsigned offset = own ^ (j * Shape::kLanes * Shape::kChunkBytes);
          const auto chunk = *reinterpret_cast<const typename Shape::Chunk*>(tile + offset);
#pragma unroll
          for (int v = 0; v < Shape::kVector; ++v) sums[j].at[v] = sums[j].at[v] + value * Types::term(chunk.at[v]);
        }
      }
    }
  }
};
