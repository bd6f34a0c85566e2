"""The kinds of operand that a method takes, and what becomes of its dense results."""

import functools
import numbers
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy

from sparsegpu.dense import call
from sparsegpu.dense.elementwise.copy import copy, copy_to
from sparsegpu.matrix.sources import is_sparse
from sparsegpu.product.product import check_device
from sparsegpu.runtime.arrays import View, as_view, library_of, view_of
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.devices import CPU, Device
from sparsegpu.runtime.driver import cupy
from sparsegpu.runtime.dtypes import DType
from sparsegpu.structure.entries import filled
from sparsegpu.structure.pattern import Entries
from sparsegpu.structure.storage import Storage, shape_of

OTHER = "the other operand"


# Each is both what SciPy raises, and one of the errors that every call here keeps to.
class UnsupportedError(NotImplementedError, TypeError):
    pass


class ScalarOverflowError(OverflowError, TypeError):
    pass


class ZeroDivisorError(ZeroDivisionError, ValueError):
    pass


class ScalarOperandError(ValueError, TypeError):
    pass


class IndexTypeError(IndexError, TypeError):
    pass


class Sparse(NamedTuple):
    """An `Oriented` that can be told from a tuple of numbers."""

    storage: Storage
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return shape_of(*self)

    @property
    def dtype(self) -> DType:
        return self.storage.dtype

    @property
    def T(self) -> "Sparse":
        return Sparse(self.storage, not self.transposed)

    def entries(self) -> Entries:
        """To be read while the storage is `working`."""
        return self.storage.entries(self.transposed)

    def remade(self, make: Callable[[LaunchContext, Entries], Entries]) -> Storage:
        """`make` gives new entries, whose values may be the old array."""
        with self.storage.working() as context:
            pattern, values = make(context, entries := self.entries())
            return Storage(pattern, values.copy() if values is entries[1] else values)


def has_elements(other: Any) -> bool:
    """Whether an operator would be meant element by element. For `==`, anything else is a test of identity."""
    is_array = library_of(other) is not None or is_sparse(other) or hasattr(other, "__array_ufunc__")
    return is_array or isinstance(other, numbers.Number)


def number_in(other: Any) -> Any:
    """A Python or NumPy number, if `other` is one or an array with no axes; else None."""
    if type(other) in (bool, int, float, complex) or isinstance(other, np.number | np.bool_):
        return other
    if isinstance(other, numbers.Complex):
        return complex(other) if other.imag else float(other.real)
    if getattr(other, "shape", None) == () and library_of(other):
        return copy_to(as_view(other, OTHER), CPU)[()]
    return None


def check_shapes(matrix: Sparse, other: Sparse) -> None:
    if other.shape != matrix.shape:
        raise ValueError(f"{OTHER} has the shape {other.shape}, but the matrix has {matrix.shape}")


def dense_operand(matrix: Sparse, other: Any, name: str = OTHER) -> tuple[View, tuple[int, ...]]:
    """Its view, and the shape that both broadcast to."""
    view = as_view(other, name)
    check_device(matrix.storage.device, view, name)
    return view, common_shape(matrix.shape, view.shape, name)


def common_shape(own: tuple[int, int], other: tuple[int, ...], name: str = OTHER) -> tuple[int, ...]:
    """NumPy's own function refuses shapes that are too large to be dense."""
    if own == other:
        return own
    padding = len(other) - 2
    pairs = list(zip((1,) * padding + own, (1,) * -padding + other, strict=True))
    if any(a != b and 1 not in (a, b) for a, b in pairs):
        rows, columns = own
        raise ValueError(
            f"{name} has the shape {other}, but must have ({columns},), (1, {columns}) or ({rows}, 1), "
            f"or another that can be broadcast with {own}"
        )
    return tuple(b if a == 1 else a for a, b in pairs)


def to_dense(matrix: Sparse, order: str = "C") -> Any:
    with matrix.storage.working():
        return filled(matrix.entries(), order)


def with_dense(matrix: Sparse, other: Any, join: Callable[[LaunchContext, View, View, View], None], dtype: Any) -> Any:
    """A dense array of the other operand's kind, which `join` makes of both. `dtype` gives its type from theirs."""
    view, shape = dense_operand(matrix, other)

    def work(context: LaunchContext, views: list[View], target: View) -> None:
        join(context, views[0].broadcast(shape), views[1].broadcast(shape), target)

    result = call.Result(shape, dtype(matrix.dtype, view.dtype), like=view)
    return call.run(work, [view_of(to_dense(matrix)), view], result, matrix.storage.device)


def checked_out(out: Any, shape: tuple[int, ...], dtype: DType, device: Device) -> call.Result:
    result = call.result_in(out, shape, dtype)
    if result.view:
        check_device(device, result.view, "out")
    return result


def delivered(array: Any, out: Any = None) -> Any:
    """A dense result as a user gets it: in `out` if there is one, and as a scalar if NumPy would make it one."""
    if out is None:
        return array[()] if isinstance(array, np.ndarray) and not array.shape else array
    view = as_view(array, "the result")
    device = view.device if view.device is not CPU else as_view(out, "out").device
    result = checked_out(out, view.shape, view.dtype, device)
    return call.run(lambda context, views, target: copy(context, views[0], target), [view], result, device)


class _LikeSparse:
    """For a dense vector that SciPy would give as a sparse one, so that the program's next call still works."""

    def toarray(self: Any) -> Any:
        view = view_of(self)
        return copy_to(view, view.device)

    todense = toarray


class _HostVector(_LikeSparse, np.ndarray[Any, Any]):
    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.array, (np.asarray(self),)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


@functools.cache
def _gpu_vector() -> type:
    return type("ndarray", (_LikeSparse, cupy.ndarray), {})


def with_toarray(vector: Any) -> Any:
    if isinstance(vector, np.ndarray):
        return vector.view(_HostVector)
    return _gpu_vector()(vector.shape, vector.dtype, vector.data)


def warn_of_filling(message: str) -> None:
    """The warning points at the user's own line."""
    level = 2
    while sys._getframe(level - 1).f_globals.get("__name__", "").startswith("sparsegpu."):
        level += 1
    warnings.warn(message, scipy.sparse.SparseEfficiencyWarning, level)
