"""Handles and errors of cuSPARSE and cuBLAS."""

import contextlib
import threading
import weakref
from collections.abc import Iterator

from sparsegpu.runtime.driver import Deferred
from sparsegpu.runtime.queues import Queue

cusparse = Deferred("nvmath.bindings.cusparse")
cublas = Deferred("nvmath.bindings.cublas")

# cudaDataType
DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "complex64": 4, "complex128": 5, "bfloat16": 14}


class _Handle:
    def __init__(self, library: Deferred) -> None:
        self.pointer: int = library.create()
        weakref.finalize(self, library.destroy, self.pointer).atexit = False


class _ThreadHandles(threading.local):
    """A handle holds a stream, so threads can't share one."""

    def __init__(self) -> None:
        self.handles: dict[tuple[Deferred, int], _Handle] = {}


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
