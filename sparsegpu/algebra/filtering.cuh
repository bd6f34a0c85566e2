// Makes a matrix of those entries that a rule keeps, from one matrix or from the union of two.
//
// `mark_kept` sets a bit for each entry that stays. A running sum of the bits then gives any entry's rank among those,
// from which `count_kept` makes the new indptr, and `place_kept` moves the entries. With two matrices, an entry's new
// place is its own rank plus that of its opposite: the other matrix's first entry from there on. `mark_kept` searches
// for that, and leaves a hint of one byte, so that `place_kept` seldom has to.
//
// A warp owns a few words of bits on each side, so the length of a row never matters.
#pragma once
#include "dense/tiles/operators.cuh"
#include "structure/searching.cuh"

constexpr int kWordsEach = 4;  // the most, of one side, in a warp's turn
constexpr int kPaceBits = 16;
constexpr int kFar = 127;  // an opposite this far past its word's base is searched for again

template <class Value, class Index, class Offset>
struct Side {
  Marked<Index, Offset> structure;
  const Value* values;
  int64 first_word;
  // Words in a turn, in fixed point. Both sides are gone through at one rate, so that their writes meet in L2.
  int64 pace;
};

template <class Value_, class Offset_, class OtherValue_, class OtherOffset_, class Index_,  // of the two sides
          class Out_, class NewIndex_, class Rank_>                                          // of the result
struct FilterTypes {
  using Value = Value_;
  using Offset = Offset_;
  using OtherValue = OtherValue_;
  using OtherOffset = OtherOffset_;
  using Index = Index_;
  using Out = Out_;
  using NewIndex = NewIndex_;
  using Rank = Rank_;
};

template <class Types>
struct FilterArguments {
  Side<typename Types::Value, typename Types::Index, typename Types::Offset> own;
  Side<typename Types::OtherValue, typename Types::Index, typename Types::OtherOffset> other;
  const void* table;
  int64 low, high;
  unsigned* bits;
  unsigned char* hints;         // twice the way from the base to the opposite, and 1 if that is in the same place
  typename Types::Rank* bases;  // the opposite of each word's first entry that stays
  typename Types::Rank* ranks;  // of each word's first entry; before the running sum, each word's count, one place on
  typename Types::Out* new_values;
  typename Types::NewIndex* new_indices;
  typename Types::Rank* new_indptr;
  int64 rows, turns;

  __device__ typename Types::Rank rank(int64 first_word, int64 entry) const {
    const int64 word = first_word + entry / kWarp;
    const unsigned below = read_only(bits + word) & ~(kAllLanes << entry % kWarp);
    return read_only(ranks + word) - read_only(ranks + first_word) + __popc(below);
  }
};

// What a rule makes of an entry. The compiler drops the work for whatever a kernel does not read.
template <class Value>
struct Verdict {
  bool keeps;
  Value value;
  int64 column;
  int64 opposite;
  bool is_shared;  // whether the opposite is in the same place
};

// The entries that are not zero. With kIsDense, every element is an entry, and `high` is the width.
template <bool kIsDense>
struct Nonzero {
  static constexpr bool kMerges = false;

  template <bool, bool, class Types>
  static __device__ Verdict<typename Types::Value> judge(const FilterArguments<Types>& a, int64 entry) {
    using Offset = typename Types::Offset;
    const auto value = read_only(a.own.values + entry);
    if constexpr (kIsDense) return {convert<bool>(value), value, Offset(entry) % Offset(a.high)};
    return {convert<bool>(value), value, read_only(a.own.structure.indices + entry)};
  }
};

// The entries on the diagonals, or else in the columns, from `low` up to `high`. Columns are numbered anew.
template <bool kDiagonals>
struct Between {
  static constexpr bool kMerges = false;

  template <bool, bool, class Types>
  static __device__ Verdict<typename Types::Value> judge(const FilterArguments<Types>& a, int64 entry) {
    const int64 column = read_only(a.own.structure.indices + entry);
    const int64 line = kDiagonals ? column - a.own.structure.row_of(entry) : column;
    return {a.low <= line && line < a.high, read_only(a.own.values + entry), kDiagonals ? column : column - a.low};
  }
};

