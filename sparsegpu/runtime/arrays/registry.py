"""Finds the library of an array that a user gave, and checks it as an input or an output."""

import functools
import sys
from collections.abc import Callable

import numpy as np

from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import exchange
from sparsegpu.runtime.arrays.foreign import Foreign
from sparsegpu.runtime.arrays.jax import Jax
from sparsegpu.runtime.arrays.library import CUPY, NUMPY, Library
from sparsegpu.runtime.arrays.pycuda import PyCuda
from sparsegpu.runtime.arrays.pytorch import PyTorch
from sparsegpu.runtime.arrays.views import View
from sparsegpu.runtime.devices import CPU

_KINDS: tuple[tuple[str, str, Callable[[], Library]], ...] = (
    ("cupy", "ndarray", lambda: CUPY),
    ("torch", "Tensor", functools.cache(PyTorch)),
    ("jax", "Array", Jax),
    ("pycuda.gpuarray", "GPUArray", PyCuda),
    ("pandas", "Series", lambda: NUMPY),
    ("pandas", "Index", lambda: NUMPY),
    ("pandas", "DataFrame", lambda: NUMPY),
    ("pandas.api.extensions", "ExtensionArray", lambda: NUMPY),
)
by_type: dict[type, Library] = dict.fromkeys((np.ndarray, list, tuple), NUMPY)


def library_of(array: object) -> Library | None:
    """A library that has not been imported can't have made `array`, so none is imported here."""
    if library := by_type.get(type(array)):
        return library
    if isinstance(array, np.ndarray | np.generic):
        return NUMPY
    for module, kind, make in _KINDS:
        if isinstance(array, getattr(sys.modules.get(module), kind, ())):
            return by_type.setdefault(type(array), make())
    return Foreign(array) if exchange.is_exportable(array) else None


def as_view(array: object, argument: str, float8: bool = False) -> View:
    library = by_type.get(type(array)) or library_of(array)
    if library is None:
        raise TypeError(
            f"{argument} must be a dense NumPy, CuPy, PyTorch, JAX or PyCUDA array, "
            f"or one with DLPack or the CUDA array interface, not {type(array).__name__}"
        )
    view = library.view(array, argument)
    if view.dtype.itemsize == 1:  # only float8 is in question
        dtypes.supported(view.dtype, argument, float8)
    if library.has_own_pool and view.device is not CPU:
        library.note_use(view.owner, view.device, library.stream(view.device))
    return view


def as_output(array: object, argument: str, float8: bool = False) -> View:
    view = as_view(array, argument, float8)
    if reason := view.library.why_not_writable(array):
        raise ValueError(f"{argument} must be a writable array, but it is {reason}")
    if view.overlaps_itself():
        raise ValueError(f"{argument} overlaps itself: its shape is {view.shape} and its strides {view.strides}")
    return view
