// One pass over a CSR structure that may be invalid: checks it and classes its rows by length.
//
// Threads take turns over the entries, then over the rows. Columns are sorted and distinct exactly when
// every entry that is not above its predecessor starts a row, so both kinds are counted and compared.
// With `measures_only`, no index is read; with no `indptr` and no rows, only the indices are. The last block
// to end hands the report to the host, and leaves zeros for the next launch.
#pragma once
#include "structure/row_lengths.cuh"

struct Report {  // starts as zeros
  uint64 faults;
  uint64 falls_inside_rows;
  uint64 nnz, longest;
  uint64 counts[kLengthBuckets];
  uint64 ended_blocks;
};

template <class Index, class Offset>
struct ValidationArguments {
  const Index* indices;
  const Offset* indptr;
  Report *report, *on_host;
  int64 rows, columns, nnz, measures_only;
};

template <class Index, class Offset>
__global__ void __launch_bounds__(kBlock) validate(const __grid_constant__ ValidationArguments<Index, Offset> a) {
  __shared__ unsigned counts[kLengthBuckets];
  __shared__ uint64 block_falls, block_longest;
  if (threadIdx.x < kLengthBuckets) counts[threadIdx.x] = 0;
  if (threadIdx.x == 0) block_falls = block_longest = 0;
  __syncthreads();

  const bool reads_ends = a.indptr && grid_thread() == 0;
  bool fault = reads_ends && !a.measures_only && (a.indptr[0] != 0 || a.indptr[a.rows] != a.nnz);
  if (reads_ends) atomicAdd(&a.report->nnz, uint64(a.indptr[a.rows]));
  int64 falls = 0, longest = 0;

  constexpr int kInFlight = 8;
  for (int64 first = int64(blockIdx.x) * kBlock * kInFlight; first < a.nnz; first += grid_stride() * kInFlight) {
    Index column[kInFlight], previous[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int64 at = first + i * kBlock + threadIdx.x;
      column[i] = at < a.nnz ? __ldg(a.indices + at) : 0;
      previous[i] = at < a.nnz && at > 0 ? __ldg(a.indices + at - 1) : -1;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      fault |= column[i] < 0 || column[i] >= a.columns;
      falls += column[i] <= previous[i];
    }
  }

  for (int64 row = grid_thread(); row < a.rows; row += grid_stride()) {
    const int64 begin = a.indptr[row], end = a.indptr[row + 1];
    if (begin < 0 || end < begin || (end > a.nnz && !a.measures_only)) {
      fault = true;
      continue;
    }
    if (!a.measures_only && 0 < begin && begin < end) falls -= a.indices[begin] <= a.indices[begin - 1];
    longest = max(longest, end - begin);
    atomicAdd(&counts[bucket_of(end - begin)], 1);
  }

  for (int distance = 1; distance < kWarp; distance *= 2) {
    falls += from_partner(falls, distance);
    longest = max(longest, from_partner(longest, distance));
  }
  if (threadIdx.x % kWarp == 0) {
    atomicAdd(&block_falls, uint64(falls));
    atomicMax(&block_longest, uint64(longest));
  }
  fault = __syncthreads_or(fault);
  if (threadIdx.x < kLengthBuckets && counts[threadIdx.x]) {
    atomicAdd(&a.report->counts[threadIdx.x], uint64(counts[threadIdx.x]));
  }
  if (threadIdx.x == 0) {
    if (fault) atomicAdd(&a.report->faults, 1ull);
    if (block_falls) atomicAdd(&a.report->falls_inside_rows, block_falls);
    if (block_longest) atomicMax(&a.report->longest, block_longest);
  }

  constexpr int kWords = sizeof(Report) / sizeof(uint64);
  if (threadIdx.x < kLengthBuckets) __threadfence();
  __syncthreads();
  const bool is_last = threadIdx.x == 0 && atomicAdd(&a.report->ended_blocks, 1ull) == gridDim.x - 1;
  if (__syncthreads_or(is_last) && threadIdx.x < kWords) {
    __threadfence();
    reinterpret_cast<uint64*>(a.on_host)[threadIdx.x] = atomicExch(reinterpret_cast<uint64*>(a.report) + threadIdx.x, 0ull);
  }
}
