// A counting sort of a CSR matrix's entries by column, a chunk of entries at a time.
// In every kernel, threads take turns over the entries.
#pragma once
#include "sparse/searching.cuh"

template <class Index>
struct CountArguments {
  const Index* indices;
  uint64* counts;
  int64 nnz;
};

template <class Index>
__global__ void count_columns(const __grid_constant__ CountArguments<Index> a) {
  for (int64 at = first_turn(); at < a.nnz; at += turn_length()) atomicAdd(&a.counts[a.indices[at]], 1ull);
}

// The chunk's entries of one column are a run in `order`, and go to that column's cursor.
// kOpen takes the run's start off the cursor, so that kMove need only add its own place in `order`;
// kClose leaves the cursor after the run. Each step is a launch, since each needs the last one complete.
enum Step { kOpen, kMove, kClose };

template <class Index, class Offset, class Row>
struct PlaceArguments {
  const Index* indices;
  const Offset* indptr;
  const int64* order;  // a stable sort of the chunk by column
  int64* cursors;
  Row* new_indices;
  Offset* sources;  // where each new entry came from
  int64 rows, first, count, step;
};

template <class Index, class Offset, class Row>
__global__ void place_entries(const __grid_constant__ PlaceArguments<Index, Offset, Row> a) {
  const auto column_at = [&](int64 at) { return a.indices[a.first + a.order[at]]; };
  for (int64 at = first_turn(); at < a.count; at += turn_length()) {
    const Index column = column_at(at);
    if (a.step == kOpen) {
      if (at == 0 || column_at(at - 1) != column) a.cursors[column] -= at;
    } else if (a.step == kMove) {
      const int64 entry = a.first + a.order[at], place = a.cursors[column] + at;
      a.new_indices[place] = row_holding<int64>(entry, a.indptr, 0, a.rows - 1);
      a.sources[place] = entry;
    } else if (at + 1 == a.count || column_at(at + 1) != column) {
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
  for (int64 at = first_turn(); at < a.count; at += turn_length()) {
    a.taken[at] = a.values[__ldcs(a.sources + at) * a.stride];
  }
}
