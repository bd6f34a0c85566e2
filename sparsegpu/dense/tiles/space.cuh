// How the dense kernels find their elements. space.py builds the `Space` that they read.
//
// A tile has up to three sides. A side runs over any number of axes, as if they were flattened into one, so
// short axes waste no threads. Only the lengths of a tile's sides are compiled in: never a shape or a rank.
#pragma once
#include "runtime/jit/numbers.cuh"

constexpr int kOperands = 4;  // the target, then the inputs
constexpr int kSides = 3;

// Byte offsets into each operand, then a position along each side. Negative offsets wrap around.
template <class Index>
struct Place {
  Index offset[kOperands], start[kSides];

  __device__ void add(Index times, const Place& step) {
#pragma unroll
    for (int operand = 0; operand < kOperands; ++operand) offset[operand] += times * step.offset[operand];
#pragma unroll
    for (int side = 0; side < kSides; ++side) start[side] += times * step.start[side];
  }
};

// Where a flat index rolls over into its next axis, and what that adds to a place.
template <class Index>
struct Carry {
  Index multiplier, shift;  // divide by the count of elements before the carry
  Place<Index> step;

  __device__ Index count(Index index) const {
    if constexpr (sizeof(Index) == 4) {
      return __umulhi(index, multiplier) >> shift;
    } else {
      return __umul64hi(index, multiplier) >> shift;
    }
  }
};

// Axes flattened into one index.
template <class Index>
struct Run {
  Index length, first_carry, end_carry;
  Place<Index> step;
};

// Index: unsigned, and wide enough that no index or offset reaches its top bit.
template <class IndexType, int kCarries>
struct Space {
  using Index = IndexType;

  Run<Index> sides[kSides];
  Run<Index> blocks;  // the tiles that go to different blocks
  Run<Index> loop;    // what one block adds up
  Carry<Index> carries[kCarries];

  __device__ Place<Index> advance(Place<Index> place, const Run<Index>& run, Index index) const {
    place.add(index, run.step);
#pragma unroll 1
    for (int at = run.first_carry; at < int(run.end_carry); ++at) place.add(carries[at].count(index), carries[at].step);
    return place;
  }

  // The offsets in one operand of kCount indices, kStep apart.
  template <int kStep, int kCount>
  __device__ void locate(const Run<Index>& run, int operand, Index first, Index (&offsets)[kCount]) const {
#pragma unroll
    for (int n = 0; n < kCount; ++n) offsets[n] = (first + n * kStep) * run.step.offset[operand];
#pragma unroll 1
    for (int at = run.first_carry; at < int(run.end_carry); ++at) {
#pragma unroll
      for (int n = 0; n < kCount; ++n)
        offsets[n] += carries[at].count(first + n * kStep) * carries[at].step.offset[operand];
    }
  }
};

template <class Space>
struct Arguments {
  char* data[kOperands];
  Scalar scalars[kOperands];
  Space space;
};

__device__ inline char* shifted_by(char* data, unsigned offset) { return data + int(offset); }
__device__ inline char* shifted_by(char* data, uint64 offset) { return data + int64(offset); }

__device__ constexpr int larger(int a, int b) { return a > b ? a : b; }
__device__ constexpr int smaller(int a, int b) { return a < b ? a : b; }

// How many of the kMost indices from `start` on lie inside a run.
template <int kMost, class Index>
__device__ int room_in(const Run<Index>& run, Index start) {
  return run.length - start < kMost ? int(run.length - start) : kMost;
}

template <int kLength0, int kLength1, int kLength2>
struct Tile {
  static constexpr int kSize = kLength0 * kLength1 * kLength2;
  static_assert((kSize & (kSize - 1)) == 0, "a position splits into bit fields, one for each side");

  __device__ static constexpr int length(int side) { return side == 0 ? kLength0 : side == 1 ? kLength1 : kLength2; }
};

// Threads cover a tile in passes, along side kFirst and then kSecond. Each takes kWidth adjacent elements a pass.
template <class Tile, int kWidth, int kFirst = 0, int kSecond = 1, int kThreads = kBlock>
struct ThreadMap {
  static_assert(Tile::length(kFirst) % kWidth == 0, "adjacent elements lie along the first side");
  static constexpr int kEachPass = kThreads * kWidth, kPasses = larger(Tile::kSize / kEachPass, 1);

