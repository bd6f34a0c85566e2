"""Multiplies a column-major operand into a column-major result where they lie, as `X @ A` has them in C order.

That spares two transposes, and pays if rows are short and their neighbours have neighbouring columns. See
column_major.cuh.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from sparsegpu.product.kernels.interface import Direct, Operands, Problem
from sparsegpu.product.kernels.product_types import ProductTypes, product_types, scalars
from sparsegpu.runtime.arrays import Shape
from sparsegpu.runtime.context import LaunchContext, open_context
from sparsegpu.runtime.dtypes import INT32
from sparsegpu.runtime.jit.kernels import BLOCK, MOST_GRID_ROWS, WARP, Launch, kernel_template, power_of_two
from sparsegpu.structure.pattern import Pattern

MULTIPLY_COLUMNS = kernel_template(__file__, "multiply_columns")
COUNT_LINES = kernel_template(__file__, "count_lines")

FEWEST_ELEMENTS = 1 << 20  # of the operand and the result; with fewer, the transposes cost less than a wait
LONGEST_ROW = 64  # one thread adds it up, while its warp waits
LONGEST_MEAN = 16  # beyond this, the threads' scattered loads of their entries cost more than the transposes
MOST_LINES = 0.5  # that the warps touch in a dense column, for each element of it and of the result's
_SHORT_ROW = 4  # beyond this, a thread takes more columns, to read its entries less often
_SAMPLED_WARPS = 1024


def lines_per_row(pattern: Pattern, caller: LaunchContext | None) -> float:
    """The cache lines that a warp's loads touch in one dense column, for each of its rows, from a fixed sample."""

    def count() -> float:
        if caller:
            caller.refuse_capture("the matrix must be planned first; run the product once beforehand")
        launch = Launch(COUNT_LINES(*pattern.index_types), (_SAMPLED_WARPS * WARP // BLOCK, 1, 1))
        with open_context(pattern.device) as context:
            context.uses(pattern)
            total = pattern.device.xp.zeros(1, INT32)
            launch(context, indices=pattern.indices, indptr=pattern.indptr, total=total, rows=pattern.shape[0])
            return int(total.get()[0]) / (_SAMPLED_WARPS * WARP)

    return pattern.structures.get("lines per row", count)


def suits(problem: Problem) -> bool:
    (rows, columns), nnz = problem.shape, problem.pattern.nnz
    is_large = (rows + columns) * problem.width >= FEWEST_ELEMENTS
    if not (problem.reads_columns and problem.writes_columns and is_large and nnz <= LONGEST_MEAN * rows):
        return False
    pattern = problem.multiplied_pattern()
    is_short = pattern.lengths.longest <= LONGEST_ROW
    return is_short and lines_per_row(pattern, problem.context) * rows <= MOST_LINES * (rows + columns)


@dataclass(frozen=True)
class ColumnMajor(Direct):
    takes_any_layout = True

    def describe(self) -> Iterator[str]:
        yield "Kernel: a thread for each row, since the rows are short and both dense matrices are column-major."

    def run(self, context: LaunchContext, operands: Operands) -> None:
        pattern, (dense, out) = operands.pattern, operands.matrices()
        types = product_types(operands.values.dtype, dense.dtype, out.dtype, *pattern.index_types)
        shares_rows = (
            pattern.nnz * (types.value.itemsize + types.column.itemsize) > context.device.hardware.l2_bytes / 4
        )
        is_long = pattern.lengths.mean > _SHORT_ROW
        launch = plan_columns(types, shares_rows, is_long, out.shape, dense.strides[1], out.strides[1])
        arrays = {"indices": pattern.indices, "indptr": pattern.indptr, "values": operands.values}
        launch(context, dense=dense, out=out, scalars=scalars(operands.alpha, operands.beta, types), **arrays)


@functools.lru_cache(maxsize=256)
def plan_columns(
    types: ProductTypes, shares_rows: bool, is_long: bool, shape: Shape, dense_step: int, out_step: int
) -> Launch:
    """`shape` is the result's, and the steps are the bytes from one column to the next.

    If L2 would not keep the entries, a few blocks side by side share their rows.
    """
    (rows, width), (sum_bytes, entries) = shape, (64, 2) if is_long else (32, 4)  # that a thread has in flight
    columns = min(power_of_two(width), sum_bytes // max(types.sum.itemsize, 4))
    blocks = -(-width // columns)
    bands = -(-blocks // (4 if shares_rows else 1))
    return Launch(
        MULTIPLY_COLUMNS(types, columns, entries, width % columns == 0),
        (-(-blocks // bands), min(-(-rows // BLOCK), MOST_GRID_ROWS), min(bands, MOST_GRID_ROWS)),
        rows=rows,
        width=width,
        dense_column_stride=dense_step,
        out_column_stride=out_step,
    )
