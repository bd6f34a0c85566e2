// out = alpha * S @ dense + beta * out, by gathering rows of `dense` for the entries of plain CSR.
//
// Each row of S has a team of lanes: a power of two, set by the row's tier. kColumnLanes neighbouring
// lanes of a team share one row of `dense`, and such groups take turns over the entries. A team may be part
// of a warp (it meets by shuffles), several warps (it meets in shared memory) or several blocks (each leaves
// partial sums, which `finish` adds). All meet in a fixed order, so results repeat bit for bit.
// blockIdx.y and z pick a slab of columns, so that the slab of `dense` in use stays in cache.
#pragma once
#include "sparse/formats/row_order.cuh"

constexpr int kWarpShift = 5, kBlockShift = 8;
static_assert(1 << kWarpShift == kWarp && 1 << kBlockShift == kBlock, "shifts must match the sizes");

template <class Value_,    // of S
          class Operand_,  // of `dense`
          class Result_,   // of the product
          class Sum_,      // what is added in
          class Out_,      // of `out`
          class Blend_,    // what beta is applied in
          class Index_, class Offset_,
          class Extent_>  // holds the row stride of `dense`, and twice its width
struct GatherTypes {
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

template <int kColumnLanes_,  // lanes that share one row of `dense`
          int kVector_,       // columns in one load
          int kLoads_,        // loads that a lane makes for one entry
          int kDepth_,        // entries whose loads are in flight before the first multiply
          bool kListed_,      // whether rows come from the list, or in their own order as one tier
          int kResidentBlocks_>  // on a multiprocessor, which limits the registers
struct GatherShape {
  static constexpr int kColumnLanes = kColumnLanes_, kVector = kVector_, kLoads = kLoads_, kDepth = kDepth_;
  static constexpr bool kListed = kListed_;
  static constexpr int kResidentBlocks = kResidentBlocks_;
  static constexpr bool kFetchesAhead = kColumnLanes == 1;  // only then is the wait for entries a large share
  static constexpr int kLoadColumns = kColumnLanes * kVector;
  static constexpr int kHeld = kDepth > kColumnLanes ? kDepth / kColumnLanes : 1;  // entries a lane fetches
  static constexpr int kSteps = kHeld * kColumnLanes;  // entries that a group fetches at once
  static_assert(kWarp % kColumnLanes == 0, "a group must not straddle warps");
  static_assert(kSteps % kDepth == 0, "fetched entries must divide into batches");
};

// Rows whose teams have one size. Tiers are listed from the largest teams to the smallest.
struct Tier {
  unsigned first_block, team_shift;
  int64 first_row;  // in the list of rows
};

struct GatherArguments {
  const void* values;
  const char* dense;
  char* out;
  void* partials;  // one row for each block of a team that has several
  Scalar alpha, beta;
  int scales, reads_out;  // whether alpha is not 1, and beta not 0

  const void* indices;
  const void* indptr;
  const void* list;
  int64 width, dense_row_stride, out_row_stride, out_column_stride;  // strides in bytes
  int out_is_packed, last_tier;                                      // packed: a load's columns move as one
  Tier tiers[kOctaves];  // the one after the last holds the count of rows
};

template <class Types, class Shape>
struct Sums {
  Pack<typename Types::Sum, Shape::kVector> load[Shape::kLoads];

  template <class Other>
  __device__ void add(Other other) {
#pragma unroll
    for (int j = 0; j < Shape::kLoads; ++j) {
#pragma unroll
      for (int v = 0; v < Shape::kVector; ++v) load[j].at[v] = load[j].at[v] + other(j, v);
    }
  }
};

template <class Types, class Shape>
__device__ typename Types::Extent first_column() {
  using Extent = typename Types::Extent;
  const Extent slab = Extent(blockIdx.z) * gridDim.y + blockIdx.y;
  return slab * Shape::kLoads * Shape::kLoadColumns + threadIdx.x % Shape::kColumnLanes * Shape::kVector;
}

// Keeps an address in registers. Otherwise the compiler rebuilds it for each load of the innermost loop.
template <class T>
__device__ T* settled(T* address) {
  asm("" : "+l"(address));
  return address;
}

// A 32-bit stride is never negative, and the unsigned product takes half the instructions.
template <class Index, class Extent>
__device__ int64 row_offset(Index row, Extent stride) {
  if constexpr (sizeof(Index) == 4 && sizeof(Extent) == 4) {
    return uint64(unsigned(row)) * unsigned(stride);
  } else {
    return int64(row) * stride;
  }
}

template <class Offset, bool kListed>
__device__ ListedRow<Offset> row_at(const GatherArguments& a, Offset at) {
  if (kListed) return static_cast<const ListedRow<Offset>*>(a.list)[at];
  const Offset* indptr = static_cast<const Offset*>(a.indptr) + at;
  return {at, indptr[0], indptr[1] - indptr[0]};
}

// The entries that a lane fetches for its group. A column of -1 marks the end of the run.
template <class Types, class Shape>
struct Fetched {
  typename Types::Index column[Shape::kHeld];
  typename Types::Value value[Shape::kHeld];

