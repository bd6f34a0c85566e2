"""Loads and launches kernels. Each takes one struct, whose fields its caller names: see arguments.py."""

import array
import concurrent.futures
import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sparsegpu.runtime import dtypes
from sparsegpu.runtime.context import LaunchContext, Step
from sparsegpu.runtime.devices import Device
from sparsegpu.runtime.driver import checked, cuda
from sparsegpu.runtime.jit import compiler, waiting
from sparsegpu.runtime.jit.arguments import Record
from sparsegpu.runtime.jit.compiler import Binary, Instance

WARP = 32
BLOCK = 256  # kBlock in numbers.cuh
MOST_GRID_ROWS = 65535  # the limit of a grid's second and third dimensions
_MOST_BLOCKS = 1 << 20  # for kernels that loop over their items
_DEFAULT_SHARED_BYTES = 48 << 10
_KNOWS_PARAMETERS = 12040  # the driver for CUDA 12.4

Grid = tuple[int, int, int]


@functools.lru_cache(maxsize=4096, typed=True)
def template(name: str, *arguments: object) -> str:
    """C++ for a template with these types, integers and flags."""
    texts = (dtypes.cuda_name(it) if isinstance(it, np.dtype) else str(it) for it in arguments)
    return f"{name}<{', '.join(texts)}>".replace("True", "true").replace("False", "false")


def power_of_two(least: float) -> int:
    """The first power of two that reaches `least`."""
    return 1 << (math.ceil(least) - 1).bit_length() if least > 1 else 1


