"""The copies that give a format its operand and its result in layouts that it takes."""

import math
from dataclasses import replace
from typing import NamedTuple

from sparsegpu.dense.elementwise.copy import copy
from sparsegpu.product.kernels.interface import Format, Launcher, Operands, Problem
from sparsegpu.product.kernels.padding import padded, pitch_of_copy
from sparsegpu.product.kernels.product_types import FEW_RESULTS, touches_few_rows
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import View
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.dtypes import DType


def _why_copy(matrix: View | None) -> str | None:
    if matrix is None:
        return "its stacked matrices do not form one wide matrix"
    return None if matrix.is_aligned() else "its elements are not aligned"


def _is_column_major(matrix: View) -> bool:
    row_stride, column_stride = map(abs, matrix.strides)
    return column_stride > max(row_stride, matrix.dtype.itemsize)


def reads_in_place(dense: View, nnz: int) -> bool:
    """Whether so few of its rows are read that a copy would cost more than reading their scattered elements."""
    if not touches_few_rows(dense, nnz):
        return False
    return bool((matrix := dense.as_matrix()) and matrix.strides[1] != matrix.dtype.itemsize and matrix.is_aligned())


def writes_in_place(out: View, nnz: int) -> bool:
    """Whether so many of its rows are empty that it is best written column by column."""
    if not touches_few_rows(out, nnz) or out.size <= FEW_RESULTS:
        return False
    return bool((matrix := out.as_matrix()) and _is_column_major(matrix) and matrix.is_aligned())


def why_pack(dense: View) -> str | None:
    """Why the kernel needs a C-order copy of the dense operand, if it does."""
    if (matrix := dense.as_matrix()) and matrix.strides[1] != matrix.dtype.itemsize:
        return "the kernel reads whole rows of it, and their elements are not adjacent"
    return _why_copy(matrix)


def why_stage(out: View, overlaps: bool) -> str | None:
    """Why the kernel writes to a C-order temporary and not to `out`, if it does."""
    if (matrix := out.as_matrix()) and _is_column_major(matrix) and out.size > FEW_RESULTS:
        return "the kernel makes whole rows of it, and writing them in place would scatter"
    return "it overlaps an input" if overlaps else _why_copy(matrix)


def has_whole_columns(array: View) -> bool:
    """Whether it is an aligned matrix with several columns, each of them contiguous."""
    matrix = array.as_matrix()
    return bool(
        matrix
        and min(matrix.shape) > 1
        and matrix.is_aligned()
        and matrix.dtype.itemsize == matrix.strides[0] < abs(matrix.strides[1])
    )


def _matrix_to_come(view: View, dtype: DType | None, pitch: int = 0) -> View:
    """The matrix that the kernel will see: `view`, or a C-order temporary of `dtype`, which may have a `pitch`."""
    matrix = view.as_matrix() if dtype is None else None
    if matrix is not None:
        return matrix
    shape, dtype = (view.shape[0], math.prod(view.shape[1:])), dtype or view.dtype
    return View(0, shape, (pitch or shape[1] * dtype.itemsize, dtype.itemsize), dtype, view.device, None)


class Copies(NamedTuple):
    """A launcher, with the copies around it."""

    launcher: Launcher
    why_pack: str | None = None
    why_stage: str | None = None
    staged_type: DType = dtypes.FLOAT32
    pitch: int = 0  # of the operand's copy

    def run(self, context: LaunchContext, operands: Operands) -> None:
        given = replace(operands, dense=padded(context, operands.dense, self.pitch)) if self.why_pack else operands
        if self.why_stage:
            staged = context.scratch(operands.out.shape, self.staged_type)
            self.launcher.run(context, replace(given, out=staged, beta=0))
            copy(context, staged, operands.out, operands.beta)
        else:
            self.launcher.run(context, given)


def with_copies(
    context: LaunchContext,
    problem: Problem,
    built: Format,
    dense: View,
    out: View,
    overlaps: bool = False,
    blends: bool = False,
) -> Copies:
    """Binds the format, and gives it the layouts that it needs. The problem's pattern is already transposed."""
    packs = not (problem.reads_in_place or (problem.reads_columns and built.takes_columns(problem, dense, False)))
    stages = not (problem.writes_in_place or (problem.writes_columns and built.takes_columns(problem, out, True)))
    reasons = why_pack(dense) if packs else None, why_stage(out, overlaps) if stages else None
    pitch = problem.width * dense.dtype.itemsize
    if built.likes_padding:
        pitch = pitch_of_copy(problem.pattern.lengths, dense.shape[0], pitch)
    # The temporary holds the product alone. The old values of `out` join it in the copy back.
    staged = dtypes.widened(problem.result_type) if blends else out.dtype
    dense = _matrix_to_come(dense, dense.dtype if reasons[0] else None, pitch)
    launcher = built.bind(context, problem.value_type, dense, _matrix_to_come(out, staged if reasons[1] else None))
    return Copies(launcher, *reasons, staged, pitch)
