// Partial sums of S @ dense, for the entries in 2:4 tiles: those that have at most two in each group of four columns.
//
// A warp owns a band of 16 rows, whose values it loads straight into the registers that the tensor cores read. A block
// owns one part of the depth and one slab of columns, and goes through it in stages, each with one tile of `dense` in
// shared memory. The tensor cores truncate their sums, so after each stage these are added to totals that are rounded.
#pragma once
#include "product/kernels/structured/pieces.cuh"
#include "runtime/jit/warpgroup.cuh"

constexpr int kBandRows = 16;
constexpr int kStagesAhead = 2;  // by which L2 is asked for the values

template <class Tile_,
          int kWarps_,           // whole warpgroups; some multiply while the others load and add
          int kBuffers_,         // tiles in shared memory
          int kResidentBlocks_>  // on a multiprocessor, which limits the registers
struct StructuredShape {
  using Tile = Tile_;
  static constexpr int kWarps = kWarps_, kBuffers = kBuffers_, kResidentBlocks = kResidentBlocks_;
  static constexpr int kLag = kBuffers / 2;  // stages by which a warp may trail the first, and not hold it up
  static_assert(kWarps % 4 == 0 && Tile::kSteps % 2 == 0, "warps work in fours, and two steps share their positions");
};

struct StructuredArguments {
  const uint4* fragments;     // [band][step][piece][lane]
  const unsigned* positions;  // [band][step / 2][lane]
  const float* row_scales;
  const void* tiles;
  float* partials;  // [row][part][column]
  int* is_spoiled;  // is set if any of them is not finite
  int bands, stages, parts, part_stages, slabs;
};

// A warp's values for one stage.
template <class Tile>
struct Fragments {
  static constexpr int kSteps = Tile::kSteps, kWords = kSteps * Tile::kPieces * kWarp, kPositions = kSteps / 2 * kWarp;
  uint4 values[Tile::kPieces][kSteps];
  unsigned positions[kSteps / 2];

  __device__ void load(const StructuredArguments& a, int64 stage, int piece) {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      values[piece][step] = __ldcs(a.fragments + stage * kWords + (step * Tile::kPieces + piece) * kWarp + lane);
      if (piece == 0 && step % 2) {
        positions[step / 2] = __ldcs(a.positions + stage * kPositions + step / 2 * kWarp + lane);
      }
    }
  }

  __device__ static void prefetch(const StructuredArguments& a, int64 stage) {
    if (threadIdx.x % kWarp) return;
    prefetch_bulk_to_l2(a.fragments + stage * kWords, kWords * sizeof(uint4));
    prefetch_bulk_to_l2(a.positions + stage * kPositions, kPositions * sizeof(unsigned));
  }

  // Queues the products of one piece of these values with one of the tile, from kStep on.
  template <bool kAdds, int kStep = 0, class Sums>
  __device__ void multiply(Sums& sums, int piece, const Tile& tile, int tile_piece) const {
    const auto* dense = tile.pieces[kStep][tile_piece];
    if constexpr (kSame<typename Tile::Number, BFloat16>) {
      multiply_sparse<BFloat16, kStep % 2, kAdds>(sums, values[piece][kStep], positions[kStep / 2], dense);
    } else {
      multiply_sparse<Half, kStep % 2, kAdds>(sums, values[piece][kStep], positions[kStep / 2], dense);
    }
    if constexpr (kStep + 1 < kSteps) multiply<true, kStep + 1>(sums, piece, tile, tile_piece);
  }
};

// The ring of tiles in shared memory. The first warp fills it, between its own stages.
template <class Shape>
struct Ring {
  static constexpr int kBuffers = Shape::kBuffers;
  typename Shape::Tile tiles[kBuffers];
  Barrier filled[kBuffers], emptied[kBuffers];

  __device__ void fill(const typename Shape::Tile* source, int stage) {
    const int buffer = stage % kBuffers;
    if (stage >= kBuffers) emptied[buffer].wait_for(stage / kBuffers - 1);
    if (threadIdx.x == 0) filled[buffer].arrive_with_copy(tiles + buffer, source + stage, sizeof(*tiles));
    __syncwarp();
  }
};

