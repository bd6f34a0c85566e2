"""cuBLAS on the matrix with its zeros filled in: on tensor cores, for the 16-bit types."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

from sparsegpu.dense.contraction.blas import MOST_LEAD_BYTES, gemm, gemm_with_bias, leading_dimension
from sparsegpu.dense.elementwise.copy import copy, packed, ready
from sparsegpu.product.kernels.interface import Candidate, Format, Operands, Problem
from sparsegpu.product.kernels.nvidia.filling import fill, mend, mending_kernel
from sparsegpu.product.kernels.nvidia.repair import Repairing, repair
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import WIDEST_ACCESS, Shape, View, view_of
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.driver import cupy
from sparsegpu.runtime.dtypes import DType
from sparsegpu.runtime.jit.kernels import compile_ahead
from sparsegpu.structure.pattern import Pattern

LEAST_DENSITY = {2: 0.02, 4: 0.15, 8: 0.1, 16: 0.1}  # by the size of an element
_WIDE = 256  # from here, cuBLAS no longer waits for the filled matrix's bytes
_ALIGNMENT = 16  # elements in a padded row, for the fastest kernels
_MOST_TERMS = 2048  # of a running sum in float32, so that it is about as accurate as the gather's


def lead_for(columns: int) -> int:
    return columns + -columns % _ALIGNMENT


def in_whole_words(extent: int, dtype: DType) -> int:
    """Of 16 bytes. On other extents, cuBLAS takes several times as long in 16 bits."""
    return (
        extent + -extent % (WIDEST_ACCESS // dtype.itemsize) if dtypes.is_16_bit_float(dtype) and extent > 1 else extent
    )


def suits_cublas(shape: Shape, width: int, dtype: DType) -> bool:
    """Whether it takes the leading dimensions, in any order of the operands and with sums in 32 bits."""
    return (max(*shape, width) + _ALIGNMENT) * dtypes.widened(dtype).itemsize <= MOST_LEAD_BYTES


def _corner(matrix: View, shape: Shape) -> View:
    return matrix.restrided(shape, matrix.strides)


def _runs_down(matrix: View | None) -> bool:
    return matrix is not None and min(matrix.shape) > 1 and abs(matrix.strides[0]) < abs(matrix.strides[1])


def _serves(matrix: View, shape: Shape, dtype: DType) -> bool:
    """Whether cuBLAS's fastest kernels take it where it lies, as a matrix of this shape and type."""
    if matrix.shape != shape or matrix.dtype != dtype or matrix.pointer % WIDEST_ACCESS or not matrix.is_aligned():
        return False
    found = leading_dimension(shape, matrix.strides, dtype.itemsize)
    return found is not None and found[1] == in_whole_words(found[1], dtype)


def _scratch(context: LaunchContext, shape: Shape, dtype: DType, is_column_major: bool) -> View:
    return context.scratch(shape[::-1], dtype).T if is_column_major else context.scratch(shape, dtype)


class Gemm(Repairing):
    """It takes operands and results of any layout, and leaves those in C or F order where they lie."""

    adds_bias, clue = True, "row"
    transposed = False  # whether the product is with the pattern's transpose

    def stored_values(self, operands: Operands) -> View:
        """In CSR's order."""
        return operands.values

    def bands(self, context: LaunchContext, operands: Operands, shape: Shape, dtype: DType) -> Iterable[View]:
        """The filled matrix as it is multiplied, padded with zeros to `shape`, from the top down."""
        raise NotImplementedError

    def run(self, context: LaunchContext, operands: Operands) -> None:
        values, out, transposed = self.stored_values(operands), operands.out, self.transposed
        dtype = dtypes.product_type(values.dtype, operands.dense.dtype)
        given, matrix = operands.dense.as_matrix(), out.as_matrix()
        if given is None:
            given = cast(View, packed(context, operands.dense, dtype).as_matrix())
        # An extent is padded wherever it runs along memory, in any of the three matrices.
        reads_columns, writes_columns = _runs_down(given), _runs_down(matrix)
        rows = in_whole_words(out.shape[0], dtype) if transposed or writes_columns else out.shape[0]
        width = given.shape[1] if reads_columns and writes_columns else in_whole_words(given.shape[1], dtype)
        depth, dense = in_whole_words(given.shape[0], dtype), given

        if not _serves(given, (depth, width), dtype):
            dense = _scratch(context, (depth, width), dtype, reads_columns)
            if dense.shape != given.shape:
                first = given.shape[0] * dense.strides[0] if width == given.shape[1] and not reads_columns else 0
                context.zero(dense.pointer + first, dense.size * dtype.itemsize - first)
            copy(context, given, _corner(dense, given.shape))
        is_apart = not (out.may_overlap(dense) or out.may_overlap(values))
        if matrix is not None and not operands.beta and is_apart and _serves(matrix, (rows, width), dtype):
            target = matrix
        else:
            target = _scratch(context, (rows, width), dtypes.widened(dtype), writes_columns)

        bias = operands.bias and ready(context, operands.bias, dtype)
        # Zeros add no error, so short rows need no stages. The lengths of the columns are not known.
        is_long = (given.shape[0] if transposed else operands.pattern.lengths.longest) > _MOST_TERMS
        first, most_terms = 0, _MOST_TERMS if is_long and dtypes.real(dtype) == dtypes.FLOAT32 else 0
        for band in self.bands(context, operands, (rows, depth), dtype):
            part = slice(first, first := first + band.shape[0])
            if bias:
                own = bias.sliced(slice(part.start, min(part.stop, bias.size)))
                gemm_with_bias(context, band, dense, target.sliced(part), own, operands.alpha, most_terms)
            else:
                gemm(context, band, dense, target.sliced(part), operands.alpha, 0, most_terms)
        result = _corner(target, (out.shape[0], given.shape[1]))
        made = replace(operands, values=values, dense=_corner(dense, given.shape), out=result, beta=0, bias=bias)
        if transposed or bias or reads_columns or writes_columns:
            mend(context, made, transposed)
        else:  # the gather is the quicker at a repair, where it can serve
            repair(context, made, self.clue)
        if target is not matrix:
            copy(context, result if matrix else _stacked(result, out.shape), matrix or out, operands.beta)


