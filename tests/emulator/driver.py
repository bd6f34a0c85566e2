"""The calls of the CUDA driver that the package makes. Work is done as it is queued, so nothing ever waits."""

import collections
import ctypes
import functools
import math
import threading

import numpy as np
from cuda.bindings import driver as _real

from emulator import building, memory
from emulator.limits import MOST_THREADS, needs_a_gpu

# Few multiprocessors and a small cache, so that small inputs reach the plans that large ones do on a GPU.
PROPERTIES = {
    "name": b"emulator",
    "major": 9,
    "minor": 0,
    "multiProcessorCount": 8,
    "maxThreadsPerMultiProcessor": 2048,
    "l2CacheSize": 1 << 20,
    "sharedMemPerBlockOptin": 227 << 10,
    "totalGlobalMem": 1 << 30,
}
_DEFAULT_SHARED_BYTES = 48 << 10
_MOST_BLOCKS = (1 << 31) - 1, 65535, 65535
_CONTEXT, _SUCCESS = 1, _real.CUresult.CUDA_SUCCESS

launches = collections.Counter()  # by the template's name
_running = threading.Lock()
_lasting = []


def __getattr__(name):
    """The driver's types are real, but none of its functions."""
    if name.startswith("CU"):
        return getattr(_real, name)
    raise AttributeError(f"the emulator has no stand-in for {name}")


def _replying(*values):
    return lambda *_: (_SUCCESS, *values)


cuInit = cuCtxSetCurrent = cuCtxPushCurrent = cuCtxPopCurrent = _replying()
cuEventDestroy = cuEventQuery = cuEventRecord = cuEventSynchronize = _replying()
cuStreamSynchronize = cuStreamWaitEvent = cuMemHostRegister = cuMemHostUnregister = _replying()
cuCtxGetCurrent = cuDevicePrimaryCtxRetain = cuStreamGetCtx = _replying(_CONTEXT)
cuCtxGetDevice = cuDeviceGet = cuFuncGetAttribute = cuEventCreate = cuStreamCreate = cuStreamIsCapturing = _replying(0)
cuThreadExchangeStreamCaptureMode = _replying(None)
cuDriverGetVersion = _replying(13000)


def cuPointerGetAttribute(attribute, pointer):
    return (_SUCCESS, 0) if memory.is_allocated(pointer) else (_real.CUresult.CUDA_ERROR_INVALID_VALUE, None)


def cuMemAlloc(size, flags=0):
    """The package never frees these."""
    _lasting.append(np.full(size, 0xFF, "u1"))
    return _SUCCESS, _lasting[-1].ctypes.data


cuMemHostAlloc = cuMemAlloc


def cuMemcpyDtoDAsync(target, source, size, stream):
    ctypes.memmove(target, source, size)
    return (_SUCCESS,)


cuMemcpyHtoDAsync = cuMemcpyDtoHAsync = cuMemcpyDtoDAsync


def cuMemsetD8Async(target, value, size, stream):
    ctypes.memset(target, value, size)
    return (_SUCCESS,)


class _Kernel(ctypes.Structure):
    """`Kernel` in scheduler.h."""

    _fields_ = [(name, ctypes.c_size_t) for name in ("run", "shared_begin", "shared_end", "argument_bytes")]
    most_shared_bytes = _DEFAULT_SHARED_BYTES


def cuModuleLoadData(path):
    return _SUCCESS, ctypes.CDLL(path)


def cuModuleGetFunction(library, name):
    kernel = _Kernel.in_dll(library, "kernel")
    kernel.name = name.decode()
    return _SUCCESS, kernel


def cuFuncGetParamInfo(kernel, number):
    return _SUCCESS, 0, kernel.argument_bytes


def cuFuncSetAttribute(kernel, attribute, value):
    kernel.most_shared_bytes = value
    return (_SUCCESS,)


def cuLaunchKernel(kernel, x, y, z, threads, threads_y, threads_z, shared_bytes, stream, table, extra):
    fits = all(0 < count <= most for count, most in zip((x, y, z), _MOST_BLOCKS, strict=True))
    if not fits or threads not in range(32, 1025, 32) or shared_bytes > kernel.most_shared_bytes:
        raise RuntimeError(f"{kernel.name} can't run on {x, y, z} blocks of {threads}, with {shared_bytes} bytes")
    if math.prod((x, y, z, threads)) > MOST_THREADS:
        needs_a_gpu("great sizes")
    arguments = memory.at(ctypes.c_size_t.from_address(table).value, kernel.argument_bytes, "u1").copy()
    with _running:
        launches[kernel.name] += 1
        geometry = x, y, z, threads, shared_bytes, launches[kernel.name] % 2
        fault = building.scheduler().launch(ctypes.addressof(kernel), arguments.ctypes.data, *geometry)
    if fault:
        raise RuntimeError(f"the kernel {kernel.name} failed: {fault.decode()}")
    return (_SUCCESS,)


def cuLaunchKernelEx(config, kernel, table, extra):
    grid, block = ([getattr(config, f"{name}Dim{axis}") for axis in "XYZ"] for name in ("grid", "block"))
    return cuLaunchKernel(kernel, *grid, *block, config.sharedMemBytes, 0, table, extra)


def cuGraphLaunch(steps, stream):
    """Nothing is captured: a solver's graph is the list of its steps."""
    for step, addresses in steps:
        step(stream, addresses)
    return (_SUCCESS,)


@functools.cache
def _switches():
    return ctypes.c_ulonglong.in_dll(building.scheduler(), "switches")


class Event:
    """Time is the scheduler's count of switches, so the same candidate wins a race on every machine."""

    ptr = 0

    def __init__(self, disable_timing=False):
        self.milliseconds = 0

    def record(self):
        self.milliseconds = _switches().value / 1000

    def synchronize(self):
        pass
