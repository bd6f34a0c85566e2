// How the gather's sums reach `out`.
#pragma once
#include "product/kernels/gather/parts.cuh"

// The results of one load's columns, in one row.
template <class Types, class Shape>
struct Results {
  using Out = typename Types::Out;
  using Values = Pack<Out, Shape::kVector>;
  const GatherArguments& a;
  int64 row;
  typename Types::Extent column;
  char* first = a.out + row * a.out_row_stride + column * a.out_column_stride;

  __device__ bool has(int v) const { return !Shape::kRagged || column + v < typename Types::Extent(a.width); }
  __device__ Out* at(int v) const { return reinterpret_cast<Out*>(first + v * a.out_column_stride); }

  // For a repair, which is ragged unless `out` is packed.
  __device__ Values old() const {
    if constexpr (!Shape::kRagged) return *reinterpret_cast<const Values*>(at(0));
    Values values;
#pragma unroll
    for (int v = 0; v < Shape::kVector; ++v) values.at[v] = has(v) ? *at(v) : Out{};
    return values;
  }

  __device__ void store(const typename Sums<Types, Shape>::Part& part, bool is_empty) const {
    const auto sum = [&](int v) { return Types::sum_of(a, part.at[v], row * a.width + column + v, is_empty); };
    Values values = {};
#pragma unroll
    for (int v = 0; v < Shape::kVector; ++v) {
      if (has(v)) values.at[v] = convert<Out>(as_result<typename Types::Result>(sum(v)));
    }
    if (a.scalars.scales || a.scalars.reads_out) {
#pragma unroll
      for (int v = 0; v < Shape::kVector; ++v) {
        if (has(v)) values.at[v] = a.scalars.applied<Types>(sum(v), at(v));
      }
    }
    if constexpr (Types::kRepairs) {
      const Values kept = old();
#pragma unroll
      for (int v = 0; v < Shape::kVector; ++v) values.at[v] = is_finite(kept.at[v]) ? kept.at[v] : values.at[v];
    }
    if (Shape::kVector == 1 || (!Shape::kRagged && !Shape::kStoresColumns && a.out_is_packed)) {
      *reinterpret_cast<Values*>(at(0)) = values;
    } else {
#pragma unroll
      for (int v = 0; v < Shape::kVector; ++v) {
        if (has(v)) *at(v) = values.at[v];
      }
    }
  }
};

// Whether any of this block's results, for the lanes that have a row, is not finite.
template <class Types, class Shape>
__device__ bool needs_repair(const GatherArguments& a, bool has_row, int64 row) {
  bool is_clean = true;
#pragma unroll
  for (int j = 0; j < Shape::kLoads; ++j) {
    const auto column = first_column<Types, Shape>() + j * Shape::kLoadColumns;
    if (!has_row || column >= a.width) continue;
    const auto results = Results<Types, Shape>{a, row, column}.old();
#pragma unroll
    for (const auto result : results.at) is_clean &= is_finite(result);
  }
  return __syncthreads_or(!is_clean);
}

template <class Types, class Shape>
__device__ void store(const GatherArguments& a, const Sums<Types, Shape>& sums, int64 team_row, bool is_empty) {
  if (Types::kUpdates && is_empty && a.scalars.reads_out) return;  // a temporary is not read, and must be written
#pragma unroll
  for (int j = 0; j < Shape::kParts; ++j) {
    const auto column = first_column<Types, Shape>() + j % Shape::kLoads * Shape::kLoadColumns;
    const int64 row = team_row * Shape::kRows + j / Shape::kLoads;
    if (column >= typename Types::Extent(a.width) || (Shape::kRows > 1 && row >= a.out_rows)) continue;
    Results<Types, Shape>{a, row, column}.store(sums.part[j], is_empty);
  }
}

// For a whole block, whose teams are inside warps and have adjacent rows. The lanes that lead leave their sums in
// shared memory. Then neighbouring threads take neighbouring rows, and so write whole sectors of a column.
template <class Types, class Shape>
__device__ void store_columns(const GatherArguments& a, const Sums<Types, Shape>& sums, bool leads, int team_shift) {
  using Extent = typename Types::Extent;
  constexpr unsigned kLanes = Shape::kColumnLanes, kInRow = kLanes * Shape::kLoads;
  constexpr unsigned kPitch = kInRow + 1;  // so that a column's parts are in different banks
  auto* tile = dynamic_shared_memory<typename Sums<Types, Shape>::Part>();
  auto* own = tile + (threadIdx.x >> team_shift) * Shape::kRows * kPitch + threadIdx.x % kLanes;
#pragma unroll
  for (int j = 0; j < Shape::kParts; ++j) {
    if (leads) own[j / Shape::kLoads * kPitch + j % Shape::kLoads * kLanes] = sums.part[j];
  }
  __syncthreads();

  const unsigned teams_shift = kBlockShift - team_shift, rows = Shape::kRows << teams_shift;
  const Extent slab_column = first_column<Types, Shape>() - threadIdx.x % kLanes * Shape::kVector;
#pragma unroll 1
  for (unsigned at = threadIdx.x; at < rows * kInRow; at += kBlock) {
    const unsigned part = (at >> teams_shift) / Shape::kRows, in_block = at - part * rows;
    const int64 row = int64(blockIdx.x) * rows + in_block;
    const Extent column = slab_column + part * Shape::kVector;
    const auto sum = tile[in_block * kPitch + part];
    if (row < a.out_rows && column < Extent(a.width)) Results<Types, Shape>{a, row, column}.store(sum, false);
  }
}
