"""What the mixins ask of `CSRArray`."""

from typing import Any

from sparsegpu.matrix.methods.operands import Sparse


class Mixin:
    @property
    def _oriented(self) -> Sparse:
        raise NotImplementedError

    def _operand(self, other: Any) -> Any:
        """A sparse matrix of any library as a `Sparse` on this one's device. Anything else stays as it is."""
        raise NotImplementedError

    def _wrapped(self, result: Any) -> Any:
        """New storage as a `CSRArray`. Anything else is left as it is."""
        raise NotImplementedError
