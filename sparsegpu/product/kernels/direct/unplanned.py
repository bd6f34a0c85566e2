"""Products of a matrix with the shape of a minibatch: a few sparse rows, seldom multiplied more than once each way.

Planning would cost many times what the products do. So they need no row statistics, and never wait for the GPU. See
unplanned.cuh.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from sparsegpu.product.kernels.interface import Direct, Operands, Problem
from sparsegpu.product.kernels.product_types import (
    FEWEST_STEPS,
    LINE,
    ProductTypes,
    product_types,
    scalars,
    stores_whole_loads,
)
from sparsegpu.runtime.arrays import WIDEST_ACCESS, Layout, Shape
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.jit.kernels import BLOCK, MOST_GRID_ROWS, WARP, Launch, kernel_template, power_of_two
from sparsegpu.structure.transposition.transposition import by_column

SUM_ROWS = kernel_template(__file__, "sum_rows")

_FEWEST_ROWS = 256  # with fewer, the blocks could not fill a GPU
_LONGEST_SUM = 1 << 14  # one block adds up the longest row, in either direction
_MOST_ENTRIES = 1 << 21  # from here a plan soon repays its cost
_WIDE = 8  # columns to a row
_SHORT_COLUMN = 8  # mean entries; up to here the sort moves about as much memory as a wide product's result


def suits(problem: Problem) -> bool:
    pattern, (rows, columns) = problem.pattern, problem.pattern.shape
    is_small = rows >= _FEWEST_ROWS and max(rows, pattern.lengths.longest) <= _LONGEST_SUM
    return is_small and columns >= _WIDE * rows and pattern.nnz <= min(_MOST_ENTRIES, _SHORT_COLUMN * columns)


@functools.lru_cache(maxsize=256)
def plan_rows(types: ProductTypes, groups: int, shape: Shape, dense: Layout, out: Layout) -> Launch:
    """`groups` of lanes would suit a row of the mean length. `shape` is the result's."""
    (rows, width), size = shape, dense.dtype.itemsize
    vector = math.gcd(math.gcd(WIDEST_ACCESS, dense.alignment, dense.strides[0]) // size, width, 4)
    lanes = min(power_of_two(width / vector), LINE * 4 // vector)
    team = min(lanes * groups, WARP)
    return Launch(
        SUM_ROWS(types, team, lanes, vector),
        (-(-rows * team // BLOCK), min(-(-width // (lanes * vector)), MOST_GRID_ROWS), 1),
        rows=rows,
        width=width,
        dense_pitch=dense.strides[0] // size,
        out_row_stride=out.strides[0],
        out_column_stride=out.strides[1],
        out_is_packed=stores_whole_loads(out, vector),
    )


@dataclass(frozen=True)
class Unplanned(Direct):
    transposed: bool
    transposes = True

    def describe(self) -> Iterator[str]:
        if self.transposed:
            yield "Copy: the matrix's values are put in the order of its columns at each call."
        yield "Kernel: the one that needs no plan, since the matrix is small and wide, as a minibatch is."

    def run(self, context: LaunchContext, operands: Operands) -> None:
        pattern, (dense, out) = operands.pattern, operands.matrices()
        indices, indptr, values = pattern.indices, pattern.indptr, operands.values
        if self.transposed:
            indices, indptr, values = by_column(context, pattern, values)
        types = product_types(values.dtype, dense.dtype, out.dtype, indices.dtype, indptr.dtype)
        groups = min(power_of_two(pattern.nnz / out.shape[0] / FEWEST_STEPS), WARP)
        arrays = {"indices": indices, "indptr": indptr, "values": values, "dense": dense, "out": out}
        launch = plan_rows(types, groups, out.shape, dense.layout, out.layout)
        launch(context, scalars=scalars(operands.alpha, operands.beta, types), **arrays)
