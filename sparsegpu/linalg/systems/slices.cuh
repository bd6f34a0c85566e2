// A square matrix in the fewest bytes, for many products with one vector, in which a thread owns a row.
//
// The kWarp rows of a slice keep their stretch of the entries, in another order: all first entries, then all second
// ones, and so on. So a warp reads adjacent entries, and nothing is padded. A column is stored as its distance from the
// diagonal. The diagonal is kept apart, since it is often all that a narrow type can't hold.
#pragma once
#include "dense/tiles/operators.cuh"

// The lanes of a warp must go through their rows together.
template <class Offset>
struct SliceCursor {
  Offset begin, next;
  int length;

  __device__ SliceCursor(const Offset* indptr, int64 row, int64 rows) {
    begin = read_only(indptr + min(row, rows)), next = from_lane<kWarp>(begin, 0);
    length = int(read_only(indptr + min(row + 1, rows)) - begin);
  }

  __device__ bool any_has(int number) const { return __any_sync(kAllLanes, number < length); }

  // The place of the row's entry with this number, if it has one. Numbers must come in order.
  __device__ Offset place_of(int number) {
    const unsigned lanes = __ballot_sync(kAllLanes, number < length);
    const Offset place = next + __popc(lanes & ~(kAllLanes << threadIdx.x % kWarp));
    next += __popc(lanes);
    return place;
  }
};

template <class T, class Value, class Distance, class Offset>
struct Slices {
  Value* values;  // with zeros on the diagonal
  Distance* distances;
  T* diagonal;
  const Offset* indptr;
  int64 rows;

  __device__ T times(const T* vector, int64 row) const {
    constexpr int kInFlight = sizeof(T) > 8 ? 4 : 8;
    SliceCursor<Offset> cursor(indptr, row, rows);
    T sum = row < rows ? read_only(diagonal + row) * vector[row] : T{};
    for (int first = 0; cursor.any_has(first); first += kInFlight) {
      Value factors[kInFlight];
      Distance steps[kInFlight];
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) {
        const Offset place = cursor.place_of(first + n);
        const bool has_entry = first + n < cursor.length;
        factors[n] = has_entry ? read_only(values + place) : Value{}, steps[n] = has_entry ? read_only(distances + place) : 0;
      }
      T terms[kInFlight];
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) terms[n] = first + n < cursor.length ? (vector + row)[steps[n]] : T{};
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) sum = sum + convert<T>(factors[n]) * terms[n];
    }
    return sum;
  }
};

template <class T, class Value, class Distance, class Offset, class Given, class Index>
struct SlicingArguments {
  Slices<T, Value, Distance, Offset> slices;
  const Given* values;
  const Index* indices;
  int* misfits;  // two flags, which start as zeros: for a value, and for a distance, that its type can't hold
};

template <class T, class Value, class Distance, class Offset, class Given, class Index>
__global__ void __launch_bounds__(kBlock)
    lay_slices(const __grid_constant__ SlicingArguments<T, Value, Distance, Offset, Given, Index> a) {
  constexpr int kInFlight = 16;  // a lane reads whole sectors at once, or L1 would drop them between its reads
  const auto& slices = a.slices;
  bool is_rounded = false, is_far = false;
  for (int64 row = grid_thread(); row - threadIdx.x % kWarp < slices.rows; row += grid_stride()) {
    SliceCursor<Offset> cursor(slices.indptr, row, slices.rows);
    T diagonal = {};
    for (int first = 0; cursor.any_has(first); first += kInFlight) {
      Given given[kInFlight] = {};
      Index columns[kInFlight] = {};
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) {
        if (first + n >= cursor.length) continue;
        given[n] = read_only(a.values + cursor.begin + first + n), columns[n] = read_only(a.indices + cursor.begin + first + n);
      }
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) {
        const Offset place = cursor.place_of(first + n);
        if (first + n >= cursor.length) continue;
        const int64 distance = columns[n] - row;
        const Value value = distance ? convert<Value>(given[n]) : Value{};
        if (!distance) diagonal = convert<T>(given[n]);
        is_rounded |= distance && compare<kNotEqual>(convert<T>(value), convert<T>(given[n]));
        is_far |= Distance(distance) != distance;
        slices.values[place] = value, slices.distances[place] = Distance(distance);
      }
    }
    if (row < slices.rows) slices.diagonal[row] = diagonal;
  }
  if (is_rounded) a.misfits[0] = 1;
  if (is_far) a.misfits[1] = 1;
}
