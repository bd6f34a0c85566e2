"""Handles and errors of cuSPARSE and cuBLAS."""

import contextlib
import ctypes
import functools
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from sparsegpu.runtime.driver import Deferred
from sparsegpu.runtime.dtypes import DType, Scalar, scalar_bytes
from sparsegpu.runtime.queues import Queue

cusparse = Deferred("nvmath.bindings.cusparse")
cublas = Deferred("nvmath.bindings.cublas")

_DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "complex64": 4, "complex128": 5, "bfloat16": 14}
_NO_16_BIT_REDUCTION = 16  # CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION


@functools.cache
def data_type(dtype: DType) -> int:
    """As a cudaDataType."""
    return _DATA_TYPES[dtype.name]


def host_scalar(value: Scalar, dtype: DType) -> int:
    """The address of a scalar, which a library reads before its call returns."""
    return ctypes.addressof(_thread.scalars(value, dtype))


def _scalar_buffer(value: Scalar, dtype: DType) -> Any:
    return ctypes.create_string_buffer(scalar_bytes(value, dtype))


class _Handle:
    def __init__(self, library: Deferred) -> None:
        self.pointer: int = library.create()
        if library is cublas:
            cublas.set_math_mode(self.pointer, _NO_16_BIT_REDUCTION)
        weakref.finalize(self, library.destroy, self.pointer).atexit = False


class _ThreadHandles(threading.local):
    """A handle holds a stream, so threads can't share one."""

    def __init__(self) -> None:
        self.handles: dict[tuple[Deferred, int], _Handle] = {}
        self.scalars = functools.lru_cache(maxsize=16)(_scalar_buffer)  # keeps this thread's latest alive


_thread = _ThreadHandles()


@contextlib.contextmanager
def handle(library: Deferred, queue: Queue) -> Iterator[int]:
    """This thread's handle, set to the queue's stream. Failures are raised in NVIDIA's words."""
    try:
        key = library, queue.device
        if key not in _thread.handles:
            _thread.handles[key] = _Handle(library)
        library.set_stream(_thread.handles[key].pointer, queue.stream)
        yield _thread.handles[key].pointer
    except (cusparse.cuSPARSEError, cublas.cuBLASError) as error:
        words = f": {cusparse.get_error_string(error.status)}" if isinstance(error, cusparse.cuSPARSEError) else ""
        kind = MemoryError if "ALLOC_FAILED" in str(error) else RuntimeError
        raise kind(f"{type(error).__name__.removesuffix('Error')} failed: {error}{words}") from error
