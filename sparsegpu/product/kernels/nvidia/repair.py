"""Undoes what padding does with an Inf or NaN: times a padded zero, it reaches results that it should not."""

from sparsegpu.product.kernels.gather.gather import Gather
from sparsegpu.product.kernels.gather.reductions import REPAIR
from sparsegpu.product.kernels.gather.settings import Variant
from sparsegpu.product.kernels.interface import Launcher, Operands
from sparsegpu.runtime.context import LaunchContext

# It seldom finds anything, so if the rows allow, it does without their list, which would delay its search.
_LISTED, _IN_ORDER = (Variant(listed=listed, reduction=REPAIR) for listed in (True, False))


def _gather(context: LaunchContext, operands: Operands) -> Gather:
    variant = _LISTED if operands.pattern.lengths.needs_a_list else _IN_ORDER
    return Gather(context, operands.pattern, operands.values.dtype, *operands.matrices(), variant)


def repair(context: LaunchContext, operands: Operands) -> None:
    """`out` holds `alpha * S @ dense`. The gather makes those of its elements again that are not finite."""
    _gather(context, operands).run(context, operands)


class Repairing(Launcher):
    def compile_ahead(self, context: LaunchContext, operands: Operands) -> None:
        _gather(context, operands)
