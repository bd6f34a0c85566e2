// out = alpha * S @ dense + beta * out, by gathering rows of `dense` for the entries of plain CSR.
// `Types` is one of reductions.cuh, so the "sums" here may be maxima.
//
// Each row of S has a team of lanes: a power of two, set by the row's tier. kColumnLanes neighbouring
// lanes of a team share one row of `dense`, and such groups take turns over the entries. A team may be part
// of a warp (it meets by shuffles), several warps (it meets in shared memory) or several blocks (each leaves
// partial sums, which `add_partials` adds). All meet in a fixed order, so results repeat bit for bit.
// blockIdx.y and z pick a slab of columns, so that the slab of `dense` in use stays in cache.
#pragma once
#include "product/kernels/gather/results.cuh"

// The entries that a lane fetches for its group. A column of -1 marks the end of the run.
template <class Types, class Shape>
struct Fetched {
  typename Types::Index column[Shape::kHeld];
  typename Types::Value value[Shape::kHeld][Shape::kRows];

  template <class Stored>
  __device__ Fetched(const Stored* indices, const typename Types::Value* values, int first, unsigned stride,
                     int length) {
#pragma unroll
    for (int i = 0; i < Shape::kHeld; ++i) {
      const int at = first + i * stride;
      column[i] = at < length ? read_only(indices + at) : -1;
#pragma unroll
      for (int r = 0; r < Shape::kRows && !Shape::kOneValue; ++r) {
        const auto* stored = values + at * Shape::kRows + r;
        value[i][r] = at < length ? read_only(stored) : typename Types::Value{};
      }
    }
  }
};

// Adds kDepth of the group's fetched entries, from `first` on. Returns false once the whole warp has none.
template <class Types, class Shape>
__device__ bool add_batch(Sums<Types, Shape>& sums, const Fetched<Types, Shape>& fetched, int first,
                          const GatherArguments& a, int64 own_row, const char* dense,
                          typename Types::Extent row_stride, typename Types::Extent columns_left,
                          typename Types::Sum one_value) {
  using Load = Packed<typename Types::Operand, Shape::kVector>;
  constexpr int kLanes = Shape::kColumnLanes;
  Load loaded[Shape::kDepth][Shape::kLoads] = {};
  unsigned rows[Shape::kDepth];
  typename Types::Index columns[Shape::kDepth];
#pragma unroll
  for (int i = 0; i < Shape::kDepth; ++i) {
    const auto column = columns[i] = from_lane<kLanes>(fetched.column[i / kLanes], first + i);
    if (i == 0 && Shape::kSteps > Shape::kDepth && !__any_sync(kAllLanes, column >= 0)) return false;
    const bool is_added = (Types::kTakesPadding && !Shape::kOneValue) || column >= 0;  // one value may be an Inf
    rows[i] = Shape::kRows > 1 && is_added ? column >> kMaskShift : is_added;
    const auto number = Shape::kRows > 1 ? column & ((1 << kMaskShift) - 1) : column;
    const Load* row = reinterpret_cast<const Load*>(dense + row_offset(number, row_stride));
#pragma unroll
    for (int j = 0; j < Shape::kLoads; ++j) {
      if (column >= 0 && j * Shape::kLoadColumns < columns_left) {
        loaded[i][j] = read_only(moved_along<Shape::kStrided>(row, j * kLanes, a.dense_column_stride));
      }
    }
  }
#pragma unroll
  for (int i = 0; i < Shape::kDepth; ++i) {
    typename Types::Sum value[Shape::kRows];
#pragma unroll
    for (int r = 0; r < Shape::kRows; ++r) {
      value[r] = Shape::kOneValue ? one_value : from_lane<kLanes>(Types::term(fetched.value[i / kLanes][r]), first + i);
    }
    const auto term = [&](int j, int v) {
      const auto product = value[j / Shape::kLoads] * Types::term(loaded[i][j % Shape::kLoads][v]);
      return Types::total_of(a, product, own_row, columns[i], a.width - columns_left + j * Shape::kLoadColumns + v);
    };
    sums.add(term, rows[i]);
  }
  return true;
}

template <class Types, class Shape>
__device__ auto* stored_columns(const GatherArguments& a) {
  if constexpr (Shape::kShortColumns) {
    return static_cast<const unsigned short*>(a.indices);
  } else {
    return static_cast<const typename Types::Index*>(a.indices);
  }
}

