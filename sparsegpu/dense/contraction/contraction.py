"""The sum of a product of two tensors on the GPU, by whichever method suits its shape and strides."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sparsegpu.dense.contraction.gemm import plan_gemm
from sparsegpu.dense.contraction.pairing import LEFT, RIGHT, pair
from sparsegpu.dense.contraction.skinny import plan_skinny, tile_rows
from sparsegpu.dense.reduction.reduction import reduce
from sparsegpu.dense.tiles import Binary, Epilogue, Factor, Unary
from sparsegpu.dense.tiles.space import merged_axes
from sparsegpu.dense.tiles.tiling import SMALL
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import Layout, Shape, View
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.dtypes import DType
from sparsegpu.runtime.jit.kernels import Launch, power_of_two

_TINY_PRODUCT, _TINY_INNER = 2048, 32  # terms in one product of a batch, and in each of its sums
_FEW_RESULTS = 64  # of one product; up to here cuBLAS's tiles would be mostly idle
_THIN = 32  # a product with an extent this short costs less than a transpose of its operands
# The same where nothing would be copied, by the size of an element. cuBLAS has tensor cores for all but float32.
_THIN_IN_PLACE = {2: 4, 4: 32, 8: 8, 16: 8}
_LONG_RUN = 256  # terms from which the reduction takes a sum in several tiles
_LONG_INNER = 4096  # terms that one thread may add in a row, for accuracy and to keep the GPU busy
_FEWEST_TILES = 128  # below this, the skinny kernel would leave much of a GPU idle
_BRIEF_INNER = 32  # one round of its blocks then takes as long as cuBLAS would, which takes the host far longer to call

Method = Callable[[LaunchContext, Sequence[Factor], View, Epilogue], None]


@dataclass(frozen=True)
class Reduction:
    """Multiplies as it reads, with no reuse: right where each element is used once, or a few times."""

    compute: DType
    is_serial: bool = False

    def __call__(self, context: LaunchContext, factors: Sequence[Factor], target: View, epilogue: Epilogue) -> None:
        reduce(context, factors, Binary.ADD, target, self.compute, epilogue, self.is_serial)


@dataclass(frozen=True)
class Skinny:
    launch: Launch
    compute: DType
    large: int  # which of the factors

    def __call__(self, context: LaunchContext, factors: Sequence[Factor], target: View, epilogue: Epilogue) -> None:
        pointers = target.pointer, factors[self.large].view.pointer, factors[1 - self.large].view.pointer
        self.launch(context, data=pointers, scalars=epilogue.scalars(self.compute))


def suits_idle_tiles(batch: int, rows: int, columns: int, inner: int, dtype: DType) -> bool:
    """Whether cuBLAS beats the reduction on products with few results, or on a matrix times a vector."""
    if min(rows, columns) == 1:  # the reduction would leave much of each tile idle
        is_padded = _THIN < inner < _LONG_RUN and power_of_two(inner) > 1.5 * inner
        return batch == 1 and is_padded and not dtypes.is_16_bit_float(dtype)
    return dtypes.is_16_bit_float(dtype) and batch >= _FEWEST_TILES and min(rows, columns) >= 3


@functools.lru_cache(maxsize=1024)
def choose_method(
    shape: Shape,
    layouts: tuple[Layout, Layout, Layout],
    unaries: tuple[Unary, Unary],
    dtype: DType,
    epilogue: tuple[bool, bool, Unary],
) -> Method:
    """`layouts` are those of the target and the two factors."""
    compute, pairing = dtypes.sum_type(dtype), pair(merged_axes(shape, layouts))
    batch, rows, columns, inner = pairing.extents
    is_few = rows * columns <= _FEW_RESULTS or min(rows, columns) == 1
    if batch * rows * columns * inner <= SMALL:
        return Reduction(compute)
    if min(rows, columns) > 1 and rows * columns * inner <= _TINY_PRODUCT and inner <= _TINY_INNER:
        return Reduction(compute, is_serial=True)
    if is_few and (dtypes.is_exact(dtype) or not suits_idle_tiles(batch, rows, columns, inner, dtype)):
        return Reduction(compute)

    tiles = batch * max(rows, columns) // tile_rows(compute) * -(-min(rows, columns) // _THIN)
    if not dtypes.is_exact(dtype):
        gemm = plan_gemm(
            pairing, layouts, (epilogue[2] if epilogue[1] else Unary.IDENTITY, *unaries), dtype, epilogue[1]
        )
        if is_few:
            return Reduction(compute) if gemm.copied_bytes else gemm
        largest = batch * max(rows * inner, inner * columns, rows * columns) * dtype.itemsize
        thin = _THIN if 2 * gemm.copied_bytes > largest else _THIN_IN_PLACE[dtype.itemsize]
        fits = tiles >= _FEWEST_TILES and 2 * max(rows, columns) >= tile_rows(compute) and inner <= _LONG_INNER
        blocks = batch * -(-max(rows, columns) // tile_rows(compute)) * -(-min(rows, columns) // _THIN)
        is_brief = blocks <= _FEWEST_TILES and inner <= _BRIEF_INNER
        is_ours = is_brief or (fits and min(rows, columns, inner) <= thin)
        if not is_ours or unaries != (Unary.IDENTITY, Unary.IDENTITY):
            return gemm
    elif tiles < _FEWEST_TILES and inner > _LONG_INNER:
        return Reduction(compute)
    large = int(columns > rows)
    ordered = layouts[0], layouts[LEFT + large], layouts[RIGHT - large]
    return Skinny(plan_skinny(pair(merged_axes(shape, ordered)), ordered, compute, epilogue), compute, large)


def contract(context: LaunchContext, factors: Sequence[Factor], target: View, dtype: DType, epilogue: Epilogue) -> None:
    """For two factors that have something to sum, and do not overlap the target. `dtype` is their product's type."""
    (left, left_unary), (right, right_unary) = factors
    layouts = target.layout, left.layout, right.layout
    method = choose_method(left.shape, layouts, (left_unary, right_unary), dtype, epilogue.form)
    method(context, factors, target, epilogue)
