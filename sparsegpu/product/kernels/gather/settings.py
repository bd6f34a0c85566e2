"""Chooses how the gather kernel divides a product among lanes, from row statistics alone.

The constants were fitted to timings of all settings on an H200, over 24 matrices of many kinds.
"""

import functools
import math
from typing import Any, NamedTuple

from sparsegpu.product.kernels.gather.reductions import REPAIR, SUM, UPDATE, Reduction
from sparsegpu.product.kernels.product_types import FEWEST_STEPS, LINE, SECTOR
from sparsegpu.runtime.arrays import Layout
from sparsegpu.runtime.devices import Hardware
from sparsegpu.runtime.jit.kernels import BLOCK, WARP, power_of_two
from sparsegpu.structure.row_lengths import FIRST_BUCKET, LENGTH_BUCKETS, RowLengths, bucket_of

SHORT_ROW = 8  # below this, finding a row costs more than summing it, so a warp should hold many
LONG_ROW = 32  # from this, fetching each entry once for a wide slab pays
SWEPT_ROW = 2048  # from this, a row's partial sums are small beside its entries
MUCH_REUSE = 30  # entries to a column, from which it matters that the slab in use stays in L2
MOST_STEPS = 512  # bounds the rounding error of one lane's running sum
STRETCH_BYTES, STRETCH_STEPS = 128 << 10, 32  # of dense rows that L1 holds, and the steps that repay a block for them

COLUMN_RUN, SHIFTED_COLUMN_RUN = 32, 64  # the least bytes of a column for a block, from a sector's start or not


class Variant(NamedTuple):
    """How a tuned format departs from the plain gather. The defaults are the plain one."""

    lanes_and_loads: tuple[int, int] | None = None
    listed: bool | None = None
    warp_scale: float = 1  # of the steps that a lane may take inside a warp
    block_scale: float = 1  # and beyond one
    rows: int = 1  # that share each entry's column
    carries: bool = False
    reduction: Reduction = SUM
    one_value: bool = False  # whether the first value stands for all
    short_columns: bool = False
    clue: str = ""  # by which a repair sees at once that there is nothing to do: a "flag", or any "row" of the result


PLAIN = Variant()


class GatherProblem(NamedTuple):
    lengths: RowLengths
    dense_rows: int
    width: int
    vector: int  # the most columns that one load may take
    operand_bytes: int  # of an element of the dense operand
    sum_bytes: int
    hardware: Hardware
    variant: Variant = PLAIN
    strided: bool = False


class GatherShape(NamedTuple):
    """What is compiled into the kernel. See parts.cuh."""

    column_lanes: int  # lanes that share one row of the dense operand
    vector: int  # columns in one load
    loads: int  # loads that a lane makes for one entry
    depth: int  # entries whose loads are in flight at once
    listed: bool  # whether rows are taken by bucket, not in their own order
    rows: int  # adjacent rows of the result that share each entry's column
    carries: bool  # whether another kernel left partial sums for the rows
    strided: bool  # whether the columns of the dense operand are not adjacent
    resident_blocks: int  # on a multiprocessor, which limits the registers
    ragged: bool = False  # whether a load may end beyond the last column, so that results move one by one
    stores_columns: bool = False  # whether a block turns its rows in shared memory, for a column-major result
    one_value: bool = False
    short_columns: bool = False
    fetches_ahead: bool = False

    @property
    def slab(self) -> int:
        return self.column_lanes * self.vector * self.loads


class Tier(NamedTuple):
    rows: int
    team: int  # lanes for each


