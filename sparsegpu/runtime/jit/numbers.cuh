// Element types, conversions and moves between lanes. No CUDA header is needed, so compiling is quick.
#pragma once
#include "runtime/jit/intrinsics.cuh"

constexpr int kWarp = 32;
constexpr int kBlock = 256;  // threads in a block, unless a kernel says otherwise; BLOCK in kernels.py
constexpr unsigned kAllLanes = 0xffffffffu;

using int64 = long long;
using uint64 = unsigned long long;

struct Half {
  unsigned short bits;
};
struct BFloat16 {
  unsigned short bits;
};

// e5m2 has infinities, as the wider floats do. e4m3fn has none, and only its highest number is a NaN.
template <int kMantissaBits>
struct Float8 {
  unsigned char bits;

  __device__ float widened() const {
    // As the top of a float16, which then has the wrong exponent bias for e4m3fn.
    const unsigned short half = (bits & 0x80) << 8 | (bits & 0x7f) << (10 - kMantissaBits);
    const float wide = half_to_float(half);
    return kMantissaBits == 2 ? wide : (bits & 0x7f) == 0x7f ? __uint_as_float(0x7fc00000u) : wide * 256;
  }

  // Rounds to nearest even, and saturates.
  __device__ static Float8 nearest(float x) {
    constexpr int kBias = kMantissaBits == 2 ? 15 : 7, kDropped = 23 - kMantissaBits;
    const float size = fminf(fabsf(x), kMantissaBits == 2 ? 57344 : 448);
    const unsigned wide = __float_as_uint(size) - ((127 - kBias) << 23);
    const unsigned normal = (wide + (1 << (kDropped - 1)) - 1 + (wide >> kDropped & 1)) >> kDropped;
    const unsigned denormal = __float2int_rn(size * (1 << (kBias - 1 + kMantissaBits)));
    const unsigned bits = x != x ? 0x7f : size < 1.0f / (1 << (kBias - 1)) ? denormal : normal;
    return {static_cast<unsigned char>(bits | (__float_as_uint(x) >> 24 & 0x80))};
  }
};

template <class Real>
struct alignas(2 * sizeof(Real)) Complex {
  Real re, im;

  __device__ Complex operator-() const { return {-re, -im}; }
  __device__ Complex operator+(Complex b) const { return {re + b.re, im + b.im}; }
  __device__ Complex operator*(Complex b) const { return {re * b.re - im * b.im, re * b.im + im * b.re}; }
};

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <class T>
constexpr bool kIsComplex = kSame<T, Complex<float>> || kSame<T, Complex<double>>;
template <class T>
constexpr bool kIs16BitFloat = kSame<T, Half> || kSame<T, BFloat16>;
template <class T>
constexpr bool kIsFloat8 = kSame<T, Float8<2>> || kSame<T, Float8<3>>;

// What the stages of a long sum are added in, so that its error does not grow with their count.
template <class T> struct Widest { using Type = T; };
template <> struct Widest<float> { using Type = double; };
template <> struct Widest<Complex<float>> { using Type = Complex<double>; };
template <class T>
using Precise = typename Widest<T>::Type;

// Consecutive elements that move in as few instructions as their size allows.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Pack {
  T at[kCount];
};

// A kernel argument with room for a number of any type.
struct Scalar {
  uint64 words[2];

  template <class T>
  __device__ T as() const {
    T value;
    memcpy(&value, words, sizeof(T));
    return value;
  }
};

template <class To, class From>
__device__ To convert(From x) {
  if constexpr (kSame<To, From>) {
    return x;
  } else if constexpr (kSame<From, Half>) {
    return convert<To>(half_to_float(x.bits));
  } else if constexpr (kSame<From, BFloat16>) {
    return convert<To>(__uint_as_float(unsigned(x.bits) << 16));
  } else if constexpr (kIsFloat8<From>) {
    return convert<To>(x.widened());
  } else if constexpr (kIsFloat8<To>) {
    return To::nearest(float(x));
  } else if constexpr (kIsComplex<From> && kSame<To, bool>) {
    return x.re != 0 || x.im != 0;
  } else if constexpr (kIsComplex<To>) {
    using Real = decltype(To::re);
    if constexpr (kIsComplex<From>) {
      return {Real(x.re), Real(x.im)};
    } else {
      return {Real(x), Real(0)};
    }
  } else if constexpr (kSame<To, Half> && kSame<From, double>) {
    return {nearest_half(x)};
  } else if constexpr (kSame<To, Half>) {
    return {nearest_half(float(x))};
  } else if constexpr (kSame<To, BFloat16>) {
    const float wide = x;
    const unsigned bits = __float_as_uint(wide);
    const unsigned to_nearest_even = 0x7fffu + (bits >> 16 & 1);
    return {static_cast<unsigned short>(wide != wide ? 0x7fffu : (bits + to_nearest_even) >> 16)};
  } else {
    return To(x);
  }
}

