"""What we need from an array library: a view of its arrays, its stream, and new memory. NumPy and CuPy are here."""

import functools
import re
import sys
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays.views import WIDEST_ACCESS, Shape, View, c_strides
from sparsegpu.runtime.devices import CPU, Device, gpu
from sparsegpu.runtime.driver import cupy
from sparsegpu.runtime.dtypes import DType
from sparsegpu.runtime.lifetimes import BorrowedMemory, Loan

_OLDEST = {"torch": ("PyTorch", 2, 8), "jax": ("JAX", 0, 8)}


def check_version(module: str) -> None:
    """Of a library that has been imported."""
    (name, *oldest), version = _OLDEST[module], str(sys.modules[module].__version__)
    if list(map(int, re.findall(r"\d+", version)[:2])) < oldest:
        raise ImportError(f"sparsegpu needs {name} {oldest[0]}.{oldest[1]} or later, but {version} is installed")


class Library:
    """NumPy, and the defaults for the other libraries."""

    mutable = True  # whether its arrays may be written to
    has_streams = True  # if not, a call must finish before the library sees its arrays again
    has_signatures = False
    has_own_pool = False  # if so, workspace comes from it, and it reserves what a graph capture allocates
    borrowed: BorrowedMemory | None = None  # that every call with this library uses

    def view(self, array: Any, argument: str) -> View:
        if isinstance(array, np.ma.MaskedArray):
            raise TypeError(f"{argument} is a masked array, whose mask would be ignored; fill it first")
        try:
            given, array = array, np.asarray(array)
            if array.dtype.hasobject and hasattr(given, "infer_objects"):  # as pandas gives a frame of nullable types
                array = np.array(array.tolist())
        except ValueError as error:
            raise ValueError(f"{argument} is not an array: {error}") from None
        dtype = dtypes.supported(array.dtype, argument, True)
        return View(array.ctypes.data, array.shape, array.strides, dtype, CPU, array, self)

    def signature(self, array: Any) -> tuple[Hashable, int] | None:
        """All that `view` would tell or check but the address, and then that. None if a call can't be replayed on it.

        A library that gives any also has `maker`, and its streams are plain ones of the primary context.
        """
        return None

    def maker(self, like: View) -> Callable[[], tuple[Any, int]]:
        """Makes new GPU arrays like one in C or F order, each with its address."""
        raise NotImplementedError

    def is_sparse(self, array: Any) -> bool:
        """For a library whose sparse matrices have the class of its dense ones."""
        return False

    def sparse_parts(self, matrix: Any) -> Any:
        """An object with the attributes of a SciPy matrix in CSR, CSC or COO form."""
        return matrix if matrix.format in ("csr", "csc") else matrix.tocoo(copy=False)

    def why_not_writable(self, array: Any) -> str | None:
        if not isinstance(array, np.ndarray):
            return f"a {type(array).__name__}"
        return None if array.flags.writeable else "read-only"

    def empty(self, like: View, shape: Shape, dtype: DType, order: Any) -> Any:
        """A new array on the device of `like`, which is current if it is a GPU."""
        return np.empty(shape, dtype, order)

    def written(self, array: Any, device: Device) -> Any:
        """What the user gets, once `array` holds a result."""
        return array

    def memory_owner(self, array: Any) -> Any:
        """An object that keeps the present memory of a GPU array alive."""
        return array

    def note_use(self, array: Any, device: Device, stream: int) -> None:
        """Tell a pool of its own that `stream`, its current one, uses this GPU array."""

    def borrow(self, view: View) -> list[Loan]:
        """For an array that is kept beyond one call."""
        return [] if view.device is CPU else [(view.span(), view.owner, None)]

    def stream(self, device: Device) -> int:
        return int(cupy.cuda.get_current_stream(device.index).ptr)

    def allocate(self, size: int, device: Device) -> tuple[int, Any]:
        """Workspace for the current stream: its address, and the object that keeps it."""
        memory = cupy.cuda.alloc(size)
        return memory.ptr, memory


class CuPy(Library):
    has_signatures = True

    def view(self, array: Any, argument: str) -> View:
        memory, dtype = array.data, dtypes.native(array.dtype, argument)
        return View(memory.ptr, array.shape, array.strides, dtype, gpu(memory.device_id), array, self)

    def signature(self, array: Any) -> tuple[Hashable, int]:
        memory = array.data
        address = memory.ptr
        return (array.shape, array.strides, array.dtype, memory.device_id, address % WIDEST_ACCESS), address

    def maker(self, like: View) -> Callable[[], tuple[Any, int]]:
        is_c_order = like.strides == c_strides(like.shape, like.dtype.itemsize)
        empty = functools.partial(cupy.ndarray, like.shape, like.dtype, order="C" if is_c_order else "F")
        return lambda: (array := empty(), array.data.ptr)

    def why_not_writable(self, array: Any) -> str | None:
        return None

    def empty(self, like: View, shape: Shape, dtype: DType, order: Any) -> Any:
        if dtypes.is_float8(dtype):
            raise TypeError(f"dtype is {dtype}, which CuPy does not have; give a PyTorch tensor as out")
        return cupy.ndarray(shape, dtype, order=order)

    def borrow(self, view: View) -> list[Loan]:
        memory = view.owner.data.mem
        return [((memory.ptr, memory.ptr + memory.size), view.owner, None)]


NUMPY, CUPY = Library(), CuPy()


def view_of(array: Any) -> View:
    """For a NumPy or CuPy array of our own making."""
    return (NUMPY if isinstance(array, np.ndarray) else CUPY).view(array, "an array")


def shared(view: View) -> Any:
    """A NumPy or CuPy array over the memory of a view that a user gave."""
    if view.device is CPU or view.library is CUPY:
        return view.owner
    low, high = view.span()
    memory = cupy.cuda.UnownedMemory(low, high - low, view.library.memory_owner(view.owner), view.device.index)
    pointer = cupy.cuda.MemoryPointer(memory, view.pointer - low)
    return cupy.ndarray(view.shape, view.dtype, pointer, view.strides)
