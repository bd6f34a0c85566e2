// One iteration of conjugate gradients, for each column of some C-order arrays, in two kernels.
//
// The usual form waits for two sums, since beta needs the next residual's r·z. Here that is predicted from sums over the
// present vectors, and each iteration measures it anew, so its error does not build up.
//
// A block owns up to a warp's width of columns, and takes turns over the rows with the other blocks of those columns.
#pragma once
#include "linalg/systems/slices.cuh"

constexpr int kBlocksEach = 4;  // on a multiprocessor

// These two are mirrored in iteration.py.
enum Status { kBrokenDown = -1, kRunning, kEnded };

struct Progress {
  double status, iterations;
  double goal;       // of the residual's squared norm
  double rho;        // r·z
  double curvature;  // p·q
  double alpha, beta;
  double unit;  // the last alpha, by which q·u is kept in range

  // A definite matrix, of either sign, keeps the sign of each product.
  __device__ bool is_sound(double product, double last) {
    if (isinf(product) || !(last > 0 ? product > 0 : last < 0 ? product < 0 : fabs(product) > 0)) status = kBrokenDown;
    return status == kRunning;
  }
};

template <class T, class Real>
struct Vectors {
  T *x, *r, *p, *q;    // q is A·p
  T *z, *u;            // M·r and M·q; with none, they are r and q times `scales`
  const Real* scales;  // of each row; with none, they are 1
  Progress* progress;  // of each column
  int64 rows, columns;
  int lanes;  // the columns of a block

  __device__ int64 column() const { return int64(blockIdx.x) * lanes + threadIdx.x % lanes; }
  __device__ int64 first_row() const { return int64(blockIdx.y) * (kBlock / lanes) + threadIdx.x / lanes; }
  __device__ int64 row_stride() const { return int64(gridDim.y) * (kBlock / lanes); }
  __device__ T scale(int64 row) const { return convert<T>(scales ? read_only(scales + row) : 1); }

  __device__ Progress own() const {
    wait_for_last_kernel();
    let_next_kernel_start();
    return column() < columns ? progress[column()] : Progress{kEnded};
  }
};

template <class Real, class T, class Value, class Distance, class Offset>
struct MeasureArguments {
  Vectors<T, Real> vectors;
  Slices<T, Value, Distance, Offset> matrix;  // if this kernel is to make q, of which there is then one column
  double* partials;    // the sums of each block and column
  unsigned* arrivals;  // for each group of columns, zero between launches
  int64 most_iterations;
};

enum Dot { kPQ, kRZ, kZQ, kQU, kRR, kDots };

template <class T>
__device__ double real_product(T a, T b, double unit = 1) {
  if constexpr (kIsComplex<T>) {
    return real_product(a.re, b.re, unit) + real_product(a.im, b.im, unit);
  } else {
    return (unit * a) * (unit * b);
  }
}

// The first `lanes` threads get the sums over those of their column.
__device__ inline void add_up_block(double (&sums)[kDots], int lanes) {
  __shared__ double of_warps[kDots][kBlock];
  for (int distance = lanes; distance < kWarp; distance *= 2) {
#pragma unroll
    for (double& sum : sums) sum += from_partner(sum, distance);
  }
#pragma unroll
  for (int n = 0; n < kDots; ++n) of_warps[n][threadIdx.x] = sums[n];
  __syncthreads();
  if (threadIdx.x >= lanes) return;
#pragma unroll
  for (int warp = 1; warp < kBlock / kWarp; ++warp) {
#pragma unroll
    for (int n = 0; n < kDots; ++n) sums[n] += of_warps[n][warp * kWarp + threadIdx.x];
  }
}

__device__ inline Progress concluded(Progress own, const double (&sums)[kDots], int64 most_iterations) {
  if (sums[kRR] <= own.goal || own.iterations >= most_iterations) {
    own.status = kEnded;
  } else if (own.is_sound(sums[kRZ], own.rho) && own.is_sound(sums[kPQ], own.curvature)) {
    own.rho = sums[kRZ], own.curvature = sums[kPQ], own.alpha = own.rho / own.curvature, ++own.iterations;
    const double change = own.alpha / own.unit, next = own.rho - 2 * own.alpha * sums[kZQ] + change * change * sums[kQU];
    const bool is_in_range = 1e-290 < fabs(sums[kQU]) && fabs(sums[kQU]) < 1e290;
    own.beta = is_in_range && next / own.rho > 0 ? next / own.rho : 0, own.unit = own.alpha;
  }
  return own;
}

