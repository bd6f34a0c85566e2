"""Undoes what padding does with an Inf or NaN: times a padded zero, it reaches results that it should not."""

from sparsegpu.product.kernels.gather.gather import Gather
from sparsegpu.product.kernels.gather.reductions import REPAIR
from sparsegpu.product.kernels.gather.settings import Variant
from sparsegpu.product.kernels.interface import Launcher, Operands
from sparsegpu.runtime.context import LaunchContext


def _gather(context: LaunchContext, operands: Operands, clue: str) -> Gather:
    """It seldom finds anything, so if the rows allow, it does without their list, which would delay its search.

    With a clue its blocks are few and loop, so short runs cost no search, and even out the rows.
    """
    listed = operands.pattern.lengths.needs_a_list
    variant = Variant(listed=listed, block_scale=0.25 if clue else 1, reduction=REPAIR, clue=clue)
    return Gather(context, operands.pattern, operands.values.dtype, *operands.matrices(), variant)


def repair(context: LaunchContext, operands: Operands, clue: str = "", is_spoiled: int = 0) -> None:
    """`out` holds `alpha * S @ dense`. The gather makes those of its elements again that are not finite.

    It ends at once if a `clue` shows that padding spoiled none: the int at `is_spoiled` for "flag", or for "row", a
    finite row of a product with the matrix's zeros filled in.
    """
    _gather(context, operands, clue).run(context, operands, is_spoiled=is_spoiled)


class Repairing(Launcher):
    clue = ""

    def compile_ahead(self, context: LaunchContext, operands: Operands) -> None:
        _gather(context, operands, self.clue)
