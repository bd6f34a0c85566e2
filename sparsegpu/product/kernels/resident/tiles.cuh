// A tile of `dense` in shared memory, and the entries that use it.
//
// kLanes lanes own a run of one row's entries, and hold its sums for a slab of kRowBytes of each dense row.
// The runs of a warp make a slice, whose entries are stored step by step, four from each run, so that the
// warp's loads are contiguous. A column is a 16-bit row of the tile. Padding names the tile's extra row of
// zeros, so it never meets an Inf or NaN.
#pragma once
#include "product/kernels/product_types.cuh"

constexpr int kStepEntries = 4;

template <class Types_, int kRowBytes_, int kLanes_, bool kOneValue_ = false>
struct TileShape {
  using Types = Types_;
  using Operand = typename Types::Operand;
  static constexpr int kRowBytes = kRowBytes_, kLanes = kLanes_;
  static constexpr bool kOneValue = kOneValue_;  // whether the first value stands for all
  // Narrow rows are bound by the stream of entries, and keep two steps in flight. Wider ones need their
  // registers for sums, and ask L2 for entries some steps early.
  static constexpr int kAhead = kRowBytes < 16 ? 2 : 1, kPrefetch = kRowBytes < 16 ? 0 : 6;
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

template <class Shape>
__device__ void start_chunk(typename Shape::Chunk* target, const char* row, int column, int width, bool whole) {
  const auto* source = reinterpret_cast<const typename Shape::Operand*>(row) + column;
  using Bits = typename Word<Shape::kChunkBytes>::Type;
  if (whole) return start_copy(reinterpret_cast<Bits*>(target), reinterpret_cast<const Bits*>(source));
#pragma unroll 1
  for (int v = 0; v < Shape::kVector; ++v) target->at[v] = column + v < width ? source[v] : typename Shape::Operand{};
}

template <class Shape>
__device__ void start_tile(char* tile, const TileArguments& a, int number, int slab) {
  using Chunk = typename Shape::Chunk;
  Chunk* chunks = reinterpret_cast<Chunk*>(tile);
  const int first = number * a.tile_rows, rows = min(a.tile_rows, a.dense_rows - first);
  const int column = slab * Shape::kSlab + threadIdx.x % Shape::kChunks * Shape::kVector;
  const bool whole = a.chunks_are_aligned && column < a.width;  // the sums of what lies beyond are never stored
  constexpr int kBatch = 8;  // rows whose numbers are read before the first is copied
  for (int start = threadIdx.x; start < rows * Shape::kChunks; start += kBatch * blockDim.x) {
    int numbers[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int place = first + min(rows - 1, int(start + i * blockDim.x) / Shape::kChunks);
      numbers[i] = a.dense_order ? __ldg(a.dense_order + place) : place;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int at = start + i * blockDim.x;
      const char* row = a.dense + numbers[i] * a.dense_row_stride;
      if (at < rows * Shape::kChunks) start_chunk<Shape>(chunks + at, row, column, a.width, whole);
    }
  }
  if (threadIdx.x < Shape::kChunks) chunks[a.tile_rows * Shape::kChunks + threadIdx.x] = {};
}

// The entries of one run in one step.
template <class Shape>
struct Step {
  using Types = typename Shape::Types;
  using Values = Pack<typename Types::Value, kStepEntries>;
  using Sums = Pack<typename Types::Sum, Shape::kVector>[Shape::kLoads];

  Pack<unsigned short, kStepEntries> columns;
  Values values;

  // The arrays end with spare steps, so that a warp may fetch beyond its last.
  __device__ void fetch(const TileArguments& a, int step) {
    const unsigned at = step * Shape::kRuns + threadIdx.x % kWarp / Shape::kLanes;
    const Values* stored = static_cast<const Values*>(a.values) + at;
    columns = read_only(a.columns + at);
    if constexpr (Shape::kOneValue) {
      values = {};
    } else if constexpr (sizeof(Values) <= 16) {
      values = read_only(stored);
    } else {
      values = *stored;
    }
    if constexpr (Shape::kPrefetch > 0) {
      prefetch_to_l2(a.columns + at + Shape::kPrefetch * Shape::kRuns);
      if (!Shape::kOneValue) prefetch_to_l2(stored + Shape::kPrefetch * Shape::kRuns);
    }
  }

  // Padding must not take the one value, which may be an Inf or NaN.
  __device__ void add_to(Sums& sums, const char* tile, int tile_rows, typename Types::Sum one_value) const {
#pragma unroll
    for (int e = 0; e < kStepEntries; ++e) {
      const auto value = Shape::kOneValue && columns.at[e] < tile_rows ? one_value : Types::term(values.at[e]);
      const unsigned own = columns.at[e] * Shape::kRowBytes + Shape::chunk(0) * Shape::kChunkBytes;
#pragma unroll
      for (int j = 0; j < Shape::kLoads; ++j) {
        const unsigned offset = own ^ (j * Shape::kLanes * Shape::kChunkBytes);
        const auto chunk = *reinterpret_cast<const Packed<typename Types::Operand, Shape::kVector>*>(tile + offset);
#pragma unroll
        for (int v = 0; v < Shape::kVector; ++v) sums[j].at[v] = sums[j].at[v] + value * Types::term(chunk[v]);
      }
    }
  }
};
