"""Validates a CSR structure and measures its rows, in one pass on the device that holds it."""

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sparsegpu.runtime.context import LaunchContext, Step, open_context, with_cpu_twin
from sparsegpu.runtime.devices import CPU, Device
from sparsegpu.runtime.driver import checked, cuda
from sparsegpu.runtime.dtypes import INT32, DType
from sparsegpu.runtime.jit.kernels import BLOCK, Launch, kernel_template
from sparsegpu.runtime.lifetimes import outside_capture
from sparsegpu.structure.pattern import Pattern, index_type
from sparsegpu.structure.row_lengths import FIRST_BUCKET, LENGTH_BUCKETS, RowLengths

VALIDATE = kernel_template(__file__, "validate")
_REPORT = struct.Struct(f"{5 + LENGTH_BUCKETS}q")  # `Report` in validation.cuh
_PORTABLE_AND_MAPPED = 3  # flags of cuMemHostAlloc


class Validation(NamedTuple):
    canonical: bool  # whether the columns of each row are sorted and distinct
    lengths: RowLengths


def validated_pattern(shape: tuple[int, int], indices: Any, indptr: Any, device: Device) -> Pattern:
    """The pattern of arrays that are taken in their own order. They are narrowed only once they have been validated."""
    with open_context(device) as context:
        lengths = validate(context, indices, indptr, shape)().lengths
    indices = indices.astype(index_type(shape[1]), copy=False)
    return Pattern(shape, indices, indptr.astype(index_type(len(indices), shape[0]), copy=False), lengths, device)


def check_range(indices: Any, extent: int, name: str) -> None:
    for index in (int(indices.min()), int(indices.max())) if len(indices) else ():
        if not 0 <= index < extent:
            raise ValueError(f"{name} holds {index}, but must be at least 0 and below {extent}")


def check_indptr(indptr: Any, nnz: int) -> None:
    if not len(indptr):
        raise ValueError("indptr must start at 0, but is empty")
    if indptr[0] != 0:
        raise ValueError(f"indptr must start at 0, not {indptr[0]}")
    if len(drops := np.flatnonzero(indptr[1:] < indptr[:-1])):
        at = drops[0]
        raise ValueError(f"indptr must not fall, but goes from {indptr[at]} to {indptr[at + 1]} at {at + 1}")
    if indptr[-1] != nnz:
        raise ValueError(f"indptr ends at {indptr[-1]}, but there are {nnz} entries")


def _validate_on_cpu(indices: Any, indptr: Any, shape: tuple[int, int]) -> Validation:
    check_indptr(indptr, len(indices))
    check_range(indices, shape[1], "indices")

    rises = np.ones(len(indices) + 1, bool)
    rises[1:-1] = indices[1:] > indices[:-1]
    rises[indptr] = True
    return Validation(bool(rises.all()), _measure_on_cpu(None, indptr))


def _measure_on_cpu(_: LaunchContext | None, indptr: Any) -> RowLengths:
    lengths = np.diff(indptr)
    buckets = np.searchsorted(1 << np.arange(LENGTH_BUCKETS - 1), lengths).clip(min=FIRST_BUCKET)
    counts = tuple(np.bincount(buckets, minlength=LENGTH_BUCKETS).tolist())
    return RowLengths(len(lengths), int(indptr[-1]), int(lengths.max(initial=0)), counts)


class _Report:
    """Counters on a GPU, and the host memory that they are written to. That saves a memset and a copy in each call."""

    def __init__(self, context: LaunchContext) -> None:
        with outside_capture():
            self.counters = int(checked(cuda.cuMemAlloc(_REPORT.size)))
            self.on_host = int(checked(cuda.cuMemHostAlloc(_REPORT.size, _PORTABLE_AND_MAPPED)))
        context.zero(self.counters, _REPORT.size)
        self.memory = (ctypes.c_char * _REPORT.size).from_address(self.on_host)


_idle_reports: dict[Device, list[_Report]] = {}  # only ever as many as were once in use together


@functools.lru_cache(maxsize=256)
def _step(device: Device, index: DType, offset: DType, blocks: int) -> Step:
    names = "indices", "indptr", "report", "on_host", "rows", "columns", "nnz", "measures_only"
    return Launch(VALIDATE(index, offset), (blocks, 1, 1)).as_step(device, names)


def validate(context: LaunchContext, indices: Any, indptr: Any, shape: tuple[int, int]) -> Callable[[], Validation]:
    """Starts on it. The function that this gives waits for the context's stream, and may raise a ValueError."""
    if context.device is CPU:
        return functools.partial(_validate_on_cpu, indices, indptr, shape)
    return _start(context, indices, indptr, shape)


@with_cpu_twin(_measure_on_cpu)
def measure(context: LaunchContext, indptr: Any) -> RowLengths:
    """For an `indptr` of our own making. It waits for the context's stream."""
    return _start(context, None, indptr, (len(indptr) - 1, 0))().lengths


def _start(context: LaunchContext, indices: Any, indptr: Any, shape: tuple[int, int]) -> Callable[[], Validation]:
    context.refuse_capture("it validates a matrix, and waits for the verdict")
    (rows, columns), idle = shape, _idle_reports.setdefault(context.device, [])
    address, nnz, index = (0, 0, INT32) if indices is None else (indices.data.ptr, len(indices), indices.dtype)
    try:
        report = idle.pop()
    except IndexError:
        report = _Report(context)
    threads = min(max(rows, nnz // 8), context.device.hardware.threads - 1)
    check = _step(context.device, index, indptr.dtype, threads // BLOCK + 1)
    check(
        context.stream, (address, indptr.data.ptr, report.counters, report.on_host, rows, columns, nnz, indices is None)
    )

    def verdict() -> Validation:
        context.synchronize()
        found = _REPORT.unpack(report.memory)
        idle.append(report)
        if found[0]:  # the host's check can say what is wrong
            return _validate_on_cpu(indices.get(), indptr.get(), shape)
        return Validation(found[1] == 0, RowLengths(rows, found[2], found[3], found[4:-1]))

    return verdict
