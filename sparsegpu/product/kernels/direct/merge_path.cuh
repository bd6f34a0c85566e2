// out = alpha * S @ x + beta * out for one column, divided evenly however long the rows are.
//
// The merge path lists each row's entries and then its end. A block owns one chunk of that list. It makes all the
// chunk's terms with coalesced loads, adds them up row by row in a segmented scan, and stores the rows that lie wholly
// inside. `join_chunks` finishes the others.
#pragma once
#include "product/kernels/product_types.cuh"

template <class Offset>
struct ChunkArguments {
  const Offset* indptr;
  Offset* first_rows;
  int64 rows, chunks, chunk;
};

// For each chunk, and the end of the last: how many rows end before it.
template <class Offset>
__global__ void find_chunks(const __grid_constant__ ChunkArguments<Offset> a) {
  for (int64 at = grid_thread(); at <= a.chunks; at += grid_stride()) {
    int64 low = 0, high = a.rows;
    while (low < high) {
      const int64 middle = (low + high) / 2;
      if (a.indptr[middle + 1] + middle < at * a.chunk) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    a.first_rows[at] = low;
  }
}

template <class Types>
struct MergePathArguments {
  const typename Types::Index* indices;
  const typename Types::Offset *indptr, *first_rows;
  const typename Types::Value* values;
  const char* dense;
  char* out;
  typename Types::Sum* shared_rows;  // for each chunk, its share of the row that it starts in and of the one it ends in
  int64 chunks, path, dense_stride, out_stride;
  int value_step;  // 0 if the first value stands for all
  Scalars scalars;
};

template <class Types>
__device__ void store_row(const MergePathArguments<Types>& a, int64 row, typename Types::Sum sum) {
  auto* to = reinterpret_cast<typename Types::Out*>(a.out + row * a.out_stride);
  *to = a.scalars.template applied<Types>(sum, to);
}

// Each thread has an unfinished sum, its `tail`, which continues the last thread's unless a row ends in this one. Gives
// the sum that reaches this thread, and makes `tail` the one that leaves it.
template <class Sum>
__device__ Sum carried_in(Sum& tail, bool has_end) {
  __shared__ Sum warp_tails[kBlock / kWarp];
  __shared__ bool warp_ends[kBlock / kWarp];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const unsigned ends = __ballot_sync(kAllLanes, has_end) & (kAllLanes >> (kWarp - 1 - lane));  // up to this lane
  const int first = ends ? 63 - __clzll(ends) : 0;
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const Sum below = from_lane<kWarp>(tail, lane - distance);
    if (lane - distance >= first) tail = below + tail;
  }
  if (lane == kWarp - 1) warp_tails[warp] = tail, warp_ends[warp] = ends;
  __syncthreads();
  Sum incoming = {};
#pragma unroll
  for (int earlier = 0; earlier < kBlock / kWarp - 1; ++earlier) {
    if (earlier < warp) incoming = warp_ends[earlier] ? warp_tails[earlier] : incoming + warp_tails[earlier];
  }
  if (!ends) tail = incoming + tail;
  const Sum before = from_lane<kWarp>(tail, lane - 1);
  return lane ? before : incoming;
}

template <class Types, int kItems>  // of the list, for each thread
__global__ void __launch_bounds__(kBlock) merge_path(const __grid_constant__ MergePathArguments<Types> a) {
  using Sum = typename Types::Sum;
  using Ends = Pack<bool, kItems>;
  constexpr int kChunk = kBlock * kItems;
  __shared__ Sum terms[kChunk + kChunk / kWarp];  // the gaps keep a thread's adjacent terms in other banks
  __shared__ Ends ends[kBlock];                   // whether a term is its row's last
  const auto term = [&](unsigned at) -> Sum& { return terms[at + at / kWarp]; };
  let_next_kernel_start();
  const int64 first_row = a.first_rows[blockIdx.x], start = int64(blockIdx.x) * kChunk, first = start - first_row;
  const int rows = a.first_rows[blockIdx.x + 1] - first_row, entries = min(a.path - start, int64(kChunk)) - rows;
  const auto* indptr = a.indptr + first_row;
  const auto* indices = in_registers(a.indices + first);
  const auto* values = in_registers(a.values + first * a.value_step);

  typename Types::Index columns[kItems];
  typename Types::Value factors[kItems] = {};
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const int at = i * kBlock + threadIdx.x;
    columns[i] = at < entries ? read_only(indices + at) : -1;
    if (at < entries) factors[i] = read_only(values + at * a.value_step);
  }
  ends[threadIdx.x] = {};
  __syncthreads();
  for (int row = threadIdx.x; row < rows; row += kBlock) {
    const int end = indptr[row + 1] - first;
    if (end > max(indptr[row] - first, int64(0))) ends[(end - 1) / kItems].at[(end - 1) % kItems] = true;
  }
  typename Types::Operand operands[kItems] = {};
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const auto* from = reinterpret_cast<const typename Types::Operand*>(a.dense + columns[i] * a.dense_stride);
    if (columns[i] >= 0) operands[i] = read_only(from);
  }
#pragma unroll
  for (int i = 0; i < kItems; ++i) term(i * kBlock + threadIdx.x) = Types::term(factors[i]) * Types::term(operands[i]);
  __syncthreads();

  // Each row's last term becomes its sum.
  const Ends own = ends[threadIdx.x];
  Sum tail = {};
  int first_end = -1;
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const int at = threadIdx.x * kItems + i;
    tail = tail + term(at);
    if (own.at[i]) term(at) = tail, tail = {}, first_end = first_end < 0 ? at : first_end;
  }
  const Sum carried = carried_in(tail, first_end >= 0);
  if (first_end >= 0) term(first_end) = carried + term(first_end);
  if (threadIdx.x == kBlock - 1) a.shared_rows[2 * blockIdx.x + 1] = tail;
  __syncthreads();
  for (int row = threadIdx.x; row < rows; row += kBlock) {
    const int64 begin = indptr[row] - first, end = indptr[row + 1] - first;
    const Sum sum = end > max(begin, int64(0)) ? term(end - 1) : Sum{};
    if (begin < 0) {
      a.shared_rows[2 * blockIdx.x] = sum;
    } else {
      store_row(a, first_row + row, sum);
    }
  }
}

// A warp owns a chunk, and stores the row that ends there if it began in an earlier one.
template <class Types, int kItems>
__global__ void join_chunks(const __grid_constant__ MergePathArguments<Types> a) {
  using Total = Precise<typename Types::Sum>;
  constexpr int kChunk = kBlock * kItems;
  const int64 chunk = min(grid_thread() / kWarp, a.chunks - 1), lane = threadIdx.x % kWarp;
  const int64 row = a.first_rows[chunk], first = (a.indptr[row] + row) / kChunk;
  const bool ends_here = grid_thread() / kWarp == chunk && row < a.first_rows[chunk + 1];
  wait_for_last_kernel();
  if (!ends_here || first == chunk) return;
  Total total = {};
#pragma unroll 4
  for (int64 at = first + lane; at <= chunk; at += kWarp) {
    total = total + convert<Total>(a.shared_rows[2 * at + (at < chunk)]);
  }
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) total = total + from_partner(total, distance);
  if (lane == 0) store_row(a, row, convert<typename Types::Sum>(total));
}
