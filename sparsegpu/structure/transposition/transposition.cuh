// Builds a transposed pattern from entries that column_sort.cuh has sorted: all of them, or a chunk at a time.
// In every kernel, threads take turns over the items.
#pragma once
#include "structure/transposition/column_sort.cuh"

template <class Index, class Offset>
struct StartArguments {
  const Index* sorted;
  Offset* starts;
  int64 nnz, columns, each;
};

// A thread owns `each` adjacent columns. It finds the first by bisection, and gallops on to the others.
template <class Index, class Offset>
__global__ void find_starts(const __grid_constant__ StartArguments<Index, Offset> a) {
  for (int64 first = grid_thread() * a.each; first <= a.columns; first += grid_stride() * a.each) {
    int last = row_holding<int>(first - 1, a.sorted, -1, a.nnz - 1);  // of the entries before the column
    a.starts[first] = last + 1;
    for (int64 column = first + 1; column < first + a.each && column <= a.columns; ++column) {
      int64 step = 1;
      for (; last + step < a.nnz && a.sorted[last + step] < column; step *= 2) last += step;
      last = row_holding<int>(column - 1, a.sorted, last, min(last + step, a.nnz) - 1);
      a.starts[column] = last + 1;
    }
  }
}

template <class Index>
struct CountArguments {
  const Index* indices;
  uint64* counts;
  int64 nnz;
};

template <class Index>
__global__ void count_columns(const __grid_constant__ CountArguments<Index> a) {
  for (int64 at = grid_thread(); at < a.nnz; at += grid_stride()) atomicAdd(&a.counts[a.indices[at]], 1ull);
}

// The chunk's entries of one column are a run, and go to that column's cursor.
// kOpen takes the run's start off the cursor, so that kMove need only add its own place in the chunk;
// kClose leaves the cursor after the run. Each step is a launch, since each needs the last one complete.
enum Step { kOpen, kMove, kClose };

template <class Index, class Offset, class Row>
struct PlaceArguments {
  Entries<Index, Offset, Row> chunk;
  int64* cursors;
  Row* new_indices;
  Offset* sources;
  int64 count, step;
};

template <class Index, class Offset, class Row>
__global__ void place_entries(const __grid_constant__ PlaceArguments<Index, Offset, Row> a) {
  const Index* columns = a.chunk.columns;
  for (int64 at = grid_thread(); at < a.count; at += grid_stride()) {
    const Index column = columns[at];
    if (a.step == kOpen) {
      if (at == 0 || columns[at - 1] != column) a.cursors[column] -= at;
    } else if (a.step == kMove) {
      const int64 place = a.cursors[column] + at;
      a.new_indices[place] = a.chunk.rows[at], a.sources[place] = a.chunk.loads[at];
    } else if (at + 1 == a.count || columns[at + 1] != column) {
      a.cursors[column] += at + 1;
    }
  }
}

template <class Value, class Offset>
struct TakeArguments {
  const Value* values;
  const Offset* sources;
  Value* taken;
  int64 stride, count;
};

template <class Value, class Offset>
__global__ void take(const __grid_constant__ TakeArguments<Value, Offset> a) {
#pragma unroll 4
  for (int64 at = grid_thread(); at < a.count; at += grid_stride()) {
    a.taken[at] = a.values[__ldcs(a.sources + at) * a.stride];
  }
}
