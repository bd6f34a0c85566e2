"""A case's dense arrays, as each array library holds them."""

import contextlib
import functools
import importlib
import importlib.util

import exchanged
import jax
import numpy as np
import torch
from jax_support import jax_gpu
from support import BFLOAT16
from tensors import Placed

LIBRARIES = ["CuPy"] * 8 + ["NumPy", "NumPy", "PyTorch", "PyTorch", "PyTorch", "JAX", "PyCUDA", "DLPack", "interface"]
HAS_GPU = torch.cuda.is_available()


class DLPack(exchanged.DLPack):
    T = property(lambda self: DLPack(self.array.T))


class Interface(exchanged.Interface):
    T = property(lambda self: Interface(self.array.T))


@functools.cache
def _pycuda_context():
    """Not `autoprimaryctx`'s, which stays pushed, so that PyCUDA aborts if the thread that imported it ends."""
    (driver := importlib.import_module("pycuda.driver")).init()
    return driver.Device(0).retain_primary_context()


def usable(library, device):
    """The emulator and the CPU have only some libraries' arrays."""
    is_missing = library == "PyCUDA" and not importlib.util.find_spec("pycuda")
    if is_missing or (library in ("PyCUDA", "DLPack", "interface") and device == "cuda" and not HAS_GPU):
        return "CuPy"
    return "NumPy" if device == "cpu" and library in ("PyCUDA", "interface") else library


@contextlib.contextmanager
def set_up(library, device):
    """What a thread needs in order to use the library."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.enable_x64(True))
        stack.enter_context(jax.default_device(jax_gpu() if HAS_GPU and device == "cuda" else jax.devices("cpu")[0]))
        if library == "PyCUDA":
            _pycuda_context().push()
            stack.callback(_pycuda_context().pop)
        yield


def lent(values, library, device, rng, is_written):
    """A `Placed` whose `array` is the library's. JAX has no strides and can't be written to, so it gives no output."""
    if values.dtype == BFLOAT16 and library in ("DLPack", "interface"):
        library = "PyTorch"
    is_on_host = library == "NumPy" or (library == "PyTorch" and not HAS_GPU)
    placed = Placed(values, "cpu" if is_on_host else device, rng, is_forward=library in ("PyTorch", "DLPack"))
    array, size = placed.array, values.itemsize
    if library == "PyTorch":
        memory = torch.from_dlpack(placed.buffer)[: len(placed.buffer) // 16 * 16]
        strides = [stride // size for stride in array.strides]
        placed.array = memory.view(getattr(torch, values.dtype.name)).as_strided(
            values.shape, strides, placed.offset // size
        )
    elif library == "JAX" and not is_written:
        placed.array = jax.device_put(np.array(values))
    elif library == "PyCUDA" and values.size:
        kind = importlib.import_module("pycuda.gpuarray").GPUArray
        placed.array = kind(values.shape, values.dtype, base=array, gpudata=array.data.ptr, strides=array.strides)
    elif library in ("DLPack", "interface"):
        placed.array = (DLPack if library == "DLPack" else Interface)(array)
    return placed
