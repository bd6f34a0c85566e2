// A warp owns one window at a time, in one slab of columns. A block takes runs of adjacent windows, which find many of
// their dense rows in L1. Neighbouring blocks take the same windows in other slabs.
//
// Eight adjacent lanes load one dense row, which keeps L1 free of bank conflicts, and the warp transposes what it has
// loaded. Each word then holds two columns of one dense row, from the two halves of those lanes. The top of the
// product takes the first and its bottom the second, so that its 16 rows are the window's 8, in twice the columns.
#pragma once
#include "product/kernels/product_types.cuh"
#include "product/kernels/windows/layout.cuh"
#include "runtime/jit/mma.cuh"

constexpr int kStageSteps = 16;  // the most that the tensor cores add up, since they truncate
constexpr int kRowLanes = 8;
constexpr int kLaneRows = kStepColumns * kRowLanes / kWarp;

template <class Types_,
          int kVector_,     // columns that a lane takes of each dense row
          bool kIsWhole_,   // whether they are aligned, and all or none of them are within the width
          int kBatch_,      // steps whose loads are in flight together
          bool kIsStaged_,  // whether any window has over kStageSteps
          int kThreads_, int kBlocks_>  // see `Tiling` in windows.py
struct WindowShape {
  using Types = Types_;
  static constexpr int kVector = kVector_, kBatch = kBatch_, kThreads = kThreads_, kBlocks = kBlocks_;
  static constexpr bool kIsWhole = kIsWhole_, kIsStaged = kIsStaged_;
  static constexpr int kWords = kVector / 2;
  static constexpr int kRun = kVector == 8 ? 8 : 2 * kVector;  // adjacent results of a lane
  static_assert(kVector == 2 || kVector == 4 || kVector == 8, "a lane loads whole words, and at most 16 bytes");

  // Within the slab. A lane's two halves are adjacent if one store can take both.
  static __device__ int first_column(int half, int lane) {
    return (kVector == 8 ? 4 * half + lane % 4 : 2 * (lane % 4) + half) * kVector;
  }
};

template <class Shape>
struct WindowArguments {
  WindowedPattern<typename Shape::Types::Index, typename Shape::Types::Offset> pattern;
  const typename Shape::Types::Value* values;
  const char* dense;
  char* out;
  typename Shape::Types::Extent dense_row_stride;
  typename Shape::Types::Extent width;
  int64 out_row_stride, out_column_stride;
  int windows, slabs;
  int turns, skipped;  // windows that a warp takes of each run, and that lie between a block's runs
  int out_is_packed;
  Scalars scalars;
};

template <class Shape>
using DenseWords = Pack<unsigned, Shape::kWords>;
using LaneColumns = Pack<int, kLaneRows>;
using LaneValues = Pack<unsigned, 2>;  // four of row `lane / 4`, for the dense rows that lanes 8 * (lane % 4) on load

// A lane's results, all in row `lane / 4` of the window: by half, by word and within it.
template <class Shape>
struct WindowSums {
  float at[2][Shape::kWords][2] = {};

  __device__ float& operator[](int index) { return at[index / Shape::kVector][index % Shape::kVector / 2][index % 2]; }

  __device__ void take(WindowSums& other) {
#pragma unroll
    for (int index = 0; index < 2 * Shape::kVector; ++index) (*this)[index] += other[index], other[index] = 0;
  }

  __device__ bool are_finite() {
    float zero = 0;
#pragma unroll
    for (int index = 0; index < 2 * Shape::kVector; ++index) zero += 0 * (*this)[index];
    return zero == 0;
  }
};

struct Steps {
  int window, first, end;
};

// Gives the windows of one warp in order, and empty ones after the last.
template <class Shape>
struct WindowTurns {
  static constexpr int kWarps = Shape::kThreads / kWarp;
  int window, turn;

  // The shuffle tells the compiler that all lanes agree.
  __device__ explicit WindowTurns(const WindowArguments<Shape>& a)
      : window(blockIdx.x / a.slabs * a.turns * kWarps + from_lane<kWarp>(threadIdx.x / kWarp, 0)), turn(0) {}

