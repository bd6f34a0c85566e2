// What a sum adds for each entry, and the order of an extreme. Mirrored in lines.py.
#pragma once
#include "dense/tiles/operators.cuh"

enum Summand { kValue, kNonzero, kOne, kDeviation };

template <class T> struct Arithmetical { using Type = T; };
template <> struct Arithmetical<Half> { using Type = float; };
template <> struct Arithmetical<BFloat16> { using Type = float; };
template <class T>
using Widened = typename Arithmetical<T>::Type;

// One part, real or imaginary, of the terms of a sum along some lines.
template <class Value>
struct Terms {
  const Value* values;
  const double* centres;  // of each line, for kDeviation; complex ones if the values are. With none, they are 0.
  int64 step;

  __device__ Value value(int64 entry) const { return read_only(values + entry * step); }

  // Total is double, or uint64 for an exact sum.
  template <int kSummand, class Total>
  __device__ Total of(Value value, int64 line) const {
    if constexpr (kSummand == kOne) {
      return 1;
    } else if constexpr (kSummand == kNonzero) {
      return convert<bool>(value);
    } else if constexpr (kSummand == kValue) {
      return convert<Total>(value);
    } else if constexpr (kIsComplex<Value>) {
      const double re = value.re - (centres ? centres[2 * line] : 0), im = value.im - (centres ? centres[2 * line + 1] : 0);
      return __dmul_rn(re, re) + __dmul_rn(im, im);
    } else {
      const double distance = convert<double>(value) - (centres ? read_only(centres + line) : 0);
      return __dmul_rn(distance, distance);  // never fused, so that rows and columns round alike
    }
  }

  template <int kSummand, class Total>
  __device__ Total at(int64 entry, int64 line) const {
    return of<kSummand, Total>(kSummand == kOne ? Value{} : value(entry), line);
  }
};

template <class Out>
struct Totals {
  Out* out;
  int64 step;
  double divisor;

  __device__ void set(int64 line, double total) const { out[line * step] = convert<Out>(total / divisor); }
  __device__ void set(int64 line, uint64 total) const { out[line * step] = convert<Out>(total); }
};

// kOperator is kMax or kMin. A NaN is ahead of every number, or with kSkipsNan behind.
template <int kOperator, bool kSkipsNan>
struct Order {
  template <class T>
  static __device__ bool is_ahead(T a, T b) {
    const bool a_is_nan = compare<kNotEqual>(a, a), b_is_nan = compare<kNotEqual>(b, b);
    if (a_is_nan || b_is_nan) return a_is_nan != b_is_nan && a_is_nan != kSkipsNan;
    return compare<kOperator == kMax ? kGreater : kLess>(a, b);
  }

  // Of a real number, never 0 for a float: the one that is ahead has the greater key.
  template <class T>
  static __device__ uint64 key_of(T x) {
    uint64 key = kSame<T, uint64> ? uint64(x) : uint64(int64(x)) ^ kSignBit;
    if constexpr (kIsReal<T>) {
      if (x != x) return kSkipsNan ? 1 : ~0ull;
      key = __double_as_longlong(x);
      key = key & kSignBit ? ~key : key | kSignBit;
    }
    return kOperator == kMax ? key : ~key;
  }

  template <class T>
  static __device__ T value_of(uint64 key) {
    if (kOperator == kMin) key = ~key;
    if constexpr (kIsReal<T>) return __longlong_as_double(key & kSignBit ? key ^ kSignBit : ~key);
    return kSame<T, uint64> ? key : key ^ kSignBit;
  }

  static constexpr uint64 kSignBit = 1ull << 63;
};
