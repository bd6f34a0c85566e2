// out[entry] = the dot product of x[its row] and y[its column], at the entries of a CSR structure.
//
// A warp owns kWarp consecutive entries, whatever rows they are in, so all warps do the same work. Each lane looks up
// one entry. A group of kLanes lanes then goes through its lanes' entries together, each lane along its own part of
// the rows, and keeps the row of x while it stays the same. At the end, every lane holds its own entry's total.
// Where there are too few entries to fill a GPU, blockIdx.y picks a part of the depth, which has its own row of `out`.
#pragma once
#include "structure/searching.cuh"

template <class Index, class Offset, class Out>
struct SampleArguments {
  Marked<Index, Offset> structure;
  const char *x, *y;
  const Index* winners;  // see kMasked; in C order, with x's shape
  Out* out;
  int64 x_stride, y_stride;  // in bytes, between rows
  int64 x_step, y_step;      // and between their elements
  int64 depth, part_depth;
};

// From sums[entry] spread over a group's lanes, to the total of each lane's own entry.
template <class Sum, int kLanes>
__device__ Sum own_total(Sum (&sums)[kLanes]) {
#pragma unroll
  for (int half = kLanes / 2; half > 0; half /= 2) {
    const bool is_upper = threadIdx.x & half;
#pragma unroll
    for (int n = 0; n < half; ++n) {
      const Sum kept = is_upper ? sums[n + half] : sums[n], given = is_upper ? sums[n] : sums[n + half];
      sums[n] = kept + from_partner(given, half);
    }
  }
  return sums[0];
}

// kVector: elements in one load. kLoads: loads of a lane for one entry. kInFlight: entries that are loaded at once.
// kMasked: only the terms whose winner is the entry's column count, as in the gradient of a maximum.
// kStage: if not 0, the depth after which the lanes hand over their sums and start again. Only then are there parts.
// kStrided: whether the elements of a row are not adjacent.
template <class Index, class Offset, class T, class Sum, class Out, bool kMasked, int kLanes, int kVector, int kLoads,
          int kInFlight, int kStage, bool kStrided, int kResidentBlocks>
__global__ void __launch_bounds__(kBlock, kResidentBlocks)
    sample(const __grid_constant__ SampleArguments<Index, Offset, Out> a) {
  static_assert(kLanes % kInFlight == 0, "a group's entries come in whole batches");
  static_assert(kStage % (kLanes * kVector * kLoads) == 0, "a stage is whole steps");
  using Load = Pack<T, kVector>;
  const int64 own = grid_thread(), entry = min(own, a.structure.nnz - 1);
  if (own - threadIdx.x % kWarp > entry) return;
  const Index own_column = __ldcs(a.structure.indices + entry);
  const Offset own_row = a.structure.row_of(entry);

  Sum sums[kLanes] = {};
  Precise<Sum> earlier = {};
  const int64 part = kStage ? blockIdx.y : 0, begin = part * a.part_depth;
  const int64 end = kStage ? min(begin + a.part_depth, a.depth) : a.depth;
#pragma unroll 1
  for (int64 start = begin; start < end; start += kLanes * kVector * kLoads) {
    const int64 first = start + threadIdx.x % kLanes * kVector;
    const int left = int(min(a.depth - first, int64(kLanes * kVector * kLoads)));
    const auto read_row = [&](const char* matrix, int64 offset, int64 step, Load(&loads)[kLoads]) {
      const Load* row = reinterpret_cast<const Load*>(matrix + offset + first * (kStrided ? step : sizeof(T)));
#pragma unroll
      for (int load = 0; load < kLoads; ++load) {
        if (load * kLanes * kVector < left) loads[load] = read_only(moved_along<kStrided>(row, load * kLanes, step));
      }
    };
    Load x[kLoads] = {}, y[kInFlight][kLoads] = {};
    Offset held = -1;
#pragma unroll
    for (int batch = 0; batch < kLanes; batch += kInFlight) {
      Index columns[kInFlight];
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) {
        columns[n] = from_lane<kLanes>(own_column, batch + n);
        read_row(a.y, columns[n] * a.y_stride, a.y_step, y[n]);
      }
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) {
        const Offset row = from_lane<kLanes>(own_row, batch + n);
        if (row != held) read_row(a.x, row * a.x_stride, a.x_step, x);
        held = row;
#pragma unroll
        for (int at = 0; at < kLoads * kVector; ++at) {
          const int load = at / kVector, v = at % kVector, along = load * kLanes * kVector + v;
          if (kMasked && (along >= left || a.winners[row * a.depth + first + along] != columns[n])) continue;
          sums[batch + n] = sums[batch + n] + convert<Sum>(x[load].at[v]) * convert<Sum>(y[n][load].at[v]);
        }
      }
    }
    if constexpr (kStage > 0) {
      if ((start + kLanes * kVector * kLoads) % kStage) continue;
      earlier = earlier + convert<Precise<Sum>>(own_total(sums));
#pragma unroll
      for (Sum& sum : sums) sum = {};
    }
  }
  Sum total = own_total(sums);
  if constexpr (kStage > 0) total = convert<Sum>(Precise<Sum>(earlier + convert<Precise<Sum>>(total)));
  if (own == entry) a.out[part * a.structure.nnz + entry] = convert<Out>(total);
}

template <class Index, class Offset, class T, class Out>
struct PickArguments {
  Marked<Index, Offset> structure;
  const T* band;  // some rows of the whole product, in C order
  Out* out;
  int64 first_row, end_row, columns;
};

// Threads take turns over the band's entries.
template <class Index, class Offset, class T, class Out>
__global__ void pick_entries(const __grid_constant__ PickArguments<Index, Offset, T, Out> a) {
  wait_for_last_kernel();
  const int64 end = a.structure.indptr[a.end_row];
  constexpr int kInFlight = 4;
  for (int64 first = a.structure.indptr[a.first_row] + grid_thread(); first < end; first += kInFlight * grid_stride()) {
    int64 places[kInFlight];
    T picked[kInFlight];
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      places[n] = read_only(a.structure.indices + min(first + n * grid_stride(), end - 1));
    }
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      const int64 row = a.structure.row_of(min(first + n * grid_stride(), end - 1)) - a.first_row;
      picked[n] = a.band[row * a.columns + places[n]];
    }
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      if (first + n * grid_stride() < end) a.out[first + n * grid_stride()] = convert<Out>(picked[n]);
    }
  }
}
