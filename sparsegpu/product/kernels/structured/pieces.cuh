// Puts the matrix's values and the dense operand into the 16-bit pieces that the tensor cores multiply.
//
// A 16-bit number is its own piece. A float32 is (high + low / kLowScale) * scale, with two float16 pieces and a power
// of two that it shares with a row of the matrix, or with a tile of the operand. One that is too far below their
// largest to keep its precision becomes NaN. The results that it reaches are then not finite, and so are repaired.
#pragma once
#include "product/kernels/product_types.cuh"

constexpr int kStepDepth = 32;                // rows of the operand in one instruction
constexpr int kFragment = 256;                // values of 16 rows in one step
constexpr float kLowScale = 2048;             // so that the low piece has the high one's range
constexpr int kTopExponent = 14;              // of the largest high piece, which then can't round up to an infinity
constexpr float kLeastPiece = 1.0f / 32768;   // from here up, a term's error is at most 2^-19
// The bounds of the scales' exponents. Within them, no running sum overflows or becomes denormal.
constexpr int kMostRowExponent = 100, kMostTileExponent = 60;

template <class Number>
constexpr int kPiecesOf = kSame<Number, float> ? 2 : 1;

__device__ inline float two_to_the(int exponent) { return __uint_as_float(unsigned(exponent + 127) << 23); }

__device__ inline float larger_finite(float largest, float x) {
  return isfinite(x) ? fmax(largest, fabsf(x)) : largest;
}

// That of the block's largest number, within plus and minus `most`.
__device__ inline int shared_exponent(float largest, int most) {
  __shared__ float of_warps[kBlock / kWarp];
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) largest = fmax(largest, from_partner(largest, distance));
  __syncthreads();
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = largest;
  __syncthreads();
#pragma unroll
  for (int warp = 0; warp < kBlock / kWarp; ++warp) largest = fmax(largest, of_warps[warp]);
  return max(-most, min(most, int(__float_as_uint(largest) >> 23) - 127));
}

template <class Number>
__device__ Pack<unsigned short, kPiecesOf<Number>> pieces_of(Number x, int exponent) {
  if constexpr (kSame<Number, float>) {
    const float scaled = x * two_to_the(kTopExponent - exponent);
    const Half high = x != 0 && fabsf(scaled) < kLeastPiece ? Half{0x7fff} : convert<Half>(scaled);
    return {high.bits, convert<Half>((scaled - convert<float>(high)) * kLowScale).bits};
  } else {
    return {x.bits};
  }
}

template <class Number, class Offset>
struct ValueArguments {
  const Number* values;
  const Offset* indptr;
  const int* places;  // of each entry: among the fragments' values, or beyond them in `rest`
  const int* ranks;   // how many of the rows before each one are in tiles
  unsigned short* fragments;
  float* row_scales;
  Number* rest;
  int rows, in_fragments;
};

// Blocks take turns over the rows.
template <class Number, class Offset>
__global__ void split_values(const __grid_constant__ ValueArguments<Number, Offset> a) {
  constexpr int kPieces = kPiecesOf<Number>;
  for (int row = blockIdx.x; row < a.rows; row += gridDim.x) {
    const Offset first = a.indptr[row] + threadIdx.x, end = a.indptr[row + 1];
    int exponent = 0;
    if constexpr (kPieces == 2) {
      float largest = 0;
      for (Offset at = first; at < end; at += kBlock) {
        if (a.places[at] < a.in_fragments) largest = larger_finite(largest, a.values[at]);
      }
      exponent = shared_exponent(largest, kMostRowExponent);
    }
    if (threadIdx.x == 0 && a.ranks[row] < a.ranks[row + 1]) a.row_scales[a.ranks[row]] = two_to_the(exponent);
    for (Offset at = first; at < end; at += kBlock) {
      const int place = a.places[at];
      if (place >= a.in_fragments) {
        a.rest[place - a.in_fragments] = a.values[at];
        continue;
      }
      const auto pieces = pieces_of(a.values[at], exponent);
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        a.fragments[(int64(place / kFragment) * kPieces + piece) * kFragment + place % kFragment] = pieces.at[piece];
      }
    }
  }
}

// The rows of the operand for one stage, and one slab of their columns, as `multiply_sparse` reads them.
template <class Number_, int kColumns_, int kSteps_>
struct alignas(128) OperandTile {
  using Number = Number_;
  static constexpr int kColumns = kColumns_, kSteps = kSteps_, kPieces = kPiecesOf<Number>;
  using Eight = Pack<unsigned short, 8>;  // rows of one column

  Eight pieces[kSteps][kPieces][kColumns / 8][kStepDepth / 8][8];
  float scale;  // of its products, but for the row's own
};

template <class Tile, class Operand>
struct OperandArguments {
  const char* dense;
  Tile* tiles;             // slab by slab
  const int* dense_order;  // the row of `dense` at each depth, or -1
  int* is_spoiled;         // is cleared
  int64 dense_row_stride, width;
  int stages;
};

// A block owns a tile. A thread owns eight rows of a column, or several such.
template <class Tile, class Operand>
__global__ void __launch_bounds__(kBlock) split_operand(const __grid_constant__ OperandArguments<Tile, Operand> a) {
  using Number = typename Tile::Number;
  constexpr int kEights = Tile::kSteps * kStepDepth / 8, kAbreast = kBlock / Tile::kColumns, kHeld = kEights / kAbreast;
  static_assert(kEights % kAbreast == 0, "a tile must have work for every thread");
  let_next_kernel_start();
  if (grid_thread() == 0) *a.is_spoiled = 0;
  const int own = threadIdx.x % Tile::kColumns, first = threadIdx.x / Tile::kColumns;
  const int64 column = int64(blockIdx.x / a.stages) * Tile::kColumns + own;
  const auto* order = reinterpret_cast<const Pack<int, 8>*>(a.dense_order) + blockIdx.x % a.stages * kEights + first;

  Number held[kHeld][8] = {};
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const Pack<int, 8> rows = order[i * kAbreast];
#pragma unroll
    for (int k = 0; k < 8; ++k) {
      const auto* row = reinterpret_cast<const Operand*>(a.dense + rows.at[k] * a.dense_row_stride);
      if (rows.at[k] >= 0 && column < a.width) held[i][k] = convert<Number>(read_only(row + column));
    }
  }
  Tile& tile = a.tiles[blockIdx.x];
  int exponent = 0;
  if constexpr (Tile::kPieces == 2) {
    float largest = 0;
#pragma unroll
    for (int at = 0; at < 8 * kHeld; ++at) largest = larger_finite(largest, held[at / 8][at % 8]);
    exponent = shared_exponent(largest, kMostTileExponent);
    if (threadIdx.x == 0) tile.scale = two_to_the(exponent - 2 * kTopExponent);
  }
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const int eight = first + i * kAbreast;
#pragma unroll
    for (int piece = 0; piece < Tile::kPieces; ++piece) {
      typename Tile::Eight pieces;
#pragma unroll
      for (int k = 0; k < 8; ++k) pieces.at[k] = pieces_of(held[i][k], exponent).at[piece];
      tile.pieces[eight / 4][piece][own / 8][eight % 4][own % 8] = pieces;
    }
  }
}
