// The words of CUDA that the kernels use, for a host compiler. No standard header is included, so compiling is quick.
#pragma once
#include "scheduler.h"

#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __noinline__
#define __shared__ static  // blocks run one at a time
#define memcpy __builtin_memcpy
#define OFFSET_OF __builtin_offsetof

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

#define ONE_ARGUMENT(name)                                   \
  inline float name(float x) { return __builtin_##name##f(x); } \
  inline double name(double x) { return __builtin_##name(x); }
#define TWO_ARGUMENTS(name)                                              \
  inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
  inline double name(double x, double y) { return __builtin_##name(x, y); }
ONE_ARGUMENT(acos) ONE_ARGUMENT(acosh) ONE_ARGUMENT(asin) ONE_ARGUMENT(asinh) ONE_ARGUMENT(atan) ONE_ARGUMENT(atanh)
ONE_ARGUMENT(ceil) ONE_ARGUMENT(cos) ONE_ARGUMENT(cosh) ONE_ARGUMENT(exp) ONE_ARGUMENT(fabs) ONE_ARGUMENT(floor)
ONE_ARGUMENT(log) ONE_ARGUMENT(log1p) ONE_ARGUMENT(sin) ONE_ARGUMENT(sinh) ONE_ARGUMENT(sqrt) ONE_ARGUMENT(tan)
ONE_ARGUMENT(tanh) ONE_ARGUMENT(expm1) ONE_ARGUMENT(rint) ONE_ARGUMENT(trunc)
TWO_ARGUMENTS(atan2) TWO_ARGUMENTS(copysign) TWO_ARGUMENTS(fmax) TWO_ARGUMENTS(fmin) TWO_ARGUMENTS(hypot)
TWO_ARGUMENTS(pow)
#define ldexp __builtin_ldexp
#define __expf exp
#define rsqrt(x) (1 / sqrt(x))
#define fabsf __builtin_fabsf
#define fminf __builtin_fminf
#define fma __builtin_fma
#define isfinite __builtin_isfinite
#define isinf __builtin_isinf

template <class A, class B>
auto min(A a, B b) -> decltype(a + b) { return a < b ? a : b; }
template <class A, class B>
auto max(A a, B b) -> decltype(a + b) { return a > b ? a : b; }

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
inline float __fmul_rn(float x, float y) { return x * y; }
inline double __dmul_rn(double x, double y) { return x * y; }
inline int __float2int_rn(float x) { return __builtin_rintf(x); }
inline int __popcll(unsigned long long x) { return x ? 1 + __popcll(x & (x - 1)) : 0; }
inline int __popc(unsigned x) { return __popcll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return __uint128_t(a) * b >> 64; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) { return (1ull * high << 32 | low) >> by % 32; }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choices) {
  unsigned result = 0;
  for (int at = 0; at < 4; ++at) result |= ((1ull * high << 32 | low) >> 8 * (choices >> 4 * at & 7) & 0xff) << 8 * at;
  return result;
}

template <class T> T __ldg(const T* address) { return *address; }
template <class T> T __ldcg(const T* address) { return *address; }
template <class T> T __ldcs(const T* address) { return *address; }

// Only one thread runs at a time.
template <class T>
T exchanged(T* address, T value) {
  const T old = *address;
  *address = value;
  return old;
}
template <class T, class U> T atomicAdd(T* address, U value) { return exchanged<T>(address, *address + value); }
template <class T, class U> T atomicExch(T* address, U value) { return exchanged<T>(address, value); }
template <class T, class U> T atomicOr(T* address, U value) { return exchanged<T>(address, *address | value); }
template <class T, class U> T atomicMax(T* address, U value) { return exchanged<T>(address, max(*address, value)); }

// Time leaps, so that no wait lasts.
inline long long clock64() {
  static unsigned long long now = 1;
  return now += 1ull << 40;
}

inline void __syncthreads() { wait_for_block(0); }
inline int __syncthreads_or(int predicate) { return wait_for_block(predicate); }
inline void __threadfence() {}
inline void __syncwarp() { wait_for_warp(0); }

// The kernels always name the whole warp, so the masks are not read.
inline unsigned __shfl_sync(unsigned, unsigned value, int source, int width) {
  const int lane = threadIdx.x % 32;
  return wait_for_warp(value)->values[lane / width * width + (source & (width - 1))];
}

inline unsigned __shfl_xor_sync(unsigned, unsigned value, int distance) {
  const int lane = threadIdx.x % 32;
  return wait_for_warp(value)->values[lane ^ distance];
}

inline unsigned __shfl_down_sync(unsigned, unsigned value, int distance) {
  const int lane = threadIdx.x % 32;
  return wait_for_warp(value)->values[lane + distance < 32 ? lane + distance : lane];
}

inline unsigned lanes_with(const Exchange* exchange, unsigned long long value) {
  unsigned lanes = 0;
  for (int lane = 0; lane < 32; ++lane) lanes |= unsigned(exchange->values[lane] == value) << lane;
  return lanes & exchange->present;
}

inline unsigned __match_any_sync(unsigned, unsigned long long value) { return lanes_with(wait_for_warp(value), value); }
inline unsigned __ballot_sync(unsigned, int predicate) { return wait_for_warp(predicate != 0)->ballot; }
inline int __any_sync(unsigned lanes, int predicate) { return __ballot_sync(lanes, predicate) != 0; }

// The linker's bounds of the library's zero-filled data, which is just the variables that are __shared__.
extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];
__attribute__((used, retain)) static char never_empty;  // with no such data, LLVM's linker puts the start at 0

template <auto kKernel, class Arguments>
constexpr Kernel described() {
  static_assert(sizeof(Arguments) <= 4096, "older GPUs take no more");
  return {[](const void* given) { kKernel(*static_cast<const Arguments*>(given)); }, __bss_start, _end, sizeof(Arguments)};
}
