// Folds the entries of each row into a sum or an extreme.
//
// A team of lanes owns a row. If some rows are long, the entries are first cut into chunks at fixed places, and a warp
// folds each chunk that lies inside one row. The row's team then takes those in place of their entries.
#pragma once
#include "algebra/reducing/terms.cuh"
#include "structure/searching.cuh"

template <class Value, class Out, class Index, class Offset>
struct RowArguments {
  Terms<Value> terms;
  Totals<Out> totals;
  const Index* indices;
  const Offset* indptr;  // with none, all entries are one row
  void* chunks;          // their folds; with none, no row is cut
  int64 rows, nnz;
  int64 length;  // of a row with its zeros. An extreme passes over the zeros if this is 0.
  int chunk_bits, team;

  __device__ int64 start(int64 row) const { return indptr ? read_only(indptr + row) : row * nnz; }
};

// A float's rounding errors are kept, so that its sum is nearly always the exact one, rounded once.
template <int kSummand, class Total>
struct alignas(16) Sum {
  static constexpr int kTerms = kSummand;
  Total total, error;

  template <class Arguments>
  static __device__ Sum of(const Arguments& a, int64 entry, int64 row) {
    return {a.terms.template at<kSummand, Total>(entry, row), 0};
  }

  __device__ void add(Sum other) {
    const Total sum = total + other.total, share = sum - total;
    if constexpr (kIsReal<Total>) error += (total - (sum - share)) + (other.total - share) + other.error;
    total = sum;
  }

  template <class Arguments>
  __device__ void finish(const Arguments& a, int64 row, int64, int64) const {
    a.totals.set(row, error == error ? total + error : total);
  }
};

// The first entry that is ahead of all others. With kLocates, the result is its column; with no indptr, its place.
template <class Order, class Value, bool kLocates>
struct Extreme {
  Widened<Value> value;
  int64 place;  // counted from 1, and 0 for none

  template <class Arguments>
  static __device__ Extreme of(const Arguments& a, int64 entry, int64) {
    return {convert<Widened<Value>>(read_only(a.terms.values + entry)), entry + 1};
  }

  __device__ void add(Extreme other) {
    const bool is_ahead = other.place < place ? !Order::is_ahead(value, other.value) : Order::is_ahead(other.value, value);
    if (other.place && (!place || is_ahead)) *this = other;
  }

  template <class Arguments>
  __device__ void finish(const Arguments& a, int64 row, int64 begin, int64 end) {
    if constexpr (kLocates) place = place && a.indptr ? a.indices[place - 1] + 1ll : place;
    if (end - begin < a.length) add({{}, kLocates ? first_zero(a.indices + begin, end - begin) + 1 : a.nnz + 1});
    if constexpr (kLocates) {
      a.totals.out[row] = max(place - 1, 0ll);
    } else {
      a.totals.out[row] = convert<Value>(value);
    }
  }

  // The first column with no entry. Those before it are each at their own place in the row.
  template <class Index>
  static __device__ int64 first_zero(const Index* columns, int64 count) {
    int64 low = 0;
    while (low < count) {
      const int64 middle = (low + count) / 2;
      if (columns[middle] == middle) {
        low = middle + 1;
      } else {
        count = middle;
      }
    }
    return low;
  }
};

// Adds every `step`-th item from `at` on.
template <class Fold, class Item>
__device__ void add_items(Fold& fold, int64 at, int64 end, int step, Item item) {
  constexpr int kInFlight = 4;
  for (; at < end; at += kInFlight * step) {
    Fold items[kInFlight];
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) items[n] = at + n * step < end ? item(at + n * step) : Fold{};
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) fold.add(items[n]);
  }
}

template <class Fold>
__device__ void add_across(Fold& fold, int team) {
  for (int distance = 1; distance < team; distance *= 2) fold.add(from_partner(fold, distance));
}

template <class Fold, class Value, class Out, class Index, class Offset>
__global__ void __launch_bounds__(kBlock) fold_chunks(const __grid_constant__ RowArguments<Value, Out, Index, Offset> a) {
  const int lane = threadIdx.x % kWarp;
  for (int64 chunk = grid_thread() / kWarp; chunk < a.nnz >> a.chunk_bits; chunk += grid_stride() / kWarp) {
    const int64 begin = chunk << a.chunk_bits, end = (chunk + 1) << a.chunk_bits;
    const int64 row = row_holding<int64>(begin, a.indptr, 0, a.rows - 1);
    if (a.start(row + 1) < end) continue;
    Fold fold = {};
    add_items(fold, begin + lane, end, kWarp, [&](int64 entry) { return Fold::of(a, entry, row); });
    add_across(fold, kWarp);
    if (lane == 0) static_cast<Fold*>(a.chunks)[chunk] = fold;
  }
}

template <class Fold, class Value, class Out, class Index, class Offset>
__global__ void __launch_bounds__(kBlock) fold_rows(const __grid_constant__ RowArguments<Value, Out, Index, Offset> a) {
  const int lane = threadIdx.x % kWarp, member = lane & (a.team - 1), team_bits = __ffs(a.team) - 1;
  for (int64 first = (grid_thread() - lane) >> team_bits; first < a.rows; first += grid_stride() >> team_bits) {
    const int64 row = first + (lane >> team_bits);
    const int64 begin = row < a.rows ? a.start(row) : 0, end = row < a.rows ? a.start(row + 1) : 0;
    const int64 first_chunk = ((begin - 1) >> a.chunk_bits) + 1, end_chunk = end >> a.chunk_bits;
    const bool is_cut = a.chunks && first_chunk < end_chunk;
    const auto entry = [&](int64 at) { return Fold::of(a, at, row); };
    Fold fold = {};
    add_items(fold, begin + member, is_cut ? first_chunk << a.chunk_bits : end, a.team, entry);
    if (is_cut) {
      add_items(fold, first_chunk + member, end_chunk, a.team, [&](int64 at) { return static_cast<Fold*>(a.chunks)[at]; });
      add_items(fold, (end_chunk << a.chunk_bits) + member, end, a.team, entry);
    }
    add_across(fold, a.team);
    if (member == 0 && row < a.rows) fold.finish(a, row, begin, end);
  }
}
