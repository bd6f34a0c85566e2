// Products that take a maximum or minimum in place of a sum, and the way back for their gradients.
//
// A block owns kRowsEach consecutive rows, and blockIdx.y a slab of columns. Each warp folds one row, and then all
// warps together fold each row that is too long for one. kLanes neighbouring lanes share a row of `dense`, and such
// groups take turns over the entries.
#pragma once
#include "sparse/formats/product_types.cuh"

constexpr int kRowsEach = kBlock / kWarp;
constexpr int kLongRow = 512;

template <class Types>
struct FoldArguments {
  const typename Types::Index* indices;
  const typename Types::Offset* indptr;
  const typename Types::Value* values;
  const typename Types::Operand* dense;  // this and the next two are in C order
  typename Types::Out* out;
  void* winners;
  int64 rows, width;
};

// The best term so far, and the column of its entry. A NaN is best of all, and of equals the first is.
template <class Types, bool kIsMaximum>
struct Extreme {
  typename Types::Out term = {};
  typename Types::Index winner = -1;

  template <class T>
  __device__ static bool beats(T a, T b) {
    return (kIsMaximum ? a > b : a < b) || (a != a && b == b);
  }
  __device__ static Extreme of(const FoldArguments<Types>&, typename Types::Sum term, int64, int64 column, int64) {
    return {as_result<typename Types::Result>(term), typename Types::Index(column)};
  }
  __device__ void join(Extreme other) {
    const bool is_ahead = beats(other.term, term) || (other.winner < winner && !beats(term, other.term));
    if (other.winner >= 0 && (winner < 0 || is_ahead)) *this = other;
  }
  __device__ void store(const FoldArguments<Types>& a, int64 at) const {
    a.out[at] = term;
    if (a.winners) static_cast<typename Types::Index*>(a.winners)[at] = winner;
  }
};

// For the transposed matrix: the sum of the terms that this row won.
template <class Types, class Winner>
struct Won {
  typename Types::Sum sum = {};

  __device__ static Won of(const FoldArguments<Types>& a, typename Types::Sum term, int64 row, int64, int64 at) {
    return {read_only(static_cast<const Winner*>(a.winners) + at) == row ? term : 0};
  }
  __device__ void join(Won other) { sum += other.sum; }
  __device__ void store(const FoldArguments<Types>& a, int64 at) const { a.out[at] = sum; }
};

template <class Fold, int kVector>
struct Folds {
  Fold at[kVector];

  __device__ void join(const Folds& other) {
#pragma unroll
    for (int v = 0; v < kVector; ++v) at[v].join(other.at[v]);
  }
};

// This warp's share of a row, for a team of kTeam threads.
template <int kTeam, class Fold, int kLanes, int kVector, class Types>
__device__ Folds<Fold, kVector> fold_in_warp(const FoldArguments<Types>& a, int64 row, int64 first_column) {
  Folds<Fold, kVector> folds;
  const int64 end = first_column < a.width ? a.indptr[row + 1] : 0;
#pragma unroll 4
  for (int64 entry = a.indptr[row] + threadIdx.x % kTeam / kLanes; entry < end; entry += kTeam / kLanes) {
    const int64 column = read_only(a.indices + entry), at = column * a.width + first_column;
    const auto value = Types::term(read_only(a.values + entry));
    const auto loaded = read_only(reinterpret_cast<const Pack<typename Types::Operand, kVector>*>(a.dense + at));
#pragma unroll
    for (int v = 0; v < kVector; ++v) folds.at[v].join(Fold::of(a, value * Types::term(loaded.at[v]), row, column, at + v));
  }
#pragma unroll
  for (int distance = kLanes; distance < kWarp; distance *= 2) folds.join(from_partner(folds, distance));
  return folds;
}

template <class Types, class Fold, int kLanes, int kVector>
__global__ void __launch_bounds__(kBlock) fold_rows(const __grid_constant__ FoldArguments<Types> a) {
  using Own = Folds<Fold, kVector>;
  __shared__ uint4 memory[kRowsEach * kLanes * sizeof(Own) / sizeof(uint4) + 1];
  Own* shared = reinterpret_cast<Own*>(memory);
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int64 first_row = int64(blockIdx.x) * kRowsEach, own_row = first_row + warp;
  const auto is_long = [&](int64 row) { return a.indptr[row + 1] - a.indptr[row] > kLongRow; };

  for (int64 slab = int64(blockIdx.y) * kLanes * kVector; slab < a.width; slab += int64(gridDim.y) * kLanes * kVector) {
    const int64 column = slab + lane % kLanes * kVector;
    const auto store = [&](const Own& folds, int64 row) {
#pragma unroll
      for (int v = 0; v < kVector; ++v) {
        if (lane < kLanes && column < a.width) folds.at[v].store(a, row * a.width + column + v);
      }
    };
    if (own_row < a.rows && !is_long(own_row)) store(fold_in_warp<kWarp, Fold, kLanes, kVector>(a, own_row, column), own_row);

    for (int64 row = first_row; row < min(first_row + kRowsEach, a.rows); ++row) {
      if (!is_long(row)) continue;
      Own folds = fold_in_warp<kBlock, Fold, kLanes, kVector>(a, row, column);
      if (lane < kLanes) shared[warp * kLanes + lane] = folds;
      __syncthreads();
      if (warp == 0) {
        for (int other = 1; other < kRowsEach; ++other) folds.join(shared[other * kLanes + lane % kLanes]);
        store(folds, row);
      }
      __syncthreads();
    }
  }
}
