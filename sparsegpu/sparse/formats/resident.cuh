// Partial sums of S @ dense, for runs of entries that fall in one tile of `dense` in shared memory.
//
// One block on each multiprocessor works through pieces of equal cost. A piece is a list of jobs: a tile, and
// a stretch of its slices for each warp. Each run writes one row of partial sums, which the gather adds.
#pragma once
#include "sparse/formats/tiles.cuh"

constexpr int kResidentWarps = 32;

struct Job {
  int tile;
  int first_slices[kResidentWarps + 1];
};

struct ResidentArguments {
  void* partials;  // rows of `slabs` slabs
  TileArguments tiles;
  const int* first_steps;  // of each slice
  const int* slots;        // the row of `partials` for each seat of each slice, or -1
  const Job* jobs;
  const int* first_jobs;  // of each piece
  int pieces, slabs;
};

template <class Shape>
__global__ void __launch_bounds__(kResidentWarps * kWarp, 1) resident(const __grid_constant__ ResidentArguments a) {
  using Part = Pack<typename Shape::Types::Sum, Shape::kVector>;
  extern __shared__ uint4 shared[];
  char* tile = reinterpret_cast<char*>(shared);
  const int warp = threadIdx.x / kWarp, seat = threadIdx.x % kWarp / Shape::kLanes;
  let_next_kernel_start();
  // Blocks that take the same pieces for different slabs run together, and share the entries in L2.
  const int turns = a.pieces * a.slabs;
  for (int turn = blockIdx.x * turns / gridDim.x; turn < (blockIdx.x + 1) * turns / gridDim.x; ++turn) {
    const int slab = turn / a.pieces, piece = turn % a.pieces;
    for (const Job* job = a.jobs + a.first_jobs[piece]; job < a.jobs + a.first_jobs[piece + 1]; ++job) {
      int slice = job->first_slices[warp];
      const int last = job->first_slices[warp + 1];
      __syncthreads();
      start_tile<Shape>(tile, a.tiles, job->tile, slab);
      Steps<Shape> steps(a.tiles, a.first_steps[slice]);
      int end = a.first_steps[slice + 1];
      finish_tile();
      for (; slice < last; ++slice) {
        const int slot = a.slots[slice * Shape::kRuns + seat], next_end = a.first_steps[slice + 2];
        typename Steps<Shape>::Sums sums = {};
        steps.add_until(end, tile, sums);
        Part* row = static_cast<Part*>(a.partials) + (int64(slot) * a.slabs + slab) * Shape::kChunks;
#pragma unroll
        for (int j = 0; j < Shape::kLoads; ++j) {
          if (slot >= 0) row[Shape::chunk(j)] = sums[j];
        }
        end = next_end;
      }
    }
  }
}
