"""Copies between GPU views of any strides and types: the tiled transpose, and its plain sibling."""

import functools
import math
import struct
from dataclasses import dataclass
from typing import NamedTuple

from sparsegpu.runtime import dtypes, kernels
from sparsegpu.runtime.compiler import Instance
from sparsegpu.runtime.driver import checked, cuda
from sparsegpu.runtime.dtypes import DType, Scalar
from sparsegpu.runtime.queues import Queue
from sparsegpu.runtime.views import Shape, View

_TILE_BYTES = 16384  # enough loads in flight for full bandwidth, with several blocks on a multiprocessor
_MOST_TILE_ELEMENTS = 4096
_HEAD = struct.Struct("2Q16s2i")


class Axis(NamedTuple):
    extent: int
    source_stride: int
    target_stride: int


@dataclass(frozen=True)
class CopyPlan:
    axes: tuple[Axis, ...]  # the tile's columns, its rows, then the rest
    tile_rows: int
    tile_columns: int
    turns: bool  # whether the two sides are fastest along different axes

    @property
    def tiles(self) -> int:
        across, down, *outer = (axis.extent for axis in self.axes)
        return -(-across // self.tile_columns) * -(-down // self.tile_rows) * math.prod(outer)

    def instance(self, source: DType, target: DType, aligned: bool) -> Instance:
        types = source, target, dtypes.blend_type(source, target)
        tile = self.tile_rows, self.tile_columns, self.turns
        return Instance("dense/copy.cuh", kernels.template("copy", *types, *tile, len(self.axes) - 2, aligned))


def plan_copy(shape: Shape, source_strides: Shape, target_strides: Shape, itemsize: int) -> CopyPlan:
    axes = _merged([Axis(*axis) for axis in zip(shape, source_strides, target_strides, strict=True)])
    axes += [Axis(1, 0, 0)] * (2 - len(axes))
    fastest = min(range(len(axes)), key=lambda at: abs(axes[at].source_stride) or math.inf)
    turns = fastest != 0 and axes[0].source_stride != 0
    if turns:
        axes.insert(1, axes.pop(fastest))
    elements = min(_MOST_TILE_ELEMENTS, _TILE_BYTES // itemsize)
    across, down = (1 << (axis.extent - 1).bit_length() for axis in axes[:2])
    # A square tile suits two long axes; a short axis leaves its share to the other.
    columns = min(across, max(64, elements // down)) if down > 1 else elements
    return CopyPlan(tuple(axes), elements // min(columns, elements), min(columns, elements), turns)


def _merged(axes: list[Axis]) -> list[Axis]:
    """From the target's fastest to its slowest, joining neighbours that both sides walk as one."""
    merged: list[Axis] = []
    for axis in sorted((axis for axis in axes if axis.extent > 1), key=lambda axis: abs(axis.target_stride)):
        if merged and axis[1:] == tuple(merged[-1].extent * stride for stride in merged[-1][1:]):
            merged[-1] = merged[-1]._replace(extent=merged[-1].extent * axis.extent)
        else:
            merged.append(axis)
    return merged


@functools.lru_cache(maxsize=256)
def _prepared(
    device: int, shape: Shape, strides: tuple[Shape, Shape], types: tuple[DType, DType], aligned: bool
) -> tuple[kernels.Kernel, kernels.Grid, bytes]:
    plan = plan_copy(shape, *strides, types[0].itemsize)
    numbers = [plan.tiles, *(number for axis in plan.axes for number in axis)]
    kernel = kernels.load(plan.instance(*types, aligned), device)
    return kernel, kernels.grid_for(plan.tiles, 1), struct.pack(f"{len(numbers)}q", *numbers)


def copy(queue: Queue, source: View, target: View, beta: Scalar = 0, conjugate: bool = False) -> None:
    """`target = source + beta * target`, for views of one shape that do not overlap."""
    if 0 in target.shape:
        return
    alike = source.dtype == target.dtype and source.strides == target.strides
    if alike and source.pointer and not beta and not conjugate and target.is_c_contiguous():
        size = target.size * target.dtype.itemsize
        checked(cuda.cuMemcpyDtoDAsync(target.pointer, source.pointer, size, queue.stream))
        return
    types, aligned = (source.dtype, target.dtype), source.is_aligned() and target.is_aligned()
    kernel, grid, tail = _prepared(queue.device, target.shape, (source.strides, target.strides), types, aligned)
    weight = dtypes.scalar_bytes(beta, dtypes.blend_type(*types))
    kernel.launch(queue, grid, _HEAD.pack(source.pointer, target.pointer, weight, beta != 0, conjugate) + tail)


def scale(queue: Queue, target: View, beta: Scalar) -> None:
    """`target *= beta`, where a `beta` of 0 does not read `target`."""
    copy(queue, View(0, target.shape, target.strides, target.dtype, target.device, None), target, beta)


def packed(queue: Queue, source: View, dtype: DType | None = None) -> View:
    """A C-order copy that lasts for this call."""
    target = queue.scratch(source.shape, dtype or source.dtype)
    copy(queue, source, target)
    return target


def ready(queue: Queue, view: View, dtype: DType) -> View:
    return view if view.is_ready(dtype) else packed(queue, view, dtype)
