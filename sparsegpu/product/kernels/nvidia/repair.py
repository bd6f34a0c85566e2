"""Undoes what padding does with an Inf or NaN: times a padded zero, it reaches results that it should not."""

import functools

from sparsegpu.product.kernels.gather.gather import Gather, fit
from sparsegpu.product.kernels.gather.reductions import REPAIR
from sparsegpu.product.kernels.gather.settings import Variant
from sparsegpu.product.kernels.interface import Launcher, Operands
from sparsegpu.product.kernels.product_types import ProductTypes, scalars
from sparsegpu.runtime.arrays import Layout, Shape
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.devices import Device
from sparsegpu.runtime.dtypes import DType
from sparsegpu.runtime.jit.kernels import BLOCK, WARP, Launch, compile_ahead, kernel_template, template
from sparsegpu.structure.row_lengths import RowLengths

# It seldom finds anything, so if the rows allow, it does without their list, which would delay its search.
_LISTED, _IN_ORDER = (Variant(listed=listed, reduction=REPAIR) for listed in (True, False))
_BY_COLUMNS = _IN_ORDER._replace(lanes_and_loads=(1, 4))  # neighbouring lanes read near each other in a column
BLOCKS_EACH = 2  # on a multiprocessor, as in repair.cuh
MOST_CHECKED = 1 << 15  # results that are looked at, unless one row has more; more stretches share a repair better
REPAIR_FILLED = kernel_template(__file__, "repair_filled")
_UNUSED = "partials", "carried", "list", "carried_starts", "winners", "last_tier", "slope", "intercept"


def _gather(context: LaunchContext, operands: Operands) -> Gather:
    variant = _LISTED if operands.pattern.lengths.needs_a_list else _IN_ORDER
    return Gather(context, operands.pattern, operands.values.dtype, *operands.matrices(), variant)


@functools.lru_cache(maxsize=256)
def plan_filled(
    lengths: RowLengths, matrix_types: tuple[DType, ...], extents: Shape, dense: Layout, out: Layout, device: Device
) -> tuple[Launch, ProductTypes]:
    variant = _IN_ORDER if dense.strides[1] == dense.dtype.itemsize else _BY_COLUMNS
    types, _, shape, fixed = fit(lengths, matrix_types, extents, dense, out, variant, 0, device)
    (rows, _, width), blocks = extents, BLOCKS_EACH * device.hardware.multiprocessors
    stretches = max(1, min(MOST_CHECKED // width, blocks, rows * WARP // BLOCK))
    instance = REPAIR_FILLED(REPAIR.template(types), template("GatherShape", *shape))
    compile_ahead(device, instance)
    grid = stretches, min(-(-width // shape.slab), blocks // stretches), 1
    return Launch(instance, grid, early=True, tiers=[], **(fixed | dict.fromkeys(_UNUSED, 0))), types


def _filled(context: LaunchContext, operands: Operands) -> tuple[Launch, ProductTypes]:
    pattern, (dense, out) = operands.pattern, operands.matrices()
    matrix = pattern.lengths, (operands.values.dtype, *pattern.index_types), (out.shape[0], *dense.shape)
    return plan_filled(*matrix, dense.layout, out.layout, context.device)


def repair(context: LaunchContext, operands: Operands, *, is_filled: bool = False) -> None:
    """`out` holds `alpha * S @ dense`. Those of its elements are made again that are not finite.

    Both may have any aligned strides. `is_filled` says that every row of S met every row of `dense`.
    """
    if not is_filled:
        _gather(context, operands).run(context, operands)
        return
    (launch, types), pattern = _filled(context, operands), operands.pattern
    arrays = {"values": operands.values, "dense": operands.dense, "out": operands.out}
    launch(context, indices=pattern.indices, indptr=pattern.indptr, scalars=scalars(operands.alpha, 0, types), **arrays)


class Repairing(Launcher):
    is_filled = False  # as it calls `repair`

    def compile_ahead(self, context: LaunchContext, operands: Operands) -> None:
        (_filled if self.is_filled else _gather)(context, operands)
