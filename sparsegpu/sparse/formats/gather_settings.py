"""Chooses how the gather kernel divides a product among lanes, from row statistics alone.

The constants were fitted to timings of all settings on an H200, over 24 matrices of many kinds.
"""

import math
from typing import NamedTuple

from sparsegpu.runtime.devices import Hardware
from sparsegpu.runtime.kernels import BLOCK, WARP
from sparsegpu.sparse.row_lengths import FIRST_OCTAVE, RowLengths, octave_of

LINE = 8  # loads of 16 bytes in a cache line; a group with fewer lanes fetches lines in halves
SHORT_ROW = 8  # below this, finding a row costs more than summing it, so a warp should hold many
LONG_ROW = 32  # from this, fetching each entry once for a wide slab pays
MUCH_REUSE = 30  # entries to a column, from which it matters that the slab in use stays in L2
FEWEST_STEPS = 8  # two batches of loads, which take about as long as a team needs to meet
MOST_STEPS = 512  # bounds the rounding error of one lane's running sum


class Problem(NamedTuple):
    lengths: RowLengths
    dense_rows: int
    width: int
    vector: int  # the most columns that one load may take
    operand_bytes: int  # of an element of the dense operand
    sum_bytes: int
    hardware: Hardware


class GatherShape(NamedTuple):
    """What is compiled into the kernel. Mirrored in gather.cuh."""

    column_lanes: int  # lanes that share one row of the dense operand
    vector: int  # columns in one load
    loads: int  # loads that a lane makes for one entry
    depth: int  # entries whose loads are in flight at once
    listed: bool  # whether rows are taken by octave, not in their own order
    resident_blocks: int  # on a multiprocessor, which limits the registers

    @property
    def slab(self) -> int:
        return self.column_lanes * self.vector * self.loads


class Tier(NamedTuple):
    rows: int
    team: int  # lanes for each

    @property
    def blocks(self) -> int:
        return -(-self.rows * self.team // BLOCK)


def power_of_two(least: float) -> int:
    """The first power of two that reaches `least`."""
    return 1 << (math.ceil(least) - 1).bit_length() if least > 1 else 1


def choose_shape(problem: Problem) -> GatherShape:
    lengths = problem.lengths
    # Rows that are alike need no list, and often come from a mesh, whose own order has locality.
    listed = lengths.longest > 2 * lengths.mean + 20
    lanes, loads = _lanes_and_loads(problem, listed)
    widens = problem.operand_bytes < problem.sum_bytes
    depth = 2 if loads > 1 and (widens or lengths.mean < SHORT_ROW) else 4
    return GatherShape(lanes, problem.vector, loads, depth, listed, _resident_blocks(problem, lanes, loads, depth))


def _lanes_and_loads(problem: Problem, irregular: bool) -> tuple[int, int]:
    lengths, load_bytes = problem.lengths, problem.vector * problem.operand_bytes
    loads_in_row = power_of_two(problem.width / problem.vector)
    if loads_in_row < LINE:
        return loads_in_row, 1
    if loads_in_row == LINE:
        return (LINE // 2, 2) if lengths.mean < SHORT_ROW else (LINE, 1)
    if load_bytes < 16:  # narrow loads need more lanes to cover a line
        return min(WARP, loads_in_row // 2), 2
    l2_share = problem.dense_rows * 2 * LINE * load_bytes / problem.hardware.l2_bytes  # of a two-line slab
    if irregular and l2_share > 0.4 and lengths.nnz > MUCH_REUSE * problem.dense_rows:
        return 2 * LINE, 1  # loads will miss L2, and memory serves two lines best as one request
    if loads_in_row >= 4 * LINE and (not irregular or (l2_share < 0.07 and lengths.mean >= LONG_ROW)):
        return 2 * LINE, 2
    return LINE, 2


def _resident_blocks(problem: Problem, lanes: int, loads: int, depth: int) -> int:
    """As many as leave the registers that the inner loop needs. Left alone, the compiler takes far more."""
    columns, sum_words = loads * problem.vector, problem.sum_bytes / 4
    loaded = depth * loads * max(1, problem.vector * problem.operand_bytes / 4)
    sums = columns * sum_words * (1.5 if problem.operand_bytes < problem.sum_bytes else 1)
    entries = (2 * depth if lanes == 1 else max(1, depth / lanes)) * (1 + sum_words)
    addresses = 12 if problem.lengths.mean < SHORT_ROW and depth == 2 else 16
    registers = 8 * math.ceil((loaded + sums + entries + addresses) / 8)
    return min(65536 // (registers * BLOCK), problem.hardware.threads_each // BLOCK)


def choose_tiers(problem: Problem, shape: GatherShape) -> list[Tier]:
    """From the largest teams to the smallest, so that the longest rows start first."""
    lengths, lanes = problem.lengths, shape.column_lanes
    # A lane's longest run must end well before the whole product does, so it grows slower than the work.
    work = lengths.nnz * lanes / problem.hardware.threads
    block_steps = min(MOST_STEPS, max(FEWEST_STEPS, power_of_two(3 * work**0.85)))
    # Inside a warp, meeting is cheap and more lanes fetch entries in longer stretches.
    warp_steps = min(block_steps, min(lanes, LINE) * (4 if shape.listed else 16))

    def team(length: float) -> int:
        size = lanes * power_of_two(length / warp_steps)
        return size if size <= WARP else max(WARP, lanes * power_of_two(length / block_steps))

    if not shape.listed:
        return [Tier(lengths.rows, team(lengths.mean))]
    rows_by_team: dict[int, int] = {}
    for octave in range(octave_of(lengths.longest), FIRST_OCTAVE - 1, -1):
        if rows := lengths.counts[octave]:
            size = team(1 << octave)
            rows_by_team[size] = rows_by_team.get(size, 0) + rows
    return [Tier(rows, size) for size, rows in rows_by_team.items()]
