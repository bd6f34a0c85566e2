"""Adjacent rows share one list of columns, so that a dense row is fetched once for several results.

Each column carries a mask of the rows that really have the entry, so padding never meets an Inf or NaN.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from sparsegpu.dense.integers import unwrapped, wrapped
from sparsegpu.product.kernels.gather.plain import Gathered, described, lane_choices
from sparsegpu.product.kernels.gather.settings import Variant
from sparsegpu.product.kernels.interface import Candidate, Format, Problem, pattern_of
from sparsegpu.runtime.dtypes import INT32, INT64
from sparsegpu.structure.pattern import Pattern

MASK_SHIFT = 27  # kMaskShift in parts.cuh
GROUP_SIZES = (2, 3, 4)
LEAST_SHARING = 1.15  # entries to a shared column


@dataclass(frozen=True)
class Grouped(Candidate):
    variant: Variant

    def __str__(self) -> str:
        return f"grouped, {self.variant.rows} rows" + described(self.variant)

    def build(self, problem: Problem) -> Format:
        pattern, places = problem.remembered(
            ("groups", self.variant.rows), lambda: _grouped(problem, self.variant.rows)
        )
        built = Gathered(problem, self.variant, pattern)
        built.arrays = [pattern.indices, pattern.indptr]
        if not problem.has_one_value:
            built.places, built.slots = places, pattern.nnz * self.variant.rows
        return built


def _grouped(problem: Problem, size: int) -> tuple[Pattern, object]:
    """The pattern of groups, and the place of each entry's value."""
    original, xp = problem.pattern, problem.xp
    rows, columns = original.shape
    keys, merged = xp.unique(
        (problem.entry_rows // size).astype(INT64) * columns + problem.indices, return_inverse=True
    )
    member = problem.entry_rows % size
    masks = xp.bincount(merged, weights=1 << member, minlength=len(keys)).astype(INT32)
    indptr = xp.searchsorted(keys, xp.arange(-(-rows // size) + 1) * columns)
    pattern = pattern_of(keys % columns, indptr, columns, original.device)
    pattern.indices = unwrapped(wrapped(pattern.indices) | masks << MASK_SHIFT)
    return pattern, merged.astype(INT32) * size + member


def candidates(problem: Problem) -> Iterator[Grouped]:
    if not problem.fits_32_bits or problem.pattern.shape[1] > 1 << MASK_SHIFT:
        return
    for size in GROUP_SIZES:
        value_bytes = problem.value_type.itemsize
        within_memory = (4 + size * value_bytes) / (4 + 2 * value_bytes)  # the sharing at twice CSR's bytes
        if problem.sharing(size) >= max(LEAST_SHARING, within_memory):
            for choice in lane_choices(problem):
                if choice[1] * size <= 8:
                    yield from (Grouped(Variant(choice, warp_scale=scale, rows=size)) for scale in (1, 4))
