// Elementary functions of complex numbers, with NumPy's branch cuts. The inverse ones are built from square roots,
// after Kahan, so that they keep their accuracy near the cuts and do not overflow.
#pragma once
#include "runtime/jit/numbers.cuh"

using Complex128 = Complex<double>;

constexpr double kHuge = 1e150;  // squares above this, or below its reciprocal, may leave the range of a double

// A product in which an exact zero wins over an infinity.
__device__ inline double times(double large, double factor) { return factor == 0 ? factor : large * factor; }

__device__ inline Complex128 times_i(Complex128 z) { return {-z.im, z.re}; }
__device__ inline Complex128 over_i(Complex128 z) { return {z.im, -z.re}; }

template <class Real>
__device__ Real reciprocal(Real x) {
  return 1 / x;
}

__device__ inline Complex128 reciprocal(Complex128 z) {
  const bool is_flat = fabs(z.re) >= fabs(z.im);
  const double ratio = is_flat ? z.im / z.re : z.re / z.im;
  const double scale = 1 / (is_flat ? z.re + z.im * ratio : z.im + z.re * ratio);
  return is_flat ? Complex128{scale, -ratio * scale} : Complex128{ratio * scale, -scale};
}

template <class Real>
__device__ Real quotient(Real a, Real b) {
  return a / b;
}

// Scaled by the divisor's larger part, so that no square overflows.
template <class Real>
__device__ Complex<Real> quotient(Complex<Real> a, Complex<Real> b) {
  if (b.re == 0 && b.im == 0) return {a.re / fabs(b.re), a.im / fabs(b.re)};
  if (fabs(b.re) < fabs(b.im)) a = {a.im, -a.re}, b = {b.im, -b.re};
  const Real ratio = b.im / b.re, divisor = b.re + b.im * ratio;
  return {(a.re + a.im * ratio) / divisor, (a.im - a.re * ratio) / divisor};
}

// On the unit circle, or 0.
__device__ inline Complex128 direction(Complex128 z) {
  if (isinf(z.re) != isinf(z.im)) return isinf(z.re) ? Complex128{copysign(1.0, z.re), 0} : Complex128{0, copysign(1.0, z.im)};
  const double size = hypot(z.re, z.im);
  return size == 0 ? Complex128{} : Complex128{z.re / size, z.im / size};
}

__device__ inline Complex128 sqrt(Complex128 z) {
  if (isinf(z.im)) return {fabs(z.im), z.im};
  if (z.re == 0 && z.im == 0) return {0, z.im};
  const double size = fmax(fabs(z.re), fabs(z.im)), scale = size > kHuge ? 0.5 : size < 1 / kHuge ? 0x1p100 : 1;
  const double x = fabs(z.re) * scale * scale, y = z.im * scale * scale;
  const double major = sqrt((x + hypot(x, y)) / 2) / scale, minor = fabs(z.im) / (2 * major);
  return z.re >= 0 ? Complex128{major, copysign(minor, z.im)} : Complex128{minor, copysign(major, z.im)};
}

// (even(x) * a, odd(x) * b), where the functions are exp or hyperbolic ones, whose overflow a and b may undo.
__device__ inline Complex128 grown(double x, double even, double odd, double a, double b) {
  if (fabs(x) < 700) return {even * a, odd * b};
  const double root = exp(fabs(x) / 2);
  return {times(root, times(root, a / 2)), times(root, times(root, b / 2)) * copysign(1.0, x)};
}

__device__ inline Complex128 exp(Complex128 z) {
  const double root = exp(z.re / 2);
  return {times(root, times(root, cos(z.im))), times(root, times(root, sin(z.im)))};
}

__device__ inline Complex128 log(Complex128 z) {
  const double major = fmax(fabs(z.re), fabs(z.im)), minor = fmin(fabs(z.re), fabs(z.im));
  const double size = major > kHuge              ? log(hypot(z.re / 2, z.im / 2)) + log(2.0)
                      : major > 0.5 && major < 2 ? log1p(fma(major - 1, major + 1, minor * minor)) / 2
                                                 : log(hypot(z.re, z.im));
  return {z.re != z.re || z.im != z.im ? hypot(z.re, z.im) : size, atan2(z.im, z.re)};
}