  __device__ Steps take(const WindowArguments<Shape>& a) {
    Steps steps = {window, 0, 0};
    const int* first = a.pattern.first_steps + window;
    if (window < a.windows) steps.first = read_only(first), steps.end = read_only(first + 1);
    window += kWarps;
    if (++turn == a.turns) turn = 0, window += a.skipped;
    return steps;
  }
};

// Of a window's first kStageSteps, in an array with kPerStep elements for each.
template <int kPerStep, class T>
__device__ void prefetch_steps(const T* array, Steps steps, int lane) {
  constexpr int kFetched = 64 / sizeof(T);
  const T* own = array + int64(steps.first) * kPerStep + lane * kFetched;
#pragma unroll
  for (int at = 0; at < kStageSteps * kPerStep; at += kWarp * kFetched) {
    if (at + lane * kFetched < (steps.end - steps.first) * kPerStep) prefetch_to_l2(own + at);
  }
}

template <int kBatch>
__device__ void load_columns(LaneColumns (&columns)[kBatch], const int* all, Steps steps, int lane) {
  constexpr int kPerStep = kStepColumns / kLaneRows;
  const auto* own = reinterpret_cast<const LaneColumns*>(all) + (steps.first * kPerStep + lane / kRowLanes);
#pragma unroll
  for (int at = 0; at < kBatch; ++at) {
    if (steps.first + at < steps.end) columns[at] = read_only(own + at * kPerStep);
  }
}

// `count` columns are left from `address` on.
template <class Shape>
__device__ DenseWords<Shape> load_dense(const char* address, int count) {
  if constexpr (Shape::kIsWhole) {
    return read_only(reinterpret_cast<const DenseWords<Shape>*>(address));
  } else {
    DenseWords<Shape> words = {};
#pragma unroll
    for (int at = 0; at < Shape::kVector; ++at) {
      const auto* element = reinterpret_cast<const unsigned short*>(address) + at;
      if (at < count) words.at[at / 2] |= unsigned(read_only(element)) << at % 2 * 16;
    }
    return words;
  }
}

template <class Shape>
__device__ void multiply_step(WindowSums<Shape>& sums, LaneValues values, const DenseWords<Shape> (&dense)[kLaneRows]) {
#pragma unroll
  for (int pair = 0; pair < 2; ++pair) {
    const unsigned both = values.at[pair];
    const uint4 spread = {both & 0xffffu, both << 16, both >> 16, both & 0xffff0000u};
#pragma unroll
    for (int word = 0; word < Shape::kWords; ++word) {
      const uint2 tiles = {transposed_tile(dense[2 * pair].at[word]), transposed_tile(dense[2 * pair + 1].at[word])};
      multiply_tiles<typename Shape::Types::Value>(sums.at[0][word], sums.at[1][word], spread, tiles);
    }
  }
}

template <class Shape>
__device__ void store_one(const WindowArguments<Shape>& a, int row, int64 column, float sum) {
  using Types = typename Shape::Types;
  auto* to = reinterpret_cast<typename Types::Out*>(a.out + row * a.out_row_stride + column * a.out_column_stride);
  *to = a.scalars.template applied<Types>(sum, to);
}

// Padding may have met an Inf or NaN, so the lane adds up its results again from the row's own entries.
template <class Shape, class Extent>
__device__ void redo(const WindowArguments<Shape>& a, int row, Extent slab) {
  using Types = typename Shape::Types;
#pragma unroll 1
  for (int index = 0; index < 2 * Shape::kVector; ++index) {
    const Extent column = slab + Shape::first_column(index / Shape::kVector, threadIdx.x) + index % Shape::kVector;
    if (column >= a.width) return;
    Precise<float> sum = 0;
    for_each_entry(a.pattern, row, [&](typename Types::Offset, int dense_row, int64 slot) {
      const char* from = a.dense + int64(dense_row) * a.dense_row_stride;
      sum += Types::term(a.values[slot]) * Types::term(reinterpret_cast<const typename Types::Operand*>(from)[column]);
    });
    store_one(a, row, column, sum);
  }
}

