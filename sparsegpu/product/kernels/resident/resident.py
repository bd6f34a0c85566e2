"""Keeps a tile of the dense operand in shared memory for every row with a run of entries in it.

The tiles may follow the columns' own order, their popularity or their communities. Entries outside runs are
left to the gather, which also adds up the runs' partial sums.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from sparsegpu.dense import integers
from sparsegpu.product.kernels.gather.gather import Gather
from sparsegpu.product.kernels.gather.plain import stores_in_place
from sparsegpu.product.kernels.gather.settings import Variant
from sparsegpu.product.kernels.interface import Candidate, Format, Launcher, Operands, Problem
from sparsegpu.product.kernels.padding import with_padding
from sparsegpu.product.kernels.product_types import product_types
from sparsegpu.product.kernels.resident import tiles
from sparsegpu.product.kernels.resident.layout import LEAST_SHARE, ResidentLayout, lay_out
from sparsegpu.product.kernels.resident.tiles import TileShape
from sparsegpu.runtime.arrays import View
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.dtypes import INT32, DType
from sparsegpu.runtime.jit.kernels import Launch, compile_ahead, kernel_template, power_of_two, template

BAND_BYTES = 512  # of each dense row that one pair of launches takes, which bounds the partial sums
FEWEST_ENTRIES = 1 << 18  # below this, the second launch costs more than the tiles save
FEW_ENTRIES = 1 << 23  # below this, runs must be cut to keep all lanes busy, so wider groups may win
RESIDENT = kernel_template(__file__, "resident")


class _Band:
    """Both launches for some adjacent columns."""

    def __init__(self, context: LaunchContext, built: "Resident", value_type: DType, dense: View, out: View) -> None:
        layout, shape, types = built.layout, built.shape, product_types(value_type, dense.dtype, out.dtype)
        pieces, slabs = len(layout.first_jobs) - 1, tiles.slabs_in(dense.shape[1], dense.dtype.itemsize, shape)
        pitch = slabs * shape.row_bytes // dense.dtype.itemsize
        self.partial_bytes = built.partial_rows * pitch * types.sum.itemsize
        self._rest = slice(0 if built.variant.one_value else len(layout.columns), built.slots)
        self._tiles = {
            "columns": layout.columns,
            "dense_order": built.order,
            "dense_row_stride": dense.strides[0],
            "dense_rows": dense.shape[0],
            "width": dense.shape[1],
            "tile_rows": shape.rows,
            "chunks_are_aligned": math.gcd(dense.pointer, dense.strides[0]) % min(16, shape.row_bytes) == 0,
        }
        instance = RESIDENT(template("TileShape", types, shape.row_bytes, shape.lanes, built.variant.one_value))
        compile_ahead(context.device, instance)
        grid = min(pieces * slabs, context.device.hardware.multiprocessors), 1, 1
        jobs = {name: getattr(layout, name) for name in ("first_steps", "slots", "jobs", "first_jobs")}
        self._launch = Launch(instance, grid, tiles.THREADS, shape.shared_bytes, pieces=pieces, slabs=slabs, **jobs)
        carried = layout.first_slots.data.ptr, pitch
        self._gather = Gather(context, layout.rest, value_type, dense, out, built.variant, carried=carried)

    def run(self, context: LaunchContext, operands: Operands, partials: int) -> None:
        self._launch(
            context, partials=partials, tiles=self._tiles | {"values": operands.values, "dense": operands.dense}
        )
        self._gather.run(context, replace(operands, values=operands.values.sliced(self._rest)), partials)


class _Bands(Launcher):
    def __init__(self, context: LaunchContext, built: "Resident", value_type: DType, dense: View, out: View) -> None:
        self._width, self._step = dense.shape[1], min(dense.shape[1], BAND_BYTES // dense.dtype.itemsize)
        self._bands = {
            width: _Band(context, built, value_type, *(it.columns(0, width) for it in (dense, out)))
            for width in {self._step, self._width % self._step} - {0}
        }

    def run(self, context: LaunchContext, operands: Operands) -> None:
        partials, matrices = context.allocate(self._bands[self._step].partial_bytes), operands.matrices()
        for first in range(0, self._width, self._step):
            dense, out = (it.columns(first, self._step) for it in matrices)
            self._bands[out.shape[1]].run(context, replace(operands, dense=dense, out=out), partials)


class Resident(Format):
    likes_padding = True

    def __init__(self, problem: Problem, layout: ResidentLayout, shape: TileShape, order: Any) -> None:
        super().__init__(layout.rest)
        self.layout, self.shape, self.order = replace(layout, places=None), shape, order
        self.variant, self._lengths = Variant(carries=True, one_value=problem.has_one_value), problem.pattern.lengths
        self.partial_rows = int(layout.first_slots[-1])
        self.places, self.slots = layout.places, len(layout.columns) + layout.rest.nnz
        self.arrays = [layout.columns, layout.first_steps, layout.slots, layout.jobs, layout.first_slots, order]
        self.arrays += [layout.rest.indices, layout.rest.indptr]
        if problem.has_one_value:
            self.keep_one_value()

    def takes_columns(self, problem: Problem, array: View, is_result: bool) -> bool:
        return is_result and stores_in_place(problem, self.pattern.lengths, self.variant, array)

    def bind(self, context: LaunchContext, value_type: DType, dense: View, out: View) -> Launcher:
        return with_padding(self._lengths, dense, lambda dense: _Bands(context, self, value_type, dense, out))


@dataclass(frozen=True)
class ResidentTiles(Candidate):
    shape: TileShape
    columns_by: str  # "number", "popularity" or "community"
    pieces: int

    def __str__(self) -> str:
        tile = f"{self.shape.rows} x {self.shape.row_bytes} bytes by {self.columns_by}"
        return f"resident, tiles of {tile}, {self.shape.lanes} lanes"

    def build(self, problem: Problem) -> Format | None:
        xp, order, ranks = problem.xp, None, None
        if self.columns_by != "number":
            order = problem.community_order if self.columns_by == "community" else _by_popularity(problem)[0]
            ranks = integers.inverse(order, xp)
        layout = lay_out(problem, self.shape, ranks, self.pieces)
        return Resident(problem, layout, self.shape, order) if layout else None


def _by_popularity(problem: Problem) -> tuple[Any, Any]:
    """The columns from the most used to the least, and their uses."""

    def count() -> tuple[Any, Any]:
        xp = problem.xp
        uses = xp.bincount(problem.indices, minlength=problem.pattern.shape[1])
        order = xp.argsort(-uses, kind="stable").astype(INT32)
        return order, uses[order]

    return problem.remembered("popularity", count)


def _column_orders(problem: Problem, shape: TileShape) -> Iterator[str]:
    yield "number"
    if shape.rows < problem.pattern.shape[1]:
        if problem.community_order is not None:
            yield "community"
            return
        in_first_tile = int(_by_popularity(problem)[1][: shape.rows].sum()) / problem.pattern.nnz
        if in_first_tile > max(LEAST_SHARE, 1.5 * shape.rows / problem.pattern.shape[1]):
            yield "popularity"


def candidates(problem: Problem) -> Iterator[ResidentTiles]:
    shape, size = tiles.tile_shape(problem), problem.operand_type.itemsize
    if shape and problem.pattern.nnz >= FEWEST_ENTRIES:
        slabs = tiles.slabs_in(min(power_of_two(problem.width), BAND_BYTES // size), size, shape)
        pieces = problem.hardware.multiprocessors // math.gcd(problem.hardware.multiprocessors, slabs)
        for columns_by in _column_orders(problem, shape):
            yield ResidentTiles(shape, columns_by, pieces)
            if problem.pattern.nnz < FEW_ENTRIES and shape.lanes < shape.row_bytes // 16:
                yield ResidentTiles(shape._replace(lanes=2 * shape.lanes), columns_by, pieces)
