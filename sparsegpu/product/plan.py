"""How one layout of operands is multiplied: which values, which copies, then which kernel."""

from typing import Any, NamedTuple

from sparsegpu.product.copies import Copies
from sparsegpu.product.kernels.interface import Operands
from sparsegpu.product.tuning.tuned import Winner
from sparsegpu.runtime.arrays import View
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.structure.pattern import Pattern
from sparsegpu.structure.storage import Storage


class Plan(NamedTuple):
    copies: Copies
    transposition: Pattern | None = None  # the second CSR that it reads, in place of the stored one
    winner: Winner | None = None  # for a tuned matrix

    def run(self, context: LaunchContext, storage: Storage, dense: View, out: View, *rest: Any) -> None:
        """`rest` is the remaining `Operands`."""
        if winner := self.winner:
            context.uses(winner.format, winner.values, winner.pattern)
            pattern, values = winner.format.pattern, winner.values.view
        else:
            context.uses(pattern := self.transposition or storage.pattern)
            values = storage.values_for(context, self.transposition is not None)
        self.copies.run(context, Operands(pattern, values, dense, out, *rest))
