// Joins each stored value with the element of a dense array that lies in its place. Threads take turns over the entries.
#pragma once
#include "dense/tiles/operators.cuh"
#include "structure/searching.cuh"

template <class Index, class Offset, class Value, class Other, class Out>
struct PairArguments {
  Marked<Index, Offset> structure;
  const Value* values;
  const Other* dense;
  Out* out;
  int64 row_step, column_step;  // in elements; 0 along an axis that is broadcast
};

template <class Index, class Offset, class Value, class Other, class Compute, class Out, int kOperator>
__global__ void pair_entries(const __grid_constant__ PairArguments<Index, Offset, Value, Other, Out> a) {
#pragma unroll 4
  for (int64 at = grid_thread(); at < a.structure.nnz; at += grid_stride()) {
    const Value value = read_only(a.values + at);
    const int64 row = a.row_step ? a.structure.row_of(at) : 0;
    const int64 column = a.column_step ? read_only(a.structure.indices + at) : 0;
    const Other other = read_only(a.dense + row * a.row_step + column * a.column_step);
    a.out[at] = convert<Out>(binary<kOperator>(convert<Compute>(value), convert<Compute>(other)));
  }
}
