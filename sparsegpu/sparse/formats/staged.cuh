// out = alpha * S @ dense + beta * out, streaming every tile of `dense` through shared memory.
//
// A warp owns one slice of whole rows, whose sums stay in registers. While it works on one tile, the next is
// copied into a second buffer. blockIdx.y picks the slab of columns.
#pragma once
#include "sparse/formats/tiles.cuh"

struct StagedArguments {
  char* out;
  Scalars scalars;
  TileArguments tiles;
  const int* first_steps;  // of each slice in each tile
  const int* rows;         // at each seat of each slice, or -1
  int64 out_row_stride, out_column_stride;
  int tile_count, buffer_bytes;
};

template <class Shape>
__global__ void __launch_bounds__(1024, 1) staged(const __grid_constant__ StagedArguments a) {
  using Types = typename Shape::Types;
  extern __shared__ uint4 shared[];
  const auto buffer = [&](int tile) { return reinterpret_cast<char*>(shared) + tile % 2 * a.buffer_bytes; };
  // Slices are sorted by length, and are dealt to the blocks in turn so that those are alike.
  const int slice = threadIdx.x / kWarp * gridDim.x + blockIdx.x, slab = blockIdx.y;
  const int* first_steps = a.first_steps + int64(slice) * a.tile_count;

  start_tile<Shape>(buffer(0), a.tiles, 0, slab);
  Steps<Shape> steps(a.tiles, first_steps[0]);
  typename Steps<Shape>::Sums sums = {};
  for (int tile = 0; tile < a.tile_count; ++tile) {
    const int end = first_steps[tile + 1];
    finish_tiles();
    if (tile + 1 < a.tile_count) start_tile<Shape>(buffer(tile + 1), a.tiles, tile + 1, slab);
    steps.add_until(end, buffer(tile), sums);
  }

  const int row = a.rows[slice * Shape::kRuns + threadIdx.x % kWarp / Shape::kLanes];
#pragma unroll
  for (int j = 0; j < Shape::kLoads; ++j) {
#pragma unroll
    for (int v = 0; v < Shape::kVector; ++v) {
      const int column = slab * Shape::kSlab + Shape::chunk(j) * Shape::kVector + v;
      auto* out = reinterpret_cast<typename Types::Out*>(a.out + row * a.out_row_stride + column * a.out_column_stride);
      if (row >= 0 && column < a.tiles.width) *out = a.scalars.applied<Types>(sums[j].at[v], out);
    }
  }
}
