"""Transfers host arrays of any strides to and from the GPU in the background, through pinned buffers.

One core copies at a fraction of the bus's rate. So several threads each take a piece of an array, and pass it through
their own buffer on their own stream.
"""

import functools
import os
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any

import numpy as np

from sparsegpu.runtime.arrays import View
from sparsegpu.runtime.devices import Device, primary_context
from sparsegpu.runtime.driver import checked, cuda, cupy

PIECE = 8 << 20  # bytes; smaller pieces wait for each other's calls, and larger ones leave the processor's cache
_PIECES_EACH = 2  # of a task, since handing one out costs more than a piece's own calls
_MOST_THREADS = 12

Transfers = Sequence[futures.Future[None]]
_Move = Callable[[Any, Any, int, int], None]  # given a piece, a pinned buffer, its GPU address, and a stream
_Parts = list[tuple[Any, int]]  # pieces, with their GPU addresses


def finish(moves: Transfers) -> None:
    for move in reversed(moves):  # so that this thread wakes about once
        move.result()


class _Workers:
    """The threads of one GPU. They stay, since starting them would cost a short product a tenth of its time.

    An executor won't do: it refuses work once the main thread has returned, though other threads may still run.
    """

    def __init__(self, device: Device) -> None:
        self._cuda_context, self._own = primary_context(device), threading.local()
        self._tasks: queue.SimpleQueue[tuple[futures.Future[None], _Move, _Parts]] = queue.SimpleQueue()
        spare_cores = max(1, len(os.sched_getaffinity(0)) - 1)
        for _ in range(min(_MOST_THREADS, spare_cores)):
            threading.Thread(target=self._serve, name="sparsegpu", daemon=True).start()

    def start(self, move: _Move, parts: _Parts) -> futures.Future[None]:
        future: futures.Future[None] = futures.Future()
        self._tasks.put((future, move, parts))
        return future

    def _serve(self) -> None:
        while True:
            self._settle(*self._tasks.get())

    def _settle(self, future: futures.Future[None], move: _Move, parts: _Parts) -> None:
        if future.set_running_or_notify_cancel():
            try:
                self._carry(move, parts)
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(None)

    def _carry(self, move: _Move, parts: _Parts) -> None:
        own = self._own
        if not hasattr(own, "memory"):
            checked(cuda.cuCtxSetCurrent(self._cuda_context))
            own.stream = int(checked(cuda.cuStreamCreate(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING.value)))
            own.memory = np.frombuffer(cupy.cuda.alloc_pinned_memory(PIECE), np.uint8, PIECE)
        for piece, pointer in parts:
            move(piece, own.memory, pointer, own.stream)


_workers_of = functools.cache(_Workers)


class StagedCopier:
    """A context manager. Transfers are not ordered with any stream of the caller's, and none is under way after exit.

    Views on the GPU are in C order.
    """

    def __init__(self, device: Device) -> None:
        self._workers = _workers_of(device)
        self._moves: list[futures.Future[None]] = []

    def __enter__(self) -> "StagedCopier":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            finish(() if kind else self._moves)
        finally:
            futures.wait([move for move in reversed(self._moves) if not move.cancel()])

    def send(self, array: Any, target: View, after: Transfers = (), is_locked: bool = False) -> Transfers:
        """Write the array, in the target's type, once the moves `after` have ended.

        A contiguous array whose pages are locked needs no buffer, if it is written as it is.
        """
        is_direct = is_locked and array.dtype == target.dtype

        def move(piece: Any, buffer: Any, pointer: int, stream: int) -> None:
            pinned = piece if is_direct else np.ndarray(piece.shape, target.dtype, buffer)
            if not is_direct:
                _cast(piece, pinned)
            finish(after)
            checked(cuda.cuMemcpyHtoDAsync(pointer, pinned.ctypes.data, pinned.nbytes, stream))
            checked(cuda.cuStreamSynchronize(stream))

        return self._start(move, array, target, _PIECES_EACH if is_direct else 1)

    def fetch(self, source: View, array: Any) -> Transfers:
        def move(piece: Any, buffer: Any, pointer: int, stream: int) -> None:
            pinned = np.ndarray(piece.shape, source.dtype, buffer)
            checked(cuda.cuMemcpyDtoHAsync(pinned.ctypes.data, pointer, pinned.nbytes, stream))
            checked(cuda.cuStreamSynchronize(stream))
            np.copyto(piece, pinned)

        return self._start(move, array, source)

    def _start(self, move: _Move, array: Any, view: View, joined: int = 1) -> Transfers:
        """`joined` pieces go as one."""
        parts, each = list(pieces(array, view.pointer, view.dtype.itemsize, joined * PIECE)), _PIECES_EACH // joined
        moves = [self._workers.start(move, parts[at : at + each]) for at in range(0, len(parts), each)]
        self._moves = [earlier for earlier in self._moves if not earlier.done() or earlier.exception()] + moves
        return moves


def _cast(source: Any, target: Any) -> None:
    """An integer that does not fit saturates, so that a wrong index can't wrap into a valid one."""
    if target.dtype.kind == "i" and source.itemsize > target.itemsize:
        limits = np.iinfo(target.dtype)
        np.clip(source, limits.min if source.dtype.kind == "i" else 0, limits.max, out=target, casting="unsafe")
    else:
        np.copyto(target, source, "unsafe")


def pieces(array: Any, pointer: int, itemsize: int, size: int) -> Iterator[tuple[Any, int]]:
    """Parts of an array of up to `size` bytes, each with its address in a C-order copy at `pointer`."""
    if not array.size:
        return
    row_bytes = array.size // len(array) * itemsize
    if step := size // row_bytes:
        yield from ((array[at : at + step], pointer + at * row_bytes) for at in range(0, len(array), step))
    else:
        for at, row in enumerate(array):
            yield from pieces(row, pointer + at * row_bytes, itemsize, size)
