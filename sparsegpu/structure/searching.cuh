// Finds rows and entries in a CSR structure by bisection.
#pragma once
#include "runtime/jit/numbers.cuh"

// The row of an entry, which is known to be from `low` to `high`. It finds the last place up to a value in any
// sorted list, and never reads the place `low`.
template <class Row, class Offset>
__device__ Row row_holding(int64 entry, const Offset* indptr, Row low, Row high) {
  while (low < high) {
    const Row middle = high - (high - low) / 2;
    if (indptr[middle] <= entry) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

// The first of the entries from `begin` to `end` that is in this column or a later one, or else `end`.
template <class Index, class Offset>
__device__ Offset first_from(Index column, const Index* indices, Offset begin, Offset end) {
  while (begin < end) {
    const Offset middle = begin + (end - begin) / 2;
    if (read_only(indices + middle) < column) {
      begin = middle + 1;
    } else {
      end = middle;
    }
  }
  return begin;
}

// A structure, with the row of every kWarp-th entry marked.
template <class Index, class Offset>
struct Marked {
  const Index* indices;
  const Offset *indptr, *marks;
  int64 nnz;

  __device__ Offset row_of(int64 entry) const {
    return row_holding(entry, indptr, read_only(marks + entry / kWarp), read_only(marks + entry / kWarp + 1));
  }
};
