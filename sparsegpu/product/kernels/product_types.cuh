// The types of one product, and the last step of each of its results. Mirrored in product_types.py.
#pragma once
#include "runtime/jit/numbers.cuh"

template <class Value_,    // of S
          class Operand_,  // of `dense`
          class Result_,   // of the product
          class Sum_,      // what is added in
          class Out_,      // of `out`
          class Blend_,    // what beta is applied in
          class Index_, class Offset_,
          class Extent_>  // holds the row stride of `dense`, and twice its width
struct ProductTypes {
  using Value = Value_;
  using Operand = Operand_;
  using Result = Result_;
  using Sum = Sum_;
  using Out = Out_;
  using Blend = Blend_;
  using Index = Index_;
  using Offset = Offset_;
  using Extent = Extent_;

  // An integer operand takes the type of the result first, as it would in NumPy.
  template <class T>
  static __device__ Sum term(T x) {
    return convert<Sum>(convert<Result>(x));
  }
};

// Integers wrap in the product's type. A 16-bit float is rounded once, on its way out.
template <class Result, class Sum>
__device__ auto as_result(Sum sum) {
  if constexpr (kIs16BitFloat<Result>) {
    return sum;
  } else {
    return convert<Result>(sum);
  }
}

template <class T>
__device__ bool is_finite(T x) {
  if constexpr (kIsComplex<T>) {
    return isfinite(x.re) && isfinite(x.im);
  } else if constexpr (kIs16BitFloat<T>) {
    return isfinite(convert<float>(x));
  } else {
    return isfinite(x);
  }
}

struct Scalars {
  Scalar alpha, beta;
  int scales, reads_out;  // whether alpha is not 1, and beta not 0

  // alpha * sum + beta * *old. A complex alpha of 1 is skipped, as it would turn an infinity into NaN.
  template <class Types>
  __device__ typename Types::Out applied(typename Types::Sum sum, const typename Types::Out* old) const {
    using Sum = typename Types::Sum;
    const auto value = as_result<typename Types::Result>(scales ? Sum(alpha.as<Sum>() * sum) : sum);
    return reads_out ? blend<typename Types::Blend>(value, beta, *old) : convert<typename Types::Out>(value);
  }
};
