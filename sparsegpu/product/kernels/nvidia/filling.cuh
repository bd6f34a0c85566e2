// A canonical CSR matrix with its zeros filled in, and the mending of a product that was made with one.
#pragma once
#include "product/kernels/product_types.cuh"
#include "structure/searching.cuh"

template <class Value, class Index, class Offset>
struct CsrRows {
  const Value* values;
  const Index* indices;
  const Offset* indptr;
  int64 rows;

  // The row's first entry in this column or a later one, or else the row's end.
  __device__ int64 entry_from(int64 row, int64 column) const {
    const int64 begin = indptr[row];  // columns are distinct, so at most `column` entries come before it
    return first_from(Index(column), indices, begin, min(int64(indptr[row + 1]), begin + column));
  }
};

template <class Value, class Index, class Offset, class T>
struct FillTilesArguments {
  CsrRows<Value, Index, Offset> matrix;
  T* filled;  // in C order, with rows of whole 16-byte words
  int64 first_row, first_column;
  int64 rows, columns;  // of `filled`, which has zeros beyond the matrix
  int64 stretch, stretches, stretches_across;  // a stretch is the columns of some adjacent tiles
  int team, span;  // the threads, and the columns, of one row of a tile
};

// Puts those of a thread's entries that lie in `span` columns into its row of the tile. Gives its next entry.
template <class Matrix, class T>
__device__ int64 lay_entries(const Matrix& matrix, int64 entry, int64 end, int step, int64 first_column, int span,
                             T* row) {
  constexpr int kInFlight = 4;
  for (bool is_inside = true; is_inside && entry < end;) {
    int64 columns[kInFlight];
    T values[kInFlight];
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      const int64 at = min(entry + n * step, end - 1);
      columns[n] = read_only(matrix.indices + at), values[n] = convert<T>(read_only(matrix.values + at));
    }
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      is_inside = is_inside && entry < end && columns[n] - first_column < span;
      if (is_inside) row[columns[n] - first_column] = values[n], entry += step;
    }
  }
  return entry;
}

// A block lays out each tile of a stretch in shared memory, so that each element is written once, in a whole word.
template <class Value, class Index, class Offset, class T>
__global__ void __launch_bounds__(kBlock)
    fill_tiles(const __grid_constant__ FillTilesArguments<Value, Index, Offset, T> a) {
  constexpr int kInWord = sizeof(uint4) / sizeof(T);
  const int member = threadIdx.x % a.team, tile_row = threadIdx.x / a.team;
  T* const own = dynamic_shared_memory<T>() + tile_row * a.span;
  uint4* const words = reinterpret_cast<uint4*>(own);
  wait_for_last_kernel();
  for (int64 number = blockIdx.x; number < a.stretches; number += gridDim.x) {
    const int64 down = a.stretches_across == 1 ? number : number / a.stretches_across;
    const int64 row = down * (kBlock / a.team) + tile_row, start = (number - down * a.stretches_across) * a.stretch;
    const int64 stored_row = a.first_row + row;
    const bool has_entries = row < a.rows && stored_row < a.matrix.rows;
    const int64 end = has_entries ? a.matrix.indptr[stored_row + 1] : 0;
    int64 entry = has_entries ? a.matrix.entry_from(stored_row, a.first_column + start) + member : 0;
    for (int64 left = start; left < min(start + a.stretch, a.columns); left += a.span) {
      const int span = int(min(int64(a.span), a.columns - left));
      for (int word = member; word < span / kInWord; word += a.team) words[word] = {};
      __syncthreads();
      entry = lay_entries(a.matrix, entry, end, a.team, a.first_column + left, span, own);
      __syncthreads();
      uint4* const to = reinterpret_cast<uint4*>(a.filled + row * a.columns + left);
      for (int word = member; row < a.rows && word < span / kInWord; word += a.team) to[word] = words[word];
    }
  }
}

