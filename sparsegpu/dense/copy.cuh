// target = source + beta * target between arrays of any strides, with a cast on the way.
//
// A block owns tiles of kRows x kColumns elements. Columns run along the target's fastest axis. When the
// source's fastest axis is another one, rows run along it and the tile turns in shared memory, so that
// reads and writes are both coalesced.
#pragma once
#include "runtime/numbers.cuh"

struct Axis {
  int64 extent, source_stride, target_stride;  // strides in bytes
};

template <int kOuterAxes>
struct CopyArguments {
  const char* source;  // null stands for zeros
  char* target;
  Scalar beta;
  int reads_target, conjugates;
  int64 tiles;
  Axis axes[2 + kOuterAxes];  // columns, rows, then the axes that a tile does not span
};

template <class T, bool kAligned>
__device__ T read(const char* address) {
  if constexpr (kAligned) return *reinterpret_cast<const T*>(address);
  T value;
  memcpy(&value, address, sizeof(T));
  return value;
}

template <bool kAligned, class T>
__device__ void write(char* address, T value) {
  if constexpr (kAligned) {
    *reinterpret_cast<T*>(address) = value;
  } else {
    memcpy(address, &value, sizeof(T));
  }
}

struct Tile {
  int64 source, target;  // byte offsets of the first element
  int rows, columns;     // those inside the array
};

// Neighbouring blocks go along the shorter of the two tiled axes, so that they share pages of memory.
template <int kRows, int kColumns, int kOuterAxes>
__device__ Tile locate_tile(const CopyArguments<kOuterAxes>& a, uint64 index) {
  const Axis across = a.axes[0], down = a.axes[1];
  const uint64 tiles_across = (across.extent + kColumns - 1) / kColumns;
  const uint64 tiles_down = (down.extent + kRows - 1) / kRows;
  const bool across_first = tiles_across <= tiles_down;
  const uint64 inner = across_first ? tiles_across : tiles_down;
  const uint64 outer = across_first ? tiles_down : tiles_across;
  const uint64 near = index % inner, far = kOuterAxes ? index / inner % outer : index / inner;
  const int64 column = (across_first ? near : far) * kColumns, row = (across_first ? far : near) * kRows;
  Tile tile = {column * across.source_stride + row * down.source_stride,
               column * across.target_stride + row * down.target_stride,
               int(min(int64(kRows), down.extent - row)), int(min(int64(kColumns), across.extent - column))};
  if constexpr (kOuterAxes > 0) {
    index /= inner * outer;
#pragma unroll
    for (int axis = 2; axis < 2 + kOuterAxes; ++axis) {
      const int64 at = index % a.axes[axis].extent;
      index /= a.axes[axis].extent;
      tile.source += at * a.axes[axis].source_stride;
      tile.target += at * a.axes[axis].target_stride;
    }
  }
  return tile;
}

struct Place {
  int row, column;
};

// Where this thread's element `turn` lies when threads run along kFast first.
template <int kFast, bool kRowsAreFast>
__device__ Place place_of(int turn) {
  const int fast = threadIdx.x % kFast + turn * kBlock % kFast;
  const int slow = threadIdx.x / kFast + turn * kBlock / kFast;
  return kRowsAreFast ? Place{fast, slow} : Place{slow, fast};
}

// kTurns: whether the tile goes through shared memory.
// kAligned: whether every element lies at a multiple of its size.
template <class Source, class Target, class Blend, int kRows, int kColumns, bool kTurns, int kOuterAxes,
          bool kAligned>
__global__ void __launch_bounds__(kBlock) copy(const __grid_constant__ CopyArguments<kOuterAxes> a) {
  static_assert(kRows * kColumns % kBlock == 0, "every thread moves the same number of elements");
  constexpr int kEach = kRows * kColumns / kBlock;
  const Axis across = a.axes[0], down = a.axes[1];

  for (int64 index = blockIdx.x; index < a.tiles; index += gridDim.x) {
    const Tile tile = locate_tile<kRows, kColumns>(a, index);
    Source held[kEach] = {};
#pragma unroll
    for (int turn = 0; turn < kEach; ++turn) {
      const auto [row, column] = place_of<kTurns ? kRows : kColumns, kTurns>(turn);
      const int64 offset = tile.source + row * down.source_stride + column * across.source_stride;
      if (a.source && row < tile.rows && column < tile.columns) {
        held[turn] = read<Source, kAligned>(a.source + offset);
      }
    }
    if constexpr (kTurns) {
      __shared__ Source turning[kRows][kColumns + 1];  // the odd pitch spreads a column over the banks
#pragma unroll
      for (int turn = 0; turn < kEach; ++turn) {
        const auto [row, column] = place_of<kRows, true>(turn);
        turning[row][column] = held[turn];
      }
      __syncthreads();
#pragma unroll
      for (int turn = 0; turn < kEach; ++turn) {
        const auto [row, column] = place_of<kColumns, false>(turn);
        held[turn] = turning[row][column];
      }
      __syncthreads();
    }
#pragma unroll
    for (int turn = 0; turn < kEach; ++turn) {
      const auto [row, column] = place_of<kColumns, false>(turn);
      char* target = a.target + tile.target + row * down.target_stride + column * across.target_stride;
      if constexpr (kIsComplex<Source>) {
        if (a.conjugates) held[turn].im = -held[turn].im;
      }
      if (row < tile.rows && column < tile.columns) {
        write<kAligned>(target, a.reads_target ? blend<Blend>(held[turn], a.beta, read<Target, kAligned>(target))
                                               : convert<Target>(held[turn]));
      }
    }
  }
}