def choose_shape(problem: GatherProblem) -> GatherShape:
    lengths, variant = problem.lengths, problem.variant
    listed = lengths.is_irregular if variant.listed is None else variant.listed
    lanes, loads = variant.lanes_and_loads or _lanes_and_loads(problem, listed)
    in_row = power_of_two(problem.width / problem.vector)  # fewer than a variant was made for, if loads are wider
    lanes, loads = min(lanes, in_row), min(loads, max(1, in_row // lanes))
    widens = problem.operand_bytes < problem.sum_bytes
    depth = 2 if loads > 1 and (widens or lengths.mean < SHORT_ROW or loads * variant.rows > 2) else 4
    is_plain = variant.rows == 1 and variant.reduction in (SUM, REPAIR, UPDATE) and not problem.strided
    if is_plain and (lanes, loads) == (LINE, 1) and lengths.mean >= LONG_ROW and not widens:
        depth = 8
    ahead = problem.sum_bytes <= 4 if lanes == 1 else is_plain and loads > 1 and lengths.mean >= SHORT_ROW
    return GatherShape(
        *(lanes, problem.vector, loads, depth, listed, variant.rows, variant.carries, problem.strided),
        resident_blocks=_resident_blocks(problem, lanes, loads, depth, ahead),
        ragged=problem.width % problem.vector != 0,
        one_value=variant.one_value,
        short_columns=variant.short_columns,
        fetches_ahead=ahead,
    )


def _is_swept(problem: GatherProblem) -> bool:
    """Whether rows are so long, and the operand so large, that all should pass over it together, stretch by stretch."""
    row_bytes = problem.width * problem.sum_bytes  # each block leaves a row of sums in workspace
    is_large = problem.dense_rows * problem.width * problem.operand_bytes > problem.hardware.l2_bytes / 2
    is_long = problem.lengths.mean >= SWEPT_ROW and problem.lengths.nnz > MUCH_REUSE * problem.dense_rows
    return is_large and is_long and 32 * LINE < row_bytes <= 64 * LINE


def _lanes_and_loads(problem: GatherProblem, irregular: bool) -> tuple[int, int]:
    lengths, load_bytes = problem.lengths, problem.vector * problem.operand_bytes
    loads_in_row = power_of_two(problem.width / problem.vector)
    if loads_in_row < LINE:
        return loads_in_row, 1
    if loads_in_row == LINE:
        return (LINE // 2, 2) if lengths.mean < SHORT_ROW else (LINE, 1)
    if load_bytes < 16:  # narrow loads need more lanes to cover a line
        return min(WARP, loads_in_row // 2), 2
    if _is_swept(problem) and loads_in_row >= 4 * LINE:
        return 2 * LINE, 2
    l2_share = problem.dense_rows * 2 * LINE * load_bytes / problem.hardware.l2_bytes  # of a two-line slab
    if irregular and l2_share > 0.4 and lengths.nnz > MUCH_REUSE * problem.dense_rows:
        return 2 * LINE, 1  # loads will miss L2, and memory serves two lines best as one request
    if loads_in_row >= 4 * LINE and (not irregular or (l2_share < 0.07 and lengths.mean >= LONG_ROW)):
        return 2 * LINE, 2
    return LINE, 2


def _resident_blocks(problem: GatherProblem, lanes: int, loads: int, depth: int, fetches_ahead: bool) -> int:
    """As many as leave the registers that the inner loop needs. Left alone, the compiler takes far more."""
    columns, sum_words = loads * problem.vector, problem.sum_bytes / 4
    loaded = depth * loads * max(1, problem.vector * problem.operand_bytes / 4)
    rows = problem.variant.rows
    sums = columns * sum_words * (rows + 0.5 * (problem.operand_bytes < problem.sum_bytes))
    held = max(1, depth / lanes) * (1 + fetches_ahead)
    entries = held * (1 + (not problem.variant.one_value) * rows * sum_words) + (rows > 1) * (depth + rows)
    entries += problem.variant.one_value * sum_words
    addresses = 12 if problem.lengths.mean < SHORT_ROW and depth == 2 else 16
    if problem.strided or problem.variant.reduction.winner_type is not None:
        addresses += 8 + depth
    registers = 8 * math.ceil((loaded + sums + entries + addresses) / 8)
    return max(1, min(65536 // (registers * BLOCK), problem.hardware.threads_each // BLOCK))


def _blocks_for_cache(problem: GatherProblem, shape: GatherShape) -> int:
    """Each block of a team reads one stretch of the dense rows. With this many, L1 holds one. 0 if it won't pay."""
    blocks = power_of_two(problem.dense_rows * min(shape.slab, problem.width) * problem.operand_bytes / STRETCH_BYTES)
    pays = blocks > 8 and problem.lengths.nnz > MUCH_REUSE * problem.dense_rows
    has_small_sums = problem.width * problem.sum_bytes <= 16 * LINE  # each block leaves a row of them in workspace
    return blocks if pays and has_small_sums else 0


def _team(length: float, lanes: int, warp_steps: float, block_steps: int, blocks_for_cache: int) -> int:
    size = lanes * power_of_two(length / warp_steps)
    if size <= WARP:
        return size
    most = lanes * power_of_two(length / STRETCH_STEPS) // BLOCK
    for_cache = BLOCK * min(blocks_for_cache, most) if blocks_for_cache <= 4 * most else 0
    return max(WARP, lanes * power_of_two(length / block_steps), for_cache)


@functools.lru_cache(maxsize=256)
def _teams(*limits: Any) -> list[int]:
    """By bucket."""
    return [_team(1 << bucket, *limits) for bucket in range(LENGTH_BUCKETS)]


def choose_tiers(problem: GatherProblem, shape: GatherShape) -> list[Tier]:
    """From the largest teams to the smallest, so that the longest rows start first."""
    lengths, lanes = problem.lengths, shape.column_lanes
    # A lane's longest run must end well before the whole product does, so it grows slower than the work.
    work = lengths.nnz * lanes / problem.hardware.threads
    block_steps = min(
        STRETCH_STEPS if _is_swept(problem) else MOST_STEPS, max(FEWEST_STEPS, power_of_two(3 * work**0.85))
    )
    block_steps = min(MOST_STEPS, power_of_two(block_steps * problem.variant.block_scale))
    # Inside a warp, meeting is cheap and more lanes fetch entries in longer stretches.
    warp_steps = min(block_steps, min(lanes, LINE) * (4 if shape.listed else 16) * problem.variant.warp_scale)
    limits = lanes, warp_steps, block_steps, _blocks_for_cache(problem, shape)

    if not shape.listed:
        return [Tier(lengths.rows, _team(lengths.mean, *limits))]
    teams, counts = _teams(*limits), lengths.counts
    rows_by_team: dict[int, int] = {}
    for bucket in range(bucket_of(lengths.longest), FIRST_BUCKET - 1, -1):
        if rows := counts[bucket]:
            rows_by_team[teams[bucket]] = rows_by_team.get(teams[bucket], 0) + rows
    return list(map(Tier, rows_by_team.values(), rows_by_team))


def column_tile_bytes(problem: GatherProblem, shape: GatherShape, team: int, out: Layout) -> int:
    """The shared memory in which a block turns its rows, for a column-major result. 0 if it can't."""
    size, rows = out.dtype.itemsize, BLOCK // team * shape.rows
    if shape.listed or team > WARP or problem.variant.reduction != SUM or not size == out.strides[0] < out.strides[1]:
        return 0
    needed = rows * (shape.slab + shape.vector) * problem.sum_bytes
    fits = needed * shape.resident_blocks <= problem.hardware.shared_bytes * 2 // 3  # the rest is for L1
    return needed if fits else 0


def writes_columns(problem: GatherProblem, out: Layout) -> bool:
    """Whether a large column-major result is best written in place."""
    shape = choose_shape(problem)
    team = choose_tiers(problem, shape)[0].team
    run = BLOCK // team * shape.rows * out.dtype.itemsize
    is_shifted = math.gcd(SECTOR, run, out.strides[1], out.alignment) < SECTOR
    least = SHIFTED_COLUMN_RUN if is_shifted else COLUMN_RUN
    return bool(column_tile_bytes(problem, shape, team, out)) and run >= least
