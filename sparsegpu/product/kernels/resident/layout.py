"""Lays out a matrix for the resident kernel. It runs on NumPy's arrays and on `Integers` alike."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sparsegpu.dense import integers
from sparsegpu.product.kernels.gather.settings import MOST_STEPS
from sparsegpu.product.kernels.interface import Problem, left_to_gather
from sparsegpu.product.kernels.resident import tiles
from sparsegpu.product.kernels.resident.tiles import STEP_ENTRIES, TileShape
from sparsegpu.runtime.dtypes import INT32, INT64
from sparsegpu.runtime.jit.kernels import WARP
from sparsegpu.structure.pattern import Pattern

WARPS = tiles.THREADS // WARP
LEAST_SHARE = 0.3  # of the entries that must be in runs, for the second kernel to pay
LEAST_USES = 2  # of each of a tile's rows, on average, for loading it to pay
SLICE_COST = 1.5  # of writing a slice's sums, in steps


@dataclass
class ResidentLayout:
    columns: Any  # of the entries in runs, within their tile
    first_steps: Any  # of each slice; the total comes three times at the end
    slots: Any  # for each position of each slice, its row of partial sums, or -1; one spare slice follows
    jobs: Any
    first_jobs: Any
    first_slots: Any  # for each row of the matrix
    rest: Pattern  # the entries that are left to the gather; their values come after those in runs
    places: Any  # of each entry's value


@dataclass
class _Runs:
    """A row's entries in one tile, for each row and tile that have enough, in the order of the rows."""

    rows: Any
    tiles: Any
    lengths: Any
    entries: Any  # the CSR entries of all the runs, one run after another


