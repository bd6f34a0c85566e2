"""Multiplies the dense part of a matrix on tensor cores, as 2:4 sparse tiles. Float32 goes as two float16 pieces.

The gather takes the other entries, and adds up the tiles' partial sums.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from sparsegpu.dense.elementwise.copy import copy, copy_to
from sparsegpu.product.kernels.gather.gather import Gather
from sparsegpu.product.kernels.gather.plain import stores_in_place
from sparsegpu.product.kernels.gather.settings import Variant
from sparsegpu.product.kernels.interface import Candidate, Format, Launcher, Operands, Problem
from sparsegpu.product.kernels.nvidia.repair import Repairing, repair
from sparsegpu.product.kernels.padding import with_padding
from sparsegpu.product.kernels.structured.layout import (
    BAND_ROWS,
    STAGE_DEPTH,
    STEP_DEPTH,
    Part,
    StructuredLayout,
    best_part,
    lay_out,
)
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import View, c_strides, view_of
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.driver import cupy
from sparsegpu.runtime.dtypes import FLOAT32, DType
from sparsegpu.runtime.jit.kernels import (
    WARP,
    Launch,
    compile_ahead,
    grid_for,
    kernel_template,
    power_of_two,
    template,
)
from sparsegpu.structure.pattern import Pattern

STRUCTURED = kernel_template(__file__, "structured", is_specific=True)
SPLIT_VALUES, SPLIT_OPERAND = kernel_template(__file__, "split_values"), kernel_template(__file__, "split_operand")

FEWEST_ENTRIES, NARROWEST = 1 << 18, 9  # below these, the three further kernels cost more than tensor cores save
_HOPPER = 90
_MOST_STAGES = 256  # of a part, which bounds the rounding error of its totals
_BLOCK_COST = 3  # of starting and ending, in stages
# The warps, buffers and resident blocks, by the size of a number and the columns of a slab.
_BLOCKS = {
    2: {16: (8, 4, 4), 32: (8, 4, 3), 64: (8, 4, 2), 128: (12, 4, 1)},
    4: {16: (8, 4, 2), 32: (16, 4, 1), 64: (12, 4, 1), 128: (8, 3, 1)},
}
_CARRYING = Variant(carries=True)


class StructuredShape(NamedTuple):
    """See structured.cuh."""

    number: DType
    columns: int  # of a slab
    warps: int
    buffers: int
    resident_blocks: int

    @property
    def tile(self) -> str:
        return template("OperandTile", self.number, self.columns, STAGE_DEPTH // STEP_DEPTH)

    @property
    def tile_bytes(self) -> int:
        return STAGE_DEPTH * self.columns * self.number.itemsize + 128

    def __str__(self) -> str:
        return template("StructuredShape", self.tile, self.warps, self.buffers, self.resident_blocks)


class Structured(Format):
    """Its packed values are the fragments, the rows' scales, the rest's values, and CSR's for the repair."""

    is_sparse, likes_padding = False, True

    def __init__(self, pattern: Pattern, layout: StructuredLayout, shape: StructuredShape, parts: int) -> None:
        super().__init__(pattern)
        self.layout, self.shape, self.parts = layout, shape, parts
        self.first_partials = layout.ranks * parts
        self.scales_start = layout.in_fragments
        self.rest_start = self.scales_start + layout.bands * BAND_ROWS * FLOAT32.itemsize // shape.number.itemsize
        self.places, self.slots = layout.places, self.rest_start + layout.rest.nnz + pattern.nnz
        self.arrays = [layout.dense_order, layout.positions, layout.ranks, self.first_partials]
        self.arrays += [layout.rest.indices, layout.rest.indptr]

    def bytes_with(self, value_type: DType) -> int:
        return super().bytes_with(self.shape.number)

    def pack(self, values: Any) -> Any:
        pattern, layout, number = self.pattern, self.layout, self.shape.number
        packed = cupy.zeros(self.slots, number)
        packed[-pattern.nnz :] = cast = copy_to(view_of(values), self.device, number)
        sizes: dict[str, Any] = {"rows": pattern.shape[0], "in_fragments": layout.in_fragments}
        split = Launch(SPLIT_VALUES(number, pattern.index_types[1]), grid_for(pattern.shape[0], 1), **sizes)
        targets = {"fragments": packed, "row_scales": packed[self.scales_start :], "rest": packed[self.rest_start :]}
        with LaunchContext(self.device) as context:
            split(context, values=cast, indptr=pattern.indptr, places=layout.places, ranks=layout.ranks, **targets)
        return packed

    def takes_columns(self, problem: Problem, array: View, is_result: bool) -> bool:
        return is_result and stores_in_place(problem, self.layout.rest.lengths, _CARRYING, array)

    def bind(self, context: LaunchContext, value_type: DType, dense: View, out: View) -> Launcher:
        return with_padding(self.layout.rest.lengths, dense, lambda dense: _Tiles(context, self, dense, out))