template <class Value, class Index, class Offset, class T, class Out>
struct MendArguments {
  CsrRows<Value, Index, Offset> matrix;
  const T *dense, *bias;  // the bias, if there is one, has an element for each row of `out`
  Out* out;
  Scalar alpha;
  int64 rows, width, rows_each;
  int64 dense_row_step, dense_column_step, out_row_step, out_column_step;  // in elements
  int scales, transposed;
};

// One element of the product for each lane, from the stored entries alone. The warp finds kWarp of them at a time: the
// next in the row, or for the transpose, those that the next kWarp stored rows have in that column.
template <class Sum, class T, class Arguments>
__device__ Sum sum_of_stored_terms(const Arguments& a, int64 row, const T* dense_column, bool is_wanted) {
  constexpr int kInFlight = 4;
  const auto& matrix = a.matrix;
  const int64 end = a.transposed ? matrix.rows : matrix.indptr[row + 1];
  Precise<Sum> sum = {};
  for (int64 first = a.transposed ? 0 : matrix.indptr[row]; first < end; first += kWarp) {
    const int64 at = first + threadIdx.x % kWarp;
    const int64 entry = a.transposed && at < end ? matrix.entry_from(at, row) : at;
    const bool is_found =
        at < end && (!a.transposed || (entry < matrix.indptr[at + 1] && matrix.indices[entry] == row));
    const T value = is_found ? convert<T>(matrix.values[entry]) : T{};
    const int64 offset = (is_found && !a.transposed ? matrix.indices[entry] : at) * a.dense_row_step;
    Sum stage = {};
    for (unsigned found = __ballot_sync(kAllLanes, is_found); found;) {
      T factors[kInFlight], terms[kInFlight];
#pragma unroll
      for (int n = 0; n < kInFlight; ++n, found &= found - 1) {
        const T* term = dense_column + from_lane<kWarp>(offset, __ffs(found) - 1);
        const T factor = from_lane<kWarp>(value, __ffs(found) - 1);
        factors[n] = found ? factor : T{}, terms[n] = found && is_wanted ? *term : T{};
      }
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) stage = stage + convert<Sum>(factors[n]) * convert<Sum>(terms[n]);
    }
    sum = sum + convert<Precise<Sum>>(stage);
    if constexpr (!kIsComplex<Sum>) {  // a NaN stays one
      if (!__any_sync(kAllLanes, is_wanted &= sum == sum)) break;
    }
  }
  return convert<Sum>(sum);
}

// Times the zeros, an Inf or NaN in a column of `dense` spoils that whole column of `out`. So a warp, which owns
// `rows_each` rows of kWarp columns, looks at the first of them, and nearly always ends there. Otherwise it makes
// those of its elements again that are not finite.
template <class Value, class Index, class Offset, class T, class Sum, class Out>
__global__ void __launch_bounds__(kBlock) mend(const __grid_constant__ MendArguments<Value, Index, Offset, T, Out> a) {
  const unsigned across = (a.width + kWarp - 1) / kWarp, warp = grid_thread() / kWarp;
  const int64 first = warp / across * a.rows_each, column = int64(warp % across) * kWarp + threadIdx.x % kWarp;
  const T* const dense_column = a.dense + min(column, a.width - 1) * a.dense_column_step;
  wait_for_last_kernel();
  for (int64 row = first; row < min(first + a.rows_each, a.rows); ++row) {
    Out* const to = a.out + row * a.out_row_step + column * a.out_column_step;
    const bool is_spoiled = column < a.width && !is_finite(*to);
    if (!__any_sync(kAllLanes, is_spoiled)) return;
    Sum sum = sum_of_stored_terms<Sum>(a, row, dense_column, is_spoiled);
    if (a.scales) sum = a.alpha.template as<Sum>() * sum;
    if (a.bias) sum = sum + convert<Sum>(a.bias[row]);
    if (is_spoiled) *to = convert<Out>(sum);
  }
}
