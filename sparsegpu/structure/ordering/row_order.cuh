// Lists a matrix's rows from the longest bucket to the shortest.
//
// A block owns a window of consecutive rows. It reserves a stretch of each bucket's part of the list and
// fills it from its longer rows to its shorter, so that neighbours in the list are alike and were near
// each other in the matrix. The exact order depends on timing. No result does, since how a row is summed
// depends only on its bucket.
#pragma once
#include "structure/row_lengths.cuh"

constexpr int kRowsEach = 8;  // a window is kRowsEach * kBlock rows

template <class Offset>
struct ListedRow {
  Offset row, begin, length;
};

template <class Offset>
struct OrderArguments {
  const Offset* indptr;
  ListedRow<Offset>* list;
  uint64* filled;  // of each bucket's part; starts as zeros
  int64 rows;
  int64 counts[kLengthBuckets];
};

// Grades are steps of length inside a bucket.
template <int kBits>
__device__ int grade_of(int64 length, int bucket) {
  static_assert(kBits >= kFirstBucket, "each length of the first bucket is a grade");
  return bucket == kFirstBucket ? int(length) : int((length - 1) >> max(bucket - 1 - kBits, 0)) & ((1 << kBits) - 1);
}

template <class Offset, int kGradeBits = kFirstBucket>
__global__ void __launch_bounds__(kBlock) order_rows(const __grid_constant__ OrderArguments<Offset> a) {
  constexpr int kGrades = (1 << kGradeBits) + 1;
  __shared__ unsigned counts[kLengthBuckets][kGrades];
  __shared__ int64 starts[kLengthBuckets][kGrades];
  for (int at = threadIdx.x; at < kLengthBuckets * kGrades; at += kBlock) counts[at / kGrades][at % kGrades] = 0;
  __syncthreads();

  const int64 first = int64(blockIdx.x) * kRowsEach * kBlock + threadIdx.x;
  ListedRow<Offset> rows[kRowsEach];
  unsigned ranks[kRowsEach];
#pragma unroll
  for (int i = 0; i < kRowsEach; ++i) {
    const int64 row = first + i * kBlock;
    if (row < a.rows) rows[i] = {Offset(row), a.indptr[row], a.indptr[row + 1] - a.indptr[row]};
  }
#pragma unroll
  for (int i = 0; i < kRowsEach; ++i) {
    if (first + i * kBlock < a.rows) {
      const int bucket = bucket_of(rows[i].length);
      ranks[i] = atomicAdd(&counts[bucket][grade_of<kGradeBits>(rows[i].length, bucket)], 1);
    }
    __syncthreads();  // keeps the ranks near the order of the rows
  }

  if (const int bucket = threadIdx.x; bucket < kLengthBuckets) {
    uint64 total = 0;
    for (unsigned count : counts[bucket]) total += count;
    int64 start = total ? atomicAdd(&a.filled[bucket], total) : 0;
    for (int longer = bucket + 1; longer < kLengthBuckets; ++longer) start += a.counts[longer];
    for (int grade = kGrades - 1; grade >= 0; --grade) {
      starts[bucket][grade] = start;
      start += counts[bucket][grade];
    }
  }
  __syncthreads();

#pragma unroll
  for (int i = 0; i < kRowsEach; ++i) {
    if (first + i * kBlock < a.rows) {
      const int bucket = bucket_of(rows[i].length);
      a.list[starts[bucket][grade_of<kGradeBits>(rows[i].length, bucket)] + ranks[i]] = rows[i];
    }
  }
}