def _stacked(matrix: View, shape: Shape) -> View:
    """With its columns split into the later axes of `shape`."""
    steps = (matrix.strides[1] * math.prod(shape[axis + 1 :]) for axis in range(1, len(shape)))
    return matrix.restrided(shape, (matrix.strides[0], *steps))


class _KeptGemm(Gemm):
    def stored_values(self, operands: Operands) -> View:
        return operands.values.sliced(slice(operands.values.size - operands.pattern.nnz, operands.values.size))

    def bands(self, context: LaunchContext, operands: Operands, shape: Shape, dtype: DType) -> Iterable[View]:
        lead = lead_for(operands.pattern.shape[1])
        return [operands.values.restrided(shape, (lead * dtype.itemsize, dtype.itemsize))]

    def compile_ahead(self, context: LaunchContext, operands: Operands) -> None:
        if _runs_down(operands.dense):
            compile_ahead(context.device, mending_kernel(operands.pattern, *[operands.values.dtype] * 3))
        else:
            super().compile_ahead(context, operands)


class Filled(Format):
    is_sparse = False

    def __init__(self, pattern: Pattern, dtype: DType) -> None:
        super().__init__(pattern, _KeptGemm())
        self._dtype, self._shape = dtype, (in_whole_words(pattern.shape[0], dtype), lead_for(pattern.shape[1]))
        self.slots = math.prod(self._shape) + pattern.nnz

    def bytes_with(self, value_type: DType) -> int:
        return self.slots * self._dtype.itemsize

    def takes_columns(self, problem: Problem, array: View, is_result: bool) -> bool:
        return True

    def pack(self, values: Any) -> Any:
        """The full matrix, then CSR's values, from which non-finite results are recomputed."""
        array, size = cupy.ndarray(self.slots, self._dtype), math.prod(self._shape)
        with LaunchContext(self.device) as context:
            fill(context, self.pattern, view_of(values), view_of(array[:size].reshape(self._shape)))
            copy(context, view_of(values), view_of(array[size:]))
        return array


@dataclass(frozen=True)
class Dense(Candidate):
    dtype: DType

    def __str__(self) -> str:
        return "dense, by cuBLAS"

    def build(self, problem: Problem) -> Format:
        return Filled(problem.pattern, self.dtype)


def candidates(problem: Problem) -> Iterator[Dense]:
    shape, dtype = problem.pattern.shape, problem.result_type
    is_cached = math.prod(shape) * dtype.itemsize <= problem.hardware.l2_bytes / 4
    # It gains on the others if it is not bound by its bytes, or saves two transposes in a product of microseconds.
    least = LEAST_DENSITY[dtype.itemsize] * (
        0.4 if problem.width >= _WIDE or (is_cached and problem.reads_columns) else 1
    )
    is_dense = problem.pattern.nnz >= least * math.prod(shape)
    if is_dense and suits_cublas(shape, 2 * problem.width, dtype):  # the choice also serves widths up to twice this
        yield Dense(dtype)
