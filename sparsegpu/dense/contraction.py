"""The sum of a product of two tensors on the GPU, by whichever method suits its shape and strides."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sparsegpu.dense.gemm import plan_gemm
from sparsegpu.dense.launch import Launch
from sparsegpu.dense.operators import Binary, Unary
from sparsegpu.dense.pairing import LEFT, RIGHT, pair
from sparsegpu.dense.reduction import reduce
from sparsegpu.dense.skinny import plan_skinny, tile_rows
from sparsegpu.dense.space import merged_axes
from sparsegpu.dense.terms import Factor, Finish
from sparsegpu.dense.tiling import SMALL
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.dtypes import DType
from sparsegpu.runtime.queues import Queue
from sparsegpu.runtime.views import Layout, Shape, View

_TINY_RESULT, _TINY_INNER = 256, 32  # of one matrix in a batch, up to which cuBLAS's tiles would be mostly idle
_THIN = 32  # a product with an extent this short is bound by memory, not by arithmetic
_LONG_INNER = 4096  # terms that one thread may add in a row, for accuracy and to keep the GPU busy
_FEWEST_TILES = 32  # below this, the skinny kernel would leave most of the GPU idle
_PREFER_SKINNY = False

Method = Callable[[Queue, Sequence[Factor], View, Finish], None]


@dataclass(frozen=True)
class Reduction:
    """Multiplies as it reads, with no reuse: right where each element is used once, or a few times."""

    compute: DType
    is_serial: bool = False

    def __call__(self, queue: Queue, factors: Sequence[Factor], target: View, finish: Finish) -> None:
        reduce(queue, factors, Binary.ADD, target, self.compute, finish, self.is_serial)


@dataclass(frozen=True)
class Skinny:
    launch: Launch
    compute: DType
    large: int  # which of the factors

    def __call__(self, queue: Queue, factors: Sequence[Factor], target: View, finish: Finish) -> None:
        pointers = target.pointer, factors[self.large].view.pointer, factors[1 - self.large].view.pointer
        self.launch(queue, pointers, finish.scalars(self.compute))


@functools.lru_cache(maxsize=1024)
def choose_method(
    shape: Shape,
    layouts: tuple[Layout, Layout, Layout],
    unaries: tuple[Unary, Unary],
    dtype: DType,
    finish: tuple[bool, bool, Unary],
) -> Method:
    """`layouts` are those of the target and the two factors."""
    compute, pairing = dtypes.sum_type(dtype), pair(merged_axes(shape, layouts))
    batch, rows, columns, inner = pairing.extents
    if batch * rows * columns * inner <= SMALL or min(rows, columns) == 1:
        return Reduction(compute)
    if rows * columns <= _TINY_RESULT and inner <= _TINY_INNER:
        return Reduction(compute, is_serial=True)

    gemm = None
    if not dtypes.is_exact(dtype):
        gemm = plan_gemm(pairing, layouts, (finish[2] if finish[1] else Unary.IDENTITY, *unaries), dtype, finish[1])
        is_thin = min(rows, columns, inner) <= _THIN and unaries == (Unary.IDENTITY, Unary.IDENTITY)
        largest = batch * max(rows * inner, inner * columns, rows * columns) * dtype.itemsize
        if not is_thin or (gemm.copied_bytes < largest // 2 and not _PREFER_SKINNY):
            return gemm
    is_full = 2 * max(rows, columns) >= tile_rows(compute)
    fills_gpu = batch * rows * columns >= _FEWEST_TILES * tile_rows(compute) * min(rows, columns, _THIN)
    if gemm and not (is_full and fills_gpu and inner <= _LONG_INNER):
        return gemm
    if not fills_gpu and inner > _LONG_INNER:
        return Reduction(compute)
    large = int(columns > rows)
    ordered = layouts[0], layouts[LEFT + large], layouts[RIGHT - large]
    return Skinny(plan_skinny(pair(merged_axes(shape, ordered)), ordered, compute, finish), compute, large)


def contract(queue: Queue, factors: Sequence[Factor], target: View, dtype: DType, finish: Finish) -> None:
    """For two factors that have something to sum, and do not overlap the target. `dtype` is their product's type."""
    (left, left_unary), (right, right_unary) = factors
    layouts = target.layout, left.layout, right.layout
    choose_method(left.shape, layouts, (left_unary, right_unary), dtype, finish.form)(queue, factors, target, finish)