__device__ inline Complex128 log1p(Complex128 z) {
  if (!(fabs(z.re) < 0.5 && fabs(z.im) < 0.5)) return log(Complex128{1 + z.re, z.im});
  return {log1p(fma(z.re, 2 + z.re, z.im * z.im)) / 2, atan2(z.im, 1 + z.re)};
}

__device__ inline Complex128 expm1(Complex128 z) {
  const Complex128 whole = exp(z);
  const double half = sin(z.im / 2);
  return {z.re < 1 ? expm1(z.re) * cos(z.im) - 2 * half * half : whole.re - 1, whole.im};
}

template <class Real>
__device__ Real sigmoid(Real x) {
  const Real small = exp(-fabs(x));
  return (x < 0 ? small : 1) / (1 + small);
}

__device__ inline Complex128 sigmoid(Complex128 z) {
  const Complex128 small = exp(z.re < 0 ? z : -z), share = reciprocal(Complex128{1 + small.re, small.im});
  return z.re < 0 ? small * share : share;
}

__device__ inline Complex128 cosh(Complex128 z) { return grown(z.re, cosh(z.re), sinh(z.re), cos(z.im), sin(z.im)); }

__device__ inline Complex128 sinh(Complex128 z) {
  const Complex128 swapped = grown(z.re, cosh(z.re), sinh(z.re), sin(z.im), cos(z.im));
  return {swapped.im, swapped.re};
}

__device__ inline Complex128 tanh(Complex128 z) {
  if (fabs(z.re) > 22) return {copysign(1.0, z.re), 2 * sin(2 * z.im) * exp(-2 * fabs(z.re))};
  const double t = tan(z.im), s = sinh(z.re), secant2 = 1 + t * t, divisor = 1 + secant2 * s * s;
  return {secant2 * cosh(z.re) * s / divisor, t / divisor};
}

__device__ inline Complex128 asin(Complex128 z) {
  const Complex128 a = sqrt(Complex128{1 - z.re, -z.im}), b = sqrt(Complex128{1 + z.re, z.im});
  return {atan2(z.re, a.re * b.re - a.im * b.im), asinh(a.re * b.im - a.im * b.re)};
}

__device__ inline Complex128 acos(Complex128 z) {
  const Complex128 a = sqrt(Complex128{1 - z.re, -z.im}), b = sqrt(Complex128{1 + z.re, z.im});
  return {2 * atan2(a.re, b.re), asinh(b.re * a.im - b.im * a.re)};
}

__device__ inline Complex128 acosh(Complex128 z) {
  const Complex128 a = sqrt(Complex128{z.re - 1, z.im}), b = sqrt(Complex128{z.re + 1, z.im});
  return {asinh(a.re * b.re + a.im * b.im), 2 * atan2(a.im, b.re)};
}

__device__ inline Complex128 atanh(Complex128 z) {
  const double x = fabs(z.re), y = z.im, distance = hypot(1 - x, y);
  if (distance > kHuge) return {reciprocal(z).re, atan2(y * 0, -1.0) / 2};
  const double size = distance < 1 / kHuge ? (log(2.0) - log(distance)) / 2 : log1p(4 * x / distance / distance) / 4;
  return {copysign(size, z.re), atan2(2 * y, (1 - x) * (1 + x) - y * y + 0.0) / 2};
}

__device__ inline Complex128 sin(Complex128 z) { return over_i(sinh(times_i(z))); }
__device__ inline Complex128 cos(Complex128 z) { return cosh(times_i(z)); }
__device__ inline Complex128 tan(Complex128 z) { return over_i(tanh(times_i(z))); }
__device__ inline Complex128 asinh(Complex128 z) { return times_i(asin(over_i(z))); }
__device__ inline Complex128 atan(Complex128 z) { return over_i(atanh(times_i(z))); }