// Sums a run of entries with the `lanes` lanes of this warp that share it.
template <class Types, class Shape>
__device__ Sums<Types, Shape> sum_run(const GatherArguments& a, int64 row, typename Types::Offset begin, int length,
                                      unsigned lanes) {
  using Extent = typename Types::Extent;
  constexpr int kLanes = Shape::kColumnLanes;
  const auto* indices = in_registers(stored_columns<Types, Shape>(a) + begin);
  const auto* values = static_cast<const typename Types::Value*>(a.values);
  const auto one_value = Shape::kOneValue ? Types::term(read_only(values)) : typename Types::Sum{};
  if (!Shape::kOneValue) values = in_registers(values + int64(begin) * Shape::kRows);
  const Extent column = first_column<Types, Shape>(), columns_left = Extent(a.width) - column;
  const auto column_bytes = Shape::kStrided ? a.dense_column_stride : sizeof(typename Types::Operand);
  const int64 first_row = Shape::kShortColumns ? a.slope * row + a.intercept : 0;
  const char* dense = in_registers(a.dense + column * column_bytes + first_row * a.dense_row_stride);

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
      if (!add_batch(sums, fetched, first, a, row, dense, a.dense_row_stride, columns_left, one_value)) break;
    }
    if (!Shape::kFetchesAhead) next = {indices, values, at + own, lanes, length};
  }
  return sums;
}

// The groups among the team's first `lanes` lanes take turns over the row's carried sums.
template <class Types, class Shape>
__device__ void add_carried(Sums<Types, Shape>& sums, const GatherArguments& a, int row, unsigned lanes) {
  const int first = a.carried_starts[row] + (threadIdx.x & (lanes - 1)) / Shape::kColumnLanes;
  const int end = a.carried_starts[row + 1];
#pragma unroll 4
  for (int at = first; at < end; at += lanes / Shape::kColumnLanes) {
    sums.add_stored([&](int j) { return stored_part<Types, Shape>(a, a.carried, at * a.carried_pitch, j); });
  }
}

// Adds up a team's sums inside this block. Returns whether this lane holds the total.
template <class Types, class Shape>
__device__ bool reduce_team(Sums<Types, Shape>& sums, int team_shift) {
  constexpr int kLanes = Shape::kColumnLanes;
  const unsigned lanes = 1 << min(team_shift, kBlockShift);
#pragma unroll
  for (unsigned distance = kLanes; distance < kWarp && distance < lanes; distance *= 2) {
    sums.add([&](int j, int v) { return from_partner(sums.part[j].at[v], distance); });
  }
  const bool leads = (threadIdx.x & (lanes - 1)) < kLanes;
  if (!Shape::kStoresColumns && lanes > kWarp) {
    auto* own = dynamic_shared_memory<Sums<Types, Shape>>() + threadIdx.x / kWarp * kLanes + threadIdx.x % kWarp;
    if (threadIdx.x % kWarp < kLanes) *own = sums;
    __syncthreads();
#pragma unroll 1
    for (int warp = 1; leads && warp < lanes / kWarp; ++warp) {
      const Sums<Types, Shape> other = own[warp * kLanes];
      sums.add([&](int j, int v) { return other.part[j].at[v]; });
    }
  }
  return leads;
}

// This block's place among its tier's, where those of one team are adjacent. They start in another order: the first of
// every team, then the second. So the blocks that run together read the same stretch of `dense`, which stays in cache.
__device__ inline unsigned block_in_tier(const GatherArguments& a, int tier, unsigned number) {
  const unsigned block = number - a.tiers[tier].first_block, team_shift = a.tiers[tier].team_shift;
  if (team_shift <= kBlockShift) return block;
  const unsigned teams = a.tiers[tier + 1].first_row - a.tiers[tier].first_row;
  return block % teams << (team_shift - kBlockShift) | block / teams;
}

