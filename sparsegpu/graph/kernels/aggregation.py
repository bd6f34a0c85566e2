"""Chooses the shape of a sum, an extreme or a dot product over a graph's edges. See aggregation.cuh."""

import functools
import math

import torch

from sparsegpu.graph.kernels.traversal import Pass, Tiling, lanes_for, sum_bytes, vector_for
from sparsegpu.runtime.arrays import WIDEST_ACCESS
from sparsegpu.runtime.jit.kernels import kernel_template, template

AGGREGATE_EDGES = kernel_template(__file__, "aggregate_edges")
_GIVEN = "far", "near", "weight", "best", "eps", "result", "ties", "in_starts"
_NUMBERS = {"Sum": 1, "Extreme": 2, "ExtremeGradient": 1, "EdgeDot": 0}  # in a state, for each column
_BAND_BYTES = 256  # memory serves two lines best as one request
_LANE_BYTES = 32  # of a row, for a lane of a dot product: each edge's shuffles then serve two loads


def tiling_for(name: str, dtype: torch.dtype, depth: int, is_banded: bool) -> Tiling:
    vector = vector_for(dtype, depth)
    vectors = (min(depth, _BAND_BYTES // dtype.itemsize) if is_banded else depth) / vector
    load_bytes = vector * sum_bytes(dtype)  # in registers
    if name == "Sum":
        lanes = lanes_for(vectors)
        if load_bytes > WIDEST_ACCESS:  # a load of 16-bit numbers takes twice the registers
            return Tiling(dtype, lanes, vector, 1, depth=4, blocks=4)
        loads = max(1, min(math.ceil(vectors / lanes), WIDEST_ACCESS // load_bytes))
        return Tiling(dtype, lanes, vector, loads, depth=8 if is_banded else 4, blocks=5 if is_banded else 6)
    wanted = min(4, _LANE_BYTES // load_bytes) if name == "EdgeDot" else 1
    lanes = lanes_for(max(vectors / wanted, min(vectors, 8)))
    return Tiling(dtype, lanes, vector, max(1, min(math.ceil(vectors / lanes), wanted)), depth=4, blocks=3)


@functools.lru_cache(1024)
def aggregation(
    name: str,
    dtype: torch.dtype,
    shape: tuple[int, int],
    is_weighted: bool,
    is_banded: bool = False,
    halves: tuple[int, int] = (0, 0),
    sign: int = 1,
) -> Pass:
    """`name` is that of the pass, and `shape` the heads and their depth."""
    heads, depth = shape
    tiling = tiling_for(name, dtype, depth, is_banded and name != "EdgeDot")
    slabs = 1 if name == "EdgeDot" else -(-depth // tiling.slab)
    together = _BAND_BYTES // (tiling.slab * dtype.itemsize) if is_banded else heads * slabs
    return Pass(
        AGGREGATE_EDGES,
        lambda tile: template(name, tile, is_weighted),
        tiling,
        _NUMBERS[name] * tiling.columns,
        (heads, slabs, together),
        depth % tiling.slab > 0 or not depth,
        _GIVEN,
        depth=depth,
        near_halves=halves[0],
        far_halves=halves[1],
        sign=sign,
    )
