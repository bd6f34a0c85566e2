"""A matrix's products for a solver: in a floating type, computed at once, and about the columns' means if asked."""

from dataclasses import dataclass
from typing import Any

from sparsegpu.dense import call, engine
from sparsegpu.dense.tiles import Binary, Factor, Term
from sparsegpu.matrix.protocol import Matrix
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import View, as_view, library_of
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.devices import Device
from sparsegpu.runtime.dtypes import DType


def _subtract_means(context: LaunchContext, inputs: list[View], target: View) -> None:
    (y,), dtype = inputs, dtypes.precise(target.dtype)
    sums = context.scratch(y.shape[1:], dtype)
    engine.reduce(context, [Factor(y.T)], sums, dtype)
    terms = Term(y), Term(sums.restrided(y.shape, (0, *sums.strides)), -1 / y.shape[0])
    engine.combine(context, terms, (Binary.ADD,), target, dtype)


@dataclass(frozen=True)
class Products:
    """Subtracting the columns' means from A is subtracting the mean from each `A @ x`, so no mean can go stale."""

    matrix: Matrix
    center: bool

    @property
    def device(self) -> Device:
        return self.matrix._vector_device

    @property
    def dtype(self) -> DType:
        return dtypes.widened(dtypes.inexact(self.matrix.dtype))

    def _floating(self, x: Any) -> Any:
        return x.astype(dtypes.promoted(self.dtype, x.dtype), copy=False)

    def _centred(self, y: Any) -> Any:
        if library_of(y) is None:  # it is lazy
            return (y - y.mean(axis=0, dtype=dtypes.precise(y.dtype))).astype(y.dtype)
        view = as_view(y, "x")
        return call.run(_subtract_means, [view], call.Result(view.shape, view.dtype), self.device)

    def _forward(self, x: Any) -> Any:
        y = self.matrix @ self._floating(x)
        return self._centred(y) if self.center else y

    def _adjoint(self, y: Any) -> Any:
        y = self._floating(y)
        return (self.matrix.T @ (self._centred(y) if self.center else y).conj()).conj()

    def forward(self, x: Any) -> Any:
        return self.matrix._computed(self._forward(x))

    def adjoint(self, y: Any) -> Any:
        return self.matrix._computed(self._adjoint(y))

    def there_and_back(self, x: Any, is_tall: bool) -> Any:
        """The Gram matrix of the shorter side, times `x`."""
        return self.matrix._computed(self._adjoint(self._forward(x)) if is_tall else self._forward(self._adjoint(x)))

    def column_means(self, dtype: DType) -> Any:
        rows = self.matrix.shape[0]
        return self.matrix._computed(self.matrix.T @ self.device.xp.full(rows, 1 / rows, dtype))
