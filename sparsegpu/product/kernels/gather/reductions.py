"""How the gather reduces a row's terms. See reductions.cuh.

A winner is the column of the entry whose term a maximum or minimum took, or -1 for an empty row. Winners are in C
order. Their gradient is a product with the transposed matrix, in which an element of `dense` goes to the row of its
winner alone.
"""

from typing import NamedTuple

from sparsegpu.product.kernels.product_types import ProductTypes
from sparsegpu.runtime.dtypes import DType
from sparsegpu.runtime.jit.kernels import template


class Reduction(NamedTuple):
    name: str = "sum"  # or "max", "min", "gradient", "repair" or "update"
    winner_type: DType | None = None

    def total_bytes(self, types: ProductTypes) -> int:
        """At least those of a running total."""
        if self.name == "gradient" or self.winner_type is None:
            return types.sum.itemsize
        return 2 * max(types.sum.itemsize, self.winner_type.itemsize)

    def template(self, types: ProductTypes) -> str:
        if self.name in ("max", "min"):
            winner = "void" if self.winner_type is None else self.winner_type
            return template("Extreme", types, self.name == "max", winner)
        if self.name == "gradient":
            return template("ExtremeGradient", types, self.winner_type)
        return template({"sum": "Summed", "repair": "Repaired", "update": "Updated"}[self.name], types)


SUM, REPAIR, UPDATE = Reduction(), Reduction("repair"), Reduction("update")