template <class Column, class NewIndex>
struct NumberArguments {
  const Column* columns;
  NewIndex* table;
  int64 count;
};

// Threads take turns over the columns that are kept.
template <class Column, class NewIndex>
__global__ void number_columns(const __grid_constant__ NumberArguments<Column, NewIndex> a) {
  for (int64 at = grid_thread(); at < a.count; at += grid_stride()) a.table[a.columns[at]] = at + 1;
}

// `table` has each column's new number, counted from 1, or 0. With kByEntry it has that for each entry.
template <bool kByEntry>
struct Renumbered {
  static constexpr bool kMerges = false;

  template <bool, bool, class Types>
  static __device__ Verdict<typename Types::Value> judge(const FilterArguments<Types>& a, int64 entry) {
    const auto* const table = static_cast<const typename Types::NewIndex*>(a.table);
    const int64 column = read_only(table + (kByEntry ? entry : read_only(a.own.structure.indices + entry))) - 1;
    return {column >= 0, read_only(a.own.values + entry), column};
  }
};

// The union of both sides, joined by an operator, without the results that are zero; or with kInverts, those that are
// not. A place that both sides have belongs to the first.
template <int kOperator, class Compute, bool kInverts>
struct Merged {
  static constexpr bool kMerges = true;

  // No type holds both a uint64 and a signed number, but a negative one is less in any type.
  template <class Out, class Left, class Right>
  static __device__ Out joined(Left left, Right right) {
    if constexpr (kOperator >= kEqual && kSame<Compute, uint64>) {
      if (left < 0 || right < 0) return compare<kOperator>(double(left), double(right));
    }
    return convert<Out>(binary<kOperator>(convert<Compute>(left), convert<Compute>(right)));
  }

  // Gives `is_shared`.
  template <bool kIsMarked, class Types, class Own, class Other, class Out>
  static __device__ bool find(const FilterArguments<Types>& a, const Own& side, int64 entry, const Other& other, Verdict<Out>& verdict) {
    const auto index = read_only(side.structure.indices + entry);
    verdict.column = index;
    if constexpr (kIsMarked) {
      const int hint = read_only(a.hints + side.first_word * kWarp + entry);
      verdict.opposite = read_only(a.bases + side.first_word + entry / kWarp) + hint / 2;
      if (hint / 2 < kFar) return verdict.is_shared = hint % 2;
    }
    const auto row = side.structure.row_of(entry);
    const auto end = read_only(other.indptr + row + 1);
    const auto at = first_from(index, other.indices, read_only(other.indptr + row), end);
    verdict.opposite = at;
    return verdict.is_shared = at < end && read_only(other.indices + at) == index;
  }

  template <bool kIsOther, bool kIsMarked, class Types, class Out = typename Types::Out>
  static __device__ Verdict<Out> judge(const FilterArguments<Types>& a, int64 entry) {
    Verdict<Out> verdict = {};
    if constexpr (kIsOther) {
      verdict.value = joined<Out>(typename Types::Value{}, read_only(a.other.values + entry));
      const bool may_stay = kIsMarked || convert<bool>(verdict.value) != kInverts;
      verdict.keeps = may_stay && !find<kIsMarked>(a, a.other, entry, a.own.structure, verdict);
    } else {
      const auto value = read_only(a.own.values + entry);
      const bool is_shared = find<kIsMarked>(a, a.own, entry, a.other.structure, verdict);
      const auto other = is_shared ? read_only(a.other.values + verdict.opposite) : typename Types::OtherValue{};
      verdict.value = joined<Out>(value, other);
      verdict.keeps = convert<bool>(verdict.value) != kInverts;
    }
    return verdict;
  }
};

