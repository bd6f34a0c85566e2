"""Multiplies each window's tiles by the dense rows that it lists, on tensor cores. See windows.cuh."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from sparsegpu.product.kernels.interface import Candidate, Format, Launcher, Operands, Problem
from sparsegpu.product.kernels.product_types import product_types, scalars, stores_whole_loads, widest_load
from sparsegpu.product.kernels.windows.layout import FILL_WINDOWS, MOST_COLUMNS, WINDOW_ROWS, WindowLayout, lay_out
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import View
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.dtypes import DType
from sparsegpu.runtime.jit.kernels import WARP, Launch, compile_ahead, kernel_template, power_of_two, template
from sparsegpu.structure.pattern import Pattern, index_type

FIRST_ARCHITECTURE = 80
LEAST_SHARING = 1.7  # entries to a listed column; with fewer, the tiles take over twice the bytes of CSR
TURNS = 2  # the most windows that a warp takes of a run
_STAGE_STEPS, _ROW_LANES = 16, 8  # as in windows.cuh
MULTIPLY_WINDOWS = kernel_template(__file__, "multiply_windows")


class Tiling(NamedTuple):
    vector: int  # the most columns that a lane takes of a dense row
    batch: int  # steps whose loads are in flight together
    threads: int
    blocks: int  # on each multiprocessor


# For each vector, the settings that are raced.
TILINGS = {
    2: [Tiling(2, 3, 256, 3), Tiling(2, 2, 512, 2)],
    4: [Tiling(4, 3, 768, 1)],
    8: [Tiling(8, 3, 512, 1), Tiling(8, 2, 768, 1)],
}


def _fitted_vector(width: int, load: int) -> int:
    """`load` is the columns in the widest aligned load. A lane takes at least a word."""
    return max(2, min(load, power_of_two(width / _ROW_LANES)))


class _WindowProduct(Launcher):
    def __init__(self, context: LaunchContext, built: "Windowed", value_type: DType, dense: View, out: View) -> None:
        pattern, tiling, width, stride = built.pattern, built.tiling, dense.shape[1], dense.strides[0]
        extent = index_type(abs(stride), 2 * width)
        self._types = product_types(value_type, dense.dtype, out.dtype, *pattern.index_types, extent)
        load = widest_load(width, dense.dtype.itemsize, self._types.sum.itemsize, dense.pointer, stride)
        vector = min(tiling.vector, _fitted_vector(width, load))
        shape = vector, load >= vector, tiling.batch, built.layout.most_steps > _STAGE_STEPS
        instance = MULTIPLY_WINDOWS(template("WindowShape", self._types, *shape, tiling.threads, tiling.blocks))
        compile_ahead(context.device, instance)

        windows, slabs = len(built.layout.first_steps) - 1, -(-width // (_ROW_LANES * vector))
        block_turns = -(-windows // (warps := tiling.threads // WARP))
        teams = min(block_turns, max(1, context.device.hardware.multiprocessors * tiling.blocks // slabs))
        runs = -(-block_turns // (teams * TURNS))  # of each team, which are then made even
        turns = -(-block_turns // (teams * runs))
        self._launch = Launch(
            instance,
            (teams * slabs, 1, 1),
            tiling.threads,
            pattern=built.layout.with_pattern(pattern),
            dense_row_stride=stride,
            width=width,
            out_row_stride=out.strides[0],
            out_column_stride=out.strides[1],
            windows=windows,
            slabs=slabs,
            turns=turns,
            skipped=(teams - 1) * turns * warps,
            out_is_packed=stores_whole_loads(out.layout, min(2 * vector, 8)),
        )

    def run(self, context: LaunchContext, operands: Operands) -> None:
        (dense, out), factors = operands.matrices(), scalars(operands.alpha, operands.beta, self._types)
        self._launch(context, values=operands.values, dense=dense, out=out, scalars=factors)


class Windowed(Format):
    def __init__(self, pattern: Pattern, layout: WindowLayout, tiling: Tiling) -> None:
        super().__init__(pattern)
        self.layout, self.tiling = layout, tiling
        self.arrays, self.slots = [layout.first_steps, layout.columns], len(layout.columns) * WINDOW_ROWS

    def pack(self, values: Any) -> Any:
        return self.layout.packed(self.pattern, values)

    def bind(self, context: LaunchContext, value_type: DType, dense: View, out: View) -> Launcher:
        return _WindowProduct(context, self, value_type, dense, out)


@dataclass(frozen=True)
class Windows(Candidate):
    tiling: Tiling

    def __str__(self) -> str:
        vector, batch, threads, blocks = self.tiling
        return f"windows, {_ROW_LANES * vector} columns x {batch} steps, {blocks} x {threads} threads"

    def build(self, problem: Problem) -> Format | None:
        compile_ahead(problem.pattern.device, FILL_WINDOWS(problem.value_type, *problem.pattern.index_types))
        layout = problem.remembered("windows", lambda: lay_out(problem))
        return Windowed(problem.pattern, layout, self.tiling) if layout else None


def can_multiply(problem: Problem) -> bool:
    """Whether the GPU, the types and the extents allow it."""
    dtype = problem.value_type
    has_types = dtype == problem.operand_type and dtypes.is_16_bit_float(dtype)
    return has_types and problem.hardware.architecture >= FIRST_ARCHITECTURE and problem.fits_32_bits


def candidates(problem: Problem) -> Iterator[Windows]:
    is_short = problem.pattern.lengths.longest <= MOST_COLUMNS
    if can_multiply(problem) and is_short and problem.sharing(WINDOW_ROWS) >= LEAST_SHARING:
        yield from map(Windows, TILINGS[_fitted_vector(problem.width, problem.vector)])
