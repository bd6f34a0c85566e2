"""The sampled product: `x @ y.T` at a pattern's entries alone. See sampled.cuh."""

import functools
import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sparsegpu.dense.copy import packed
from sparsegpu.runtime import dtypes, kernels
from sparsegpu.runtime.compiler import Instance
from sparsegpu.runtime.dtypes import DType
from sparsegpu.runtime.queues import Queue
from sparsegpu.runtime.views import WIDEST_ACCESS, View
from sparsegpu.sparse.entries import marked, marked_type
from sparsegpu.sparse.formats.gather_settings import power_of_two
from sparsegpu.sparse.pattern import Pattern, entry_rows

_HOST_TERMS = 1 << 20  # gathered at once on the CPU
_FORCE = None
_SLAB = 1 << 40


class SampleShape(NamedTuple):
    lanes: int  # that share an entry
    vector: int  # elements in one load
    loads: int  # that a lane makes for one entry
    in_flight: int  # entries that are loaded at once
    resident_blocks: int


@functools.lru_cache(maxsize=256)
def choose_shape(depth: int, vector: int) -> SampleShape:
    if _FORCE:
        return SampleShape(*_FORCE)
    in_row = power_of_two(depth / vector)
    lanes = min(in_row, 8)
    loads = min(in_row // lanes, 4)
    return SampleShape(lanes, vector, loads, min(lanes, 4 // loads), 1)


@functools.cache
def instance(index: DType, offset: DType, dtype: DType, out: DType, shape: SampleShape, masked: bool) -> Instance:
    types = marked_type(index, offset), dtype, dtypes.sum_type(dtype), out
    return Instance("sparse/sampled.cuh", kernels.template("sample", *types, *shape[:4], masked, shape[4]))


def check_factors(shape: Sequence[int], x: Sequence[int], y: Sequence[int]) -> None:
    if len(x) != 2 or len(y) != 2:
        raise ValueError(f"X and Y must be matrices, but their shapes are {tuple(x)} and {tuple(y)}")
    if x[1] != y[0]:
        raise ValueError(f"X has {x[1]} columns, but Y has {y[0]} rows")
    if x[0] != shape[0] or y[1] != shape[1]:
        raise ValueError(f"X @ Y has the shape {(x[0], y[1])}, but A has {tuple(shape)}")


def _with_whole_rows(queue: Queue, view: View, dtype: DType) -> View:
    is_usable = view.dtype == dtype and view.is_aligned() and (view.strides[1] == dtype.itemsize or view.shape[1] < 2)
    return view if is_usable or not view.size else packed(queue, view, dtype)


def sample(queue: Queue | None, pattern: Pattern, x: View, y: View, out: View, winners: View | None = None) -> None:
    """`out` is new, with one element for each entry, of which there are some.

    With `winners`, which has `x`'s shape in C order, a term counts only where that holds the entry's column.
    """
    dtype, depth = dtypes.promoted(x.dtype, y.dtype), x.shape[1]
    if queue is None:
        _on_host(pattern, x, y, out, winners, dtypes.sum_type(dtype))
        return
    x, y = _with_whole_rows(queue, x, dtype), _with_whole_rows(queue, y, dtype)
    aligned = math.gcd(WIDEST_ACCESS, x.pointer, y.pointer, x.strides[0], y.strides[0], depth * dtype.itemsize)
    shape = choose_shape(min(depth, _SLAB), max(aligned // dtype.itemsize, 1))
    types = pattern.indices.dtype, pattern.indptr.dtype, dtype, out.dtype
    kernel = kernels.load(instance(*types, shape, winners is not None), queue.device)
    queue.uses(pattern)
    structure, grid = marked(queue, pattern), (-(-pattern.nnz // kernels.BLOCK), 1, 1)
    for start in range(0, depth or 1, _SLAB):
        skipped = start * dtype.itemsize
        pointers = x.pointer + skipped, y.pointer + skipped, winners.pointer if winners else 0, out.pointer
        sizes = x.strides[0], y.strides[0], min(_SLAB, depth - start), start > 0
        kernel.launch(queue, grid, structure + struct.pack("4Q4q", *pointers, *sizes))


def _on_host(pattern: Pattern, x: View, y: View, out: View, winners: View | None, compute: DType) -> None:
    all_rows, step = entry_rows(pattern.indptr, pattern.device), 1 + _HOST_TERMS // (1 + x.shape[1])
    with np.errstate(all="ignore"):
        for part in (slice(start, start + step) for start in range(0, pattern.nnz, step)):
            rows, columns = all_rows[part], pattern.indices[part]
            terms = x.owner[rows].astype(compute, "C") * y.owner[columns].astype(compute, "C")
            out.owner[part] = terms.sum(1, compute, where=winners.owner[rows] == columns[:, None] if winners else True)
