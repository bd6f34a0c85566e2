"""The methods that reduce a matrix to a dense vector or a number, on its device."""

from collections.abc import Callable
from typing import Any

from sparsegpu.algebra.reducing.lines import Order, Summand
from sparsegpu.dense.tiles import Binary
from sparsegpu.matrix.methods import selection, statistics
from sparsegpu.matrix.mixins.base import Mixin


def _finding(find: Callable[..., Any], operator: Binary, skips_nan: bool = False) -> Callable[..., Any]:
    def extreme(self: Any, axis: Any = None, out: None = None, *, explicit: bool = False) -> Any:
        """Zeros count, unless it is `explicit`: then only the stored entries do."""
        return find(self._oriented, axis, out, Order(operator, bool(explicit), skips_nan))

    return extreme


class Reductions(Mixin):
    max, min = _finding(statistics.extreme, Binary.MAX), _finding(statistics.extreme, Binary.MIN)
    nanmax, nanmin = _finding(statistics.extreme, Binary.MAX, True), _finding(statistics.extreme, Binary.MIN, True)
    argmax = _finding(statistics.place_of_extreme, Binary.MAX)
    argmin = _finding(statistics.place_of_extreme, Binary.MIN)

    def sum(self, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
        """Integers give 64-bit sums."""
        return statistics.total(self._oriented, axis, dtype, out)

    def mean(self, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
        """Zeros count."""
        return statistics.mean(self._oriented, axis, dtype, out)

    def var(self, axis: Any = None, ddof: float = 0, *, dtype: Any = None, out: Any = None) -> Any:
        """Zeros count. The divisor is the count less `ddof`."""
        return statistics.variance(self._oriented, axis, ddof, dtype, out)

    def count_nonzero(self, axis: Any = None) -> Any:
        """Explicit zeros do not count."""
        return statistics.count(self._oriented, axis, Summand.NONZERO)

    def getnnz(self, axis: Any = None) -> Any:
        """The stored entries, explicit zeros included."""
        return statistics.count(self._oriented, axis, Summand.ONE)

    def diagonal(self, k: int = 0) -> Any:
        """The elements `A[i, i + k]`."""
        return selection.diagonal(self._oriented, k)

    def trace(self, offset: int = 0) -> Any:
        return statistics.vector_total(self.diagonal(offset))
