// The vector work of one iteration of conjugate gradients, for each column of some C-order arrays.
//
// A block owns up to a warp's width of columns, and takes turns over the rows with the others of those columns. The
// last of them to end adds up their sums in a fixed order, and makes the scalars that the next kernel needs.
#pragma once
#include "runtime/jit/numbers.cuh"

// These three are mirrored in iteration.py.
enum Stage { kCurvature, kResidual, kPreconditioned, kDirection };
enum Status { kBrokenDown = -1, kRunning, kEnded };

struct Progress {
  double status, iterations;
  double goal;       // of the residual's squared norm
  double rho;        // r·z
  double curvature;  // p·q
  double alpha, beta;

  // A definite matrix, of either sign, keeps the sign of each product.
  __device__ bool is_sound(double product, double last) {
    if (isinf(product) || !(last > 0 ? product > 0 : last < 0 ? product < 0 : fabs(product) > 0)) status = kBrokenDown;
    return status == kRunning;
  }
};

template <class T, class Real>
struct IterationArguments {
  T *x, *r, *p;
  const T *q, *z;        // A·p and M·r; with no z, it is r times `scales`
  const Real* scales;    // of each row; with none, they are 1
  Progress* progress;    // of each column
  double* partials;      // two for each column and part
  unsigned* arrivals;    // for each group of columns, zero between launches
  int64 rows, columns, most_iterations;
  int lanes;  // the columns of a group
};

template <class T>
__device__ double real_product(T a, T b) {
  if constexpr (kIsComplex<T>) {
    return double(a.re) * b.re + double(a.im) * b.im;
  } else {
    return double(a) * b;
  }
}

// The first `lanes` threads get the sums over those of their column.
__device__ inline void add_up_block(double (&sums)[2], int lanes) {
  __shared__ double of_warps[2][kBlock];
  for (int n = 0; n < 2; ++n) {
    for (int distance = lanes; distance < kWarp; distance *= 2) sums[n] += from_partner(sums[n], distance);
    of_warps[n][threadIdx.x] = sums[n];
  }
  __syncthreads();
  for (int n = 0; n < 2 && threadIdx.x < lanes; ++n) {
    for (int other = threadIdx.x + kWarp; other < kBlock; other += kWarp) sums[n] += of_warps[n][other];
  }
}

template <int kStage, class Arguments>
__device__ void conclude(const Arguments& a, Progress& own, double product, double squares) {
  if (kStage == kCurvature) own.alpha = 0;
  if (own.status != kRunning) return;
  if (kStage == kCurvature) {
    if (own.is_sound(product, own.curvature)) own.curvature = product, own.alpha = own.rho / product, ++own.iterations;
  } else if (kStage == kResidual && (squares <= own.goal || own.iterations >= a.most_iterations)) {
    own.status = kEnded;
  } else if ((kStage == kPreconditioned || !a.z) && own.is_sound(product, own.rho)) {
    own.beta = own.rho ? product / own.rho : 0, own.rho = product;
  }
}

template <int kStage, class T, class Real>
__global__ void __launch_bounds__(kBlock) iterate(const __grid_constant__ IterationArguments<T, Real> a) {
  constexpr int kInFlight = 4;
  const int64 column = int64(blockIdx.x) * a.lanes + threadIdx.x % a.lanes;
  const int members = kBlock / a.lanes, member = threadIdx.x / a.lanes;
  wait_for_last_kernel();
  let_next_kernel_start();
  const Progress own = column < a.columns ? a.progress[column] : Progress{kEnded};
  const bool has_work = own.status == kRunning || (kStage == kDirection && own.alpha);
  const T alpha = convert<T>(own.alpha), beta = convert<T>(own.beta);
  const T* const z = a.z ? a.z : a.r;
  const T* const inputs[][2] = {{a.p, a.q}, {a.r, a.q}, {a.r, z}, {a.p, z}};

  double sums[2] = {};
  const int64 step = int64(gridDim.y) * members;
  for (int64 first = blockIdx.y * members + member; has_work && first < a.rows; first += kInFlight * step) {
    T us[kInFlight], vs[kInFlight], xs[kInFlight];
    Real scales[kInFlight];
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      const int64 row = first + n * step < a.rows ? first + n * step : first, at = row * a.columns + column;
      us[n] = inputs[kStage][0][at], vs[n] = inputs[kStage][1][at];
      scales[n] = kStage != kCurvature && a.scales ? read_only(a.scales + row) : 1;
      if (kStage == kDirection) xs[n] = a.x[at];
    }
#pragma unroll
    for (int n = 0; n < kInFlight && first + n * step < a.rows; ++n) {
      const int64 at = (first + n * step) * a.columns + column;
      if constexpr (kStage == kDirection) {
        a.x[at] = xs[n] + alpha * us[n], a.p[at] = convert<T>(scales[n]) * vs[n] + beta * us[n];
      } else if constexpr (kStage == kResidual) {
        const T r = a.r[at] = us[n] + -alpha * vs[n];
        sums[0] += scales[n] * real_product(r, r), sums[1] += real_product(r, r);
      } else {
        sums[0] += real_product(us[n], vs[n]);
      }
    }
  }
  if constexpr (kStage != kDirection) {
    double* const partials = a.partials + 2 * column;
    const bool speaks = member == 0 && column < a.columns;
    add_up_block(sums, a.lanes);
    if (speaks) partials[2 * blockIdx.y * a.columns] = sums[0], partials[2 * blockIdx.y * a.columns + 1] = sums[1];
    __threadfence();
    __syncthreads();
    if (!__syncthreads_or(threadIdx.x == 0 && atomicAdd(a.arrivals + blockIdx.x, 1u) == gridDim.y - 1)) return;
    __threadfence();
    sums[0] = sums[1] = 0;
    for (int part = member; column < a.columns && part < gridDim.y; part += members) {
      sums[0] += __ldcg(partials + 2 * part * a.columns), sums[1] += __ldcg(partials + 2 * part * a.columns + 1);
    }
    add_up_block(sums, a.lanes);
    if (speaks) conclude<kStage>(a, a.progress[column], sums[0], sums[1]);
    if (threadIdx.x == 0) a.arrivals[blockIdx.x] = 0;
  }
}
