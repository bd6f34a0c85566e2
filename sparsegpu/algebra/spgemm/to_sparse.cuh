// A sparse product with a sparse result. Each row is counted, and then filled, by the kernel that suits its terms:
//
//   few, from few left entries   a thread merges the right rows
//   up to a thousand or so       a warp ranks the terms' columns in a trie of bitmaps, with no hashing and no sort
//   more                         a block marks the columns in a bitmap, and warps add up stretches of the row
//
// Each adds a sum's terms in the order of the left entries. Nothing is kept for each term outside shared memory.
#pragma once
#include "algebra/spgemm/factors.cuh"

constexpr int kMostMerged = 32, kMostWays = 8;  // terms, and left entries, of a row that a thread takes

template <class Types>
struct WorkArguments {
  Factors<Types> factors;
  int64* work;           // of each row, one place on: its terms, or enough to keep it from `merge_rows`
  uint64* least_entries;  // of the result; starts as zero, and may be left out
  int team;
};

// A team of lanes owns a row. It has at least as many entries as the longest right row that goes into it.
template <class Types>
__global__ void __launch_bounds__(kBlock) count_terms(const __grid_constant__ WorkArguments<Types> a) {
  const Factors<Types>& f = a.factors;
  const int lane = threadIdx.x % kWarp, member = lane & (a.team - 1), team_bits = __ffs(a.team) - 1;
  if (grid_thread() == 0) a.work[0] = 0;
  for (int64 first = (grid_thread() - lane) >> team_bits; first < f.rows; first += grid_stride() >> team_bits) {
    const int64 row = first + (lane >> team_bits);
    const int64 begin = row < f.rows ? f.left_indptr[row] : 0, end = row < f.rows ? f.left_indptr[row + 1] : 0;
    int64 terms = 0, longest = 0;
#pragma unroll 4
    for (int64 entry = begin + member; entry < end; entry += a.team) {
      const auto inner = read_only(f.left_indices + entry);
      const int64 length = read_only(f.indptr + inner + 1) - read_only(f.indptr + inner);
      terms += length, longest = max(longest, length);
    }
    for (int distance = 1; distance < a.team; distance *= 2) {
      terms += from_partner(terms, distance), longest = max(longest, from_partner(longest, distance));
    }
    if (member || row >= f.rows) continue;
    a.work[row + 1] = terms && end - begin > kMostWays ? max(terms, kMostMerged + 1ll) : terms;
    if (a.least_entries) atomicAdd(a.least_entries, uint64(longest));
  }
}

template <class Types, class NewOffset>
struct RowArguments {
  Factors<Types> factors;
  const int64* work;     // its running sum
  const int64* listing;  // of this kernel's rows: `ListedRow`s
  NewOffset* indptr;     // while counting, each row's length, one place on
  typename Types::Index* indices;
  typename Types::Value* values;
  int* has_zeros;
  int64 count;
  int room;    // in shared memory: terms, words of the bitmap, or entries of a stretch
  int spread;  // the warps that share out the stretches of a row

  __device__ int64 row(int64 number) const { return listing[3 * number]; }

  __device__ Walk whole(int64 row) const {
    return {factors.left_indptr[row], factors.left_indptr[row + 1], 0, factors.columns};
  }

  __device__ void store(int64 entry, typename Types::Sum sum) const {
    const auto value = convert<typename Types::Value>(sum);
    values[entry] = value;
    if (!convert<bool>(value)) *has_zeros = 1;
  }
};

