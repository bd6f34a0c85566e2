// A window is kWindowRows adjacent rows, with one sorted list of the columns that any of them has. The list is cut into
// steps, and each step has a dense tile of values. Mirrored in layout.py.
#pragma once
#include "runtime/jit/numbers.cuh"

constexpr int kWindowRows = 8;
constexpr int kStepColumns = 16;
constexpr int kStepValues = kWindowRows * kStepColumns;

template <class Index, class Offset>
struct WindowedPattern {
  const Index* indices;
  const Offset* indptr;
  const int* first_steps;  // of each window, and the end of the last
  const int* columns;
  int rows;
};

// A step's columns are stored as a transposed 4 x 4 square. A lane loads four that are stored together, so each load
// of a warp takes four neighbours in the list, whose dense rows are often adjacent.
__device__ inline int stored_at(int place) {
  return place / kStepColumns * kStepColumns + place % 4 * 4 + place / 4 % 4;
}

// Calls `visit` with each of a row's entries, its column, and the slot of its value.
template <class Index, class Offset, class Visit>
__device__ void for_each_entry(const WindowedPattern<Index, Offset>& pattern, int row, Visit visit) {
  int place = pattern.first_steps[row / kWindowRows] * kStepColumns;
#pragma unroll 1
  for (Offset entry = pattern.indptr[row], end = pattern.indptr[row + 1]; entry < end; ++place) {
    const int stored = stored_at(place), column = pattern.columns[stored];
    if (column != pattern.indices[entry]) continue;
    const int64 tile = int64(stored / kStepColumns) * kStepValues;
    visit(entry++, column, tile + row % kWindowRows * kStepColumns + stored % kStepColumns);
  }
}

template <class Value, class Index, class Offset>
struct FillWindowsArguments {
  WindowedPattern<Index, Offset> pattern;
  const Value* values;
  Value* packed;
};

// Threads take turns over the rows.
template <class Value, class Index, class Offset>
__global__ void fill_windows(const __grid_constant__ FillWindowsArguments<Value, Index, Offset> a) {
  for (int64 row = grid_thread(); row < a.pattern.rows; row += grid_stride()) {
    for_each_entry(a.pattern, row, [&](Offset entry, int, int64 slot) { a.packed[slot] = a.values[entry]; });
  }
}