def lay_out(problem: Problem, shape: TileShape, ranks: Any, pieces: int) -> ResidentLayout | None:
    """`ranks` gives each dense row's place in the tiles, unless that is its own number."""
    pattern, xp = problem.pattern, problem.xp
    ranked = problem.indices if ranks is None else ranks[problem.indices]
    runs = _find_runs(problem, shape, ranked, in_order=ranks is None)
    if runs is None:
        return None

    # Long runs are cut, so that each warp has a few slices and the rounding error of a sum is bounded.
    most = len(runs.entries) // (pieces * WARPS * shape.runs * 2) // STEP_ENTRIES * STEP_ENTRIES
    cuts = -(-runs.lengths // min(MOST_STEPS, max(12 * STEP_ENTRIES, most)))
    if int(xp.bincount(runs.rows, weights=cuts, minlength=pattern.shape[0]).max()) > 2 * MOST_STEPS:
        return None  # one lane may have to add all of a row's partial sums, which would be slow and inexact
    of_run, number = _expanded(cuts, xp)
    sizes = (tiles.steps_in(-(-runs.lengths // cuts)) * STEP_ENTRIES)[of_run]
    lengths = xp.minimum(sizes, runs.lengths[of_run] - number * sizes)

    positions, slice_tiles, slice_steps = _fill_slices(runs.tiles[of_run], lengths, shape, xp)
    first_steps = integers.starts(slice_steps, xp)
    slots = xp.full((len(slice_steps) + 1) * shape.runs, -1, INT32)
    slots[positions] = xp.arange(len(positions), dtype=INT32)

    of_slot, offsets = _expanded(lengths, xp)
    in_runs = tiles.entry_places(
        first_steps[positions // shape.runs][of_slot], (positions % shape.runs)[of_slot], offsets, shape
    )
    columns = xp.full(tiles.slots_in(int(first_steps[-1]), shape), shape.rows, "uint16")
    columns[in_runs] = ranked[runs.entries] % shape.rows

    rest, places = left_to_gather(problem, runs.entries, in_runs, len(columns))

    slices = integers.on_host(slice_tiles), integers.on_host(slice_steps)
    jobs, first_jobs = map(xp.asarray, _assign_jobs(*slices, shape, pieces))
    first_slots = xp.searchsorted(runs.rows[of_run], xp.arange(pattern.shape[0] + 1, dtype=INT32)).astype(INT32)
    first_steps = xp.concatenate([first_steps, first_steps[-1:], first_steps[-1:]])
    return ResidentLayout(columns, first_steps, slots, jobs, first_jobs, first_slots, rest, places)


def _expanded(counts: Any, xp: Any) -> tuple[Any, Any]:
    """For each member of a list of stretches, none of them empty: its stretch, and its number there."""
    starts = integers.starts(counts, xp)
    marks = xp.zeros(int(starts[-1]), INT32)
    marks[starts[1:-1]] = 1
    stretches = marks.cumsum(dtype=INT32)
    return stretches, xp.arange(len(marks), dtype=INT32) - starts[stretches]


def _find_runs(problem: Problem, shape: TileShape, ranked: Any, in_order: bool) -> _Runs | None:
    xp, count = problem.xp, -(-problem.pattern.shape[1] // shape.rows)
    keys = problem.entry_rows.astype(INT64) * count + ranked // shape.rows
    entries = xp.arange(len(keys), dtype=INT32) if in_order else xp.argsort(keys, kind="stable").astype(INT32)
    keys = keys if in_order else keys[entries]
    edge = xp.ones(1, bool)
    bounds = xp.flatnonzero(xp.concatenate([edge, keys[1:] != keys[:-1], edge])).astype(INT32)
    firsts, lengths = bounds[:-1], xp.diff(bounds)

    # A shorter run saves less on its loads than writing and reading its partial sums costs.
    kept = lengths >= 4 + shape.row_bytes // 12
    firsts, lengths = firsts[kept], lengths[kept]
    if int(lengths.sum()) < LEAST_SHARE * len(keys):
        return None
    rows, run_tiles = (keys[firsts] // count).astype(INT32), (keys[firsts] % count).astype(INT32)
    kept = xp.bincount(run_tiles, weights=lengths, minlength=count)[run_tiles] >= LEAST_USES * shape.rows
    if int(lengths[kept].sum()) < LEAST_SHARE * len(keys):
        return None
    of_run, offsets = _expanded(lengths[kept], xp)
    return _Runs(rows[kept], run_tiles[kept], lengths[kept], entries[firsts[kept][of_run] + offsets])


def _fill_slices(run_tiles: Any, lengths: Any, shape: TileShape, xp: Any) -> tuple[Any, Any, Any]:
    """With runs of one tile and like length. Gives each run's position, and each slice's tile and steps."""
    steps = tiles.steps_in(lengths)
    order = xp.argsort(run_tiles.astype(INT64) * (MOST_STEPS + 1) - steps, kind="stable")
    in_tile = xp.bincount(run_tiles, minlength=int(run_tiles.max()) + 1).astype(INT32)
    skipped = integers.starts(-in_tile % shape.runs, xp)  # the empty positions at the end of earlier tiles
    sorted_positions = xp.arange(len(order), dtype=INT32) + skipped[run_tiles[order]]
    positions = xp.empty(len(order), INT32)
    positions[order] = sorted_positions
    longest = order[sorted_positions % shape.runs == 0]
    return positions, run_tiles[longest], steps[longest]


def _assign_jobs(slice_tiles: Any, slice_steps: Any, shape: TileShape, pieces: int) -> tuple[Any, Any]:
    """Cuts the slices into pieces of equal cost, those into jobs of one tile, and those among the warps."""
    opens_tile = np.diff(slice_tiles, prepend=-1) != 0
    # In a cycle, a multiprocessor reads about 110 bytes of the tile, or streams a third of an entry,
    # or loads 30 bytes of the next tile.
    step_cycles = shape.runs * STEP_ENTRIES * max(shape.row_bytes / 110, 1 / 3)
    work = np.concatenate([[0], np.cumsum(slice_steps + SLICE_COST)])
    cost = work + np.concatenate([[0], np.cumsum(opens_tile)]) * (shape.shared_bytes / 30 / step_cycles)
    piece_bounds = np.searchsorted(cost, cost[-1] * (np.arange(pieces + 1) / pieces))
    bounds = np.union1d(piece_bounds, np.flatnonzero(opens_tile))
    shares = work[bounds[:-1], None] + np.diff(work[bounds])[:, None] * (np.arange(WARPS + 1) / WARPS)
    jobs = np.column_stack([slice_tiles[bounds[:-1]], np.searchsorted(work, shares)])
    return jobs.astype(INT32), np.searchsorted(bounds, piece_bounds).astype(INT32)
