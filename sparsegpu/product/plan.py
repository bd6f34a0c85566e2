"""How one layout of operands is multiplied: which copies, then which kernel."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from sparsegpu.dense.elementwise.copy import copy
from sparsegpu.product.kernels.interface import Format, Launcher, Operands, Problem
from sparsegpu.product.kernels.padding import padded, pitch_of_copy
from sparsegpu.product.kernels.product_types import FEW_RESULTS, touches_few_rows
from sparsegpu.product.tuning.tuned import Winner
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import View
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.dtypes import DType
from sparsegpu.structure.pattern import Pattern
from sparsegpu.structure.storage import Storage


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


def _takes_columns(built: Format, problem: Problem, array: View, is_result: bool) -> bool:
    matrix = array.as_matrix()
    if not (matrix and matrix.is_aligned() and matrix.dtype.itemsize == matrix.strides[0] < matrix.strides[1]):
        return False
    return built.takes_columns(problem, matrix, is_result)


def _matrix_to_come(view: View, dtype: DType | None, pitch: int = 0) -> View:
    """The matrix that the kernel will see: `view`, or a C-order temporary of `dtype`, which may have a `pitch`."""
    matrix = view.as_matrix() if dtype is None else None
    if matrix is not None:
        return matrix
    shape, dtype = (view.shape[0], math.prod(view.shape[1:])), dtype or view.dtype
    return View(0, shape, (pitch or shape[1] * dtype.itemsize, dtype.itemsize), dtype, view.device, None)


class Plan(NamedTuple):
    launcher: Launcher
    transposition: Pattern | None = None  # the second CSR that it reads, in place of the stored one
    winner: Winner | None = None  # for a tuned matrix
    why_pack: str | None = None
    why_stage: str | None = None
    staged_type: DType = dtypes.FLOAT32
    pitch: int = 0  # of the operand's copy

    def run(self, context: LaunchContext, storage: Storage, dense: View, out: View, *rest: Any) -> None:
        """`rest` is the remaining `Operands`."""
        if winner := self.winner:
            context.uses(winner.format, winner.values, winner.pattern)
            pattern, values = winner.format.pattern, winner.values.view
        else:
            context.uses(pattern := self.transposition or storage.pattern)
            values = storage.values_for(context, self.transposition is not None)
        operands = Operands(pattern, values, padded(context, dense, self.pitch) if self.why_pack else dense, out, *rest)
        if self.why_stage:
            beta, operands.beta, operands.out = operands.beta, 0, context.scratch(out.shape, self.staged_type)
            self.launcher.run(context, operands)
            copy(context, operands.out, out, beta)
        else:
            self.launcher.run(context, operands)


def with_copies(
    context: LaunchContext,
    problem: Problem,
    source: tuple[Format, Pattern | None, Winner | None],  # with the plan's `transposition` and `winner`
    dense: View,
    out: View,
    overlaps: bool,
    blends: bool,
) -> Plan:
    """A plan that gives the format the layouts that it needs."""
    if winner := source[2]:
        problem = replace(problem, pattern=winner.pattern, transposed=False)
    built, pitch = source[0], problem.width * dense.dtype.itemsize
    packs = None if problem.reads_in_place or _takes_columns(built, problem, dense, False) else why_pack(dense)
    stages = None if problem.writes_in_place else why_stage(out, overlaps)
    if stages and not overlaps and _takes_columns(built, problem, out, True):
        stages = None
    if built.likes_padding:
        pitch = pitch_of_copy(problem.pattern.nnz, dense.shape[0], pitch)
    # The temporary holds the product alone. The old values of `out` join it in the copy back.
    staged = dtypes.widened(problem.result_type) if blends else out.dtype
    dense = _matrix_to_come(dense, dense.dtype if packs else None, pitch)
    launcher = built.bind(context, problem.value_type, dense, _matrix_to_come(out, staged if stages else None))
    return Plan(launcher, *source[1:], packs, stages, staged, pitch)
