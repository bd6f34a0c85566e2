"""Streams every tile of the dense operand through shared memory, past rows whose sums stay in registers.

It needs no partial sums, but every block reads the whole operand, so it suits only fairly dense matrices.
"""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sparsegpu.runtime.devices import namespace
from sparsegpu.runtime.dtypes import INT32, DType, Scalar
from sparsegpu.runtime.kernels import WARP
from sparsegpu.runtime.queues import Queue
from sparsegpu.runtime.views import View
from sparsegpu.sparse.formats import tiles
from sparsegpu.sparse.formats.base import Format, Launcher, Task
from sparsegpu.sparse.formats.gather_settings import power_of_two
from sparsegpu.sparse.formats.product_types import packed_scalars, product_types
from sparsegpu.sparse.formats.tiles import TileShape

LEAST_DENSITY = 0.01
LONGEST_ROW = 8192  # one lane adds a whole row, and its rounding error grows with the length
WIDEST = 1 << 15  # keeps the slabs within a grid axis
_TAIL = struct.Struct("2Q2q2i")


class _Launch:
    def __init__(self, queue: Queue, built: "Staged", value_type: DType, dense: View, out: View) -> None:
        shape, self._types = built.shape, product_types(value_type, dense.dtype, out.dtype)
        self._kernel = tiles.load_kernel("staged", self._types, shape, queue.device)
        self._grid = built.blocks, tiles.slabs_in(dense.shape[1], dense.dtype.itemsize, shape), 1
        self._threads, self._shared_bytes = built.warps * WARP, 2 * shape.shared_bytes
        pointers = built.first_steps.data.ptr, built.rows.data.ptr
        self._layout = tiles.layout_bytes(built.columns, None, dense, shape)
        self._layout += _TAIL.pack(*pointers, *out.strides, built.tile_count, shape.shared_bytes)

    def run(self, queue: Queue, values: int, dense: int, out: int, alpha: Scalar, beta: Scalar) -> None:
        scalars = packed_scalars(alpha, beta, self._types.sum, self._types.blend)
        arguments = struct.pack("Q40s2Q", out, scalars, values, dense) + self._layout
        self._kernel.launch(queue, self._grid, arguments, self._shared_bytes, self._threads)


class Staged(Format):
    def __init__(self, task: Task, shape: TileShape, blocks: int) -> None:
        super().__init__(task.pattern)
        pattern, xp = task.pattern, namespace(self.device)
        rows, columns = pattern.shape
        self.shape, self.blocks, self.tile_count = shape, blocks, -(-columns // shape.rows)
        self.warps = math.ceil(rows / shape.runs / blocks)

        self.rows = xp.full(blocks * self.warps * shape.runs, -1, INT32)
        self.rows[:rows] = xp.argsort(-xp.diff(pattern.indptr), kind="stable")
        seats = xp.empty(rows, INT32)
        seats[self.rows[:rows]] = xp.arange(rows, dtype=INT32)

        entry_seats, entry_tiles = seats[task.entry_rows], pattern.indices // shape.rows
        runs = entry_seats * self.tile_count + entry_tiles
        lengths = xp.bincount(runs, minlength=len(self.rows) * self.tile_count).astype(INT32)
        lengths = lengths.reshape(-1, shape.runs, self.tile_count)
        steps = tiles.steps_in(lengths.max(axis=1)).ravel()
        self.first_steps = xp.concatenate([xp.zeros(1, INT32), steps.cumsum(dtype=INT32)])

        earlier = (lengths.cumsum(axis=2, dtype=INT32) - lengths).ravel()  # of the row's entries
        offsets = xp.arange(pattern.nnz, dtype=INT32) - pattern.indptr[task.entry_rows] - earlier[runs]
        first_steps = self.first_steps[entry_seats // shape.runs * self.tile_count + entry_tiles]
        self.places = tiles.entry_places(first_steps, entry_seats % shape.runs, offsets, shape)
        self.slots = tiles.slots_in(int(self.first_steps[-1]), shape)
        self.columns: Any = xp.full(self.slots, shape.rows, "uint16")
        self.columns[self.places] = pattern.indices % shape.rows
        self.arrays = [self.rows, self.first_steps, self.columns]

    def bind(self, queue: Queue, value_type: DType, dense: View, out: View) -> Launcher:
        return _Launch(queue, self, value_type, dense, out)


@dataclass(frozen=True)
class StagedTiles:
    shape: TileShape
    blocks: int  # for each slab

    def __str__(self) -> str:
        return f"staged, tiles of {self.shape.rows} x {self.shape.row_bytes} bytes, {self.shape.lanes} lanes"

    def build(self, task: Task) -> Format:
        return Staged(task, self.shape, self.blocks)


def recipe(task: Task, shape: TileShape) -> StagedTiles:
    """With blocks that fill the multiprocessors in whole waves."""
    count, size = task.hardware.multiprocessors, task.operand_type.itemsize
    in_wave = count // math.gcd(count, tiles.slabs_in(power_of_two(task.width), size, shape))
    return StagedTiles(shape, in_wave * math.ceil(task.pattern.shape[0] * shape.lanes / tiles.THREADS / in_wave))


def recipes(task: Task) -> Iterator[StagedTiles]:
    pattern = task.pattern
    dense_enough = pattern.nnz >= LEAST_DENSITY * math.prod(pattern.shape)
    if dense_enough and pattern.lengths.longest <= LONGEST_ROW and task.width <= WIDEST:
        shapes = {tiles.tile_shape(task, 128, buffers=2, lanes=lanes) for lanes in (2, 4, 8)}
        yield from (recipe(task, shape) for shape in sorted(filter(None, shapes)))
