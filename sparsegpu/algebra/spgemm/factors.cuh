// The two factors of a sparse product, and a warp's walk over the terms of a row of it.
#pragma once
#include "structure/searching.cuh"

template <class Value_,  // of both factors and of the result
          class Sum_,    // what is added in
          class LeftIndex_, class LeftOffset_, class Index_, class Offset_>
struct FactorTypes {
  using Value = Value_;
  using Sum = Sum_;
  using LeftIndex = LeftIndex_;
  using LeftOffset = LeftOffset_;
  using Index = Index_;
  using Offset = Offset_;
};

template <class Types>
struct Factors {
  const typename Types::Value* left_values;
  const typename Types::LeftIndex* left_indices;
  const typename Types::LeftOffset* left_indptr;
  const typename Types::Value* values;  // these three are the right factor's
  const typename Types::Index* indices;
  const typename Types::Offset* indptr;
  int64 rows, columns;  // of the product
};

// Never fused with the addition that follows, so that terms which cancel leave an exact zero, and no entry.
template <class T>
__device__ T rounded_product(T a, T b) {
  if constexpr (kSame<T, float>) {
    return __fmul_rn(a, b);
  } else if constexpr (kSame<T, double>) {
    return __dmul_rn(a, b);
  } else if constexpr (kIsComplex<T>) {
    return {rounded_product(a.re, b.re) - rounded_product(a.im, b.im), rounded_product(a.re, b.im) + rounded_product(a.im, b.re)};
  } else {
    return a * b;
  }
}

template <class T> struct Unsigned { using Type = unsigned; };
template <> struct Unsigned<int64> { using Type = uint64; };

// The terms that some entries of one left row make in the columns from `low` up to `high`.
struct Walk {
  int64 first, end, low, high;
  int member = 0, members = 1;  // the warps that share them out, if their order does not matter
};

// The lanes each look up the right row of one left entry. Then, for one after another, they spread over that row, whose
// columns are distinct: so they never meet at a sum, and each sum is added in the order of the left entries.
//
// `visit(number, column)` sees each term; its number, from 0 in that order, is counted only with kNumbers.
// With kAdds it gives the term's place in `sums`, must have no effect, and is also called for lanes that have no term.
template <bool kAdds, bool kNumbers, class Types, class Visit>
__device__ void walk_terms(const Factors<Types>& f, Walk walk, typename Types::Sum* sums, Visit visit) {
  using Sum = typename Types::Sum;
  using Index = typename Types::Index;
  using Place = typename Unsigned<typename Types::Offset>::Type;  // it may wrap below the first entry
  constexpr int kInFlight = 4;
  const int lane = threadIdx.x % kWarp;
  const bool shares_steps = walk.end - walk.first < walk.members * kWarp;
  const int step_members = shares_steps ? walk.members : 1, first_step = shares_steps ? walk.member * kInFlight : 0;
  const int batch_stride = shares_steps ? kWarp : walk.members * kWarp;
  int numbered = 0;
  for (int64 batch = walk.first + (shares_steps ? 0 : walk.member * kWarp); batch < walk.end; batch += batch_stride) {
    Place begin = 0, end = 0;
    Sum factor = {};
    if (batch + lane < walk.end) {
      const auto inner = read_only(f.left_indices + batch + lane);
      if constexpr (kAdds) factor = convert<Sum>(read_only(f.left_values + batch + lane));
      begin = read_only(f.indptr + inner), end = read_only(f.indptr + inner + 1);
      if (walk.low > 0) begin = first_from(Index(walk.low), f.indices, begin, end);
      if (walk.high < f.columns) {
        end = first_from(Index(walk.high), f.indices, begin, begin + Place(min(int64(end - begin), walk.high - walk.low)));
      }
    }
    const int own_steps = (end - begin + kWarp - 1) / kWarp, last_step = running_sum(own_steps);
    const int steps = from_lane<kWarp>(last_step, kWarp - 1);
    const Place origin = begin - Place(last_step - own_steps) * kWarp;
    int end_number = 0;
    if constexpr (kNumbers) {
      end_number = numbered + running_sum(int(end - begin));
      numbered = from_lane<kWarp>(end_number, kWarp - 1);
    }
    for (int step = first_step; step < steps; step += kInFlight * step_members) {
      bool has_term[kInFlight];
      int numbers[kInFlight] = {};
      Index columns[kInFlight];
      typename Types::Value values[kInFlight];
      Sum factors[kInFlight];
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) {
        const int owner = __popc(__ballot_sync(kAllLanes, last_step <= step + n));
        const Place entry = from_lane<kWarp>(origin, owner) + Place(step + n) * kWarp + lane;
        const Place stop = from_lane<kWarp>(end, owner);
        has_term[n] = owner < kWarp && entry < stop;
        columns[n] = has_term[n] ? read_only(f.indices + entry) : Index(walk.low);
        if constexpr (kNumbers) numbers[n] = from_lane<kWarp>(end_number, owner) - int(stop - entry);
        if constexpr (kAdds) {
          values[n] = has_term[n] ? read_only(f.values + entry) : typename Types::Value{};
          factors[n] = from_lane<kWarp>(factor, owner);
        }
      }
      if constexpr (kAdds) {
        int places[kInFlight];
#pragma unroll
        for (int n = 0; n < kInFlight; ++n) places[n] = visit(has_term[n] ? numbers[n] : 0, columns[n]);
#pragma unroll
        for (int n = 0; n < kInFlight; ++n) {
          if (has_term[n]) sums[places[n]] = sums[places[n]] + rounded_product(factors[n], convert<Sum>(values[n]));
          __syncwarp();
        }
      } else {
#pragma unroll
        for (int n = 0; n < kInFlight; ++n) {
          if (has_term[n]) visit(numbers[n], columns[n]);
        }
      }
    }
  }
  __syncwarp();
}

template <class T>
__device__ void clear_by_warp(T* items, int count) {
  __syncwarp();
  for (int at = threadIdx.x % kWarp; at < count; at += kWarp) items[at] = {};
  __syncwarp();
}

// For kernels whose warps take turns over a list, and each have their own part of the dynamic shared memory.
__device__ inline int64 grid_warp() { return int64(blockIdx.x) * (blockDim.x / kWarp) + threadIdx.x / kWarp; }
__device__ inline int64 grid_warps() { return int64(gridDim.x) * (blockDim.x / kWarp); }

template <class T>
__device__ T* warp_memory(int bytes) {
  return reinterpret_cast<T*>(dynamic_shared_memory<char>() + threadIdx.x / kWarp * bytes);
}