// Threads take turns over all rows, and pass over those that are listed for the other kernels.
template <class Types, class NewOffset, bool kFills, int kWays>
__global__ void __launch_bounds__(kBlock) merge_rows(const __grid_constant__ RowArguments<Types, NewOffset> a) {
  using Sum = typename Types::Sum;
  using Column = typename Unsigned<typename Types::Index>::Type;
  constexpr Column kEnded = ~Column(0);
  const Factors<Types>& f = a.factors;
  for (int64 row = grid_thread(); row < f.rows; row += grid_stride()) {
    if (a.work[row + 1] - a.work[row] > kMostMerged) continue;
    const Walk walk = a.whole(row);
    typename Types::Offset at[kWays], end[kWays];
    Column next[kWays];
    Sum factors[kWays];
#pragma unroll
    for (int way = 0; way < kWays; ++way) {
      const bool is_used = walk.first + way < walk.end;
      const auto inner = is_used ? read_only(f.left_indices + walk.first + way) : 0;
      at[way] = is_used ? read_only(f.indptr + inner) : 0, end[way] = is_used ? read_only(f.indptr + inner + 1) : 0;
      next[way] = at[way] < end[way] ? read_only(f.indices + at[way]) : kEnded;
      if constexpr (kFills) factors[way] = is_used ? convert<Sum>(read_only(f.left_values + walk.first + way)) : Sum{};
    }
    NewOffset entry = kFills ? a.indptr[row] : 0;
    for (;; ++entry) {
      Column column = kEnded;
#pragma unroll
      for (int way = 0; way < kWays; ++way) column = min(column, next[way]);
      if (column == kEnded) break;
      Sum sum = {};
#pragma unroll
      for (int way = 0; way < kWays; ++way) {
        if (next[way] != column) continue;
        if constexpr (kFills) sum = sum + rounded_product(factors[way], convert<Sum>(read_only(f.values + at[way])));
        next[way] = ++at[way] < end[way] ? read_only(f.indices + at[way]) : kEnded;
      }
      if constexpr (kFills) a.indices[entry] = column, a.store(entry, sum);
    }
    if constexpr (!kFills) a.indptr[row + 1] = entry;
  }
}

// Gives each of `count` words the number of bits before it, and returns them all. A lane owns a run of the words.
__device__ inline int rank_words(const unsigned* words, unsigned short* before, int count) {
  const int each = (count + kWarp - 1) / kWarp | 1;  // an odd stride meets every bank
  const int first = min(int(threadIdx.x % kWarp) * each, count), end = min(first + each, count);
  int own = 0;
  for (int at = first; at < end; ++at) own += __popc(words[at]);
  const int through = running_sum(own);
  for (int at = first, sum = through - own; before && at < end; sum += __popc(words[at++])) before[at] = sum;
  __syncwarp();
  return from_lane<kWarp>(through, kWarp - 1);
}

// The bytes of shared memory for each term. Sums take the place of the columns and the trie, once those are done with.
template <class Types>
constexpr int kTermBytes = 2 + (sizeof(typename Types::Sum) > sizeof(typename Types::Index) + 6 ? sizeof(typename Types::Sum)
                                                                                               : sizeof(typename Types::Index) + 6);

// A warp owns a row. The trie's first level is a bitmap of the leading bits of the columns. Each later one has a word
// for every bit set in the level above, and takes five more bits. A term's rank in the last is its place in the row.
template <class Types, class NewOffset, bool kFills>
__global__ void rank_rows(const __grid_constant__ RowArguments<Types, NewOffset> a) {
  using Index = typename Types::Index;
  constexpr int kLevelBits = 5;
  unsigned short* const ranks = warp_memory<unsigned short>(a.room * kTermBytes<Types>);
  auto* const sums = reinterpret_cast<typename Types::Sum*>(ranks + a.room);
  Index* const columns = reinterpret_cast<Index*>(sums);
  unsigned* const words = reinterpret_cast<unsigned*>(columns + a.room);
  unsigned short* const before = reinterpret_cast<unsigned short*>(words + a.room);
  const int lane = threadIdx.x % kWarp;

  for (int64 number = grid_warp(); number < a.count; number += grid_warps()) {
    const int64 row = a.row(number);
    const Walk walk = a.whole(row);
    Index least = Index(a.factors.columns - 1), most = 0;
    int terms = 0;
    __syncwarp();
    walk_terms<false, true>(a.factors, walk, nullptr, [&](int term, Index column) {
      columns[term] = column, least = min(least, column), most = max(most, column), terms = term + 1;
    });
    for (int distance = 1; distance < kWarp; distance *= 2) {
      least = min(least, from_partner(least, distance)), most = max(most, from_partner(most, distance));
      terms = max(terms, from_partner(terms, distance));
    }

    int shift = 0;
    while ((most - least) >> shift >> kLevelBits >= a.room) shift += kLevelBits;
    int nodes = int((most - least) >> shift >> kLevelBits) + 1;
    for (bool is_top = true; shift >= 0; shift -= kLevelBits, is_top = false) {
      const bool needs_ranks = kFills || shift;
      clear_by_warp(words, nodes);
#pragma unroll 4
      for (int term = lane; term < terms; term += kWarp) {
        const unsigned key = (columns[term] - least) >> shift;
        atomicOr(words + (is_top ? key / kWarp : ranks[term]), 1u << key % kWarp);
      }
      __syncwarp();
      nodes = rank_words(words, needs_ranks ? before : nullptr, nodes);
#pragma unroll 4
      for (int term = lane; needs_ranks && term < terms; term += kWarp) {
        const unsigned key = (columns[term] - least) >> shift, node = is_top ? key / kWarp : ranks[term];
        ranks[term] = before[node] + __popc(words[node] & ~(kAllLanes << key % kWarp));
      }
    }

    if constexpr (kFills) {
      const NewOffset start = a.indptr[row];
      for (int term = lane; term < terms; term += kWarp) a.indices[start + ranks[term]] = columns[term];
      clear_by_warp(sums, nodes);
      walk_terms<true, true>(a.factors, walk, sums, [&](int term, Index) { return ranks[term]; });
      for (int at = lane; at < nodes; at += kWarp) a.store(start + at, sums[at]);
    } else if (lane == 0) {
      a.indptr[row + 1] = nodes;
    }
  }
}

