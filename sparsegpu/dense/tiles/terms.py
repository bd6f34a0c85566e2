"""What the dense engine computes with: scaled operands, and what becomes of a sum."""

from typing import NamedTuple

from sparsegpu.dense.tiles.operators import Function, Unary
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import Layout, View
from sparsegpu.runtime.dtypes import DType, Scalar


class Form(NamedTuple):
    """All of a term that a plan depends on."""

    layout: Layout | None
    unary: Unary | Function
    is_scaled: bool


class Term(NamedTuple):
    """`scalar * unary(view)`. With no view it is the scalar, and with a scalar of 0 the view is not read."""

    view: View | None
    scalar: Scalar = 1
    unary: Unary | Function = Unary.IDENTITY

    @property
    def form(self) -> Form:
        if self.view is None or not self.scalar:
            return _CONSTANT
        return Form(self.view.layout, self.unary, self.scalar != 1)


_CONSTANT = Form(None, Unary.IDENTITY, False)


class Factor(NamedTuple):
    """`unary(view)`. The view has the target's axes and then the summed ones, with stride 0 where it lacks one."""

    view: View
    unary: Unary = Unary.IDENTITY


class Epilogue(NamedTuple):
    """`target = alpha * sum + beta * unary(target)`."""

    alpha: Scalar = 1
    beta: Scalar = 0
    unary: Unary = Unary.IDENTITY

    @property
    def form(self) -> tuple[bool, bool, Unary]:
        return self.alpha != 1, self.beta != 0, self.unary

    def scalars(self, dtype: DType) -> tuple[bytes, ...]:
        """In the places where epilogue.cuh looks for them."""
        return dtypes.scalar_bytes(self.beta, dtype), b"", b"", dtypes.scalar_bytes(self.alpha, dtype)


PLAIN = Epilogue()