  __device__ static constexpr int length(int side) { return Tile::length(side); }
  // The positions between neighbours along a side.
  __device__ static constexpr int pitch(int side) {
    return side == kFirst ? 1 : length(kFirst) * (side == kSecond ? 1 : length(kSecond));
  }
  __device__ static constexpr int along(int side, unsigned position) { return position / pitch(side) % length(side); }
  __device__ static unsigned own_position() { return threadIdx.x * kWidth; }
  __device__ static bool takes_part() { return Tile::kSize >= kEachPass || own_position() < Tile::kSize; }
};

// The few indices along one side that a thread meets in all its passes.
template <class ThreadMap, int kSide, class Index>
struct SideIterator {
  static constexpr int kStep = larger(ThreadMap::kEachPass / ThreadMap::pitch(kSide), 1);
  static constexpr int kCount = larger(ThreadMap::length(kSide) / kStep, 1);

  Index offsets[kCount] = {};
  int room = 1;

  template <class Space>
  __device__ void aim(const Space& space, const Run<Index>& run, int operand, Index start) {
    if constexpr (ThreadMap::length(kSide) > 1) {
      const int own = ThreadMap::along(kSide, ThreadMap::own_position());
      space.template locate<kStep>(run, operand, start + own, offsets);
      room = room_in<ThreadMap::length(kSide)>(run, start) - own;
    }
  }
  __device__ Index offset(int pass) const { return offsets[ThreadMap::along(kSide, pass * ThreadMap::kEachPass) / kStep]; }
  __device__ bool has(int pass) const { return ThreadMap::along(kSide, pass * ThreadMap::kEachPass) < room; }
};

// Where a thread's elements of one operand lie in each pass.
template <class ThreadMap, class Index>
struct TileIterator {
  SideIterator<ThreadMap, 0, Index> x;
  SideIterator<ThreadMap, 1, Index> y;
  SideIterator<ThreadMap, 2, Index> z;

  // kMoved has a bit for each side along which the tile has moved.
  template <int kMoved = 7, class Space>
  __device__ void aim(const Space& space, int operand, const Place<Index>& tile) {
    if constexpr (kMoved & 1) x.aim(space, space.sides[0], operand, tile.start[0]);
    if constexpr (kMoved & 2) y.aim(space, space.sides[1], operand, tile.start[1]);
    if constexpr (kMoved & 4) z.aim(space, space.sides[2], operand, tile.start[2]);
  }
  __device__ Index offset(int pass) const { return x.offset(pass) + y.offset(pass) + z.offset(pass); }
  __device__ bool has(int pass) const { return ThreadMap::takes_part() && x.has(pass) && y.has(pass) && z.has(pass); }
};

// As in access.py.
enum AccessMode { kPacks, kRepeats, kBytes };

// How an operand's elements move: kWidth adjacent ones at a time, one that stands for kWidth, or byte by byte.
template <class T, int kWidthOf, int kMode, int kFirstOf, int kSecondOf>
struct Access {
  using Type = T;
  static constexpr int kWidth = kWidthOf, kFirst = kFirstOf, kSecond = kSecondOf;
  static constexpr int kDistinct = kMode == kRepeats ? 1 : kWidth;
  using Bits = typename Word<sizeof(T) * kDistinct>::Type;

  __device__ static Bits read(const char* address) {
    if constexpr (kMode != kBytes) return *reinterpret_cast<const Bits*>(address);
    Bits bits;
    memcpy(&bits, address, sizeof(Bits));
    return bits;
  }

  __device__ static T element(Bits bits, int at) {
    Pack<T, kDistinct> pack;
    memcpy(&pack, &bits, sizeof(Bits));
    return pack.at[at % kDistinct];
  }

  __device__ static void write(char* address, Pack<T, kWidth> pack) {
    Bits bits;
    memcpy(&bits, &pack, sizeof(Bits));
    if constexpr (kMode == kBytes && sizeof(Bits) == 2) {
      // Given a float16 straight from a conversion, CUDA 13.0 stores its value as the low byte, and not its bits.
      const unsigned swapped = __byte_perm(bits, 0, 0x4401);
      address[0] = swapped >> 8, address[1] = swapped;
    } else if constexpr (kMode == kBytes) {
      memcpy(address, &bits, sizeof(Bits));
    } else {
      *reinterpret_cast<Bits*>(address) = bits;
    }
  }
};
