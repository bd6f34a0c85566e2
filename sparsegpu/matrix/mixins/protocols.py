"""How NumPy's functions and SciPy's operators reach a matrix."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np

from sparsegpu.matrix.methods.operands import delivered
from sparsegpu.matrix.mixins.base import Mixin
from sparsegpu.runtime.arrays import as_output

# The method for each of NumPy's functions that has none of its own name; and then for a matrix on the right.
_METHODS = {
    "absolute": "__abs__",
    "negative": "__neg__",
    "positive": "copy",
    "radians": "deg2rad",
    "degrees": "rad2deg",
}
_METHODS |= {"add": "__add__", "subtract": "__sub__", "multiply": "__mul__", "divide": "__truediv__"}
_METHODS |= {"equal": "__eq__", "not_equal": "__ne__", "less": "__lt__", "less_equal": "__le__"}
_METHODS |= {"greater": "__gt__", "greater_equal": "__ge__", "matmul": "__matmul__"}
_REFLECTED = {"add": "__radd__", "subtract": "__rsub__", "multiply": "__mul__", "matmul": "__rmatmul__"}
_REFLECTED |= {"equal": "__eq__", "not_equal": "__ne__", "less": "__gt__", "less_equal": "__ge__"}
_REFLECTED |= {"greater": "__lt__", "greater_equal": "__le__", "maximum": "maximum", "minimum": "minimum"}


def _apply(matrix: Any, function: np.ufunc, how: str, *inputs: Any, out: Any = None, **options: Any) -> Any:
    name, is_first = function.__name__, inputs[0] is matrix
    others = inputs[1:] if is_first else inputs[:1]
    if options.get("axes") == [(-2, -1)] * 3 or options.get("axes") == [(-1,), (-2, -1), (-1,)]:
        del options["axes"]  # `dense @= matrix` names the usual ones
    if name == "square":
        name, others = "power", (2,)
    method = getattr(matrix, _METHODS.get(name, name) if is_first else _REFLECTED.get(name, ""), None)
    if how != "__call__" or options or not method or not any(it is matrix for it in inputs):
        raise TypeError(
            f"numpy.{function.__name__} can't take a CSRArray in this way, or would fill in its zeros; "
            "apply it to the matrix's data, or to its toarray()"
        )
    if out is not None:
        as_output(out[0], "out")
    result = method(*others)
    if out is None or result is NotImplemented:
        return result
    dense = result.toarray() if isinstance(result, matrix._view_class) else result
    return delivered(dense, out[0])  # as for `dense += matrix`


class _ArrayUfunc:
    """NumPy asks the class for `__array_ufunc__`. CuPy and Dask ask the matrix, and for None leave operators to it."""

    def __get__(self, matrix: object, kind: type) -> Callable[..., Any] | None:
        return _apply if matrix is None else None


def _is_in_scipys_operator(frame: FrameType | None) -> bool:
    while frame and frame.f_globals.get("__name__", "").startswith("scipy.sparse."):
        if frame.f_code.co_name in _METHODS.values():
            return True
        frame = frame.f_back
    return False


class Protocols(Mixin):
    __array_ufunc__: Any = _ArrayUfunc()

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        """Refused, or `numpy.dot` would take the matrix for a scalar, and give an array of matrices.

        But an operator of SciPy's makes way for the other operand's only if NumPy takes that for one object.
        """
        if _is_in_scipys_operator(sys._getframe(1)):
            return np.array(None)
        raise TypeError(
            "a CSRArray can't be used as a NumPy array; call its toarray() for a dense copy, or get() for SciPy"
        )
