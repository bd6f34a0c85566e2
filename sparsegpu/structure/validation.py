"""Validates a CSR structure and measures its rows, in one pass on the device that holds it."""

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np

from sparsegpu.runtime.context import LaunchContext, open_context, with_cpu_twin
from sparsegpu.runtime.devices import CPU, Device
from sparsegpu.runtime.driver import checked, cuda
from sparsegpu.runtime.dtypes import INT32
from sparsegpu.runtime.jit.kernels import BLOCK, kernel_template, step_for
from sparsegpu.runtime.lifetimes import outside_capture
from sparsegpu.structure.pattern import Pattern, with_lengths
from sparsegpu.structure.row_lengths import FIRST_BUCKET, LENGTH_BUCKETS, RowLengths

VALIDATE = kernel_template(__file__, "validate")
_FIELDS = "indices", "indptr", "report", "on_host", "rows", "columns", "nnz", "measures_only"
_REPORT = struct.Struct(f"{5 + LENGTH_BUCKETS}q")  # `Report` in validation.cuh
_PORTABLE_AND_MAPPED = 3  # flags of cuMemHostAlloc


class Validation(NamedTuple):
    canonical: bool  # whether the columns of each row are sorted and distinct
    lengths: RowLengths


def validated_pattern(shape: tuple[int, int], indices: Any, indptr: Any, device: Device) -> Pattern:
    """The pattern of arrays that are taken in their own order. They are narrowed only once they have been validated."""
    with open_context(device) as context:
        return with_lengths(context, shape, indices, indptr, validate(context, indices, indptr, shape)().lengths)


def check_range(indices: Any, extent: int, name: str) -> None:
    for index in (int(indices.min()), int(indices.max())) if len(indices) else ():
        if not 0 <= index < extent:
            raise ValueError(f"{name} holds {index}, but must be at least 0 and below {extent}")


def check_indptr(indptr: Any, nnz: int) -> None:
    if not len(indptr):
        raise ValueError("indptr must start at 0, but is empty")
    if indptr[0] != 0:
        raise ValueError(f"indptr must start at 0, not {indptr[0]}; if they count from 1, subtract 1 from indices too")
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


def validate(context: LaunchContext, indices: Any, indptr: Any, shape: tuple[int, int]) -> Callable[[], Validation]:
    """Starts on it. The function that this gives waits for the context's stream, and may raise a ValueError."""
    if context.device is CPU:
        return functools.partial(_validate_on_cpu, indices, indptr, shape)
    verdict = _start(context, indices, indptr, shape)
    return lambda: verdict() or _validate_on_cpu(indices.get(), indptr.get(), shape)  # which can say what is wrong


@with_cpu_twin(_measure_on_cpu)
def measure(context: LaunchContext, indptr: Any) -> RowLengths:
    """For an `indptr` of our own making. It waits for the context's stream."""
    return cast(Validation, _start(context, None, indptr, (len(indptr) - 1, 0))()).lengths


@with_cpu_twin(
    lambda _, indices, extent: bool((np.diff(indices.clip(-1, extent), prepend=-1, append=extent) > 0).all())
)
def ascend(context: LaunchContext, indices: Any, extent: int) -> bool:
    """Whether they are distinct, sorted and in range. It waits for the context's stream."""
    found = _start(context, indices, None, (0, extent))()
    return bool(found and found.canonical)


def _start(
    context: LaunchContext, indices: Any, indptr: Any, shape: tuple[int, int]
) -> Callable[[], Validation | None]:
    """The verdict is None for a fault."""
    context.refuse_capture("it validates a matrix, and waits for the verdict")
    (rows, columns), idle = shape, _idle_reports.setdefault(context.device, [])
    address, nnz, index = (0, 0, INT32) if indices is None else (indices.data.ptr, len(indices), indices.dtype)
    starts, offset = (0, index) if indptr is None else (indptr.data.ptr, indptr.dtype)
    try:
        report = idle.pop()
    except IndexError:
        report = _Report(context)
    threads = min(max(rows, nnz // 8), context.device.hardware.threads - 1)
    check = step_for(context.device, VALIDATE(index, offset), threads // BLOCK + 1, _FIELDS)
    check(context.stream, (address, starts, report.counters, report.on_host, rows, columns, nnz, indices is None))

    def verdict() -> Validation | None:
        context.synchronize()
        found = _REPORT.unpack(report.memory)
        idle.append(report)
        return None if found[0] else Validation(found[1] == 0, RowLengths(rows, found[2], found[3], found[4:-1]))

    return verdict
