// Copies a matrix of any strides into rows of whole loads, which end with zeros.
//
// A thread writes one load. kRows neighbouring threads take neighbouring rows, for a column-major source.
#pragma once
#include "runtime/jit/numbers.cuh"

struct PaddingArguments {
  const char* source;
  char* target;
  const int* order;  // the source's row for each, or null for their own
  int64 rows, width, loads;  // loads in a row
  int64 row_stride, column_stride, pitch;  // in bytes
};

template <int kBytes, int kVector, int kRows>
__global__ void __launch_bounds__(kBlock) pad_rows(const __grid_constant__ PaddingArguments a) {
  using Bits = typename Word<kBytes>::Type;
#pragma unroll 1
  for (int64 at = grid_thread(); at < (a.rows + kRows - 1) / kRows * kRows * a.loads; at += grid_stride()) {
    const int64 band = at / kRows / a.loads, load = at / kRows - band * a.loads, row = band * kRows + at % kRows;
    if (row >= a.rows) continue;
    const char* source = a.source + (a.order ? a.order[row] : row) * a.row_stride;
    Pack<Bits, kVector> elements = {};
#pragma unroll
    for (int v = 0; v < kVector; ++v) {
      const int64 column = load * kVector + v;
      const char* element = source + column * a.column_stride;
      if (column < a.width) elements.at[v] = __ldg(reinterpret_cast<const Bits*>(element));
    }
    reinterpret_cast<decltype(elements)*>(a.target + row * a.pitch)[load] = elements;
  }
}
