// Repairs a product with a filled-in matrix, where an Inf or NaN in a column of `dense` spoils all of that column of
// `out`. So a block looks at just the first of its rows, and the grid need not grow with the result.
//
// blockIdx.x picks a stretch of rows, and a block has every gridDim.y-th slab. A warp makes one row of a slab again.
#pragma once
#include "product/kernels/gather/gather.cuh"

template <class Types, class Shape>
__device__ bool has_spoiled_slabs(const GatherArguments& a, int64 row) {
  constexpr int kSlab = Shape::kLoads * Shape::kLoadColumns;
  const int64 own_columns = (a.width + gridDim.y * kSlab - 1) / (gridDim.y * kSlab) * kSlab;
  bool is_clean = true;
#pragma unroll 8
  for (int64 at = threadIdx.x; at < own_columns; at += kBlock) {
    const int64 column = min((at / kSlab * gridDim.y + blockIdx.y) * kSlab + at % kSlab, a.width - 1);
    const char* result = a.out + row * a.out_row_stride + column * a.out_column_stride;
    is_clean &= is_finite(*reinterpret_cast<const typename Types::Out*>(result));
  }
  return __syncthreads_or(!is_clean);
}

template <class Types, class Shape>
__device__ void repair_row(const GatherArguments& a, int64 row) {
  using Offset = typename Types::Offset;
  constexpr int kStage = 256 * kWarp / Shape::kColumnLanes;  // entries, which bounds the rounding error
  const auto run = row_at<Offset, false>(a, row);
  Pack<Precise<typename Types::Sum>, Shape::kVector> totals[Shape::kParts] = {};
  Sums<Types, Shape> sums = {};
  for (int64 done = 0; done < run.length; done += kStage) {
    const auto stage = sum_run<Types, Shape>(a, row, run.begin + done, min(run.length - done, int64(kStage)), kWarp);
#pragma unroll
    for (int j = 0; j < Shape::kParts; ++j) {
#pragma unroll
      for (int v = 0; v < Shape::kVector; ++v) {
        totals[j].at[v] = totals[j].at[v] + convert<Precise<typename Types::Sum>>(stage.part[j].at[v]);
      }
    }
  }
  sums.add([&](int j, int v) { return convert<typename Types::Sum>(totals[j].at[v]); });
  if (reduce_team(sums, kWarpShift)) store(a, sums, row, false);
}

template <class Types, class Shape>
__global__ void __launch_bounds__(kBlock, 2) repair_filled(const __grid_constant__ GatherArguments a) {
  const int64 share = (a.out_rows + gridDim.x - 1) / gridDim.x;
  const int64 first = blockIdx.x * share, end = min(first + share, a.out_rows);
  wait_for_last_kernel();
  if (first >= end || !has_spoiled_slabs<Types, Shape>(a, first)) return;

  const int64 step = int64(gridDim.y) * Shape::kLoads * Shape::kLoadColumns;
  for (GatherArguments rest = a; rest.width > 0; rest.width -= step) {
    if (needs_repair<Types, Shape>(rest, true, first)) {
      for (int64 row = first + threadIdx.x / kWarp; row < end; row += kBlock / kWarp) {
        repair_row<Types, Shape>(rest, row);
      }
    }
    rest.dense += step * a.dense_column_stride, rest.out += step * a.out_column_stride;
  }
}
