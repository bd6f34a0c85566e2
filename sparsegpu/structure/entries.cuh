// Work on single entries. In every kernel, threads take turns over the entries.
#pragma once
#include "structure/searching.cuh"

template <class Offset>
struct MarkArguments {
  const Offset* indptr;
  Offset* marks;
  int64 count, rows, nnz;
};

// The marks of a `Marked` structure.
template <class Offset>
__global__ void mark_rows(const __grid_constant__ MarkArguments<Offset> a) {
  for (int64 at = grid_thread(); at < a.count; at += grid_stride()) {
    a.marks[at] = row_holding<Offset>(min(at * kWarp, a.nnz - 1), a.indptr, 0, a.rows - 1);
  }
}

template <class Index, class Offset, class Value>
struct FindArguments {
  const Index* indices;
  const Offset* indptr;
  const Value* values;
  const int64 *rows, *columns;
  Value* found;
  int64 count;
};

template <class Index, class Offset, class Value>
__global__ void find_entries(const __grid_constant__ FindArguments<Index, Offset, Value> a) {
  for (int64 at = grid_thread(); at < a.count; at += grid_stride()) {
    const Index column = a.columns[at];
    const Offset end = a.indptr[a.rows[at] + 1], entry = first_from(column, a.indices, a.indptr[a.rows[at]], end);
    a.found[at] = entry < end && a.indices[entry] == column ? a.values[entry] : Value{};
  }
}
