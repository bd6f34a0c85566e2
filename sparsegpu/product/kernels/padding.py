"""Copies a dense operand into rows that are whole loads and straddle no more cache lines than they must."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from sparsegpu.dense.elementwise.copy import copy
from sparsegpu.product.kernels.interface import Launcher, Operands, Problem
from sparsegpu.product.kernels.product_types import SECTOR, WORKSPACE_SHARE, widest_load
from sparsegpu.runtime.arrays import WIDEST_ACCESS, Shape, View, c_strides
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.jit.kernels import WARP, Launch, grid_for, kernel_template, power_of_two
from sparsegpu.structure.row_lengths import RowLengths

ROW_UNIT = 128  # bytes of which a padded row is a multiple, unless a lower power of two holds it
READS_FOR_LOADS = 2  # of each dense row, from which it repays a copy to load more than 4 bytes at a time
READS_FOR_LINES = 40  # and from which fewer lines do, unless the rows are alike, as in a mesh, and so find them in L1
LEAST_BYTES = 1 << 25  # that a product gathers, to repay the copy's launch
PAD_ROWS = kernel_template(__file__, "pad_rows")


def _rounded(row_bytes: int, unit: int) -> int:
    return row_bytes + -row_bytes % min(unit, power_of_two(row_bytes))


def _padded_bytes(lengths: RowLengths, rows: int, row_bytes: int, step: int, room: float = math.inf) -> int:
    """The pitch of a copy that would repay its cost and fit in `room`, or 0. `step` divides every row's address."""
    least, reads = power_of_two(row_bytes), lengths.nnz / max(rows, 1)
    if step % min(ROW_UNIT, least) == 0 or lengths.nnz * row_bytes < LEAST_BYTES:
        return 0
    for_lines, for_loads = _rounded(row_bytes, ROW_UNIT), _rounded(row_bytes, WIDEST_ACCESS)
    if reads >= READS_FOR_LINES and lengths.is_irregular and rows * for_lines <= room:
        return for_lines
    is_slow = step % 8 and row_bytes > WIDEST_ACCESS
    return for_loads if is_slow and reads >= READS_FOR_LOADS and rows * for_loads <= room else 0


def pitch_of_copy(lengths: RowLengths, rows: int, row_bytes: int) -> int:
    """For a copy that is made in any case."""
    return _padded_bytes(lengths, rows, row_bytes, row_bytes) or _rounded(row_bytes, WIDEST_ACCESS)


def better_pitch(lengths: RowLengths, dense: View, is_tuned: bool = False) -> int:
    """That of a copy of this matrix which would repay its cost, or 0."""
    row_bytes = dense.shape[1] * dense.dtype.itemsize
    step = math.gcd(dense.strides[0], dense.layout.alignment)
    is_wide = dense.shape[1] > 1 and dense.strides[1] == dense.dtype.itemsize
    own = lengths.nnz * (4 + min(dense.dtype.itemsize, 4)) + lengths.rows * row_bytes
    room = math.inf if is_tuned else WORKSPACE_SHARE * own
    return _padded_bytes(lengths, dense.shape[0], row_bytes, step, room) if is_wide else 0


def vector_of(problem: Problem) -> int:
    """The columns in one load of a C-order operand, once it is padded if that pays."""
    size = problem.operand_type.itemsize
    is_padded = _padded_bytes(
        problem.pattern.lengths, problem.pattern.shape[1], problem.width * size, problem.width * size
    )
    return widest_load(power_of_two(problem.width), size, problem.sum_bytes) if is_padded else problem.vector


@functools.lru_cache(maxsize=256)
def plan_padding(shape: Shape, strides: Shape, size: int, pitch: int) -> Launch:
    """It fills whole sectors where the pitch allows, since memory must read one to write a part of it."""
    (rows, width), load_bytes = shape, min(WIDEST_ACCESS, pitch)
    loads = min(pitch, _rounded(width * size, SECTOR)) // load_bytes
    instance = PAD_ROWS(size, load_bytes // size, WARP // 2 if abs(strides[0]) < abs(strides[1]) else 1)
    steps: dict[str, Any] = {"row_stride": strides[0], "column_stride": strides[1], "pitch": pitch}
    return Launch(instance, grid_for(rows * loads), rows=rows, width=width, loads=loads, **steps)


def padded(context: LaunchContext, dense: View, pitch: int, order: int = 0) -> View:
    """A copy for this call, in C order but with rows `pitch` bytes apart. Zeros complete each row's last load.

    An aligned matrix may be given the address of an `order` in which to take its rows.
    """
    rows, size, width = dense.shape[0], dense.dtype.itemsize, math.prod(dense.shape[1:])
    memory, row_bytes = context.scratch((rows, pitch // size), dense.dtype), width * size
    target = memory.restrided(dense.shape, (pitch, *c_strides(dense.shape[1:], size)))
    if not order and row_bytes in (pitch, _rounded(row_bytes, WIDEST_ACCESS)):
        copy(context, dense, target)
    elif (matrix := dense.as_matrix()) and matrix.is_aligned():
        plan_padding(matrix.shape, matrix.strides, size, pitch)(context, source=matrix, target=target, order=order)
    else:
        context.zero(memory.pointer, rows * pitch)
        copy(context, dense, target)
    return target


class Padding(Launcher):
    def __init__(self, launcher: Launcher, pitch: int, order: int = 0) -> None:
        self._launcher, self.pitch, self._order = launcher, pitch, order

    def run(self, context: LaunchContext, operands: Operands) -> None:
        self._launcher.run(context, replace(operands, dense=padded(context, operands.dense, self.pitch, self._order)))

    def compile_ahead(self, context: LaunchContext, operands: Operands) -> None:
        self._launcher.compile_ahead(context, replace(operands, dense=with_pitch(operands.dense, self.pitch)))

    def describe(self) -> Iterator[str]:
        return self._launcher.describe()


def with_pitch(dense: View, pitch: int) -> View:
    """The layout of a padded copy."""
    return View(0, dense.shape, (pitch, dense.dtype.itemsize), dense.dtype, dense.device, None)


def with_padding(lengths: RowLengths, dense: View, bind: Callable[[View], Launcher], is_tuned: bool = True) -> Launcher:
    """The launcher that `bind` gives for `dense`, or for a padded copy that is made at each run."""
    if not (pitch := better_pitch(lengths, dense, is_tuned)):
        return bind(dense)
    return Padding(bind(with_pitch(dense, pitch)), pitch)