// value + beta * old, computed in Blend.
template <class Blend, class Out, class Value>
__device__ Out blend(Value value, Scalar beta, Out old) {
  return convert<Out>(Blend(convert<Blend>(value) + beta.as<Blend>() * convert<Blend>(old)));
}

template <int kBytes> struct Word;
template <> struct Word<1> { using Type = unsigned char; };
template <> struct Word<2> { using Type = unsigned short; };
template <> struct Word<4> { using Type = unsigned; };
template <> struct Word<8> { using Type = uint2; };
template <> struct Word<16> { using Type = uint4; };

// A Pack that stays in whole registers until an element is used. A Pack of narrow elements is taken apart as it
// is loaded, and if the load has a condition, put together and taken apart again.
template <class T, int kCount, bool = (sizeof(T) < 4 && sizeof(T) * kCount >= 4)>
struct Packed : Pack<T, kCount> {
  __device__ T operator[](int place) const { return this->at[place]; }
};

template <class T, int kCount>
struct Packed<T, kCount, true> {
  Pack<unsigned, sizeof(T) * kCount / 4> words;

  __device__ T operator[](int place) const {
    const typename Word<sizeof(T)>::Type bits = words.at[place * sizeof(T) / 4] >> place * sizeof(T) % 4 * 8;
    T element;
    memcpy(&element, &bits, sizeof(T));
    return element;
  }
};

// Reads, in one instruction, memory that this launch does not write.
template <class T>
__device__ T read_only(const T* address) {
  const auto bits = __ldg(reinterpret_cast<const typename Word<sizeof(T)>::Type*>(address));
  T value;
  memcpy(&value, &bits, sizeof(T));
  return value;
}

// `count` elements further. They are adjacent, or with kStrided `stride` bytes apart.
template <bool kStrided, class T>
__device__ const T* moved_along(const T* address, int count, int64 stride) {
  if constexpr (kStrided) return reinterpret_cast<const T*>(reinterpret_cast<const char*>(address) + count * stride);
  return address + count;
}

// Applies `move`, a shuffle of one 32-bit word, to each word of `value`.
template <class T, class Move>
__device__ T shuffle_words(T value, Move move) {
  unsigned words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (unsigned& word : words) word = move(word);
  memcpy(&value, words, sizeof(T));
  return value;
}

// The value held by lane `source` of this lane's group of kWidth.
template <int kWidth, class T>
__device__ T from_lane(T value, int source) {
  if constexpr (kWidth == 1) {
    return value;
  } else {
    return shuffle_words(value, [=](unsigned word) { return __shfl_sync(kAllLanes, word, source, kWidth); });
  }
}

template <class T>
__device__ T from_partner(T value, int distance) {
  return shuffle_words(value, [=](unsigned word) { return __shfl_xor_sync(kAllLanes, word, distance); });
}

// The sum of `value` over this lane and those below it.
template <class T>
__device__ T running_sum(T value) {
  const int lane = threadIdx.x % kWarp;
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const T below = from_lane<kWarp>(value, lane - distance);
    if (lane >= distance) value += below;
  }
  return value;
}

// The sum of `value` over the threads before this one, in a block of kBlock.
__device__ inline unsigned sum_before(unsigned value) {
  __shared__ unsigned totals[kBlock / kWarp];
  const unsigned in_warp = running_sum(value);
  if (threadIdx.x % kWarp == kWarp - 1) totals[threadIdx.x / kWarp] = in_warp;
  __syncthreads();
  unsigned sum = in_warp - value;
  for (int warp = 0; warp < threadIdx.x / kWarp; ++warp) sum += totals[warp];
  __syncthreads();
  return sum;
}

// For kernels whose threads take turns over a list.
__device__ inline int64 grid_thread() { return int64(blockIdx.x) * kBlock + threadIdx.x; }
__device__ inline int64 grid_stride() { return int64(gridDim.x) * kBlock; }
