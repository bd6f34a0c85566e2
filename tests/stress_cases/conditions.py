"""What a case runs under: other streams, threads that share its matrices, and allocations that fail."""

import concurrent.futures
import contextlib
import functools
import itertools
from unittest import mock

import numpy as np
import torch

from sparsegpu.graph.kernels.adjacency import pytorch
from stress_cases.case import Shared
from stress_cases.libraries import HAS_GPU, set_up

THREADS = 3
DELAY = 600_000  # cycles, which is longer than the host takes to queue a call


@functools.cache
def _stream(*key):
    import cupy

    return cupy.cuda.Stream(non_blocking=True)


class Streams:
    """CuPy's and PyTorch's current streams, which may differ, and another on which matrices are built."""

    def __init__(self, slot, rng):
        self.cupy, self.torch, self.building = (_stream(slot, turn) for turn in (0, *rng.integers(0, [2, 3])))
        self.kept = []  # until the case ends

    @contextlib.contextmanager
    def current(self):
        with self.cupy, torch.cuda.stream(torch.cuda.ExternalStream(self.torch.ptr)):
            try:
                yield
            finally:
                for stream in self.cupy, self.torch, self.building, type(self.cupy).null:
                    stream.synchronize()

    def of(self, placed):
        return self.torch if isinstance(placed.array, torch.Tensor) else self.cupy

    def fill_late(self, placed):
        """The array holds NaNs until its own stream gets to it, so work on any other stream goes wrong."""
        self.kept += placed, (contents := placed.buffer.copy())
        placed.buffer.fill(0xFF)
        self.cupy.synchronize()
        with self.of(placed) as stream, torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(DELAY)
            placed.buffer[...] = contents


def plainly(make_case, shared=None, slot=None):
    case = make_case(shared)
    if slot is not None and HAS_GPU and case.device == "cuda":
        case.streams = Streams(slot, np.random.default_rng([3, case.number, slot]))
    streams = case.streams.current() if case.streams else contextlib.nullcontext()
    with np.errstate(all="ignore"), set_up(case.library, case.device), streams:
        case.family.operation(case)


def on_streams(make_case):
    plainly(make_case, slot=0)


def in_threads(make_case):
    with concurrent.futures.ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(functools.partial(plainly, make_case, Shared()), range(THREADS)))


@contextlib.contextmanager
def _failing(doomed, lasts):
    """Of CuPy's allocations and our own from PyTorch, one fails. If the shortage `lasts`, so do all later ones."""
    import cupy

    turns = itertools.count()

    def rationed(allocate, size, *more):
        if (turn := next(turns)) == doomed or (lasts and turn > doomed):
            raise cupy.cuda.memory.OutOfMemoryError(size, 0)
        return allocate(size, *more)

    with (
        cupy.cuda.using_allocator(functools.partial(rationed, cupy.get_default_memory_pool().malloc)),
        mock.patch.object(pytorch(), "allocate", functools.partial(rationed, pytorch().allocate)),
        contextlib.suppress(MemoryError),
    ):
        yield


def short_of_memory(make_case):
    """A call either raises a MemoryError or is right, and its matrices serve for the next try."""
    case, shared = make_case(None), Shared()
    if case.device == "cuda" and case.family.operation.__name__ not in ("traced", "distributed"):  # in other threads
        for doomed in np.sort(case.rng.geometric(0.08, 3)) - 1:
            with _failing(doomed, case.rng.random() < 0.5):
                plainly(make_case, shared)
    plainly(make_case, shared)


CONDITIONS = [plainly] * 14 + [on_streams] * 4 + [in_threads, short_of_memory]