template <class Shape, class Extent>
__device__ void store(const WindowArguments<Shape>& a, int row, Extent slab, WindowSums<Shape>& sums) {
  using Types = typename Shape::Types;
  using Run = Pack<typename Types::Out, Shape::kRun>;
#pragma unroll
  for (int first = 0; first < 2 * Shape::kVector; first += Shape::kRun) {
    const Extent column = slab + Shape::first_column(first / Shape::kVector, threadIdx.x);
    if (a.out_is_packed && column + Shape::kRun <= a.width) {
      Run* to = reinterpret_cast<Run*>(a.out + row * a.out_row_stride + column * sizeof(typename Types::Out));
      Run run = {};
      if (a.scalars.reads_out || a.scalars.scales) {
        if (a.scalars.reads_out) run = *to;
#pragma unroll
        for (int at = 0; at < Shape::kRun; ++at) {
          run.at[at] = a.scalars.template applied<Types>(sums[first + at], run.at + at);
        }
      } else {
#pragma unroll
        for (int at = 0; at < Shape::kRun; ++at) run.at[at] = convert<typename Types::Out>(sums[first + at]);
      }
      *to = run;
    } else {
#pragma unroll
      for (int at = 0; at < Shape::kRun; ++at) {
        if (column + at < a.width) store_one(a, row, column + at, sums[first + at]);
      }
    }
  }
}

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocks)
    multiply_windows(const __grid_constant__ WindowArguments<Shape> a) {
  using Extent = typename Shape::Types::Extent;
  constexpr int kBatch = Shape::kBatch;
  const int lane = threadIdx.x % kWarp;
  const Extent slab = Extent(blockIdx.x % a.slabs) * kRowLanes * Shape::kVector;
  // A lane beyond the width loads the slab's first columns, and their results are dropped.
  Extent column = slab + Shape::first_column(lane / 4 % 2, lane);
  if (column >= a.width) column = slab;
  const int count = min(a.width - column, Extent(Shape::kVector));
  const char* own_dense = in_registers(a.dense + column * sizeof(typename Shape::Types::Operand));

  // Steps are fetched two windows ahead, and columns one batch ahead, so that a batch waits for memory only once.
  WindowTurns<Shape> turns(a);
  Steps steps = turns.take(a), next = turns.take(a);
  LaneColumns columns[kBatch];
  load_columns(columns, a.pattern.columns, steps, lane);

  while (steps.window < a.windows) {
    const Steps later = turns.take(a);
    prefetch_steps<kStepValues>(a.values, next, lane);
    prefetch_steps<kStepColumns>(a.pattern.columns, next, lane);
    __syncwarp();
    WindowSums<Shape> sums, earlier;
    int staged = 0;
    do {
      const auto* own_values = reinterpret_cast<const LaneValues*>(a.values) + (unsigned(steps.first) * kWarp + lane);
      const int left = steps.end - steps.first;
      LaneValues values[kBatch];
      DenseWords<Shape> dense[kBatch][kLaneRows];
#pragma unroll
      for (int at = 0; at < kBatch; ++at) {
        if (at >= left) continue;
        values[at] = read_only(own_values + at * kWarp);
#pragma unroll
        for (int row = 0; row < kLaneRows; ++row) {
          dense[at][row] = load_dense<Shape>(own_dense + int64(columns[at].at[row]) * a.dense_row_stride, count);
        }
      }
      steps.first += kBatch;
      load_columns(columns, a.pattern.columns, left > kBatch ? steps : next, lane);
#pragma unroll
      for (int at = 0; at < kBatch; ++at) {
        if (at < left) multiply_step(sums, values[at], dense[at]);
      }
      if (Shape::kIsStaged && ++staged == kStageSteps / kBatch) staged = 0, earlier.take(sums);
    } while (steps.first < steps.end);
    if constexpr (Shape::kIsStaged) sums.take(earlier);

    if (const int row = steps.window * kWindowRows + lane / 4; row < a.pattern.rows) {
      sums.are_finite() ? store(a, row, slab, sums) : redo(a, row, slab);
    }
    steps = next, next = later;
  }
}
