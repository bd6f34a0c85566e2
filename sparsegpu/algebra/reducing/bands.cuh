// Sums along the columns of a matrix with long rows, with no transpose and no atomics.
//
// A block owns a band of rows and a slab of columns, whose sums it keeps in shared memory. Its threads spread over the
// entries, and add one row at a time: that row's columns are distinct, so they never meet at a sum.
#pragma once
#include "algebra/reducing/rows.cuh"

constexpr int kBandThreads = 1024;
constexpr int kRowCost = 64;  // the entries that arrive in the time of a row's barrier

template <class Value, class Out, class Index, class Offset>
struct BandArguments {
  Terms<Value> terms;
  Totals<Out> totals;
  const Index* indices;
  const Offset* indptr;
  void* partials;  // a row of sums for each band
  int64 rows, columns, bands;
  int64 cost;  // of a band, in entries
  int slab, team;

  // A warp looks at 32 rows at a time.
  __device__ int64 first_row_of(int64 band) const {
    int64 low = 0, high = rows;
    while (low < high) {
      const int64 step = (high - low + kWarp - 1) / kWarp, row = low + threadIdx.x % kWarp * step;
      const int before = __popc(__ballot_sync(kAllLanes, row < high && read_only(indptr + row) + kRowCost * row < band * cost));
      high = min(high, low + before * step);
      if (before) low += (before - 1) * step + 1;
    }
    return low;
  }
};

template <class Fold, class Value, class Out, class Index, class Offset>
__global__ void __launch_bounds__(kBandThreads) add_bands(const __grid_constant__ BandArguments<Value, Out, Index, Offset> a) {
  using Total = decltype(Fold::total);
  constexpr int kInFlight = 4, kSummand = Fold::kTerms;
  Fold* const sums = dynamic_shared_memory<Fold>();
  const int low = blockIdx.x * a.slab, width = min(a.slab, int(a.columns - low));
  int64 row = a.first_row_of(blockIdx.y);
  const int64 end_row = a.first_row_of(blockIdx.y + 1), begin = a.indptr[row];
  const auto end_of = [&](int64 own) { return int(read_only(a.indptr + min(own + 1, end_row)) - begin); };
  const int count = end_of(end_row);
  int row_end = end_of(row), next_end = end_of(row + 1);

  int next_columns[kInFlight];
  Value next_values[kInFlight] = {};
  const auto fetch = [&](int first) {
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      const int at = first + n * kBandThreads + threadIdx.x;
      next_columns[n] = at < count ? int(read_only(a.indices + begin + at)) : -1;
      if (kSummand != kOne && at < count) next_values[n] = a.terms.value(begin + at);
    }
  };
  fetch(0);
  for (int at = threadIdx.x; at < width; at += kBandThreads) sums[at] = {};
  __syncthreads();

  for (int first = 0; first < count; first += kInFlight * kBandThreads) {
    unsigned places[kInFlight];
    Total terms[kInFlight] = {};
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      places[n] = next_columns[n] - low;
      if (places[n] < width) terms[n] = a.terms.template of<kSummand, Total>(next_values[n], next_columns[n]);
    }
    fetch(first + kInFlight * kBandThreads);
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      const int start = first + n * kBandThreads, stop = min(start + kBandThreads, count - 1);
      for (bool is_due = places[n] < width;; row_end = next_end, next_end = end_of(++row + 1)) {
        if (is_due && start + int(threadIdx.x) < row_end) {
          Fold sum = sums[places[n]];
          sum.add({terms[n], 0});
          sums[places[n]] = sum, is_due = false;
        }
        if (row_end > stop) break;
        __syncthreads();
      }
    }
  }
  __syncthreads();
  Fold* const partials = static_cast<Fold*>(a.partials) + blockIdx.y * a.columns + low;
  for (int at = threadIdx.x; at < width; at += kBandThreads) partials[at] = sums[at];
}

// A team of lanes owns a column.
template <class Fold, class Value, class Out, class Index, class Offset>
__global__ void __launch_bounds__(kBlock) join_bands(const __grid_constant__ BandArguments<Value, Out, Index, Offset> a) {
  const int64 column = grid_thread() / a.team, member = threadIdx.x % a.team;
  const Fold* const partials = static_cast<Fold*>(a.partials) + column;
  Fold sum = {};
  add_items(sum, member, column < a.columns ? a.bands : 0, a.team, [&](int64 band) { return partials[band * a.columns]; });
  add_across(sum, a.team);
  if (member == 0 && column < a.columns) sum.finish(a, column, 0, 0);
}
