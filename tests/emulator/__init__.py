"""Runs the package's real kernels on the CPU, under its real planning and launching code.

`install` puts stand-ins where the package looks for CuPy, the driver and cuBLAS, so "cuda:0" is host memory. It can't
show races between blocks, the order of streams, speed, or a fault in intrinsics.cuh. What passes here has not passed on
a GPU. docs/testing.md has more.
"""

import contextlib
import importlib.machinery
import sys
import types

import jax
import numpy as np
import torch

from emulator import arrays, building, cublas, cublas_lt, driver, memory
from emulator.limits import needs_a_gpu, refusing
from sparsegpu.runtime import devices, repeating
from sparsegpu.runtime import driver as deferred
from sparsegpu.runtime.jit import kernels

_NUMPY_FUNCTIONS = (
    "arange argsort ascontiguousarray bincount broadcast_to concatenate diff empty_like eye flatnonzero full isfinite "
    "maximum minimum ones searchsorted split stack subtract unique where zeros zeros_like"
)


def _module(name, **members):
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(members, __spec__=importlib.machinery.ModuleSpec(name, None), __path__=[])
    return module


class _Stream:
    """Only the default stream exists."""

    ptr = 0
    __init__ = refusing("streams and graphs")
    synchronize = is_capturing = lambda self: False


def _install_cupy():
    stream = object.__new__(_Stream)
    runtime = types.SimpleNamespace(
        driverGetVersion=lambda: 13000,
        getDevice=lambda: 0,
        getDeviceCount=lambda: 1,
        getDeviceProperties=lambda device: driver.PROPERTIES,
    )
    cuda = _module(
        "cupy.cuda",
        **{name: getattr(memory, name) for name in ("MemoryPointer", "MemoryPool", "UnownedMemory")},
        alloc=memory.alloc,
        alloc_pinned_memory=bytearray,
        Device=arrays.Device,
        Event=driver.Event,
        get_current_stream=lambda device=0: stream,
        get_elapsed_time=lambda start, stop: stop.milliseconds - start.milliseconds,
        memory=memory,
        runtime=runtime,
        Stream=_Stream,
        using_allocator=memory.using_allocator,
    )
    _module(
        "cupy",
        **{name: arrays.on_device(getattr(np, name)) for name in _NUMPY_FUNCTIONS.split()},
        **{name: arrays.on_device(getattr(np, name), takes_host=True) for name in ("array", "asarray")},
        __version__="14.2.0",
        cuda=cuda,
        empty=arrays.empty,
        get_default_memory_pool=lambda: memory.DEFAULT_POOL,
        linalg=types.SimpleNamespace(eigh=arrays.on_device(np.linalg.eigh), norm=arrays.on_device(np.linalg.norm)),
        ndarray=arrays.ndarray,
    )
    classes = dict.fromkeys(["csr_matrix", "csr_array", "csc_array", "coo_array"], refusing("CuPy's sparse matrices"))
    _module("cupyx.scipy.sparse", **classes, issparse=lambda source: False)
    solvers = dict.fromkeys(["LinearOperator", "cg", "eigsh", "gmres", "lobpcg"], refusing("CuPy's solvers"))
    _module("cupyx.scipy.sparse.linalg", **solvers)


def _keep_other_libraries_off_the_gpu():
    def jax_devices(backend=None, devices=jax.devices):
        return needs_a_gpu("JAX's GPU arrays") if backend in ("cuda", "gpu") else devices(backend)

    torch.cuda._lazy_init = torch.cuda.Stream.__new__ = refusing("PyTorch's CUDA tensors")
    jax.devices = jax_devices


def install():
    _install_cupy()
    deferred.cuda._module, sys.modules["nvmath.bindings.cublas"] = driver.__name__, cublas
    sys.modules["nvmath.bindings.cublasLt"] = cublas_lt
    _module(
        "nvmath.bindings.cusparse",
        create=lambda: 1,
        create_csr=refusing("cuSPARSE"),
        create_dn_mat=refusing("cuSPARSE"),
        cuSPARSEError=type("cuSPARSEError", (Exception,), {}),
        get_version=lambda handle: 0,
        set_stream=lambda handle, stream: None,
        sp_mm=refusing("cuSPARSE"),
    )
    _keep_other_libraries_off_the_gpu()
    repeating._graph_of = contextlib.nullcontext
    kernels.compiler = types.SimpleNamespace(PACKAGE=building.PACKAGE, build=building.build)
    vars(deferred.cupy).pop("cuda", None)  # that of a real CuPy, which found no GPU
    devices.why_no_gpu.cache_clear()
