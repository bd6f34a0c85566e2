// A product that needs no row statistics.
//
// A block owns consecutive rows, and blockIdx.y a slab of columns. A team of kTeam lanes adds up each row, and then the
// whole block adds up each row that is too long for a team. kLanes neighbouring lanes share a row of `dense`, and such
// groups take turns over the entries. They meet in a fixed order, so results repeat bit for bit.
#pragma once
#include "product/kernels/product_types.cuh"

constexpr int kMostSteps = 64;  // of a group in a team; a longer row would keep its block waiting
constexpr int kStageSteps = 128;  // of a group in a long row's sum, which bounds the rounding error

template <class Types>
struct RowArguments {
  const typename Types::Index* indices;
  const typename Types::Offset* indptr;
  const typename Types::Value* values;
  const typename Types::Operand* dense;
  char* out;
  Scalars scalars;
  int64 rows, width;
  int64 dense_pitch;                        // in elements
  int64 out_row_stride, out_column_stride;  // in bytes
  int64 out_is_packed;                      // whether a lane's results can be written at once
};

template <class Types, int kVector>
struct RowSums {
  typename Types::Sum at[kVector];

  __device__ void add(const RowSums& other) {
#pragma unroll
    for (int v = 0; v < kVector; ++v) at[v] = at[v] + other.at[v];
  }

  __device__ void store(const RowArguments<Types>& a, int64 row, int64 column) const {
    using Out = typename Types::Out;
    char* out = a.out + row * a.out_row_stride + column * a.out_column_stride;
    const auto element = [&](int v) { return reinterpret_cast<Out*>(out + v * a.out_column_stride); };
    Pack<Out, kVector> results;
#pragma unroll
    for (int v = 0; v < kVector; ++v) results.at[v] = a.scalars.template applied<Types>(at[v], element(v));
    if (a.out_is_packed) {
      *reinterpret_cast<Pack<Out, kVector>*>(out) = results;
    } else {
#pragma unroll
      for (int v = 0; v < kVector; ++v) *element(v) = results.at[v];
    }
  }
};

// The share of a row's entries that this warp's lanes take in a team of kTeam.
template <int kTeam, int kLanes, int kVector, class Types>
__device__ RowSums<Types, kVector> sum_in_warp(const RowArguments<Types>& a, int64 begin, int64 end,
                                               int64 first_column) {
  using Load = Pack<typename Types::Operand, kVector>;
  constexpr int kGroups = kTeam / kLanes, kInFlight = 4;
  RowSums<Types, kVector> sums = {};
  for (int64 first = begin + threadIdx.x % kTeam / kLanes; first < end && first_column < a.width;
       first += kInFlight * kGroups) {
    typename Types::Index columns[kInFlight];
    typename Types::Value values[kInFlight];
    Load loads[kInFlight];
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      const int64 entry = first + n * kGroups < end ? first + n * kGroups : first;
      columns[n] = read_only(a.indices + entry), values[n] = read_only(a.values + entry);
    }
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      loads[n] = read_only(reinterpret_cast<const Load*>(a.dense + columns[n] * a.dense_pitch + first_column));
    }
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
#pragma unroll
      for (int v = 0; v < kVector; ++v) {
        const typename Types::Sum term = Types::term(values[n]) * Types::term(loads[n].at[v]);
        if (first + n * kGroups < end) sums.at[v] = sums.at[v] + term;
      }
    }
  }
#pragma unroll
  for (int distance = kLanes; distance < kWarp && distance < kTeam; distance *= 2) {
    sums.add(from_partner(sums, distance));
  }
  return sums;
}

// The share of a long row that this warp's lanes take in the whole block. Its first kLanes lanes get it.
template <int kLanes, int kVector, class Types>
__device__ RowSums<Types, kVector> sum_long_row(const RowArguments<Types>& a, int64 row, int64 column) {
  using Total = Precise<typename Types::Sum>;
  constexpr int kStage = kStageSteps * (kBlock / kLanes);
  __shared__ Total memory[kBlock / kWarp][kLanes][kVector];  // registers are short
  const int64 begin = a.indptr[row], end = a.indptr[row + 1];
  RowSums<Types, kVector> sums = {};
#pragma unroll 1
  for (int64 first = begin; first < end; first += kStage) {
    sums = sum_in_warp<kBlock, kLanes, kVector>(a, first, min(first + kStage, end), column);
#pragma unroll
    for (int v = 0; v < kVector && threadIdx.x % kWarp < kLanes; ++v) {
      Total& total = memory[threadIdx.x / kWarp][threadIdx.x % kWarp][v];
      total = (first > begin ? total : Total{}) + convert<Total>(sums.at[v]);
      sums.at[v] = convert<typename Types::Sum>(total);
    }
  }
  return sums;
}

template <class Types, int kTeam, int kLanes, int kVector>
__global__ void __launch_bounds__(kBlock, sizeof(typename Types::Sum) <= 4 ? 5 : 2)
    sum_rows(const __grid_constant__ RowArguments<Types> a) {
  static_assert(kLanes <= kTeam && kTeam <= kWarp, "a team is whole groups inside one warp");
  using Own = RowSums<Types, kVector>;
  constexpr int kWarps = kBlock / kWarp;
  __shared__ Own shared[kWarps * kLanes];
  __shared__ unsigned long_rows[kWarps];  // a bit for the first lane of each team that has one

  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int64 first_row = int64(blockIdx.x) * (kBlock / kTeam), own_row = first_row + threadIdx.x / kTeam;
  const int64 begin = own_row < a.rows ? a.indptr[own_row] : 0, end = own_row < a.rows ? a.indptr[own_row + 1] : 0;
  const bool is_long = end - begin > kMostSteps * (kTeam / kLanes);
  const unsigned in_warp = __ballot_sync(kAllLanes, is_long && lane % kTeam == 0);
  if (lane == 0) long_rows[warp] = in_warp;
  const bool has_long_rows = __syncthreads_or(is_long);

  for (int64 slab = int64(blockIdx.y) * kLanes * kVector; slab < a.width; slab += int64(gridDim.y) * kLanes * kVector) {
    const int64 column = slab + lane % kLanes * kVector;
    const Own own = sum_in_warp<kTeam, kLanes, kVector>(a, begin, is_long ? begin : end, column);
    if (own_row < a.rows && !is_long && lane % kTeam < kLanes && column < a.width) own.store(a, own_row, column);

#pragma unroll 1
    for (int holder = 0; has_long_rows && holder < kWarps; ++holder) {
      for (unsigned left = long_rows[holder]; left; left &= left - 1) {
        const int64 row = first_row + (holder * kWarp + __ffs(left) - 1) / kTeam;
        Own sums = sum_long_row<kLanes, kVector>(a, row, column);
        if (lane < kLanes) shared[warp * kLanes + lane] = sums;
        __syncthreads();
        if (threadIdx.x < kLanes && column < a.width) {
#pragma unroll 1
          for (int other = 1; other < kWarps; ++other) sums.add(shared[other * kLanes + lane]);
          sums.store(a, row, column);
        }
        __syncthreads();
      }
    }
  }
}