template <class Rule, bool kIsOther, class Types, class Own>
__device__ void mark_side(const FilterArguments<Types>& a, const Own& side, int64 turn) {
  using Rank = typename Types::Rank;
  const int lane = threadIdx.x % kWarp;
  const int64 first = turn * side.pace >> kPaceBits, nnz = side.structure.nnz;
  const int count = int(min((turn + 1) * side.pace >> kPaceBits, nnz / kWarp + 1) - first);
  bool keeps[kWordsEach] = {}, is_shared[kWordsEach] = {};
  Rank opposites[kWordsEach] = {};
#pragma unroll
  for (int n = 0; n < kWordsEach; ++n) {
    const int64 entry = (first + n) * kWarp + lane;
    if (n >= count || entry >= nnz) continue;
    const auto verdict = Rule::template judge<kIsOther, false>(a, entry);
    keeps[n] = verdict.keeps, is_shared[n] = verdict.is_shared, opposites[n] = verdict.opposite;
  }
  unsigned own = 0;
#pragma unroll
  for (int n = 0; n < kWordsEach; ++n) {
    const unsigned bits = __ballot_sync(kAllLanes, keeps[n]);
    if (lane == n) own = bits;
    if (!Rule::kMerges || !bits) continue;
    const int64 word = side.first_word + first + n;
    const Rank base = from_lane<kWarp>(opposites[n], __ffs(bits) - 1);
    a.hints[word * kWarp + lane] = 2 * min(opposites[n] - base, Rank(kFar)) + is_shared[n];
    if (lane == 0) a.bases[word] = base;
  }
  if (lane < count) a.bits[side.first_word + first + lane] = own, a.ranks[side.first_word + first + lane + 1] = __popc(own);
}

template <class Types, class Rule>
__global__ void __launch_bounds__(kBlock) mark_kept(const __grid_constant__ FilterArguments<Types> a) {
  if (grid_thread() == 0) a.ranks[0] = 0;
  for (int64 turn = grid_thread() / kWarp; turn < a.turns; turn += grid_stride() / kWarp) {
    mark_side<Rule, false>(a, a.own, turn);
    if constexpr (Rule::kMerges) mark_side<Rule, true>(a, a.other, turn);
  }
}

// Threads take turns over the rows.
template <class Types, bool kMerges>
__global__ void count_kept(const __grid_constant__ FilterArguments<Types> a) {
  for (int64 row = grid_thread(); row <= a.rows; row += grid_stride()) {
    const auto before = a.rank(0, a.own.structure.indptr[row]);
    a.new_indptr[row] = kMerges ? before + a.rank(a.other.first_word, a.other.structure.indptr[row]) : before;
  }
}

template <class Rule, bool kIsOther, class Types, class Own>
__device__ void place_side(const FilterArguments<Types>& a, const Own& side, int64 turn) {
  const int lane = threadIdx.x % kWarp;
  const int64 first = turn * side.pace >> kPaceBits;
  const int count = int(min((turn + 1) * side.pace >> kPaceBits, side.structure.nnz / kWarp + 1) - first);
  bool keeps[kWordsEach];
  typename Types::Rank places[kWordsEach];
  typename Types::NewIndex columns[kWordsEach];
  typename Types::Out values[kWordsEach];
#pragma unroll
  for (int n = 0; n < kWordsEach; ++n) keeps[n] = n < count && read_only(a.bits + side.first_word + first + n) >> lane & 1;
#pragma unroll
  for (int n = 0; n < kWordsEach; ++n) {
    if (!keeps[n]) continue;
    const int64 entry = (first + n) * kWarp + lane;
    const auto verdict = Rule::template judge<kIsOther, true>(a, entry);
    places[n] = a.rank(side.first_word, entry), columns[n] = verdict.column, values[n] = verdict.value;
    if constexpr (Rule::kMerges) places[n] += a.rank(kIsOther ? 0 : a.other.first_word, verdict.opposite);
  }
#pragma unroll
  for (int n = 0; n < kWordsEach; ++n) {
    if (keeps[n]) a.new_indices[places[n]] = columns[n], a.new_values[places[n]] = values[n];
  }
}

template <class Types, class Rule>
__global__ void __launch_bounds__(kBlock) place_kept(const __grid_constant__ FilterArguments<Types> a) {
  for (int64 turn = grid_thread() / kWarp; turn < a.turns; turn += grid_stride() / kWarp) {
    place_side<Rule, false>(a, a.own, turn);
    if constexpr (Rule::kMerges) place_side<Rule, true>(a, a.other, turn);
  }
}
