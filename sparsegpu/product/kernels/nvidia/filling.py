"""Fills in a matrix's zeros, and undoes what they do with an Inf or NaN. See filling.cuh."""

import functools
from typing import Any

from sparsegpu.product.kernels.interface import Operands
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import View
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.dtypes import DType
from sparsegpu.runtime.jit.compiler import Instance
from sparsegpu.runtime.jit.kernels import BLOCK, WARP, Launch, grid_for, kernel_template, power_of_two
from sparsegpu.structure.pattern import Pattern

FILL_TILES, MEND = kernel_template(__file__, "fill_tiles"), kernel_template(__file__, "mend")

TILE_BYTES = 16 << 10  # leaves shared memory for as many blocks as a multiprocessor can hold
_ENOUGH_BLOCKS = 4096  # a few for each that a GPU can hold
_MENDING_WARPS = 8  # on each multiprocessor. More would make the look at a finite result take longer.
_MOST_ROWS_EACH = 128  # bounds the time that one warp takes to mend


def _matrix(pattern: Pattern, values: View) -> dict[str, Any]:
    """`CsrRows`."""
    return {"values": values, "indices": pattern.indices, "indptr": pattern.indptr, "rows": pattern.shape[0]}


@functools.lru_cache(maxsize=256)
def _plan_fill(instance: Instance, rows: int, columns: int, itemsize: int) -> Launch:
    span = min(columns, TILE_BYTES // itemsize)
    team = max(WARP, power_of_two(BLOCK * span * itemsize / TILE_BYTES))
    height = BLOCK // team
    downs, spans = -(-rows // height), -(-columns // span)
    stretch = span * -(-spans // min(spans, -(-_ENOUGH_BLOCKS // downs)))  # each starts with a search
    across = -(-columns // stretch)
    sizes = {"rows": rows, "columns": columns, "team": team, "span": span, "stretch": stretch}
    turns = {"stretches": downs * across, "stretches_across": across}
    return Launch(instance, grid_for(downs * across, 1), BLOCK, height * span * itemsize, True, **sizes, **turns)


def fill(
    context: LaunchContext, pattern: Pattern, values: View, filled: View, corner: tuple[int, int] = (0, 0)
) -> None:
    """`filled` gets the matrix from `corner` on, and zeros beyond it. It is in C order, with rows of whole words."""
    instance = FILL_TILES(values.dtype, *pattern.index_types, filled.dtype)
    launch = _plan_fill(instance, *filled.shape, filled.dtype.itemsize)
    launch(context, matrix=_matrix(pattern, values), filled=filled, first_row=corner[0], first_column=corner[1])


def mending_kernel(pattern: Pattern, value_type: DType, dtype: DType, out_type: DType) -> Instance:
    return MEND(value_type, *pattern.index_types, dtype, dtypes.sum_type(dtype), out_type)


@functools.lru_cache(maxsize=256)
def _plan_mend(instance: Instance, rows: int, width: int, multiprocessors: int) -> Launch:
    across = -(-width // WARP)
    rows_each = min(-(-rows * across // (multiprocessors * _MENDING_WARPS)), _MOST_ROWS_EACH)
    blocks = -(-(-(-rows // rows_each) * across) // (BLOCK // WARP))
    return Launch(instance, (blocks, 1, 1), early=True, rows=rows, width=width, rows_each=rows_each)


def mend(context: LaunchContext, operands: Operands, transposed: bool) -> None:
    """`out` holds the product with the filled matrix, or its transpose. `dense` and a bias have its type."""
    pattern, values, dense, out, alpha = operands.pattern, operands.values, operands.dense, operands.out, operands.alpha
    instance = mending_kernel(pattern, values.dtype, dense.dtype, out.dtype)
    steps = {
        f"{name}_{axis}_step": stride // view.dtype.itemsize
        for name, view in (("dense", dense), ("out", out))
        for axis, stride in zip(("row", "column"), view.strides, strict=True)
    }
    _plan_mend(instance, *out.shape, context.device.hardware.multiprocessors)(
        context,
        matrix=_matrix(pattern, values),
        dense=dense,
        bias=operands.bias,
        out=out,
        alpha=dtypes.scalar_bytes(alpha, dtypes.sum_type(dense.dtype)),
        scales=alpha != 1,
        transposed=transposed,
        **steps,
    )
