// A thread owns one row of the result, in kColumns columns. Both dense matrices are column-major, so a warp writes
// whole lines, and reads few if its rows have neighbouring columns.
//
// blockIdx.x picks the columns within a band, y the rows, and z the band. So a row's entries are read again from cache.
#pragma once
#include "product/kernels/product_types.cuh"

constexpr int kLineColumns = 32;  // the elements in a cache line, in float32
constexpr int kColumnBlocks = 4;  // on a multiprocessor; aiming at more, the compiler would hold loads back

template <class Types>
struct ColumnMajorArguments {
  const typename Types::Index* indices;
  const typename Types::Offset* indptr;
  const typename Types::Value* values;
  const char* dense;
  char* out;
  int64 rows, width;
  int64 dense_column_stride, out_column_stride;
  Scalars scalars;
};

// It takes `count` columns from `first` on, and has the loads of kEntries entries in flight together.
template <int kColumns, int kEntries, class Types>
__device__ void multiply_row(const ColumnMajorArguments<Types>& a, int64 row, int64 first, int count) {
  using Sum = typename Types::Sum;
  using Operand = typename Types::Operand;
  const char* dense = in_registers(a.dense + first * a.dense_column_stride);
  const auto start = read_only(a.indptr + row);
  const int length = read_only(a.indptr + row + 1) - start;
  Sum sums[kColumns] = {};
#pragma unroll 1
  for (int done = 0; done < length; done += kEntries) {
    typename Types::Index indices[kEntries];
    typename Types::Value values[kEntries];
    Operand loaded[kEntries][kColumns] = {};
    // The last entry stands in for those beyond it, so that no branch comes between these loads.
#pragma unroll
    for (int entry = 0; entry < kEntries; ++entry) {
      const auto at = start + min(done + entry, length - 1);
      indices[entry] = read_only(a.indices + at), values[entry] = read_only(a.values + at);
    }
#pragma unroll
    for (int entry = 0; entry < kEntries; ++entry) {
      const Operand* from = reinterpret_cast<const Operand*>(dense) + indices[entry];
#pragma unroll
      for (int column = 0; column < kColumns; ++column) {
        if (done + entry < length && column < count) loaded[entry][column] = read_only(from);
        from = in_registers(moved_along<true>(from, 1, a.dense_column_stride));
      }
    }
#pragma unroll
    for (int entry = 0; entry < kEntries; ++entry) {
#pragma unroll
      for (int column = 0; column < kColumns; ++column) {
        const Sum sum = sums[column] + Types::term(values[entry]) * Types::term(loaded[entry][column]);
        sums[column] = done + entry < length ? sum : sums[column];
      }
    }
  }
  char* out = a.out + first * a.out_column_stride;
#pragma unroll
  for (int column = 0; column < kColumns; ++column, out += a.out_column_stride) {
    auto* to = reinterpret_cast<typename Types::Out*>(out) + row;
    if (column < count) *to = a.scalars.template applied<Types>(sums[column], to);
  }
}

template <class Types, int kColumns, int kEntries,
          bool kIsWhole>  // whether kColumns divides the width
__global__ void __launch_bounds__(kBlock, kColumnBlocks)
    multiply_columns(const __grid_constant__ ColumnMajorArguments<Types> a) {
  const int64 band = gridDim.x * kColumns;
  for (int64 first = blockIdx.z * band + blockIdx.x * kColumns; first < a.width; first += gridDim.z * band) {
    const int count = kIsWhole ? kColumns : min(a.width - first, int64(kColumns));
    for (int64 row = int64(blockIdx.y) * kBlock + threadIdx.x; row < a.rows; row += int64(gridDim.y) * kBlock) {
      multiply_row<kColumns, kEntries>(a, row, first, count);
    }
  }
}

template <class Index, class Offset>
struct CountLinesArguments {
  const Index* indices;
  const Offset* indptr;
  int* total;
  int64 rows;
};

// Each warp stands for one of `multiply_columns`, and counts the lines that its loads touch in one dense column.
template <class Index, class Offset>
__global__ void count_lines(const __grid_constant__ CountLinesArguments<Index, Offset> a) {
  constexpr uint64 kGoldenRatio = 0x9e3779b97f4a7c15ull;  // spreads the samples evenly, in step with no mesh
  const int lane = threadIdx.x % kWarp;
  const int64 row = __umul64hi(grid_thread() / kWarp * kGoldenRatio, (a.rows + kWarp - 1) / kWarp) * kWarp + lane;
  const int64 start = a.indptr[min(row, a.rows)], end = a.indptr[min(row + 1, a.rows)];
  int lines = 0;
  for (int64 entry = start; __any_sync(kAllLanes, entry < end); ++entry) {
    const uint64 line = entry < end ? a.indices[entry] / kLineColumns : -1;
    const bool is_first = __ffs(__match_any_sync(kAllLanes, line)) - 1 == lane;
    lines += is_first && entry < end;
  }
  atomicAdd(a.total, lines);
}