  __device__ Fetched(const typename Types::Index* indices, const typename Types::Value* values, int first,
                     unsigned stride, int length) {
#pragma unroll
    for (int i = 0; i < Shape::kHeld; ++i) {
      const int at = first + i * stride;
      column[i] = -1, value[i] = {};
      if (at < length) {
        column[i] = read_only(indices + at);
        value[i] = read_only(values + at);
      }
    }
  }
};

// Adds kDepth of the group's fetched entries, from `first` on. Returns false once the whole warp has none.
template <class Types, class Shape>
__device__ bool add_batch(Sums<Types, Shape>& sums, const Fetched<Types, Shape>& fetched, int first,
                          const char* dense, typename Types::Extent row_stride,
                          typename Types::Extent columns_left) {
  using Load = Pack<typename Types::Operand, Shape::kVector>;
  constexpr int kLanes = Shape::kColumnLanes;
  Load loaded[Shape::kDepth][Shape::kLoads] = {};
#pragma unroll
  for (int i = 0; i < Shape::kDepth; ++i) {
    const auto column = from_lane<kLanes>(fetched.column[i / kLanes], first + i);
    if (i == 0 && Shape::kSteps > Shape::kDepth && !__any_sync(kAllLanes, column >= 0)) return false;
    const Load* row = reinterpret_cast<const Load*>(dense + row_offset(column, row_stride));
#pragma unroll
    for (int j = 0; j < Shape::kLoads; ++j) {
      if (column >= 0 && j * Shape::kLoadColumns < columns_left) loaded[i][j] = read_only(row + j * kLanes);
    }
  }
#pragma unroll
  for (int i = 0; i < Shape::kDepth; ++i) {
    const auto value = from_lane<kLanes>(Types::term(fetched.value[i / kLanes]), first + i);
    sums.add([&](int j, int v) { return value * Types::term(loaded[i][j].at[v]); });
  }
  return true;
}

// Sums a run of entries with the `lanes` lanes of this warp that share it.
template <class Types, class Shape>
__device__ Sums<Types, Shape> sum_run(const GatherArguments& a, typename Types::Offset begin, int length,
                                      unsigned lanes) {
  using Extent = typename Types::Extent;
  constexpr int kLanes = Shape::kColumnLanes;
  const auto* indices = settled(static_cast<const typename Types::Index*>(a.indices) + begin);
  const auto* values = settled(static_cast<const typename Types::Value*>(a.values) + begin);
  const Extent column = first_column<Types, Shape>(), columns_left = Extent(a.width) - column;
  const char* dense = settled(a.dense + column * sizeof(typename Types::Operand));

  // Together the lanes fetch consecutive entries, dealt out to the groups in turn.
  const unsigned lane = threadIdx.x & (lanes - 1);
  const int own = lane % kLanes * (lanes / kLanes) + lane / kLanes;
  Sums<Types, Shape> sums = {};
  Fetched<Types, Shape> next(indices, values, own, lanes, length);
  for (int at = 0; __any_sync(kAllLanes, at < length);) {
    const Fetched<Types, Shape> fetched = next;
    at += Shape::kHeld * lanes;
    if (Shape::kFetchesAhead) next = {indices, values, at + own, lanes, length};
#pragma unroll 1
    for (int first = 0; first < Shape::kSteps; first += Shape::kDepth) {
      if (!add_batch(sums, fetched, first, dense, a.dense_row_stride, columns_left)) break;
    }
    if (!Shape::kFetchesAhead) next = {indices, values, at + own, lanes, length};
  }
  return sums;
}

// Adds up a team's sums inside this block. Returns whether this lane holds the total.
template <class Types, class Shape>
__device__ bool meet(Sums<Types, Shape>& sums, int team_shift) {
  constexpr int kLanes = Shape::kColumnLanes;
  const unsigned lanes = 1 << min(team_shift, kBlockShift);
#pragma unroll
  for (unsigned distance = kLanes; distance < kWarp && distance < lanes; distance *= 2) {
    sums.add([&](int j, int v) { return from_partner(sums.load[j].at[v], distance); });
  }
  const bool leads = (threadIdx.x & (lanes - 1)) < kLanes;
  if (lanes > kWarp) {
    extern __shared__ uint4 shared[];
    auto* own = reinterpret_cast<Sums<Types, Shape>*>(shared) + threadIdx.x / kWarp * kLanes + threadIdx.x % kWarp;
    if (threadIdx.x % kWarp < kLanes) *own = sums;
    __syncthreads();
#pragma unroll 1
    for (int warp = 1; leads && warp < lanes / kWarp; ++warp) {
      const Sums<Types, Shape> other = own[warp * kLanes];
      sums.add([&](int j, int v) { return other.load[j].at[v]; });
    }
  }
  return leads;
}

// Integers wrap in the product's type. A 16-bit float is rounded once, on its way out.
template <class Result, class Sum>
__device__ auto as_result(Sum sum) {
  if constexpr (kIs16BitFloat<Result>) {
    return sum;
  } else {
    return convert<Result>(sum);
  }
}

template <class Types, class Shape>
__device__ void store(const GatherArguments& a, const Sums<Types, Shape>& sums, int64 row) {
  using Sum = typename Types::Sum;
  using Out = typename Types::Out;
  using Results = Pack<Out, Shape::kVector>;
#pragma unroll
  for (int j = 0; j < Shape::kLoads; ++j) {
    const auto column = first_column<Types, Shape>() + j * Shape::kLoadColumns;
    if (column >= typename Types::Extent(a.width)) return;
    char* out = a.out + row * a.out_row_stride + column * a.out_column_stride;
    const auto element = [&](int v) { return reinterpret_cast<Out*>(out + v * a.out_column_stride); };
    Results results;
#pragma unroll
    for (int v = 0; v < Shape::kVector; ++v) {
      results.at[v] = convert<Out>(as_result<typename Types::Result>(sums.load[j].at[v]));
    }
    if (a.scales || a.reads_out) {
#pragma unroll
      for (int v = 0; v < Shape::kVector; ++v) {
        const Sum sum = sums.load[j].at[v];  // a complex 1 would turn an infinity into NaN
        const auto value = as_result<typename Types::Result>(a.scales ? Sum(a.alpha.as<Sum>() * sum) : sum);
        results.at[v] = a.reads_out ? blend<typename Types::Blend>(value, a.beta, *element(v)) : convert<Out>(value);
      }
    }
    if (Shape::kVector == 1 || a.out_is_packed) {
      *reinterpret_cast<Results*>(out) = results;
    } else {
#pragma unroll
      for (int v = 0; v < Shape::kVector; ++v) *element(v) = results.at[v];
    }
  }
}

// Where this lane's load `j` goes among the partial sums of `block`, or null beyond the last column.
template <class Types, class Shape>
__device__ auto* partial(const GatherArguments& a, int64 block, int j) {
  const int64 column = first_column<Types, Shape>() + j * Shape::kLoadColumns;
  auto* sum = static_cast<typename Types::Sum*>(a.partials) + block * a.width + column;
  return column < a.width ? reinterpret_cast<Pack<typename Types::Sum, Shape::kVector>*>(sum) : nullptr;
}

template <class Types, class Shape>
__global__ void __launch_bounds__(kBlock, Shape::kResidentBlocks) gather(const __grid_constant__ GatherArguments a) {
  using Offset = typename Types::Offset;
  int tier = Shape::kListed ? a.last_tier : 0;
  while (Shape::kListed && blockIdx.x < a.tiers[tier].first_block) --tier;
  const int team_shift = a.tiers[tier].team_shift;
  const uint64 thread = uint64(blockIdx.x - a.tiers[tier].first_block) << kBlockShift | threadIdx.x;
  const int64 place = a.tiers[tier].first_row + (thread >> team_shift);
  const bool has_row = place < a.tiers[tier + 1].first_row;
  ListedRow<Offset> run = {};
  if (has_row) run = row_at<Offset, Shape::kListed>(a, place);

  if (team_shift > kWarpShift) {  // each warp takes an equal stretch of the row
    const unsigned warps = 1 << (team_shift - kWarpShift), warp = thread >> kWarpShift & (warps - 1);
    const Offset share = run.length >> (team_shift - kWarpShift);
    const unsigned extra = run.length & (warps - 1);
    run.begin += share * warp + min(warp, extra);
    run.length = share + (warp < extra);
  }
  auto sums = sum_run<Types, Shape>(a, run.begin, run.length, 1 << min(team_shift, kWarpShift));
  if (!meet(sums, team_shift) || !has_row) return;
  if (team_shift <= kBlockShift) return store(a, sums, run.row);
#pragma unroll
  for (int j = 0; j < Shape::kLoads; ++j) {
    if (auto* target = partial<Types, Shape>(a, blockIdx.x, j)) *target = sums.load[j];
  }
}

// A block owns one row whose team had several blocks. Such rows lead the list.
template <class Types, class Shape>
__global__ void __launch_bounds__(kBlock) finish(const __grid_constant__ GatherArguments a) {
  int tier = 0;
  while (blockIdx.x >= a.tiers[tier + 1].first_row) ++tier;
  const int64 blocks = int64(1) << (a.tiers[tier].team_shift - kBlockShift);
  const int64 first = a.tiers[tier].first_block + (blockIdx.x - a.tiers[tier].first_row) * blocks;
  const int64 row = row_at<typename Types::Offset, Shape::kListed>(a, blockIdx.x).row;

  Sums<Types, Shape> sums = {};
#pragma unroll 4
  for (int64 block = threadIdx.x / Shape::kColumnLanes; block < blocks; block += kBlock / Shape::kColumnLanes) {
    Sums<Types, Shape> other = {};
#pragma unroll
    for (int j = 0; j < Shape::kLoads; ++j) {
      if (const auto* source = partial<Types, Shape>(a, first + block, j)) other.load[j] = *source;
    }
    sums.add([&](int j, int v) { return other.load[j].at[v]; });
  }
  if (meet(sums, kBlockShift)) store(a, sums, row);
}
