"""Finds the dense part of a matrix, and lays it out in 2:4 tiles. It runs on NumPy's arrays and on `Integers` alike.

The part is the most popular columns, of all rows or of the longest. Its columns are put in groups of four, popular
ones beside rare ones, so that a row seldom has more than two entries in a group. Further ones are left to the gather.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sparsegpu.dense import integers
from sparsegpu.product.kernels.interface import Problem, left_to_gather
from sparsegpu.runtime.dtypes import INT32
from sparsegpu.structure.pattern import Pattern

BAND_ROWS, STEP_DEPTH, FRAGMENT = 16, 32, 256  # as in the kernels
STAGE_DEPTH = 128  # the most terms that the tensor cores add up, half of them zeros
LEAST_SHARE = 0.25  # of the entries that must be in tiles, for the three further kernels to pay
_MOST_DEPTH, _MOST_VALUES = 1 << 20, 3 << 29  # a row's partial sums stay few, and places fit in 32 bits

# For each set of a group's columns, as four bits: the two that the tensor cores take. The lower comes first.
_TAKEN = [([*(bit for bit in range(4) if mask >> bit & 1), 3, 3])[:2] for mask in range(16)]
_TAKEN = [[low % 3, high] for low, high in _TAKEN]
_NIBBLES = np.array([low | high << 2 for low, high in _TAKEN], "uint8")
_POSITIONS = (_NIBBLES[:, None] << 4 | _NIBBLES).ravel()  # for a byte of two sets
_LEFT_OUT = 2
_SLOTS = np.array([[*pair, bit].index(bit) for pair in _TAKEN for bit in range(4)], INT32)


class Part(NamedTuple):
    shortest_row: int
    depth: int  # four for each group of columns


@dataclass
class StructuredLayout:
    bands: int
    dense_order: Any  # the column at each depth, or -1
    positions: Any
    ranks: Any  # how many of the rows before each one are in tiles; then their total
    rest: Pattern
    places: Any  # of each entry's value: among the fragments' values, or beyond them among the rest's

    @property
    def in_fragments(self) -> int:
        return self.bands * BAND_ROWS * len(self.dense_order) // 2


def _in_groups(ranked: Any, depth: int, filler: int) -> Any:
    """As rows of four, in snake order: each row gets one from every quarter of the ranking."""
    padded = np.full(depth, filler, ranked.dtype)
    padded[: len(ranked)] = ranked[:depth]
    quarters = padded.reshape(4, -1)
    quarters[1::2] = quarters[1::2, ::-1]
    return quarters.T


def _popular_columns(problem: Problem, shortest_row: int) -> tuple[Any, Any, int]:
    """On the host: the columns that rows of this length use most, and their uses. Then the count of such rows."""

    def count() -> tuple[Any, Any, int]:
        xp, is_long = problem.xp, problem.xp.diff(problem.indptr) >= shortest_row
        indices = problem.indices[is_long[problem.entry_rows]] if shortest_row else problem.indices
        uses = xp.bincount(indices, minlength=problem.pattern.shape[1])
        order = xp.argsort(-uses, kind="stable")[:_MOST_DEPTH]
        return integers.on_host(order), integers.on_host(uses[order]), int(is_long.sum())

    return problem.remembered(("popular columns", shortest_row), count)


def _entries_held(densities: Any, depth: int) -> float:
    """In a row, on average, if columns are used independently."""
    none, one = np.ones(depth // 4), np.zeros(depth // 4)
    for chance in _in_groups(densities, depth, 0).T:
        none, one = none * (1 - chance), one * (1 - chance) + none * chance
    return float((2 - 2 * none - one).sum())


def best_part(problem: Problem, least_density: float) -> tuple[Part, int] | None:
    """With its count of rows. At `least_density`, a tile costs as much as to gather its entries."""
    pattern, best, most_saved = problem.pattern, None, 0.0
    shortest = int(least_density * pattern.shape[1])
    for shortest_row in [0, shortest] if 0 < shortest <= pattern.lengths.longest else [0]:
        _, uses, rows = _popular_columns(problem, shortest_row)
        padded_rows = rows + -rows % BAND_ROWS
        popular = int(np.count_nonzero(uses >= least_density * rows))
        deepest = min(4 * popular + STAGE_DEPTH - 1, _MOST_DEPTH, 2 * _MOST_VALUES // padded_rows) // STAGE_DEPTH
        if not deepest:
            continue
        units = {*np.geomspace(1, deepest, 40).round().astype(int), min(deepest, -(-len(uses) // STAGE_DEPTH))}
        for depth in sorted(STAGE_DEPTH * int(it) for it in units):
            held = rows * _entries_held(uses / rows, depth)
            if held >= LEAST_SHARE * pattern.nnz and (saved := held - least_density * padded_rows * depth) > most_saved:
                best, most_saved = (Part(shortest_row, depth), rows), saved
    return best


def lay_out(problem: Problem, part: Part) -> StructuredLayout:
    """See `multiply_sparse` in warpgroup.cuh for where a lane keeps its values and their positions."""
    pattern, xp, steps = problem.pattern, problem.xp, part.depth // STEP_DEPTH
    order, _, rows = _popular_columns(problem, part.shortest_row)
    dense_order, bands = _in_groups(order.astype(INT32), part.depth, -1).ravel(), -(-rows // BAND_ROWS)
    used = np.flatnonzero(dense_order >= 0).astype(INT32)
    depths = xp.zeros(pattern.shape[1], INT32)  # from 1 on, for the columns that have one
    depths[xp.asarray(dense_order[used])] = xp.asarray(used + 1)
    is_long = xp.diff(problem.indptr) >= part.shortest_row
    ranks = integers.starts(is_long, xp)

    depths = depths[problem.indices] * is_long[problem.entry_rows]
    entries = xp.flatnonzero(depths != 0)
    depths, row_ranks = depths[entries] - 1, ranks[problem.entry_rows[entries]]
    # Each address is a sum of one term for the row and one for the depth, so small tables give both.
    band, half, quad = np.unravel_index(np.arange(bands * BAND_ROWS), (bands, 2, 8))
    step, side, group, bit = np.unravel_index(np.arange(part.depth), (steps, 2, 4, 4))

    def table(terms: Any, keys: Any) -> Any:
        return xp.asarray(terms.astype(INT32))[keys]

    words = table(band * steps * 16 + quad * 4, row_ranks) + table(step // 2 * 32 + step % 2 * 2 + side, depths)
    shifts, bits = table(half * 16, row_ranks) + table(group * 4, depths), table(bit, depths)
    masks = xp.bincount(words, weights=1 << shifts + bits, minlength=bands * steps * 16).astype(INT32)
    slots = table(_SLOTS, masks[words] // (1 << shifts) % 16 * 4 + bits)
    positions = xp.asarray(_POSITIONS)[integers.wrapped(integers.unwrapped(masks).view("uint8"))]
    del words, shifts, bits

    slots_before = table(band * steps * FRAGMENT + quad * 32 + half * 2, row_ranks)
    in_tiles = slots_before + table(step * FRAGMENT + group * 8 + side * 4, depths) + slots
    fits = xp.flatnonzero(slots != _LEFT_OUT)
    entries, in_tiles = entries[fits], in_tiles[fits]
    rest, places = left_to_gather(problem, entries, in_tiles, bands * steps * FRAGMENT)
    return StructuredLayout(bands, xp.asarray(dense_order), positions, ranks, rest, places)
