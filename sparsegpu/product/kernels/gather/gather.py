"""The load-balanced gather over plain CSR, prepared for one layout of its operands."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from sparsegpu.product.kernels.gather.reductions import Reduction
from sparsegpu.product.kernels.gather.settings import (
    PLAIN,
    GatherProblem,
    GatherShape,
    Tier,
    Variant,
    choose_shape,
    choose_tiers,
    column_tile_bytes,
)
from sparsegpu.product.kernels.interface import Launcher, Operands
from sparsegpu.product.kernels.product_types import (
    FEW_RESULTS,
    ProductTypes,
    product_types,
    scalars,
    stores_whole_loads,
    widest_load,
)
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import Layout, Shape, View
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.devices import Device
from sparsegpu.runtime.dtypes import DType
from sparsegpu.runtime.jit.compiler import Instance
from sparsegpu.runtime.jit.kernels import (
    BLOCK,
    MOST_GRID_ROWS,
    WARP,
    Launch,
    compile_ahead,
    kernel_template,
    power_of_two,
    template,
)
from sparsegpu.structure.ordering.row_order import RowOrder, row_order_of
from sparsegpu.structure.pattern import Pattern, index_type
from sparsegpu.structure.row_lengths import RowLengths

GATHER, ADD_PARTIALS = kernel_template(__file__, "gather"), kernel_template(__file__, "add_partials")


class GatherPlan(NamedTuple):
    types: ProductTypes
    shape: GatherShape
    tiers: list[Tier]
    launches: list[Launch]
    workspace_bytes: int


@functools.lru_cache(maxsize=256)
def instances(types: ProductTypes, reduction: Reduction, shape: GatherShape) -> tuple[Instance, Instance]:
    arguments = reduction.template(types), template("GatherShape", *shape)
    return GATHER(*arguments), ADD_PARTIALS(*arguments)


@functools.lru_cache(maxsize=256)
def plan_gather(
    lengths: RowLengths,
    matrix_types: tuple[DType, ...],  # of the values, indices and indptr
    extents: Shape,  # the rows of `out`, and the shape of `dense`
    dense: Layout,
    out: Layout,
    variant: Variant,
    carried_pitch: int,
    device: Device,
) -> GatherPlan:
    (out_rows, dense_rows, width), (row_stride, column_stride), size = extents, dense.strides, dense.dtype.itemsize
    extent = index_type(row_stride, 2 * width) if row_stride >= 0 else dtypes.INT64
    types = product_types(matrix_types[0], dense.dtype, out.dtype, *matrix_types[1:], extent)
    total_bytes, strided = variant.reduction.total_bytes(types), column_stride != size
    # An aligned load that starts inside a row can't fault, and the sums of what lies beyond are never stored.
    steps = dense.alignment, row_stride, carried_pitch * size
    vector = 1 if strided else widest_load(power_of_two(width), size, total_bytes, *steps)
    problem = GatherProblem(lengths, dense_rows, width, vector, size, total_bytes, device.hardware, variant, strided)
    shape, is_packed = choose_shape(problem), stores_whole_loads(out, vector)
    if variant.reduction.name == "repair" and vector > 1 and not is_packed:
        shape = shape._replace(ragged=True)
    fixed: dict[str, Any] = {
        "carried_pitch": carried_pitch,
        "out_rows": out_rows,
        "width": width,
        "dense_row_stride": row_stride,
        "dense_column_stride": column_stride,
        "out_row_stride": out.strides[0],
        "out_column_stride": out.strides[1],
        "out_is_packed": is_packed,
    }
    tiers, slab = choose_tiers(problem, shape), shape.slab
    shared = (tiers[0].team > WARP) * BLOCK // WARP * shape.rows * slab * total_bytes
    scatters = out_rows * width > FEW_RESULTS and tiers[0].team * shape.rows > 1
    if scatters and (tile_bytes := column_tile_bytes(problem, shape, tiers[0].team, out)):
        shape, shared = shape._replace(stores_columns=True), tile_bytes

    table, blocks, rows, split_blocks, split_rows = [], 0, 0, 0, 0
    for count, team in tiers:
        table.append((blocks, team.bit_length() - 1, rows))  # `Tier` in parts.cuh
        blocks, rows = blocks - (-count * team // BLOCK), rows + count
        if team > BLOCK:
            split_blocks, split_rows = blocks, rows
    fixed |= {"shared": shared, "blocks": blocks, "last_tier": len(tiers) - 1, "tiers": [*table, (blocks, 0, rows)]}
    slabs, (gather, add_partials) = -(-width // slab), instances(types, variant.reduction, shape)
    slab_grid = min(slabs, MOST_GRID_ROWS), -(-slabs // MOST_GRID_ROWS)
    follows = shape.carries or variant.reduction.name == "repair"
    # `add_partials` could not tell which blocks had ended at a finite row, and so had left no sums.
    fixed["spoils_columns"] = variant.clue == "row" and not split_rows
    if variant.clue == "flag" or fixed["spoils_columns"]:  # few, since they nearly always end at once
        blocks = min(blocks, -(-device.hardware.multiprocessors * shape.resident_blocks // slabs))
    launches = [Launch(gather, (blocks, *slab_grid), early=follows, **fixed)]
    if split_rows:
        launches.append(Launch(add_partials, (split_rows, *slab_grid), early=True, **fixed))
    compile_ahead(device, *(gather, add_partials)[: len(launches)])
    partial_bytes = shape.rows * (width + -width % shape.vector) * total_bytes
    return GatherPlan(types, shape, tiers, launches, split_blocks * partial_bytes)


class ShortColumns(NamedTuple):
    """Columns in 16 bits. Those of a row count from `slope * row + intercept`."""

    array: Any
    slope: int
    intercept: int


class Gather(Launcher):
    def __init__(
        self,
        context: LaunchContext,
        pattern: Pattern,
        value_type: DType,
        dense: View,
        out: View,
        variant: Variant = PLAIN,
        order: RowOrder | None = None,
        carried: tuple[int, int] = (0, 0),  # `carried_starts` and `carried_pitch`, for sums that another kernel left
        short_columns: ShortColumns | None = None,
    ) -> None:
        self._lengths = order.lengths if order else pattern.lengths
        problem = self._lengths, (value_type, *pattern.index_types), (out.shape[0], *dense.shape)
        self._plan = plan_gather(*problem, dense.layout, out.layout, variant, carried[1], context.device)
        self._order = (order or row_order_of(pattern, context)) if self._plan.shape.listed else None
        self._structure = {
            "indices": (short_columns.array if short_columns else pattern.indices).data.ptr,
            "slope": short_columns.slope if short_columns else 0,
            "intercept": short_columns.intercept if short_columns else 0,
            "indptr": pattern.indptr.data.ptr,
            "list": self._order.list.data.ptr if self._order else 0,
            "carried_starts": carried[0],
        }

    def run(self, context: LaunchContext, operands: Operands, carried: int = 0, is_spoiled: int = 0) -> None:
        plan = self._plan
        if self._order:
            context.uses(self._order)
        partials = context.allocate(plan.workspace_bytes) if plan.workspace_bytes else 0
        for launch in plan.launches:
            launch(
                context,
                values=operands.values.pointer,
                dense=operands.dense.pointer,
                out=operands.out.pointer,
                partials=partials,
                carried=carried,
                is_spoiled=is_spoiled,
                winners=operands.winners or 0,
                scalars=scalars(operands.alpha, operands.beta, plan.types),
                **self._structure,
            )

    def describe(self) -> Iterator[str]:
        shape, lengths = self._plan.shape, self._lengths
        yield (
            f"Kernel: gather, in slabs of {shape.slab} columns. "
            f"{shape.column_lanes} lanes share a dense row, and load {shape.vector} columns at a time."
        )
        if shape.strided:
            yield "  So few rows of the dense operand are read that it is left as it lies."
        if shape.stores_columns:
            yield "  Each block turns its rows in shared memory, and writes the result's columns in place."
        order = "differ, so they are taken by length" if shape.listed else "are alike, so they are taken in order"
        yield f"  Rows have {lengths.mean:.1f} entries on average and {lengths.longest} at most. They {order}:"
        for tier in self._plan.tiers:
            split = ", split over blocks and added by a second kernel" if tier.team > BLOCK else ""
            yield f"    {tier.rows} rows with {tier.team} lanes each{split}"
        yield f"  Workspace for partial sums: {self._plan.workspace_bytes} bytes."
