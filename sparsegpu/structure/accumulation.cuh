// The running sum of some counts, in place.
//
// A warp owns a span of them. `total_spans` adds up each span, and `scan_spans` starts from the totals before its own.
#pragma once
#include "runtime/jit/numbers.cuh"

template <class Count>
struct ScanArguments {
  Count *counts, *totals;
  int64 length, span;
};

// In every lane.
template <class Count>
__device__ Count total_by_warp(const Count* counts, int64 begin, int64 end) {
  Count total = 0;
#pragma unroll 8
  for (int64 at = begin + threadIdx.x % kWarp; at < end; at += kWarp) total += read_only(counts + at);
  return from_lane<kWarp>(running_sum(total), kWarp - 1);
}

template <class Count>
__global__ void __launch_bounds__(kBlock) total_spans(const __grid_constant__ ScanArguments<Count> a) {
  const int64 warp = grid_thread() / kWarp, begin = warp * a.span;
  if (begin >= a.length) return;
  const Count total = total_by_warp(a.counts, begin, min(begin + a.span, a.length));
  if (threadIdx.x % kWarp == 0) a.totals[warp] = total;
}

template <class Count>
__global__ void __launch_bounds__(kBlock) scan_spans(const __grid_constant__ ScanArguments<Count> a) {
  constexpr int kInFlight = 8;
  const int64 warp = grid_thread() / kWarp, begin = warp * a.span, end = min(begin + a.span, a.length);
  if (begin >= a.length) return;
  Count before = total_by_warp(a.totals, 0, warp);
  for (int64 first = begin; first < end; first += kInFlight * kWarp) {
    const int64 own = first + threadIdx.x % kWarp;
    Count counts[kInFlight];
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) counts[n] = own + n * kWarp < end ? a.counts[own + n * kWarp] : 0;
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      const Count in_warp = running_sum(counts[n]);
      if (own + n * kWarp < end) a.counts[own + n * kWarp] = before + in_warp;
      before += from_lane<kWarp>(in_warp, kWarp - 1);
    }
  }
}