def grid_for(count: int, per_block: int = BLOCK) -> Grid:
    return max(1, min(-(-count // per_block), _MOST_BLOCKS)), 1, 1


def kernel_template(module: str, name: str, is_specific: bool = False) -> Callable[..., Instance]:
    """A kernel in the .cuh file beside a module, given by its `__file__`. Call it with the template's arguments."""
    file = Path(module).with_suffix(".cuh").relative_to(compiler.PACKAGE).as_posix()
    return functools.lru_cache(1024)(lambda *arguments: Instance(file, template(name, *arguments), is_specific))


_builds: dict[tuple[Instance, Device], concurrent.futures.Future[Binary]] = {}


def compile_ahead(device: Device, *instances: Instance) -> None:
    """Starts on kernels that will soon be launched, so that they are compiled side by side."""
    for instance in instances:
        if (instance, device) not in _builds:
            build = functools.partial(compiler.build, instance, device.hardware.architecture)
            _builds[instance, device] = waiting.start(build)


def unfinished_builds(seconds: float = 0) -> set[concurrent.futures.Future[Binary]]:
    """Those that have not ended after this long a wait."""
    return concurrent.futures.wait([it for it in _builds.copy().values() if not it.done()], seconds).not_done


class _Kernel:
    def __init__(self, instance: Instance, device: Device) -> None:
        compile_ahead(device, instance)
        waiting.wait([build := _builds[instance, device]])
        if build.exception():  # its cause may be mended before the next call
            _builds.pop((instance, device), None)
        symbol, (size, *answers), cubin = build.result()
        self.arguments = Record(f"the argument of {instance.name}", instance.fields, iter(answers), size)
        self._module = checked(cuda.cuModuleLoadData(cubin))
        self.function = checked(cuda.cuModuleGetFunction(self._module, symbol.encode()))
        self.can_start_early = device.hardware.architecture >= 90
        can_tell = checked(cuda.cuDriverGetVersion()) >= _KNOWS_PARAMETERS
        if can_tell and (taken := checked(cuda.cuFuncGetParamInfo(self.function, 0))) != size:
            raise RuntimeError(f"{instance.expression} takes {taken} bytes, not {size}")


_load = functools.cache(_Kernel)  # they are never unloaded, since a captured graph may hold any of them


class Launch:
    """A kernel, its grid, and the `fixed` fields of its arguments. It is compiled when it is first called.

    An `early` kernel may start before the last one ends, and calls `wait_for_last_kernel` itself.
    """

    def __init__(
        self, instance: Instance, grid: Grid, threads: int = BLOCK, shared: int = 0, early: bool = False, **fixed: Any
    ) -> None:
        """`shared` is the bytes of dynamic shared memory."""
        self.instance, self.grid, self._fixed = instance, grid, fixed
        self._threads, self._shared, self._early = threads, shared, early
        self._loaded: dict[Device, tuple[_Kernel, list[Any]]] = {}

    def __call__(self, context: LaunchContext, /, **fields: Any) -> None:
        kernel, fixed = self._loaded.get(context.device) or self._load(context.device)
        arguments = kernel.arguments.pack(fields, fixed)
        if context.steps is None:
            pointer = ctypes.c_char_p(arguments)
            self._queue(kernel, context.stream, ctypes.addressof(pointer))
        else:
            words = array.array("Q", arguments[: len(arguments) // 8 * 8])
            places = [at // 8 for at in kernel.arguments.pointers if words[at // 8]]
            context.submit(self._step(kernel, arguments, places), *[words[place] for place in places])

    def converted(self, device: Device, **fields: Any) -> dict[str, Any]:
        """As numbers and bytes, which are quick to give to each kernel that takes the same struct."""
        record = _load(self.instance, device).arguments
        return {name: it for name, it in zip(record.words, record.converted(fields), strict=True) if it is not ...}

    def as_step(self, device: Device, names: tuple[str, ...], /, **fields: Any) -> Step:
        """For the quickest launches. The step takes the fields `names`, which are pointers and 64-bit counts."""
        kernel = self._kernel_on(device)
        blanks, places = _left_open(kernel.arguments, names)
        return self._step(kernel, kernel.arguments.pack(self._fixed | fields, blanks), places)

    def _queue(self, kernel: _Kernel, stream: int, table: int) -> None:
        """`table` is the address of a pointer to the arguments."""
        if self._early and kernel.can_start_early:
            config = _early_launch(self.grid, self._threads, self._shared, stream)
            reply = cuda.cuLaunchKernelEx(config, kernel.function, table, 0)
        else:
            x, y, z = self.grid
            reply = cuda.cuLaunchKernel(kernel.function, x, y, z, self._threads, 1, 1, self._shared, stream, table, 0)
        if reply[0]:
            checked(reply)

    def _step(self, kernel: _Kernel, arguments: bytes, places: list[int]) -> Step:
        """It writes its numbers to these words of the arguments. One more word is the pointer to the others."""
        words = array.array("Q", arguments + bytes(-len(arguments) % 8 + 8))
        last = len(words) - 1

        def step(stream: int, numbers: Sequence[int]) -> None:
            own = words[:]
            for number, place in enumerate(places):
                own[place] = numbers[number]
            own[last] = start = own.buffer_info()[0]
            self._queue(kernel, stream, start + 8 * last)

        return step

    def _kernel_on(self, device: Device) -> _Kernel:
        kernel = _load(self.instance, device)
        if self._shared > _DEFAULT_SHARED_BYTES:
            of_static = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
            static = checked(cuda.cuFuncGetAttribute(of_static, kernel.function))
            attribute = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(cuda.cuFuncSetAttribute(kernel.function, attribute, device.hardware.shared_bytes - static))
        return kernel

    def _load(self, device: Device) -> tuple[_Kernel, list[Any]]:
        kernel = self._kernel_on(device)
        return self._loaded.setdefault(device, (kernel, kernel.arguments.converted(self._fixed)))


@functools.lru_cache(maxsize=1024)
def step_for(device: Device, instance: Instance, blocks: int, names: tuple[str, ...]) -> Step:
    """As `Launch.as_step`, made once. `names` are all the fields."""
    return Launch(instance, (blocks, 1, 1)).as_step(device, names)


@functools.cache
def _left_open(record: Record, names: tuple[str, ...]) -> tuple[list[Any], list[int]]:
    """These fields as zeros, and their words."""
    blanks = record.converted({name: b"" if len(record.words[name]) > 1 else 0 for name in names})
    return blanks, [place for name in names for place in record.words[name]]


@functools.lru_cache(maxsize=256)
def _early_launch(grid: Grid, threads: int, shared_bytes: int, stream: int) -> object:
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream, config.attrs, config.numAttrs = shared_bytes, stream, [_early_start()], 1
    return config


@functools.cache
def _early_start() -> object:
    attribute = cuda.CUlaunchAttribute()
    attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute
