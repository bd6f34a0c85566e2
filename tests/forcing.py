"""Makes a tuned matrix use one format, since a race would hide a broken loser."""

import contextlib
import types
from unittest import mock

import numpy as np
from support import put

from sparsegpu.dense.integers import wrapped
from sparsegpu.product.kernels import interface, padding
from sparsegpu.product.kernels.direct import column_major, merge_path
from sparsegpu.product.kernels.gather import grouped, plain, renumbered, short
from sparsegpu.product.kernels.gather.settings import Variant
from sparsegpu.product.kernels.nvidia import dense, transient
from sparsegpu.product.kernels.resident import resident, tiles
from sparsegpu.product.kernels.structured import structured
from sparsegpu.product.kernels.structured.layout import Part
from sparsegpu.product.kernels.windows import windows
from sparsegpu.product.tuning import race


def small_tiles(problem):
    """Several of them, the last not full."""
    shape = tiles.tile_shape(problem)
    return shape._replace(rows=min(shape.rows, problem.pattern.shape[1] // 3 + 2))


def any_order(pattern, axis=0):
    """Small matrices have no communities to find, and any order must do."""
    return wrapped(put(np.random.default_rng(0).permutation(pattern.shape[axis]).astype("int32"), "cuda"))


class AnyRelabelling(renumbered.Relabelled):
    """For a matrix of any shape."""

    def build(self, problem):
        return renumbered.RelabelledGather(
            problem, self.variant, *(any_order(problem.pattern, axis) for axis in (0, 1))
        )


def two_of_four(problem, part, parts):
    if not structured.can_multiply(problem):
        return plain.Plain()
    return structured.StructuredTiles(part, structured.shape_for(problem.result_type, problem.width), parts)


CANDIDATES = {
    "gather": lambda problem: plain.Plain(Variant(plain.lane_choices(problem)[-1], True, 0.25, 0.25)),
    "16-bit columns": lambda problem: short.Short(Variant()),
    "renumbered": lambda problem: renumbered.Renumbered(Variant()),
    "renumbered by length": lambda problem: renumbered.Renumbered(Variant(), by_length=True),
    "renumbered with its columns": lambda problem: AnyRelabelling(Variant()),
    "merge path": lambda problem: merge_path.MergePath() if merge_path.can_multiply(problem) else plain.Plain(),
    "grouped by 2": lambda problem: grouped.Grouped(Variant(plain.lane_choices(problem)[0], rows=2)),
    "grouped by 3": lambda problem: grouped.Grouped(Variant(rows=3)),
    "grouped by 4": lambda problem: grouped.Grouped(Variant(rows=4)),
    "windows": lambda problem: (
        windows.Windows(windows.TILINGS[8][0]) if windows.can_multiply(problem) else plain.Plain()
    ),
    "resident": lambda problem: resident.ResidentTiles(small_tiles(problem), "number", 5),
    "resident by popularity": lambda problem: resident.ResidentTiles(small_tiles(problem), "popularity", 200),
    "structured": lambda problem: two_of_four(problem, Part(0, 768), 1),
    "structured in long rows": lambda problem: two_of_four(problem, Part(problem.pattern.lengths.longest // 3, 384), 2),
    "dense": lambda problem: dense.Dense(problem.result_type),
}


# What a plain matrix does only at sizes that tests seldom have: each module, and the settings that make it always.
CHOICES = {
    "transient": (transient, {"suits": transient.is_possible, "BAND_BYTES": 700_000}),
    "column-major": (column_major, {"FEWEST_ELEMENTS": 0, "MOST_LINES": np.inf, "LONGEST_MEAN": np.inf}),
    "plain merge path": (merge_path, {"FEWEST_ENTRIES": 0, "LEAST_BYTES": 0}),
    "padded": (padding, {"LEAST_BYTES": 0, "READS_FOR_LOADS": 0, "READS_FOR_LINES": 1, "WORKSPACE_SHARE": np.inf}),
}


def choosing(name):
    return mock.patch.multiple(CHOICES[name][0], **CHOICES[name][1])


@contextlib.contextmanager
def forcing(name):
    """Inside, every race has this one entrant, unless the types rule it out. It is not timed."""

    def candidates(problem):
        return [] if name.startswith("resident") and not tiles.tile_shape(problem) else [CANDIDATES[name](problem)]

    timer = types.SimpleNamespace(microseconds=lambda *_: 1.0)
    entrants = [types.SimpleNamespace(candidates=candidates)]
    with (
        mock.patch.multiple(race, FORMATS=entrants, MOST_MEMORY=np.inf, Timer=lambda context: timer),
        mock.patch.object(interface, "community_order", any_order),
    ):
        yield
