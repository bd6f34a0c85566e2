// How the gather reduces a row's terms. Each of these extends the ProductTypes, and is the kernel's `Types`.
//
// A Total starts as {} and is joined by +. `total_of` makes one of a term, given the entry's row and column and the
// result's column. `sum_of` gives back the number, for the result at a place in C order.
#pragma once
#include "product/kernels/product_types.cuh"

template <class Types>
struct Summed : Types {
  using Total = typename Types::Sum;
  static constexpr bool kTakesPadding = true;  // whether a term of zero may stand for no entry
  static constexpr bool kRepairs = false, kUpdates = false;

  template <class Arguments>
  __device__ static Total total_of(const Arguments&, Total term, int64, int64, int64) {
    return term;
  }
  template <class Arguments>
  __device__ static Total sum_of(const Arguments&, Total total, int64, bool) {
    return total;
  }
};

// `out` holds the sums already, from a product that multiplied padding by `dense`. Where that met an Inf or NaN they
// are wrong, so those that are not finite are made again. A block that finds none ends at once.
template <class Types>
struct Repaired : Summed<Types> {
  static constexpr bool kRepairs = true;
};

// For a beta of 1 and a matrix with many empty rows, whose results are neither read nor written.
template <class Types>
struct Updated : Summed<Types> {
  static constexpr bool kUpdates = true;
};

// The least or the greatest number of a real type.
template <class T, bool kIsLeast>
__device__ T bound_of() {
  if constexpr (kSame<T, float> || kSame<T, double>) {
    return __uint_as_float(kIsLeast ? 0xff800000u : 0x7f800000u);  // an infinity
  } else if constexpr (T(-1) > T(0)) {
    return kIsLeast ? T(0) : T(-1);
  } else {
    return T((1ull << (8 * sizeof(T) - 1)) - !kIsLeast);
  }
}

// The best term, and the column of its entry. A NaN is best of all, and of equals the first is.
template <class Term, bool kIsMaximum, class Winner>
struct Best {
  Term term = bound_of<Term, kIsMaximum>();
  Winner winner = bound_of<Winner, false>();

  __device__ static bool beats(Term a, Term b) { return (kIsMaximum ? a > b : a < b) || (a != a && b == b); }
  __device__ Best operator+(Best other) const {
    return beats(other.term, term) || (other.winner < winner && !beats(term, other.term)) ? other : *this;
  }
};

template <class Term, bool kIsMaximum>
struct Best<Term, kIsMaximum, void> {
  Term term = bound_of<Term, kIsMaximum>();

  __device__ Best operator+(Best other) const {
    return {(kIsMaximum ? other.term > term : other.term < term) || other.term != other.term ? other.term : term};
  }
};

// An empty row gives 0. Unless Winner is void, `winners` gets each best term's column, or -1.
template <class Types, bool kIsMaximum, class Winner>
struct Extreme : Summed<Types> {
  using Sum = typename Types::Sum;
  using Total = Best<decltype(as_result<typename Types::Result>(Sum{})), kIsMaximum, Winner>;
  static constexpr bool kTakesPadding = false;

  template <class Arguments>
  __device__ static Total total_of(const Arguments&, Sum term, int64, int64 column, int64) {
    if constexpr (kSame<Winner, void>) {
      return {as_result<typename Types::Result>(term)};
    } else {
      return {as_result<typename Types::Result>(term), Winner(column)};
    }
  }
  template <class Arguments>
  __device__ static Sum sum_of(const Arguments& a, Total total, int64 at, bool is_empty) {
    if constexpr (!kSame<Winner, void>) static_cast<Winner*>(a.winners)[at] = is_empty ? -1 : total.winner;
    return is_empty ? Sum{} : Sum(total.term);
  }
};

// For the gradient of an Extreme, on the transposed matrix: the sum of the terms that this row won.
template <class Types, class Winner>
struct ExtremeGradient : Summed<Types> {
  using Sum = typename Types::Sum;

  template <class Arguments>
  __device__ static Sum total_of(const Arguments& a, Sum term, int64 row, int64 column, int64 at) {
    const Winner* winner = static_cast<const Winner*>(a.winners) + column * a.width + at;
    return column >= 0 && at < a.width && read_only(winner) == row ? term : Sum{};
  }
};
