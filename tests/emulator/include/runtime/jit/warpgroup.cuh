// Plain twins of the package's file of this name, which this one hides.
#pragma once
#include "runtime/jit/numbers.cuh"

struct Barrier {
  short arrivals, missing;
  int phase;

  void expect(int count) { arrivals = missing = count, phase = 0; }
  void arrive() {
    if (--missing == 0) missing = arrivals, ++phase;
  }
  void arrive_with_copy(void* shared, const void* global, int bytes) {
    for (int at = 0; at < bytes / 16; ++at) static_cast<uint4*>(shared)[at] = static_cast<const uint4*>(global)[at];
    arrive();
  }
  // Waiting for the block gives the other warps a turn. A wait that would never end is a fault.
  void wait_for(int awaited) {
    for (int turns = 0; __any_sync(kAllLanes, (phase ^ awaited) % 2 == 0); ++turns) {
      if (turns > 1000) __builtin_trap();
      wait_for_block(0);
    }
  }
};

inline void prefetch_bulk_to_l2(const void*, int) {}

template <int kCount, class Queue>
void run_products(float (&)[kCount], Queue queue) { queue(); }

// Like the tensor cores, it multiplies zeros too, and rounds its sums towards zero.
template <class Element, int kSelector, bool kAdds, int kCount>
void multiply_sparse(float (&sums)[kCount], uint4 values, unsigned positions, const void* dense) {
  const int g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  Element held[2][16];
  int depths[2][16];
  for (int u = 0; u < 2; ++u) {
    const unsigned bits = wait_for_warp(positions)->values[4 * g + 2 * kSelector + u];
    const Exchange* words = wait_for_warp(u ? uint64(values.w) << 32 | values.z : uint64(values.y) << 32 | values.x);
    for (int at = 0; at < 16; ++at) {
      const int h = at / 8, group = at % 8 / 2, place = 8 * u + at % 8;
      held[h][place].bits = words->values[4 * g + group] >> (32 * h + 16 * (at % 2));
      depths[h][place] = 16 * u + 4 * group + (bits >> 2 * at & 3);
      if (at % 2 && depths[h][place] <= depths[h][place - 1]) __builtin_trap();
    }
  }
  for (int at = 0; at < kCount; ++at) {
    const int h = at / 2 % 2, n = at / 4 * 8 + 2 * t + at % 2;
    double sum = kAdds ? sums[at] : 0;
    for (int place = 0; place < 16; ++place) {
      const int k = depths[h][place];
      const Element x = static_cast<const Element*>(dense)[n / 8 * 256 + k / 8 * 64 + n % 8 * 8 + k % 8];
      sum += convert<double>(held[h][place]) * convert<double>(x);
    }
    sums[at] = sum;
    if (fabs(double(sums[at])) > fabs(sum)) sums[at] = __uint_as_float(__float_as_uint(sums[at]) - 1);
  }
}
