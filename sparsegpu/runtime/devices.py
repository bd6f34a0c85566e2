"""The CPU and the GPUs, and which of them to use."""

import functools
import importlib
import os
import re
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparsegpu.runtime.driver import FORKED, checked, cuda, cupy


@dataclass(frozen=True)
class Hardware:
    name: str
    architecture: int  # 90 for sm_90
    multiprocessors: int
    threads_each: int  # that can be resident on a multiprocessor at once
    l2_bytes: int
    shared_bytes: int  # the most that one block may have
    memory_bytes: int = 0

    @property
    def has_fast_doubles(self) -> bool:
        """On other GPUs, float64 arithmetic is at least 32 times slower than float32."""
        return self.architecture in (80, 90, 100)

    @functools.cached_property
    def threads(self) -> int:
        return self.multiprocessors * self.threads_each


class Device:
    """The CPU, and what every device has. There is one object for each."""

    name, index = "cpu", -1
    xp: Any = np  # the namespace of its arrays

    def __str__(self) -> str:
        return self.name

    @functools.cached_property
    def hardware(self) -> Hardware:
        return Hardware("the CPU", 0, 1, 1, 0, 0)


class _Gpu(Device):
    xp = cupy

    def __init__(self, index: int) -> None:
        self.name, self.index = f"cuda:{index}", index

    @functools.cached_property
    def hardware(self) -> Hardware:
        found = cupy.cuda.runtime.getDeviceProperties(self.index)
        return Hardware(
            name=found["name"].decode(),
            architecture=10 * found["major"] + found["minor"],
            multiprocessors=found["multiProcessorCount"],
            threads_each=found["maxThreadsPerMultiProcessor"],
            l2_bytes=found["l2CacheSize"],
            shared_bytes=found["sharedMemPerBlockOptin"],
            memory_bytes=found["totalGlobalMem"],
        )


CPU = Device()
_gpus: dict[int, Device] = {}


@functools.cache
def gpu(index: int) -> Device:
    return _gpus.setdefault(index, _Gpu(index))  # the cache alone could make two, in two threads


@functools.cache
def primary_context(device: Device) -> int:
    """The CUDA context that CuPy, PyTorch and JAX share. All our work is done in it."""
    checked(cuda.cuInit(0))
    return int(checked(cuda.cuDevicePrimaryCtxRetain(checked(cuda.cuDeviceGet(device.index)))))


def device_holding(pointer: int, name: str) -> Device:
    status, device = cuda.cuPointerGetAttribute(cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, pointer)
    if status or device < 0:
        raise ValueError(f"{name} must point to GPU memory, but {pointer:#x} does not")
    return gpu(int(device))


@functools.cache
def why_no_gpu() -> str | None:
    try:
        for module in ("cupy", "cuda.bindings.driver"):
            importlib.import_module(module)
    except ImportError as error:
        reason = " ".join(str(error).split())
        return f"the GPU packages are missing ({reason}); install sparsegpu[cuda13], or [cuda12] for an older driver"
    try:
        cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        if "cudaErrorInitializationError" in str(error):
            return FORKED
        return f"no NVIDIA GPU with a driver for the installed CUDA was found ({error})"
    return None


@functools.cache
def _warn_of_cpu() -> None:
    warnings.warn(f"sparsegpu is using the CPU: {why_no_gpu()}", RuntimeWarning, stacklevel=5)


def resolve(device: object, source_device: Device = CPU) -> Device:
    """The device that a user's `device` argument means, for data now on `source_device`."""
    if device is not None:
        return _parse(str(device), "device", source_device)
    if setting := os.environ.get("SPARSEGPU_DEVICE"):
        return _parse(setting, "SPARSEGPU_DEVICE", source_device)
    if source_device is not CPU and not why_no_gpu():
        return source_device
    if why_no_gpu() and source_device is CPU:
        _warn_of_cpu()
        return CPU
    return _default_gpu(source_device)


def _default_gpu(source_device: Device) -> Device:
    if reason := why_no_gpu():
        raise RuntimeError(f"can't use a CUDA device: {reason}")
    checked(cuda.cuInit(0))  # names a fork as the cause, which CuPy would not
    return source_device if source_device is not CPU else gpu(cupy.cuda.runtime.getDevice())


def _parse(text: str, argument: str, source_device: Device) -> Device:
    if text == "cpu":
        return CPU
    if not re.fullmatch(r"cuda(:\d+)?", text):
        raise ValueError(f"{argument} must be 'cuda', 'cuda:N' or 'cpu', not {text!r}")
    default = _default_gpu(source_device)
    if text == "cuda":
        return default
    index, count = int(text.removeprefix("cuda:")), cupy.cuda.runtime.getDeviceCount()
    if index >= count:
        raise ValueError(f"{argument} is {text!r}, but the last GPU is 'cuda:{count - 1}'")
    return gpu(index)
