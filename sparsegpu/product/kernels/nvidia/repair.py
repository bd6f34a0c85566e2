"""Undoes what padding does with an Inf or NaN: times a padded zero, it reaches results that it should not."""

from sparsegpu.product.kernels.gather.gather import Gather
from sparsegpu.product.kernels.gather.reductions import REPAIR
from sparsegpu.product.kernels.gather.settings import Variant
from sparsegpu.product.kernels.interface import Launcher, Operands
from sparsegpu.runtime.context import LaunchContext


def _gather(context: LaunchContext, operands: Operands, is_flagged: bool) -> Gather:
    """It seldom finds anything, so if the rows allow, it does without their list, which would delay its search."""
    variant = Variant(listed=operands.pattern.lengths.needs_a_list, reduction=REPAIR, is_flagged=is_flagged)
    return Gather(context, operands.pattern, operands.values.dtype, *operands.matrices(), variant)


def repair(context: LaunchContext, operands: Operands, is_spoiled: int = 0) -> None:
    """`out` holds `alpha * S @ dense`. The gather makes those of its elements again that are not finite.

    `is_spoiled` may be the address of an int that is 0 if there are none.
    """
    _gather(context, operands, bool(is_spoiled)).run(context, operands, is_spoiled=is_spoiled)


class Repairing(Launcher):
    def compile_ahead(self, context: LaunchContext, operands: Operands) -> None:
        _gather(context, operands, False)
