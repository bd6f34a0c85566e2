"""The operators and functions that work element by element."""

import numbers
from collections.abc import Callable
from typing import Any

from sparsegpu.dense.tiles import Binary, Comparison
from sparsegpu.matrix.methods import arithmetic, comparison, functions
from sparsegpu.matrix.methods.operands import Sparse, has_elements, number_in
from sparsegpu.matrix.mixins.base import Mixin


def _comparing(how: Comparison) -> Callable[[Any, Any], Any]:
    def compare(self: Any, other: Any) -> Any:
        if other is None and how in (Comparison.EQUAL, Comparison.NOT_EQUAL):
            return how is Comparison.NOT_EQUAL  # some versions of torch.compile take NotImplemented for true
        if not has_elements(other):
            return NotImplemented
        return self._wrapped(comparison.compared(self._oriented, how, self._operand(other)))

    return compare


def _adding(subtracts: bool, is_reflected: bool) -> Callable[[Any, Any], Any]:
    def add(self: Any, other: Any) -> Any:
        if not has_elements(other):
            return NotImplemented
        return self._wrapped(arithmetic.added(self._oriented, self._operand(other), subtracts, is_reflected))

    return add


def _applying(name: str) -> Callable[[Any], Any]:
    def apply(self: Any) -> Any:
        return self._wrapped(functions.function_of(self._oriented, name))

    apply.__name__, apply.__doc__ = name, f"`numpy.{name}` of each element. The result shares the pattern."
    return apply


class Elementwise(Mixin):
    __eq__, __ne__ = _comparing(Comparison.EQUAL), _comparing(Comparison.NOT_EQUAL)
    __lt__, __le__ = _comparing(Comparison.LESS), _comparing(Comparison.LESS_EQUAL)
    __gt__, __ge__ = _comparing(Comparison.GREATER), _comparing(Comparison.GREATER_EQUAL)
    __add__, __radd__ = _adding(False, False), _adding(False, True)
    __sub__, __rsub__ = _adding(True, False), _adding(True, True)

    sqrt, log1p, expm1, sign = map(_applying, ("sqrt", "log1p", "expm1", "sign"))
    rint, floor, ceil, trunc = map(_applying, ("rint", "floor", "ceil", "trunc"))
    sin, tan, sinh, tanh = map(_applying, ("sin", "tan", "sinh", "tanh"))
    arcsin, arctan, arcsinh, arctanh = map(_applying, ("arcsin", "arctan", "arcsinh", "arctanh"))
    deg2rad, rad2deg = map(_applying, ("deg2rad", "rad2deg"))

    def multiply(self, v: Any) -> Any:
        """Element by element, with a scalar, or with a dense array or a sparse matrix that broadcasts."""
        if isinstance(v, numbers.Number):
            return self * v
        return self._wrapped(arithmetic.multiplied(self._oriented, self._operand(v), "v"))

    def __mul__(self, scalar: Any) -> Any:
        if (number := number_in(scalar)) is not None:
            return self._wrapped(arithmetic.scaled(self._oriented, number))
        if not has_elements(scalar):
            return NotImplemented
        return self._wrapped(arithmetic.multiplied(self._oriented, self._operand(scalar)))

    def __rmul__(self, scalar: Any) -> Any:
        """After a `csr_matrix` or its kin, `*` is the matrix product, as in SciPy."""
        is_product = {kind.__name__ for kind in type(scalar).__mro__} & {"spmatrix", "sparray"} == {"spmatrix"}
        return scalar @ self if is_product else self.__mul__(scalar)

    def __truediv__(self, scalar: Any) -> Any:
        if not has_elements(scalar):
            return NotImplemented
        return self._wrapped(arithmetic.divided(self._oriented, self._operand(scalar)))

    def __rtruediv__(self, other: Any) -> Any:
        if not isinstance(dividend := self._operand(other), Sparse):
            return NotImplemented
        return arithmetic.divided(dividend, self._oriented)

    def power(self, n: Any, dtype: Any = None) -> Any:
        """Each stored value to the power `n`, after a cast to any `dtype`."""
        return self._wrapped(arithmetic.raised(self._oriented, n, dtype))

    def __pow__(self, n: Any) -> Any:
        return self.power(n)

    def maximum(self, other: Any) -> Any:
        """Element by element. It is dense for a dense operand."""
        return self._wrapped(arithmetic.bounded(self._oriented, Binary.MAX, self._operand(other)))

    def minimum(self, other: Any) -> Any:
        """Element by element. It is dense for a dense operand."""
        return self._wrapped(arithmetic.bounded(self._oriented, Binary.MIN, self._operand(other)))

    def __neg__(self) -> Any:
        return self._wrapped(functions.negated(self._oriented))

    def __abs__(self) -> Any:
        return self._wrapped(functions.mapped(self._oriented, functions.absolute))

    abs = __abs__

    def round(self, decimals: int = 0, out: None = None) -> Any:
        """Halves go to the even number. `out` is there for `numpy.round`."""
        if out is not None:
            raise ValueError("out is not taken by a sparse matrix's round, which gives a new matrix")
        return self._wrapped(functions.rounded(self._oriented, decimals))

    def __round__(self, ndigits: int = 0) -> Any:
        return self.round(ndigits)

    @property
    def real(self) -> Any:
        return self._wrapped(functions.part(self._oriented, "real"))

    @property
    def imag(self) -> Any:
        return self._wrapped(functions.part(self._oriented, "imag"))

    def conj(self, copy: bool = True) -> Any:
        """With conjugated values. Without `copy`, a real matrix gives itself."""
        is_same = not copy and self._oriented.dtype.kind != "c"
        return self if is_same else self._wrapped(functions.conjugated(self._oriented))

    conjugate = conj
