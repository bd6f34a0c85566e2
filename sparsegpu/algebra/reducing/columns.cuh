// Sums and extremes along the columns, with no transpose.
//
// Threads take turns over the entries, and add to their columns with atomics. Those are all of integers, so the order
// does not matter and the bits repeat. A float is added in fixed point: a first pass finds each column's largest term,
// and the second cuts every term into two limbs below that. Together they have up to 88 bits.
#pragma once
#include "algebra/reducing/terms.cuh"

template <class Value, class Out, class Index>
struct ColumnArguments {
  Terms<Value> terms;
  Totals<Out> totals;
  const Index* indices;
  // These start as zeros. Blocks share out the `copies` of the limbs, so that few columns do not make them queue.
  uint64 *keys, *high, *low;
  int64 columns, nnz;
  int64 length;  // of a column with its zeros. An extreme passes over the zeros if this is 0.
  int copies, limb_bits;

  __device__ int64 own_copy() const { return (blockIdx.x & (copies - 1)) * columns; }

  __device__ uint64 all_copies(const uint64* limbs, int64 column) const {
    uint64 total = 0;
    for (int copy = 0; copy < copies; ++copy) total += limbs[copy * columns + column];
    return total;
  }

  // Most keys are no greater than the last one seen, and need no atomic.
  __device__ void raise(int64 column, uint64 key) const {
    if (key > __ldcg(keys + column)) atomicMax(keys + column, key);
  }
};

constexpr uint64 kInfiniteKey = 2 * 0x7ff;

// A term's exponent, twice; and one more for a NaN.
__device__ inline uint64 size_key(double term) { return (__double_as_longlong(term) >> 51 & kInfiniteKey) + (term != term); }

// The power of two that brings a column's largest term to just below 2^limb_bits.
__device__ inline int scale_for(uint64 key, int limb_bits) { return limb_bits + 1022 - int(key / 2); }

template <int kSummand, class Total>
struct Sum {
  static constexpr bool kIsScaled = kIsReal<Total>;

  template <class Arguments>
  static __device__ Total term(const Arguments& a, int64 entry, int64 column) {
    return a.terms.template at<kSummand, Total>(entry, column);
  }

  // In a column that has an infinity, the limbs count those of each sign.
  template <class Arguments>
  static __device__ void add(const Arguments& a, int64 column, Total term) {
    int64 high, low = 0;
    if constexpr (kIsScaled) {
      const uint64 key = read_only(a.keys + column);
      const double scaled = ldexp(term, scale_for(key, a.limb_bits)), whole = rint(scaled);
      high = key < kInfiniteKey ? int64(whole) : isinf(term) && term > 0;
      low = key < kInfiniteKey ? int64(rint((scaled - whole) * double(1ll << a.limb_bits))) : isinf(term) && term < 0;
    } else {
      high = term;
    }
    if (high) atomicAdd(a.high + a.own_copy() + column, uint64(high));
    if (low) atomicAdd(a.low + a.own_copy() + column, uint64(low));
  }

  template <class Arguments>
  static __device__ void finish(const Arguments& a, int64 column) {
    if constexpr (kIsScaled) {
      a.totals.set(column, rounded(a.all_copies(a.high, column), a.all_copies(a.low, column), a.keys[column], a.limb_bits));
    } else {
      a.totals.set(column, a.all_copies(a.high, column));
    }
  }

  static __device__ double rounded(int64 high, int64 low, uint64 key, int limb_bits) {
    const double infinity = __longlong_as_double(kInfiniteKey << 51);
    if (key >= kInfiniteKey) return key > kInfiniteKey || (high && low) ? infinity - infinity : high ? infinity : -infinity;
    const int64 unit = 1ll << limb_bits, whole = high + (low >> limb_bits);
    const double rough = double(whole), rest = double(whole - int64(rough)) + double(low & (unit - 1)) / double(unit);
    return ldexp(rough + rest, -scale_for(key, limb_bits));
  }
};

// The zeros matter only if all of a column's entries are behind them, so just such entries are counted.
template <class Order, class Value>
struct Extreme {
  using Wide = Widened<Value>;

  template <class Arguments>
  static __device__ Wide term(const Arguments& a, int64 entry, int64) {
    return convert<Wide>(read_only(a.terms.values + entry));
  }

  template <class Arguments>
  static __device__ void add(const Arguments& a, int64 column, Wide term) {
    a.raise(column, Order::key_of(term));
    if (Order::is_ahead(Wide{}, term)) atomicAdd(a.high + a.own_copy() + column, 1ull);
  }

  template <class Arguments>
  static __device__ void finish(const Arguments& a, int64 column) {
    const int64 behind = a.all_copies(a.high, column);
    const Wide best = a.keys[column] || behind ? Order::template value_of<Wide>(a.keys[column]) : Wide{};
    a.totals.out[column] = convert<Value>(behind < a.length && Order::is_ahead(Wide{}, best) ? Wide{} : best);
  }
};

// With kMeasures, it only finds each column's largest term.
template <class Fold, class Value, class Out, class Index, bool kMeasures>
__global__ void __launch_bounds__(kBlock) add_to_columns(const __grid_constant__ ColumnArguments<Value, Out, Index> a) {
  constexpr int kInFlight = 4;
  for (int64 first = int64(blockIdx.x) * kBlock * kInFlight; first < a.nnz; first += grid_stride() * kInFlight) {
    Index columns[kInFlight];
    decltype(Fold::term(a, 0, 0)) terms[kInFlight];
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      const int64 entry = min(first + n * kBlock + threadIdx.x, a.nnz - 1);
      columns[n] = read_only(a.indices + entry), terms[n] = Fold::term(a, entry, columns[n]);
    }
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      if (first + n * kBlock + threadIdx.x >= a.nnz) break;
      if constexpr (kMeasures) {
        a.raise(columns[n], size_key(terms[n]));
      } else {
        Fold::add(a, columns[n], terms[n]);
      }
    }
  }
}

// Threads take turns over the columns.
template <class Fold, class Value, class Out, class Index>
__global__ void finish_columns(const __grid_constant__ ColumnArguments<Value, Out, Index> a) {
  for (int64 column = grid_thread(); column < a.columns; column += grid_stride()) Fold::finish(a, column);
}
