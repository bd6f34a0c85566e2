// Partial sums of S @ dense, for runs of entries that fall in one tile of `dense` in shared memory.
//
// One block on each multiprocessor works through pieces of equal cost. A piece is a list of jobs: a tile, and
// a stretch of its slices for each warp. Each run writes one row of partial sums, which the gather adds.
#pragma once
#include "product/kernels/resident/tiles.cuh"

constexpr int kResidentWarps = 32;

struct Job {
  int tile;
  int first_slices[kResidentWarps + 1];
};

struct ResidentArguments {
  void* partials;  // rows of `slabs` slabs
  TileArguments tiles;
  const int* first_steps;  // of each slice; this and `slots` end with spare slices
  const int* slots;        // the row of `partials` for each position of each slice, or -1
  const Job* jobs;
  const int* first_jobs;  // of each piece
  int pieces, slabs;
};

// A warp's slices are one stream of steps, so its loads stay in flight from one slice into the next.
template <class Shape>
__device__ void run_job(const ResidentArguments& a, const Job& job, int slab, char* tile) {
  using Types = typename Shape::Types;
  using Value = typename Types::Value;
  using Part = Pack<typename Types::Sum, Shape::kVector>;
  const int warp = threadIdx.x / kWarp, position = threadIdx.x % kWarp / Shape::kLanes;
  int slice = job.first_slices[warp], step = a.first_steps[slice];
  const int last_step = a.first_steps[job.first_slices[warp + 1]];
  __syncthreads();
  start_tile<Shape>(tile, a.tiles, job.tile, slab);

  Step<Shape> ahead[Shape::kAhead];
#pragma unroll
  for (int i = 0; i < Shape::kAhead; ++i) ahead[i].fetch(a.tiles, step + i);
  int end = a.first_steps[slice + 1], next_end = a.first_steps[slice + 2];
  int slot = a.slots[slice * Shape::kRuns + position];
  typename Step<Shape>::Sums sums = {};
  const auto one_value = Types::term(Shape::kOneValue ? *static_cast<const Value*>(a.tiles.values) : Value{});
  wait_for_copies();
  __syncthreads();

#pragma unroll 1
  while (step < last_step) {
#pragma unroll
    for (int i = 0; i < Shape::kAhead; ++i) {
      if (i > 0 && step == last_step) break;
      const Step<Shape> entries = ahead[i];
      ahead[i].fetch(a.tiles, step + Shape::kAhead);
      entries.add_to(sums, tile, a.tiles.tile_rows, one_value);
      if (++step < end) continue;
      Part* row = static_cast<Part*>(a.partials) + (int64(slot) * a.slabs + slab) * Shape::kChunks;
#pragma unroll
      for (int j = 0; j < Shape::kLoads; ++j) {
        if (slot >= 0) row[Shape::chunk(j)] = sums[j];
        sums[j] = {};
      }
      ++slice;
      end = next_end, next_end = a.first_steps[slice + 2], slot = a.slots[slice * Shape::kRuns + position];
    }
  }
}

template <class Shape>
__global__ void __launch_bounds__(kResidentWarps * kWarp, 1) resident(const __grid_constant__ ResidentArguments a) {
  let_next_kernel_start();
  // Blocks that take the same pieces for different slabs run together, and share the entries in L2.
  const int turns = a.pieces * a.slabs;
  for (int turn = blockIdx.x * turns / gridDim.x; turn < (blockIdx.x + 1) * turns / gridDim.x; ++turn) {
    const int slab = turn / a.pieces, piece = turn % a.pieces;
    for (int job = a.first_jobs[piece]; job < a.first_jobs[piece + 1]; ++job) {
      run_job<Shape>(a, a.jobs[job], slab, dynamic_shared_memory<char>());
    }
  }
}
