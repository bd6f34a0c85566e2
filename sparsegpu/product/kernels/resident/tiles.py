"""The shape of a tile of the dense operand in shared memory, and of the entries that use it. See tiles.cuh."""

import math
from typing import Any, NamedTuple

from sparsegpu.product.kernels.interface import Problem
from sparsegpu.runtime.jit.kernels import WARP, power_of_two

STEP_ENTRIES = 4
SPARE_STEPS = 8  # more than kAhead and kPrefetch together
THREADS = 1024
ROW_BYTES = 128  # of a slab: the least that is free of bank conflicts, so that a tile has the most rows
L1_BYTES = 34 << 10  # shared memory left unused, since loads in flight need room in L1
_SUM_BYTES = 64  # of one lane, or registers run out


class TileShape(NamedTuple):
    row_bytes: int  # of a slab of the dense operand
    lanes: int  # that own one run of entries
    rows: int  # of the dense operand in a tile

    @property
    def runs(self) -> int:
        """In a slice."""
        return WARP // self.lanes

    @property
    def shared_bytes(self) -> int:
        return -(-(self.rows + 1) * self.row_bytes // 16) * 16


def tile_shape(problem: Problem) -> TileShape | None:
    """None if the types leave a lane too many sums, or the matrix is too large."""
    size, columns = problem.operand_type.itemsize, problem.pattern.shape[1]
    row_bytes = min(ROW_BYTES, power_of_two(problem.width) * size)
    # Two lanes write whole sectors of partial sums. Each further one fetches the entries again.
    lanes = max(1, min(2, row_bytes // 16), row_bytes // size * problem.sum_bytes // _SUM_BYTES)
    if lanes > max(1, row_bytes // 16) or not problem.fits_32_bits:
        return None
    most = min((1 << 16) - 1, (problem.hardware.shared_bytes - L1_BYTES) // row_bytes - 1)
    return TileShape(row_bytes, lanes, math.ceil(columns / math.ceil(columns / most)))


def slabs_in(width: int, itemsize: int, shape: TileShape) -> int:
    return -(-width * itemsize // shape.row_bytes)


def steps_in(entries: Any) -> Any:
    return (entries + (STEP_ENTRIES - 1)) // STEP_ENTRIES


def entry_places(first_steps: Any, positions: Any, offsets: Any, shape: TileShape) -> Any:
    """Where entries go, given their run's first step and position in its slice, and their offset in the run."""
    return ((first_steps + offsets // STEP_ENTRIES) * shape.runs + positions) * STEP_ENTRIES + offsets % STEP_ENTRIES


def slots_in(steps: int, shape: TileShape) -> int:
    return (steps + SPARE_STEPS) * shape.runs * STEP_ENTRIES