class _Tiles(Repairing):
    clue = "flag"

    def __init__(self, context: LaunchContext, built: Structured, dense: View, out: View) -> None:
        layout, shape, self._number = built.layout, built.shape, built.shape.number
        stages, slabs = len(layout.dense_order) // STAGE_DEPTH, -(-dense.shape[1] // shape.columns)
        self._tile_bytes, pitch = slabs * stages * shape.tile_bytes, slabs * shape.columns
        self._partial_bytes = layout.bands * BAND_ROWS * built.parts * pitch * FLOAT32.itemsize
        self._scales, self._rest = built.scales_start, slice(built.rest_start, built.rest_start + layout.rest.nnz)

        given = {"dense_order": layout.dense_order, "dense_row_stride": dense.strides[0], "width": dense.shape[1]}
        self._split = Launch(SPLIT_OPERAND(shape.tile, dense.dtype), (slabs * stages, 1, 1), stages=stages, **given)
        self._multiply = Launch(
            STRUCTURED(str(shape)),
            (-(-layout.bands // shape.warps) * slabs, built.parts, 1),
            shape.warps * WARP,
            shape.buffers * shape.tile_bytes + 128,
            early=True,
            positions=layout.positions,
            bands=layout.bands,
            stages=stages,
            parts=built.parts,
            part_stages=-(-stages // built.parts),
            slabs=slabs,
        )
        compile_ahead(context.device, self._split.instance, self._multiply.instance)
        wide = replace(out, pointer=0, strides=c_strides(out.shape, FLOAT32.itemsize), dtype=FLOAT32)
        carrying = _CARRYING, None, (built.first_partials.data.ptr, pitch)
        self._gathers = {
            it.layout: Gather(context, layout.rest, self._number, dense, it, *carrying) for it in (out, wide)
        }

    def run(self, context: LaunchContext, operands: Operands) -> None:
        values, (dense, out) = operands.values, operands.matrices()
        tiles, partials, is_spoiled = map(context.allocate, (self._tile_bytes, self._partial_bytes, 4))
        self._split(context, dense=dense, tiles=tiles, is_spoiled=is_spoiled)
        scales = values.sliced(slice(self._scales, self._rest.start))
        self._multiply(
            context, fragments=values, row_scales=scales, tiles=tiles, partials=partials, is_spoiled=is_spoiled
        )

        is_direct = not operands.beta and out.dtype == self._number
        target = out if is_direct else context.scratch(out.shape, FLOAT32)
        alone = replace(operands, dense=dense, out=target, beta=0)
        self._gathers[target.layout].run(context, replace(alone, values=values.sliced(self._rest)), partials)
        repair(
            context, replace(alone, values=values.sliced(slice(self._rest.stop, values.size))), self.clue, is_spoiled
        )
        if not is_direct:
            copy(context, target, out, operands.beta)


@dataclass(frozen=True)
class StructuredTiles(Candidate):
    part: Part
    shape: StructuredShape
    parts: int  # of the depth

    def __str__(self) -> str:
        rows = f"rows from {self.part.shortest_row} entries" if self.part.shortest_row else "all rows"
        return f"2:4 tiles, {rows}, {self.part.depth} deep in {self.parts} parts"

    def build(self, problem: Problem) -> Format:
        layout = problem.remembered(self.part, lambda: lay_out(problem, self.part))
        return Structured(problem.pattern, layout, self.shape, self.parts)


def shape_for(number: DType, width: int) -> StructuredShape:
    columns = min(max(power_of_two(width), 16), 128)
    return StructuredShape(number, columns, *_BLOCKS[number.itemsize][columns])


def parts_of_depth(problem: Problem, shape: StructuredShape, rows: int, depth: int) -> int:
    """The count with which the last wave of blocks ends soonest. No part is empty."""
    stages, at_once = depth // STAGE_DEPTH, problem.hardware.multiprocessors * shape.resident_blocks
    blocks = -(-rows // (shape.warps * BAND_ROWS)) * -(-problem.width // shape.columns)
    lengths = range(min(stages, _MOST_STAGES), -(-stages // _MOST_STAGES) - 1, -1)
    length = min(lengths, key=lambda it: math.ceil(blocks * -(-stages // it) / at_once) * (it + _BLOCK_COST))
    return -(-stages // length)


def _least_density(number: DType, columns: int) -> float:
    """At which a tile costs as much as to gather its entries. Both are bound by the bytes that they read."""
    return 2 * number.itemsize / (1 + columns * number.itemsize)


def can_multiply(problem: Problem) -> bool:
    """Whether the GPU, the types and the extents allow it."""
    has_type = problem.result_type == FLOAT32 or dtypes.is_16_bit_float(problem.result_type)
    return has_type and problem.hardware.architecture == _HOPPER and problem.fits_32_bits


def candidates(problem: Problem) -> Iterator[StructuredTiles]:
    number = problem.result_type
    is_large = problem.pattern.nnz >= FEWEST_ENTRIES and problem.width >= NARROWEST
    if not (can_multiply(problem) and is_large):
        return
    shape = shape_for(number, problem.width)
    if found := best_part(problem, _least_density(number, shape.columns)):
        part, rows = found
        yield StructuredTiles(part, shape, parts_of_depth(problem, shape, rows, part.depth))
