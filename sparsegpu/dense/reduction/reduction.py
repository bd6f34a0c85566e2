"""Reduces an array, or the product of two, in one pass and a fixed order. See reduction.cuh."""

import functools
import math
from collections.abc import Sequence

from sparsegpu.dense.elementwise.elementwise import term_types
from sparsegpu.dense.tiles import PLAIN, Binary, Epilogue, Factor, Form
from sparsegpu.dense.tiles.space import encode, extent_of, merged_axes
from sparsegpu.dense.tiles.tiling import Tiling, plan_serial, plan_tiles, serial_results
from sparsegpu.runtime.arrays import WIDEST_ACCESS, Layout, Shape, View, c_strides
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.dtypes import DType
from sparsegpu.runtime.jit import kernels
from sparsegpu.runtime.jit.kernels import Launch, kernel_template

_WAVES = 4  # of blocks over the whole GPU, so that the last one is a small share
_FEWEST_STEPS = 4  # for each block that shares a sum; fewer would not repay the second launch
_MOST_STEPS = 256  # that one block adds in a row, which bounds the rounding error
REDUCTION = kernel_template(__file__, "reduction")


def _parts(tiling: Tiling, resident_blocks: int) -> int:
    """How many blocks share each sum."""
    blocks, steps = (extent_of(tiling.steps(summed)) for summed in (False, True))
    to_fill = min(_WAVES * resident_blocks // blocks, steps // _FEWEST_STEPS)
    return min(max(to_fill, -(-steps // _MOST_STEPS)), kernels.MOST_GRID_ROWS)


@functools.lru_cache(maxsize=1024)
def plan_reduction(
    shape: Shape,
    target: Layout,
    forms: tuple[Form, ...],
    operator: Binary,
    compute: DType,
    epilogue: tuple[bool, bool, int],
    is_serial: bool,
    resident_blocks: int,
) -> Launch:
    """If the grid's second dimension is over 1, it writes that many C-order arrays of partial results instead."""

    def tiled(layout: Layout) -> Tiling:
        layouts = [layout, *(form.layout for form in forms)]
        axes = merged_axes(shape, layouts)
        if is_serial:
            return plan_serial(axes, layouts)
        results = serial_results(axes)
        return plan_serial(axes, layouts, results) if results else plan_tiles(axes, layouts, compute.itemsize)

    tiling, kept = tiled(target), shape[: len(target.strides)]
    parts, stride = _parts(tiling, resident_blocks), math.prod(kept) * compute.itemsize
    if parts > 1:
        tiling, epilogue = tiled(Layout(compute, c_strides(kept, compute.itemsize), stride % WIDEST_ACCESS)), PLAIN.form
    blocks, loop = tiling.steps(summed=False), tiling.steps(summed=True)
    space, fields = encode(tiling.axes, tiling.sides, blocks, loop)
    steps = -(-extent_of(loop) // parts)

    summed = sum(side.summed << number for number, side in enumerate(tiling.sides))
    epilogue_type = kernels.template("Epilogue", str(tiling.accesses[0]), *map(int, epilogue))
    work = space, tiling.tile, summed, tiling.width, compute, int(operator), epilogue_type
    instance = REDUCTION(*work, *term_types(forms, tiling.accesses[1:], 2))
    return Launch(instance, (extent_of(blocks), parts, 1), space=fields, steps_each=steps, part_stride=stride)


def reduce(
    context: LaunchContext,
    factors: Sequence[Factor],
    operator: Binary,
    target: View,
    compute: DType,
    epilogue: Epilogue,
    is_serial: bool = False,
) -> None:
    """For one or two factors that have something to sum, and do not overlap the target."""
    forms = tuple([Form(view.layout, unary, False) for view, unary in factors])
    resident = context.device.hardware.threads // kernels.BLOCK
    shape = factors[0].view.shape
    launch = plan_reduction(shape, target.layout, forms, operator, compute, epilogue.form, is_serial, resident)
    sources, parts = [factor.view.pointer for factor in factors], launch.grid[1]
    if parts == 1:
        launch(context, data=[target.pointer, *sources], scalars=epilogue.scalars(compute))
        return
    partial = context.scratch((parts, *target.shape), compute)
    launch(context, data=[partial.pointer, *sources], scalars=())
    reduce(context, [Factor(partial.permuted((*range(1, len(partial.shape)), 0)))], operator, target, compute, epilogue)