template <class Shape>
__global__ void __launch_bounds__(Shape::kWarps* kWarp, Shape::kResidentBlocks)
    structured(const __grid_constant__ StructuredArguments a) {
  using Tile = typename Shape::Tile;
  constexpr int kHigh = 0, kLow = 1, kSums = Tile::kColumns / 2;
  let_next_kernel_start();
  // Blocks that run together share values, if there are several slabs, and else tiles.
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, slab = blockIdx.x % a.slabs, part = blockIdx.y;
  const int band = blockIdx.x / a.slabs * Shape::kWarps + warp, first_stage = part * a.part_stages;
  const int stages = min(a.part_stages, a.stages - first_stage);
  const int64 own = int64(min(band, a.bands - 1)) * a.stages + first_stage;  // a spare warp must still take part
  const Tile* source = static_cast<const Tile*>(a.tiles) + int64(slab) * a.stages + first_stage;

  Fragments<Tile> fragments;
#pragma unroll
  for (int piece = 0; piece < Tile::kPieces; ++piece) fragments.load(a, own, piece);
  for (int stage = 1; stage < min(kStagesAhead, stages); ++stage) fragments.prefetch(a, own + stage);
  auto& ring = *dynamic_shared_memory<Ring<Shape>>();
  if (threadIdx.x < Shape::kBuffers) {
    ring.filled[threadIdx.x].expect(1), ring.emptied[threadIdx.x].expect(Shape::kWarps);
  }
  __syncthreads();
  wait_for_last_kernel();
  for (int stage = 0; warp == 0 && stage < min(Shape::kBuffers - Shape::kLag, stages); ++stage) {
    ring.fill(source, stage);
  }

  float totals[kSums] = {}, sums[kSums] = {};
#pragma unroll 1
  for (int stage = 0; stage < stages; ++stage) {
    const int buffer = stage % Shape::kBuffers, coming = stage + Shape::kBuffers - Shape::kLag;
    const int64 next = own + min(stage + 1, stages - 1);
    if (warp == 0 && coming < stages) ring.fill(source, coming);
    if (stage + kStagesAhead < stages) fragments.prefetch(a, own + stage + kStagesAhead);
    ring.filled[buffer].wait_for(stage / Shape::kBuffers);
    const Tile& tile = ring.tiles[buffer];
    float scale = 1;
    if constexpr (Tile::kPieces == 2) {  // the product of the low pieces is below float32's precision
      scale = source[stage].scale;  // not from the ring, so that only the tensor cores read what a copy overwrites
      run_products(sums, [&] {
        fragments.template multiply<false>(sums, kLow, tile, kHigh);
        fragments.template multiply<true>(sums, kHigh, tile, kLow);
      });
      fragments.load(a, next, kLow);
#pragma unroll
      for (int at = 0; at < kSums; ++at) sums[at] *= 1 / kLowScale;
    }
    run_products(sums, [&] { fragments.template multiply<Tile::kPieces == 2>(sums, kHigh, tile, kHigh); });
    fragments.load(a, next, kHigh);
    __syncwarp();
    if (lane == 0) ring.emptied[buffer].arrive();
#pragma unroll
    for (int at = 0; at < kSums; ++at) totals[at] += sums[at] * scale;
  }

  if (band >= a.bands) return;
  float zero = 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int64 row = band * kBandRows + half * 8 + lane / 4;
    const float scale = a.row_scales[row];
    auto* pairs =
        reinterpret_cast<Pack<float, 2>*>(a.partials + ((row * a.parts + part) * a.slabs + slab) * Tile::kColumns);
#pragma unroll
    for (int j = 0; j < kSums / 4; ++j) {
      const Pack<float, 2> pair = {totals[4 * j + 2 * half] * scale, totals[4 * j + 2 * half + 1] * scale};
      pairs[4 * j + lane % 4] = pair, zero += 0 * pair.at[0] + 0 * pair.at[1];
    }
  }
  if (zero != 0) *a.is_spoiled = 1;
}
