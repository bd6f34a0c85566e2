"""The sampled product: `x @ y.T` at a pattern's entries alone. See sampled.cuh."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sparsegpu.dense import engine
from sparsegpu.dense.contraction.blas import SMALLEST_TILE, is_fast_in
from sparsegpu.dense.elementwise.copy import packed
from sparsegpu.dense.tiles import Factor
from sparsegpu.product.kernels.product_types import LINE, touches_few_rows
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import WIDEST_ACCESS, View
from sparsegpu.runtime.context import LaunchContext, with_cpu_twin
from sparsegpu.runtime.dtypes import DType
from sparsegpu.runtime.jit.kernels import (
    BLOCK,
    MOST_GRID_ROWS,
    Launch,
    compile_ahead,
    grid_for,
    kernel_template,
    power_of_two,
)
from sparsegpu.structure.entries import marked
from sparsegpu.structure.pattern import Pattern, entry_rows

_HOST_TERMS = 1 << 20  # gathered at once on the CPU
_STAGE = 128 * LINE  # bounds the rounding error of one lane's running sum
_FEWEST_PARTS = 4  # of the depth; fewer would not repay adding them up
# The terms that cuBLAS multiplies while the kernel gathers one byte, by the type's name or else its size.
_TERMS_PER_BYTE = {"complex64": 0.6, 2: 45, 4: 2, 8: 2, 16: 0.5}
_RESULT_BYTES, _LAUNCH_BYTES = 26, 80 << 20  # and what each element of the whole product costs, and the second launch
_COPY_BYTES = 4  # and each byte of a factor that the kernel needs transposed
_BAND_BYTES = 128 << 20  # of the whole product, at a time
SAMPLE, PICK_ENTRIES = kernel_template(__file__, "sample"), kernel_template(__file__, "pick_entries")


class SampleShape(NamedTuple):
    lanes: int  # that share an entry
    vector: int  # elements in one load
    loads: int  # that a lane makes for one entry
    in_flight: int  # entries that are loaded at once
    stage: int  # the depth that the lanes add before they hand over their sums; 0 for all of it
    strided: bool  # whether the elements of a row are not adjacent
    resident_blocks: int


@functools.lru_cache(maxsize=256)
def choose_shape(
    depth: int, vector: int, is_light: bool, has_parts: bool = False, strided: bool = False
) -> SampleShape:
    """Fitted in float32 on an H200. Other types, masks and strides need more registers than `is_light` allows."""
    in_row = power_of_two(depth / vector)
    if depth > _STAGE or has_parts:
        return SampleShape(LINE, vector, 2, 2, _STAGE, strided, 4 if is_light else 3)
    if in_row > LINE:
        return SampleShape(LINE, vector, 2, 2, 0, strided, 5 if is_light else 3)
    loads = 2 if in_row == LINE else 1
    return SampleShape(in_row // loads, vector, loads, min(in_row, 2 // loads), 0, strided, 6 if is_light else 4)


def is_whole_product_cheaper(pattern: Pattern, x: View, y: View, dtype: DType) -> bool:
    """It is for a deep product with a pattern that is not very sparse. cuBLAS pads each side to a tile."""
    depth, nnz, hardware = x.shape[1], pattern.nnz, pattern.device.hardware
    if not is_fast_in(dtype, hardware):
        return False
    elements = math.prod(extent + -extent % SMALLEST_TILE for extent in pattern.shape)
    rate = _TERMS_PER_BYTE.get(dtypes.name_of(dtype)) or _TERMS_PER_BYTE[dtype.itemsize]
    copied = sum(it.shape[0] for it in (x, y) if not _has_whole_rows(it) and not touches_few_rows(it, nnz))
    return (
        elements * (depth / rate + _RESULT_BYTES * min(dtype.itemsize / 4, 1)) + _LAUNCH_BYTES
        < (nnz + _COPY_BYTES * copied) * depth * dtype.itemsize
    )


def check_factors(shape: Sequence[int], x: Sequence[int], y: Sequence[int]) -> None:
    if len(x) != 2 or len(y) != 2:
        raise ValueError(f"X and Y must be matrices, but their shapes are {tuple(x)} and {tuple(y)}")
    if x[1] != y[0]:
        raise ValueError(f"X has {x[1]} columns, but Y has {y[0]} rows")
    if x[0] != shape[0] or y[1] != shape[1]:
        raise ValueError(f"X @ Y has the shape {(x[0], y[1])}, but A has {tuple(shape)}")


def _has_whole_rows(view: View) -> bool:
    return view.strides[1] == view.dtype.itemsize or view.shape[1] < 2 or not view.size


def _readable(context: LaunchContext, view: View, dtype: DType, nnz: int) -> View:
    is_usable = view.dtype == dtype and view.is_aligned() and (_has_whole_rows(view) or touches_few_rows(view, nnz))
    return view if is_usable or not view.size else packed(context, view, dtype)


def _sample_on_cpu(
    _: LaunchContext, pattern: Pattern, x: View, y: View, out: View, winners: View | None = None
) -> None:
    all_rows, step = entry_rows(pattern.indptr, pattern.device), 1 + _HOST_TERMS // (1 + x.shape[1])
    compute = dtypes.sum_type(dtypes.promoted(x.dtype, y.dtype))
    if x.shape[1] > _STAGE and not dtypes.is_exact(compute):  # with a mask, NumPy adds the terms one by one
        compute = dtypes.precise(compute)
    with np.errstate(all="ignore"):
        for part in (slice(start, start + step) for start in range(0, pattern.nnz, step)):
            rows, columns = all_rows[part], pattern.indices[part]
            terms = x.owner[rows].astype(compute, "C") * y.owner[columns].astype(compute, "C")
            out.owner[part] = terms.sum(1, compute, where=winners.owner[rows] == columns[:, None] if winners else True)


@with_cpu_twin(_sample_on_cpu)
def sample(context: LaunchContext, pattern: Pattern, x: View, y: View, out: View, winners: View | None = None) -> None:
    """`out` is new, with one element for each entry, of which there are some.

    With `winners`, which has `x`'s shape in C order, a term counts only where that holds the entry's column.
    """
    dtype, depth, nnz = dtypes.promoted(x.dtype, y.dtype), x.shape[1], pattern.nnz
    context.uses(pattern)
    if not winners and is_whole_product_cheaper(pattern, x, y, dtype):
        _from_whole_product(context, pattern, x, y, out, dtype)
        return
    x, y = _readable(context, x, dtype, nnz), _readable(context, y, dtype, nnz)
    strided = not (_has_whole_rows(x) and _has_whole_rows(y))
    aligned = math.gcd(WIDEST_ACCESS, x.pointer, y.pointer, x.strides[0], y.strides[0], depth * dtype.itemsize)
    vector, sums = 1 if strided else max(aligned // dtype.itemsize, 1), dtypes.sum_type(dtype)
    step = 4 * LINE * vector  # a part is at least two steps of the kernel, and whole ones
    parts = min(context.device.hardware.threads // nnz, depth // step, MOST_GRID_ROWS)
    part_depth = -(-depth // (parts * step)) * step if parts >= _FEWEST_PARTS else depth
    parts = -(-depth // part_depth) if depth else 1
    target = context.scratch((parts, nnz), sums) if parts > 1 else out

    shape = choose_shape(depth, vector, dtype.itemsize == 4 and not winners and not strided, parts > 1, strided)
    instance = SAMPLE(*pattern.index_types, dtype, sums, target.dtype, winners is not None, *shape)
    compile_ahead(context.device, instance)
    strides: dict[str, Any] = {
        "x_stride": x.strides[0],
        "y_stride": y.strides[0],
        "x_step": x.strides[1],
        "y_step": y.strides[1],
    }
    launch = Launch(instance, (-(-nnz // BLOCK), parts, 1), depth=depth, part_depth=part_depth, **strides)
    launch(context, structure=marked(context, pattern, keeps=True), x=x, y=y, winners=winners, out=target)
    if parts > 1:
        engine.reduce(context, [Factor(target.T)], out, sums)


def _from_whole_product(context: LaunchContext, pattern: Pattern, x: View, y: View, out: View, dtype: DType) -> None:
    """Each result depends on its own two rows alone, so an Inf or NaN reaches no further than it should."""
    (rows, columns), depth = pattern.shape, x.shape[1]
    kept = dtype if out.dtype == dtype else dtypes.widened(dtype)  # either way, a result is rounded once
    bands = -(-rows // max(1, _BAND_BYTES // (columns * kept.itemsize)))
    height = -(-rows // bands)
    if bands > 1 and height > SMALLEST_TILE:  # so that each band of a column-major factor starts on a whole word
        height += -height % SMALLEST_TILE
    products = context.scratch((height, columns), kept)
    x, y = (
        it if it.dtype == dtype and it.is_aligned() and it.is_compact() else packed(context, it, dtype) for it in (x, y)
    )
    pick = Launch(
        PICK_ENTRIES(*pattern.index_types, kept, out.dtype), grid_for(pattern.nnz // bands, 4 * BLOCK), early=True
    )
    for first in range(0, rows, height):
        band = x.sliced(slice(first, min(first + height, rows)))
        shape = band.shape[0], columns, depth
        left, right = band.restrided(shape, (x.strides[0], 0, x.strides[1])), y.restrided(shape, (0, *y.strides))
        engine.reduce(context, [Factor(left), Factor(right)], products.sliced(slice(0, shape[0])), dtype)
        place = {"first_row": first, "end_row": first + shape[0], "columns": columns}
        pick(context, structure=marked(context, pattern, keeps=True), band=products, out=out, **place)