// Returns false for a repair that finds nothing to do.
template <class Types, class Shape>
__device__ bool gather_block(const GatherArguments& a, unsigned block) {
  using Offset = typename Types::Offset;
  int tier = Shape::kListed ? a.last_tier : 0;
  while (Shape::kListed && block < a.tiers[tier].first_block) --tier;
  const int team_shift = a.tiers[tier].team_shift;
  const uint64 thread = uint64(block_in_tier(a, tier, block)) << kBlockShift | threadIdx.x;
  const int64 place = a.tiers[tier].first_row + (thread >> team_shift);
  const bool has_row = place < a.tiers[tier + 1].first_row;
  ListedRow<Offset> run = {};
  if constexpr (Types::kRepairs) {
    const int64 row = Shape::kListed && has_row ? row_at<Offset, true>(a, place).row : place;
    if (!needs_repair<Types, Shape>(a, has_row, row)) return false;
  }
  if (has_row) run = row_at<Offset, Shape::kListed>(a, place);
  const bool is_empty = run.length == 0;

  if (!Shape::kStoresColumns && team_shift > kWarpShift) {  // each warp takes an equal stretch of the row
    const unsigned warps = 1 << (team_shift - kWarpShift), warp = thread >> kWarpShift & (warps - 1);
    const Offset share = run.length >> (team_shift - kWarpShift);
    const unsigned extra = run.length & (warps - 1);
    run.begin += share * warp + min(warp, extra);
    run.length = share + (warp < extra);
  }
  auto sums = sum_run<Types, Shape>(a, run.row, run.begin, run.length, 1 << min(team_shift, kWarpShift));
  if (Shape::kCarries) wait_for_last_kernel();
  if (Shape::kCarries && has_row && (thread & ((1ull << team_shift) - 1)) < kBlock) {
    add_carried(sums, a, run.row, 1 << min(team_shift, kBlockShift));
  }
  if constexpr (Shape::kStoresColumns) {
    store_columns(a, sums, reduce_team(sums, team_shift), team_shift);
  } else if (!reduce_team(sums, team_shift) || !has_row) {
    return true;  // one early exit: to test `has_row` in each branch below makes the shapes for short rows spill
  } else if (team_shift <= kBlockShift) {
    store(a, sums, run.row, is_empty);
  } else {
#pragma unroll
    for (int j = 0; j < Shape::kParts; ++j) {
      if (auto* target = partial<Types, Shape>(a, block, j)) *target = sums.part[j];
    }
  }
  return true;
}

template <class Types, class Shape>
__global__ void __launch_bounds__(kBlock, Shape::kResidentBlocks) gather(const __grid_constant__ GatherArguments a) {
  let_next_kernel_start();
  if constexpr (Types::kRepairs) {
    wait_for_last_kernel();  // which may be the one that lists the rows
    if (a.is_spoiled && !*a.is_spoiled) return;
#pragma unroll 1
    for (unsigned block = blockIdx.x; block < a.blocks; block += gridDim.x) {
      if (!gather_block<Types, Shape>(a, block) && a.spoils_columns) return;
      __syncwarp();
    }
  } else {
    gather_block<Types, Shape>(a, blockIdx.x);
  }
}

// A block owns one row whose team had several blocks. Such rows lead the list.
template <class Types, class Shape>
__global__ void __launch_bounds__(kBlock) add_partials(const __grid_constant__ GatherArguments a) {
  int tier = 0;
  while (blockIdx.x >= a.tiers[tier + 1].first_row) ++tier;
  const int64 blocks = int64(1) << (a.tiers[tier].team_shift - kBlockShift);
  const int64 teams = a.tiers[tier + 1].first_row - a.tiers[tier].first_row;
  const int64 first = a.tiers[tier].first_block + (blockIdx.x - a.tiers[tier].first_row);
  if (Types::kRepairs) wait_for_last_kernel();  // that one started early too, so the list may be unfinished
  const auto run = row_at<typename Types::Offset, Shape::kListed>(a, blockIdx.x);
  const int64 row = run.row;
  wait_for_last_kernel();
  if constexpr (Types::kRepairs) {
    if ((a.is_spoiled && !*a.is_spoiled) || !needs_repair<Types, Shape>(a, true, row)) return;
  }

  constexpr int kGroups = kBlock / Shape::kColumnLanes, kStage = 128 * kGroups;  // which bounds the rounding error
  Sums<Types, Shape> sums = {};
#pragma unroll 1
  for (int64 start = 0; start < blocks; start += kStage) {
    Sums<Types, Shape> stage = {};
#pragma unroll 4
    for (int64 block = start + threadIdx.x / Shape::kColumnLanes; block < min(start + kStage, blocks); block += kGroups) {
      stage.add_stored([&](int j) { return partial<Types, Shape>(a, first + block * teams, j); });
    }
    sums.add([&](int j, int v) { return stage.part[j].at[v]; });
  }
  if (reduce_team(sums, kBlockShift)) store(a, sums, row, run.length == 0);
}
