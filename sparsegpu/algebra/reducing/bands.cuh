// Sums along the columns of a matrix with long rows, with no transpose and no atomics.
//
// A block owns a band of rows and a slab of columns, whose sums it keeps in shared memory. Its threads spread over the
// entries, and add one run of ascending columns at a time, so they never meet at a sum. A run is one row or a few.
#pragma once
#include "algebra/reducing/rows.cuh"

constexpr int kBandThreads = 1024;
constexpr int kRowCost = 64;  // the entries that arrive in the time of a row's barrier

// A column's sum in one band. With kIsPlain it keeps no rounding errors, and takes half the room.
template <class Fold, bool kIsPlain>
struct BandSum {
  Fold fold;

  __device__ void add(decltype(Fold::total) term) { fold.add({term, 0}); }
  __device__ Fold whole() const { return fold; }
};

template <class Fold>
struct BandSum<Fold, true> {
  decltype(Fold::total) total;

  __device__ void add(decltype(Fold::total) term) { total += term; }
  __device__ Fold whole() const { return {total, 0}; }
};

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

template <class Fold, class Value, class Out, class Index, class Offset, bool kIsPlain>
__global__ void __launch_bounds__(kBandThreads) add_bands(const __grid_constant__ BandArguments<Value, Out, Index, Offset> a) {
  using Total = decltype(Fold::total);
  using Kept = BandSum<Fold, kIsPlain>;
  constexpr int kInFlight = 4, kSummand = Fold::kTerms;
  constexpr int kNoColumn = 1 << 30;
  __shared__ uint64 counts[2][kBandThreads / kWarp];
  Kept* const sums = dynamic_shared_memory<Kept>();
  const int low = blockIdx.x * a.slab, width = min(a.slab, int(a.columns - low));
  const int64 begin = a.indptr[a.first_row_of(blockIdx.y)];
  const int count = int(a.indptr[a.first_row_of(blockIdx.y + 1)] - begin), lane = threadIdx.x % kWarp;
  const Index* const indices = in_registers(a.indices + begin);

  int next_columns[kInFlight], before_warp[kInFlight];
  Value next_values[kInFlight] = {};
  const auto fetch = [&](int first) {
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      const int at = first + n * kBandThreads + threadIdx.x;
      next_columns[n] = at < count ? int(read_only(indices + at)) : kNoColumn + at - count;
      before_warp[n] = lane == 0 && 0 < at && at < count ? int(read_only(indices + at - 1)) : -1;
      if (kSummand != kOne && at < count) next_values[n] = a.terms.value(begin + at);
    }
  };
  fetch(0);
  for (int at = threadIdx.x; at < width; at += kBandThreads) sums[at] = {};

  for (int first = 0; first < count; first += kInFlight * kBandThreads) {
    unsigned places[kInFlight];
    Total terms[kInFlight] = {};
    uint64 in_warp = 0, of_warp = 0;  // the runs that start up to this lane, and in its warp; 16 bits for each n
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      const int before = from_lane<kWarp>(next_columns[n], lane - 1);
      const unsigned starts = __ballot_sync(kAllLanes, next_columns[n] <= (lane ? before : before_warp[n]));
      in_warp += uint64(__popc(starts << (kWarp - 1 - lane))) << 16 * n, of_warp += uint64(__popc(starts)) << 16 * n;
      places[n] = next_columns[n] - low;
      if (places[n] < width) terms[n] = a.terms.template of<kSummand, Total>(next_values[n], next_columns[n]);
    }
    fetch(first + kInFlight * kBandThreads);
    uint64* const shared_counts = counts[first / (kInFlight * kBandThreads) % 2];
    if (lane == 0) shared_counts[threadIdx.x / kWarp] = of_warp;
    __syncthreads();
    const uint64 up_to = running_sum(shared_counts[lane]), all = from_lane<kWarp>(up_to, kWarp - 1);
    const uint64 own = from_lane<kWarp>(up_to, threadIdx.x / kWarp) - of_warp + in_warp;
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      const int turn = places[n] < width ? int(own >> 16 * n & 0xffff) : -1, last = int(all >> 16 * n & 0xffff);
#pragma unroll 1
      for (int run = 0; run <= last; ++run) {
        if (run) __syncthreads();
        if (run == turn) {
          Kept sum = sums[places[n]];
          sum.add(terms[n]);
          sums[places[n]] = sum;
        }
      }
    }
  }
  __syncthreads();
  Kept* const partials = static_cast<Kept*>(a.partials) + blockIdx.y * a.columns + low;
  for (int at = threadIdx.x; at < width; at += kBandThreads) partials[at] = sums[at];
}

// A team of lanes owns a column.
template <class Fold, class Value, class Out, class Index, class Offset, bool kIsPlain>
__global__ void __launch_bounds__(kBlock) join_bands(const __grid_constant__ BandArguments<Value, Out, Index, Offset> a) {
  const int64 column = grid_thread() / a.team, member = threadIdx.x % a.team;
  const auto* const partials = static_cast<BandSum<Fold, kIsPlain>*>(a.partials) + column;
  Fold sum = {};
  add_items(sum, member, column < a.columns ? a.bands : 0, a.team, [&](int64 band) { return partials[band * a.columns].whole(); });
  add_across(sum, a.team);
  if (member == 0 && column < a.columns) sum.finish(a, column, 0, 0);
}
