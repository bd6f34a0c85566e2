"""Copies a dense operand into rows that are whole loads and straddle no more cache lines than they must."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from sparsegpu.dense.elementwise.copy import copy
from sparsegpu.product.kernels.interface import Launcher, Operands, Problem
from sparsegpu.product.kernels.product_types import SECTOR, widest_load
from sparsegpu.runtime.arrays import WIDEST_ACCESS, Shape, View, c_strides
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.jit.kernels import WARP, Launch, grid_for, kernel_template, power_of_two

ROW_UNIT = 128  # bytes of which a padded row is a multiple, unless a lower power of two holds it
READS_FOR_LOADS = 12  # of each dense row, from which wider loads repay a copy
READS_FOR_LINES = 64  # and from which fewer lines alone do
LEAST_BYTES = 1 << 25  # that a product gathers, to repay the copy's launch
PAD_ROWS = kernel_template(__file__, "pad_rows")


def _rounded(row_bytes: int, unit: int) -> int:
    return row_bytes + -row_bytes % min(unit, power_of_two(row_bytes))


def _pays(nnz: int, rows: int, row_bytes: int, step: int) -> bool:
    """`step` divides the address of every row."""
    least = power_of_two(row_bytes)
    if step % min(ROW_UNIT, least) == 0 or nnz * row_bytes < LEAST_BYTES:
        return False
    return nnz >= rows * (READS_FOR_LOADS if step % min(WIDEST_ACCESS, least) else READS_FOR_LINES)


def pitch_of_copy(nnz: int, rows: int, row_bytes: int) -> int:
    """For a copy that is made in any case."""
    return _rounded(row_bytes, ROW_UNIT if _pays(nnz, rows, row_bytes, row_bytes) else WIDEST_ACCESS)


def better_pitch(nnz: int, dense: View) -> int:
    """That of a copy of this matrix which would repay its cost, or 0."""
    row_bytes = dense.shape[1] * dense.dtype.itemsize
    step = math.gcd(dense.strides[0], dense.layout.alignment)
    is_wide = dense.shape[1] > 1 and dense.strides[1] == dense.dtype.itemsize
    return _rounded(row_bytes, ROW_UNIT) if is_wide and _pays(nnz, dense.shape[0], row_bytes, step) else 0


def vector_of(problem: Problem) -> int:
    """The columns in one load of a C-order operand, once it is padded if that pays."""
    size = problem.operand_type.itemsize
    is_padded = _pays(problem.pattern.nnz, problem.pattern.shape[1], problem.width * size, problem.width * size)
    return widest_load(power_of_two(problem.width), size, problem.sum_bytes) if is_padded else problem.vector


@functools.lru_cache(maxsize=256)
def plan_padding(shape: Shape, strides: Shape, size: int, pitch: int) -> Launch:
    """It fills whole sectors where the pitch allows, since memory must read one to write a part of it."""
    (rows, width), load_bytes = shape, min(WIDEST_ACCESS, pitch)
    loads = min(pitch, _rounded(width * size, SECTOR)) // load_bytes
    instance = PAD_ROWS(size, load_bytes // size, WARP // 2 if abs(strides[0]) < abs(strides[1]) else 1)
    steps: dict[str, Any] = {"row_stride": strides[0], "column_stride": strides[1], "pitch": pitch}
    return Launch(instance, grid_for(rows * loads), rows=rows, width=width, loads=loads, **steps)


def padded(context: LaunchContext, dense: View, pitch: int) -> View:
    """A copy for this call, in C order but with rows `pitch` bytes apart. Zeros complete each row's last load."""
    rows, size = dense.shape[0], dense.dtype.itemsize
    memory, row_bytes = context.scratch((rows, pitch // size), dense.dtype), dense.size // rows * size
    target = memory.restrided(dense.shape, (pitch, *c_strides(dense.shape[1:], size)))
    if row_bytes in (pitch, _rounded(row_bytes, WIDEST_ACCESS)):
        copy(context, dense, target)
    elif (matrix := dense.as_matrix()) and matrix.is_aligned():
        plan_padding(matrix.shape, matrix.strides, size, pitch)(context, source=matrix, target=target)
    else:
        context.zero(memory.pointer, rows * pitch)
        copy(context, dense, target)
    return target


class Padding(Launcher):
    def __init__(self, launcher: Launcher, pitch: int) -> None:
        self._launcher, self.pitch = launcher, pitch

    def run(self, context: LaunchContext, operands: Operands) -> None:
        self._launcher.run(context, replace(operands, dense=padded(context, operands.dense, self.pitch)))

    def describe(self) -> Iterator[str]:
        return self._launcher.describe()


def with_padding(nnz: int, dense: View, bind: Callable[[View], Launcher]) -> Launcher:
    """The launcher that `bind` gives for `dense`, or for a padded copy that is made at each run."""
    if not (pitch := better_pitch(nnz, dense)):
        return bind(dense)
    return Padding(bind(View(0, dense.shape, (pitch, dense.dtype.itemsize), dense.dtype, dense.device, None)), pitch)
