// The operators of elementwise calls and reductions, with the numbers that they have in operators.py.
#pragma once
#include "dense/tiles/complex_functions.cuh"

enum Binary { kKeepLeft = 0, kAdd = 3, kMul = 5, kMax = 6, kMin = 7 };
enum Arithmetic { kSubtract = 48, kDivide, kPower, kHypot };
enum Comparison { kEqual = 64, kNotEqual, kLess, kLessEqual, kGreater, kGreaterEqual };
enum Unary {
  kIdentity = 1, kSqrt = 2, kRelu = 8, kConj, kRcp, kSigmoid, kTanh, kExp = 22, kLog, kAbs, kNeg, kSin, kCos, kTan,
  kSinh, kCosh, kAsin, kAcos, kAtan, kAsinh, kAcosh, kAtanh, kCeil, kFloor
};
enum Function { kLog1p = 80, kExpm1, kSign, kRint, kTrunc };

template <class T>
constexpr bool kIsReal = kSame<T, float> || kSame<T, double>;

// Complex numbers are in NumPy's order: by their real parts, then their imaginary ones.
template <int kOperator, class T>
__device__ bool compare(T a, T b) {
  if constexpr (kOperator == kNotEqual) return !compare<kEqual>(a, b);
  else if constexpr (kOperator == kGreater) return compare<kLess>(b, a);
  else if constexpr (kOperator == kGreaterEqual) return compare<kLessEqual>(b, a);
  else if constexpr (kIsComplex<T>) {
    const bool is_ahead = kOperator != kEqual && a.re < b.re && a.im == a.im && b.im == b.im;
    return is_ahead || (a.re == b.re && compare<kOperator>(a.im, b.im));
  }
  else return kOperator == kEqual ? a == b : kOperator == kLess ? a < b : a <= b;
}

// By squaring. A whole exponent is never negative.
template <class T>
__device__ T whole_power(T base, uint64 exponent) {
  for (; exponent && exponent % 2 == 0; exponent /= 2) base = T(base * base);
  T power = exponent ? base : convert<T>(1);
  while (exponent /= 2) {
    base = T(base * base);
    if (exponent % 2) power = T(power * base);
  }
  return power;
}

// Floats are raised in double precision, so that a power of a float32 is exact where it can be.
template <class T>
__device__ __noinline__ T power(T base, T exponent) {
  if constexpr (kIsComplex<T>) {
    const Complex128 z = convert<Complex128>(base), n = convert<Complex128>(exponent);
    if (z.re == 0 && z.im == 0 && n.re > 0) return {};
    if (n.im != 0 || n.re != floor(n.re) || fabs(n.re) >= 100) return convert<T>(exp(n * log(z)));
    const Complex128 whole = whole_power(z, uint64(fabs(n.re)));
    return convert<T>(n.re < 0 ? quotient(Complex128{1, 0}, whole) : whole);
  } else if constexpr (kIsReal<T>) {
    return pow(double(base), double(exponent));
  } else {
    return whole_power(base, exponent);
  }
}

// A NaN wins a maximum or a minimum, as in NumPy.
template <int kOperator, class T>
__device__ T binary(T a, T b) {
  if constexpr (kOperator == kAdd) return T(a + b);
  else if constexpr (kOperator == kMul) return T(a * b);
  else if constexpr (kOperator == kMax) return compare<kGreater>(a, b) || compare<kNotEqual>(a, a) ? a : b;
  else if constexpr (kOperator == kMin) return compare<kLess>(a, b) || compare<kNotEqual>(a, a) ? a : b;
  else if constexpr (kOperator == kSubtract) return T(a + -b);
  else if constexpr (kOperator == kDivide) return quotient(a, b);
  else if constexpr (kOperator == kPower) return power(a, b);
  else if constexpr (kOperator == kHypot) return hypot(a, b);
  else if constexpr (kOperator >= kEqual) return convert<T>(compare<kOperator>(a, b));
  else return a;
}

template <int kOperator, class T>
__device__ T neutral() {
  if constexpr (kOperator == kAdd) return T{};
  else if constexpr (kOperator == kMul) return T{1};
  else return __uint_as_float(kOperator == kMax ? 0xff800000u : 0x7f800000u);
}

// Not inlined: a thread applies it many times, and each copy would be slow to compile.
template <int kOperator, class T>
__device__ __noinline__ T function_of(T x) {
  if constexpr (kOperator == kSqrt) return sqrt(x);
  else if constexpr (kOperator == kRcp) return reciprocal(x);
  else if constexpr (kOperator == kSigmoid) return sigmoid(x);
  else if constexpr (kOperator == kTanh) return tanh(x);
  else if constexpr (kOperator == kExp) return exp(x);
  else if constexpr (kOperator == kLog) return log(x);
  else if constexpr (kOperator == kLog1p) return log1p(x);
  else if constexpr (kOperator == kExpm1) return expm1(x);
  else if constexpr (kOperator == kSign) return direction(x);
  else if constexpr (kOperator == kSin) return sin(x);
  else if constexpr (kOperator == kCos) return cos(x);
  else if constexpr (kOperator == kTan) return tan(x);
  else if constexpr (kOperator == kSinh) return sinh(x);
  else if constexpr (kOperator == kCosh) return cosh(x);
  else if constexpr (kOperator == kAsin) return asin(x);
  else if constexpr (kOperator == kAcos) return acos(x);
  else if constexpr (kOperator == kAtan) return atan(x);
  else if constexpr (kOperator == kAsinh) return asinh(x);
  else if constexpr (kOperator == kAcosh) return acosh(x);
  else return atanh(x);
}

template <int kOperator, class T>
__device__ T unary(T x) {
  if constexpr (kOperator == kIdentity || (kOperator == kConj && !kIsComplex<T>)) return x;
  else if constexpr (kOperator == kConj) return {x.re, -x.im};
  else if constexpr (kOperator == kNeg) return -x;
  else if constexpr (kOperator == kRelu) return x < 0 ? 0 : x;
  else if constexpr (kOperator == kCeil) return ceil(x);
  else if constexpr (kOperator == kFloor) return floor(x);
  else if constexpr (kOperator == kAbs && kIsComplex<T>) return {hypot(x.re, x.im), 0};
  else if constexpr (kOperator == kAbs && kIsReal<T>) return fabs(x);
  else if constexpr (kOperator == kAbs) return x < 0 ? -x : x;
  else if constexpr (kOperator == kSign && !kIsComplex<T>) return x > 0 ? T(1) : x < 0 ? T(-1) : x == 0 ? T(0) : x;
  else if constexpr (kOperator == kRint && kIsComplex<T>) return {rint(x.re), rint(x.im)};
  else if constexpr (kOperator == kRint) return rint(x);
  else if constexpr (kOperator == kTrunc) return trunc(x);
  else if constexpr (kIsComplex<T>) return convert<T>(function_of<kOperator>(convert<Complex128>(x)));
  else return function_of<kOperator>(x);
}
