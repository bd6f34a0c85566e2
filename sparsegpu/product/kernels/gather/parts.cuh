// The gather kernel's settings, its arguments, and a lane's sums.
#pragma once
#include "product/kernels/gather/reductions.cuh"
#include "structure/ordering/row_order.cuh"

constexpr int kWarpShift = 5, kBlockShift = 8;
static_assert(1 << kWarpShift == kWarp && 1 << kBlockShift == kBlock, "shifts must match the sizes");

template <int kColumnLanes_,  // lanes that share one row of `dense`
          int kVector_,       // columns in one load
          int kLoads_,        // loads that a lane makes for one entry
          int kDepth_,        // entries whose loads are in flight before the first multiply
          bool kListed_,      // whether rows come from the list, or in their own order as one tier
          int kRows_,         // adjacent rows of the result that share each entry's column
          bool kCarries_,     // whether another kernel left partial sums for the rows
          bool kStrided_,     // whether the columns of `dense` are not adjacent
          int kResidentBlocks_,  // on a multiprocessor, which limits the registers
          bool kRagged_,         // whether a load may end beyond the last column, so that results move one by one
          bool kStoresColumns_,  // whether a block turns its rows in shared memory, for a column-major result
          bool kOneValue_,       // whether the first value stands for all
          bool kShortColumns_,   // whether columns are 16 bits, counted from one that follows from the row
          bool kFetchesAhead_>   // whether the next entries are on their way while these are added
struct GatherShape {
  static constexpr int kColumnLanes = kColumnLanes_, kVector = kVector_, kLoads = kLoads_, kDepth = kDepth_;
  static constexpr bool kListed = kListed_, kCarries = kCarries_, kStrided = kStrided_;
  static constexpr bool kRagged = kRagged_, kStoresColumns = kStoresColumns_, kOneValue = kOneValue_;
  static constexpr bool kShortColumns = kShortColumns_, kFetchesAhead = kFetchesAhead_;
  static constexpr int kRows = kRows_, kResidentBlocks = kResidentBlocks_;
  static constexpr int kParts = kRows * kLoads;  // part j is load j % kLoads of row j / kLoads
  static constexpr int kLoadColumns = kColumnLanes * kVector;
  static constexpr int kHeld = kDepth > kColumnLanes ? kDepth / kColumnLanes : 1;  // entries a lane fetches
  static constexpr int kSteps = kHeld * kColumnLanes;  // entries that a group fetches at once
  static_assert(kWarp % kColumnLanes == 0, "a group must not straddle warps");
  static_assert(!kStrided || kVector == 1, "a load takes adjacent columns");
  static_assert(kSteps % kDepth == 0, "fetched entries must divide into batches");
  static_assert(!kStoresColumns || !kListed, "a block's rows must be adjacent");
  static_assert(!kShortColumns || kRows == 1, "16 bits have no room for a mask");
};

// With several rows, the bits of a column from here up say which of them really have the entry.
constexpr int kMaskShift = 27;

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
  const void* carried;  // rows of partial sums; those of row r start at carried_starts[r]
  Scalars scalars;

  const void* indices;
  const void* indptr;
  const void* list;
  const int* carried_starts;
  int64 carried_pitch, out_rows;
  int64 width, dense_row_stride, out_row_stride, out_column_stride;  // strides in bytes
  int out_is_packed, last_tier;  // packed: a load's columns move as one
  Tier tiers[kLengthBuckets];  // the one after the last holds the count of rows

  void* winners;              // for the reductions that have them
  int64 dense_column_stride;  // with kStrided
  const int* is_spoiled;      // for a repair: whether there is anything to do, or null if that is not known
  int64 spoils_columns;       // and whether a finite row shows that there is nothing; no row is then split
  int64 blocks;               // of the tiers; a repair's own take turns over them
  int64 slope, intercept;     // with kShortColumns, those of row r count from slope * r + intercept
};

template <class Types, class Shape>
struct Sums {
  using Part = Pack<typename Types::Total, Shape::kVector>;
  Part part[Shape::kParts];

  template <class Other>
  __device__ void add(Other other, unsigned rows = ~0u) {
#pragma unroll
    for (int j = 0; j < Shape::kParts; ++j) {
#pragma unroll
      for (int v = 0; v < Shape::kVector; ++v) {
        const auto total = part[j].at[v] + other(j, v);
        if (rows >> j / Shape::kLoads & 1) part[j].at[v] = total;
      }
    }
  }

  // Adds what `find(j)` points to, unless that is null.
  template <class Find>
  __device__ void add_stored(Find find) {
    Sums other = {};
#pragma unroll
    for (int j = 0; j < Shape::kParts; ++j) {
      if (const Part* source = find(j)) other.part[j] = *source;
    }
    add([&](int j, int v) { return other.part[j].at[v]; });
  }
};

template <class Types, class Shape>
__device__ typename Types::Extent first_column() {
  using Extent = typename Types::Extent;
  const Extent slab = Extent(blockIdx.z) * gridDim.y + blockIdx.y;
  return slab * Shape::kLoads * Shape::kLoadColumns + threadIdx.x % Shape::kColumnLanes * Shape::kVector;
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

// Rows of partial sums hold whole loads.
template <class Shape>
__device__ int64 padded_width(const GatherArguments& a) {
  return Shape::kRagged ? (a.width + Shape::kVector - 1) & -Shape::kVector : a.width;
}

// This lane's part j in rows of sums that start `first` elements into `rows`, or null beyond the last column.
template <class Types, class Shape>
__device__ auto* stored_part(const GatherArguments& a, const void* rows, int64 first, int j) {
  const int64 column = first_column<Types, Shape>() + j % Shape::kLoads * Shape::kLoadColumns;
  auto* sum = static_cast<typename Types::Total*>(const_cast<void*>(rows)) + first;
  sum += j / Shape::kLoads * padded_width<Shape>(a);
  return column < a.width ? reinterpret_cast<typename Sums<Types, Shape>::Part*>(sum + column) : nullptr;
}

template <class Types, class Shape>
__device__ auto* partial(const GatherArguments& a, int64 block, int j) {
  return stored_part<Types, Shape>(a, a.partials, block * Shape::kRows * padded_width<Shape>(a), j);
}
