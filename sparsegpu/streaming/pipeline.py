"""Passes a matrix in host memory or in a file through a device, a block of rows at a time."""

import collections
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from sparsegpu.files.building import Parsed
from sparsegpu.files.opening import progress_bar
from sparsegpu.matrix.csr import CSRArray
from sparsegpu.runtime.arrays import Shape, View, view_of
from sparsegpu.runtime.context import LaunchContext, with_cpu_twin
from sparsegpu.runtime.devices import CPU, Device
from sparsegpu.runtime.driver import cupy
from sparsegpu.runtime.dtypes import DType
from sparsegpu.runtime.transfer.staged_copy import StagedCopier, Transfers, finish
from sparsegpu.streaming.rows import SLOTS, HostRows
from sparsegpu.structure.bands import Band
from sparsegpu.structure.storage import Storage
from sparsegpu.structure.validation import validated_pattern

_ALIGNMENT = 256


class Block(NamedTuple):
    """One that has arrived, and lasts until its work returns.

    It is validated each time, since the arrays are the user's, and a file under them may have changed.
    """

    matrix: HostRows
    band: Band
    parts: Sequence[Any]
    device: Device
    tall_rows: Any  # the `View` of its rows of the tall array, if there is one

    def storage(self) -> Storage:
        """With its entries as they come, which will do for a product."""
        data, indices, indptr = self.matrix.arrays(self.parts, self.band)
        with self.matrix.named_in_errors():
            return Storage(validated_pattern(self._shape, indices, indptr, self.device), data)

    def canonical(self) -> CSRArray:
        with self.matrix.named_in_errors():
            return Parsed(self.matrix.arrays(self.parts, self.band), self._shape).matrix(None, self.device)

    @property
    def _shape(self) -> tuple[int, int]:
        return self.band.height, self.matrix.shape[1]


Work = Callable[[LaunchContext, Block], None]


def with_progress(bands: Sequence[Band], what: str) -> Iterator[Band]:
    with progress_bar(what, bands[-1].entries.stop - bands[0].entries.start) as bar:
        for band in bands:
            yield band
            bar.update(band.nnz)


def _watched(bands: Sequence[Band], tall: View | None) -> Iterator[Band]:
    return with_progress(bands, "Multiplying" if tall else "Summing")


def _run_on_cpu(
    context: LaunchContext,
    matrix: HostRows,
    bands: list[Band],
    work: Work,
    tall: View | None = None,
    is_result: bool = False,
) -> None:
    for band in _watched(bands, tall):
        work(context, Block(matrix, band, [*map(np.asarray, matrix.parts(band))], CPU, tall and tall.sliced(band.rows)))


@with_cpu_twin(_run_on_cpu)
def run_pipeline(
    context: LaunchContext,
    matrix: HostRows,
    bands: list[Band],
    work: Work,
    tall: View | None = None,
    is_result: bool = False,
) -> None:
    """Do the work for each block in order, and wait for it. `tall` has a row for each of the matrix's."""
    on_host = tall if tall and tall.device is CPU else None
    locked = [bool(lock and lock.hold(context.device)) for lock in matrix.locks]

    def forms(band: Band) -> list[tuple[Shape, DType]]:
        return matrix.forms(band) + ([((band.height, *on_host.shape[1:]), on_host.dtype)] if on_host else [])

    def load(band: Band, slot: Any, after: Transfers = ()) -> None:
        places = zip(forms(band), _offsets(forms(band)), strict=False)
        arrays = [cupy.ndarray(*form, slot + offset) for form, offset in places]
        parts = [*matrix.parts(band), *([on_host.owner[band.rows]] if on_host and not is_result else [])]
        moves = [
            copier.send(part, view_of(array), after, is_locked)
            for part, array, is_locked in zip(parts, arrays, (*locked, False, False), strict=False)
        ]
        arriving.append((slot, arrays, [*after, *itertools.chain(*moves)]))

    size = max(_offsets(forms(band))[-1] for band in bands)
    slots = [cupy.cuda.alloc(size) for _ in bands[:SLOTS]]
    context.synchronize()  # earlier work may still be using that memory
    arriving: collections.deque[tuple[Any, list[Any], Transfers]] = collections.deque()
    with StagedCopier(context.device) as copier:
        for band, slot in zip(bands, slots, strict=False):
            load(band, slot)
        for band, later in itertools.zip_longest(_watched(bands, tall), bands[SLOTS:]):
            slot, arrays, moves = arriving.popleft()
            finish(moves)
            part: Any = view_of(arrays.pop()) if on_host else tall and tall.sliced(band.rows)
            is_free = Future[None]()
            with LaunchContext(context.device) as step:  # its workspace is free for the next block
                try:
                    work(step, Block(matrix, band, arrays, context.device, part))
                    if later and not (on_host and is_result):  # the copies are handed out while the GPU is busy
                        load(later, slot, [is_free])
                    step.synchronize()
                finally:
                    is_free.set_result(None)
            if on_host and is_result:
                moves = copier.fetch(part, on_host.owner[band.rows])
                if later:
                    load(later, slot, moves)


def _offsets(forms: list[tuple[Shape, DType]]) -> list[int]:
    """Of the arrays in a slot, and then its size."""
    sizes = (math.prod(shape) * dtype.itemsize for shape, dtype in forms)
    return list(itertools.accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0))
