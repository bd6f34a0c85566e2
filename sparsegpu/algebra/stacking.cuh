// Copies a block's entries into a larger matrix. Threads take turns over the entries.
#pragma once
#include "structure/searching.cuh"

template <class Value, class Index, class Offset, class NewValue, class NewIndex, class NewOffset>
struct BlockArguments {
  Marked<Index, Offset> structure;
  const Value* values;
  const NewOffset* shifts;  // how far each row's entries move. With none, they all move by `shift`.
  NewOffset* new_starts;    // for a block with no `shifts`, which has its rows to itself
  NewValue* new_values;
  NewIndex* new_indices;
  int64 shift, first_column, rows;
};

template <class Value, class Index, class Offset, class NewValue, class NewIndex, class NewOffset>
__global__ void place_block(const __grid_constant__ BlockArguments<Value, Index, Offset, NewValue, NewIndex, NewOffset> a) {
  constexpr int kInFlight = 4;
  const int64 nnz = a.structure.nnz;
  for (int64 row = grid_thread(); !a.shifts && row <= a.rows; row += grid_stride()) {
    a.new_starts[row] = a.shift + read_only(a.structure.indptr + row);
  }
  for (int64 first = int64(blockIdx.x) * kBlock * kInFlight; first < nnz; first += grid_stride() * kInFlight) {
    Value values[kInFlight];
    Index columns[kInFlight];
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      const int64 at = min(first + n * kBlock + threadIdx.x, nnz - 1);
      values[n] = read_only(a.values + at), columns[n] = read_only(a.structure.indices + at);
    }
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      const int64 at = first + n * kBlock + threadIdx.x;
      if (at >= nnz) break;
      const int64 to = at + (a.shifts ? read_only(a.shifts + a.structure.row_of(at)) : a.shift);
      a.new_values[to] = convert<NewValue>(values[n]), a.new_indices[to] = a.first_column + columns[n];
    }
  }
}