// A block owns a row, and goes over its columns a window at a time. With kFills it lists them, but adds no values.
template <class Types, class NewOffset, bool kFills>
__global__ void __launch_bounds__(kBlock) mark_columns(const __grid_constant__ RowArguments<Types, NewOffset> a) {
  __shared__ unsigned window_total;
  unsigned* const words = dynamic_shared_memory<unsigned>();
  const int each = a.room / kBlock, first = threadIdx.x * each;
  for (int64 number = blockIdx.x; number < a.count; number += gridDim.x) {
    const int64 row = a.row(number);
    Walk walk = a.whole(row);
    walk.member = threadIdx.x / kWarp, walk.members = kBlock / kWarp;
    NewOffset entry = kFills ? a.indptr[row] : 0;
    for (; walk.low < a.factors.columns; walk.low = walk.high) {
      walk.high = walk.low + a.room * kWarp;
      for (int at = 0; at < each; ++at) words[first + at] = 0;
      __syncthreads();
      walk_terms<false, false>(a.factors, walk, nullptr, [&](int, typename Types::Index column) {
        const unsigned bit = column - walk.low;
        atomicOr(words + bit / kWarp, 1u << bit % kWarp);
      });
      __syncthreads();
      unsigned own = 0;
      for (int at = 0; at < each; ++at) own += __popc(words[first + at]);
      const unsigned earlier = sum_before(own);
      if (threadIdx.x == kBlock - 1) window_total = earlier + own;
      for (NewOffset to = entry + earlier, at = first; kFills && to < entry + earlier + own; ++at) {
        for (unsigned bits = words[at]; bits; bits &= bits - 1) a.indices[to++] = walk.low + at * kWarp + __ffs(bits) - 1;
      }
      __syncthreads();
      entry += window_total;
    }
    if (!kFills && threadIdx.x == 0) a.indptr[row + 1] = entry;
  }
}

constexpr int kStretchBits = 9;

// A warp owns a stretch of the entries that `mark_columns` has listed, and finds each term's among them by bisection.
template <class Types, class NewOffset>
__global__ void add_stretches(const __grid_constant__ RowArguments<Types, NewOffset> a) {
  using Sum = typename Types::Sum;
  using Index = typename Types::Index;
  constexpr int kStretch = 1 << kStretchBits;
  Index* const columns = warp_memory<Index>(kStretch * (sizeof(Index) + sizeof(Sum)));
  Sum* const sums = reinterpret_cast<Sum*>(columns + kStretch);
  const int lane = threadIdx.x % kWarp;
  for (int64 number = grid_warp(); number < a.count; number += grid_warps()) {
    const int64 row = a.row(number / a.spread), end = a.indptr[row + 1];
    Walk walk = a.whole(row);
    for (int64 start = a.indptr[row] + number % a.spread * kStretch; start < end; start += a.spread * kStretch) {
      const int count = int(min(end - start, int64(kStretch)));
      walk.low = a.indices[start], walk.high = a.indices[start + count - 1] + 1ll;
      __syncwarp();
      for (int at = lane; at < kStretch; at += kWarp) columns[at] = at < count ? a.indices[start + at] : Index(walk.high);
      clear_by_warp(sums, count);
      walk_terms<true, false>(a.factors, walk, sums, [&](int, Index column) {
        int at = 0;
#pragma unroll
        for (int step = kStretch / 2; step; step /= 2) at += columns[at + step] <= column ? step : 0;
        return at;
      });
      for (int at = lane; at < count; at += kWarp) a.store(start + at, sums[at]);
    }
  }
}