// The last block to end adds up the sums of all in a fixed order, and makes the scalars.
template <class Real, class T, class Value, class Distance, class Offset, bool kMultiplies>
__global__ void __launch_bounds__(kBlock, kMultiplies ? kBlocksEach : 1)
    measure_step(const __grid_constant__ MeasureArguments<Real, T, Value, Distance, Offset> a) {
  constexpr int kInFlight = kMultiplies ? 1 : 4;
  const Vectors<T, Real>& v = a.vectors;
  const Progress own = v.own();
  const int64 column = v.column(), stride = v.row_stride();
  double sums[kDots] = {};
  const int64 end = v.rows + (kMultiplies ? -v.rows & (kWarp - 1) : 0);  // a slice takes a whole warp
  for (int64 first = v.first_row(); own.status == kRunning && first < end; first += kInFlight * stride) {
    T p[kInFlight] = {}, q[kInFlight] = {}, r[kInFlight] = {}, z[kInFlight] = {}, u[kInFlight] = {};
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      const int64 row = first + n * stride, at = row * v.columns + column;
      if constexpr (kMultiplies) q[n] = a.matrix.times(v.p, row);
      if (row >= v.rows) continue;
      p[n] = v.p[at], r[n] = v.r[at], z[n] = v.z ? v.z[at] : v.scale(row), u[n] = v.z ? v.u[at] : T{};
      q[n] = kMultiplies ? v.q[at] = q[n] : v.q[at];
    }
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      if (!v.z) u[n] = z[n] * q[n], z[n] = z[n] * r[n];
      sums[kPQ] += real_product(p[n], q[n]), sums[kRZ] += real_product(r[n], z[n]), sums[kZQ] += real_product(z[n], q[n]);
      sums[kQU] += real_product(q[n], u[n], own.unit), sums[kRR] += real_product(r[n], r[n]);
    }
  }

  const int64 pitch = v.columns * gridDim.y;  // between two of the sums
  const bool is_running = own.status == kRunning, speaks = is_running && threadIdx.x < v.lanes;
  add_up_block(sums, v.lanes);
  if (speaks) {
#pragma unroll
    for (int n = 0; n < kDots; ++n) a.partials[n * pitch + blockIdx.y * v.columns + column] = sums[n];
    __threadfence();
  }
  __syncwarp();
  if (!__syncthreads_or(threadIdx.x == 0 && atomicAdd(a.arrivals + blockIdx.x, 1u) == gridDim.y - 1)) return;
  __threadfence();
  double totals[kDots] = {};
#pragma unroll 2
  for (int part = threadIdx.x / v.lanes; is_running && part < gridDim.y; part += kBlock / v.lanes) {
#pragma unroll
    for (int n = 0; n < kDots; ++n) totals[n] += __ldcg(a.partials + n * pitch + part * v.columns + column);
  }
  add_up_block(totals, v.lanes);
  if (speaks) v.progress[column] = concluded(v.progress[column], totals, a.most_iterations);
  if (threadIdx.x == 0) a.arrivals[blockIdx.x] = 0;
}

template <class T, class Real>
struct StepArguments {
  Vectors<T, Real> vectors;
};

template <class T, class Real>
__global__ void __launch_bounds__(kBlock) take_step(const __grid_constant__ StepArguments<T, Real> a) {
  constexpr int kInFlight = 2;
  const Vectors<T, Real>& v = a.vectors;
  const Progress own = v.own();
  const T alpha = convert<T>(own.alpha), beta = convert<T>(own.beta);
  const int64 column = v.column(), stride = v.row_stride();
  for (int64 first = v.first_row(); own.status == kRunning && first < v.rows; first += kInFlight * stride) {
    T x[kInFlight], p[kInFlight], r[kInFlight], z[kInFlight];
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      const int64 row = first + n * stride < v.rows ? first + n * stride : first, at = row * v.columns + column;
      p[n] = v.p[at], x[n] = v.x[at] + alpha * p[n], r[n] = v.r[at] + -alpha * v.q[at];
      z[n] = v.z ? v.z[at] + -alpha * v.u[at] : v.scale(row) * r[n];
    }
#pragma unroll
    for (int n = 0; n < kInFlight && first + n * stride < v.rows; ++n) {
      const int64 at = (first + n * stride) * v.columns + column;
      v.x[at] = x[n], v.r[at] = r[n], v.p[at] = z[n] + beta * p[n];
      if (v.z) v.z[at] = z[n];
    }
  }
}
