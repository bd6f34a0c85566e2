"""The gather with columns in 16 bits, for operands so narrow that the entries are most of what is read.

The columns are as they are if there are few enough. Those of a banded matrix count from the band's edge.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from sparsegpu.dense.integers import unwrapped
from sparsegpu.product.kernels.gather.gather import ShortColumns
from sparsegpu.product.kernels.gather.plain import Gathered, described, distinct
from sparsegpu.product.kernels.gather.settings import Variant
from sparsegpu.product.kernels.interface import Candidate, Format, Problem

MOST_ROW_BYTES = 32  # of the dense operand
FEWEST_ENTRIES = 1 << 18  # below this, a product waits for its loads, however many bytes they have
_SPAN = 1 << 16


def _shortened(problem: Problem) -> ShortColumns | None:
    if problem.pattern.shape[1] <= _SPAN:
        return ShortColumns(unwrapped(problem.indices.astype("uint16")), 0, 0)
    indices, indptr = problem.indices, problem.indptr
    rows = problem.xp.flatnonzero(problem.xp.diff(indptr) != 0)
    below, above = (rows - indices[indptr[rows]]).max(), (indices[indptr[rows + 1] - 1] - rows).max()
    if below + above >= _SPAN:
        return None
    return ShortColumns(unwrapped((indices - problem.entry_rows + below).astype("uint16")), 1, -int(below))


def _short_columns(problem: Problem) -> ShortColumns | None:
    return problem.remembered("short columns", lambda: _shortened(problem))


@dataclass(frozen=True)
class Short(Candidate):
    variant: Variant

    def __str__(self) -> str:
        return "gather, 16-bit columns" + described(self.variant)

    def build(self, problem: Problem) -> Format | None:
        if not (columns := _short_columns(problem)):
            return None
        built = Gathered(problem, self.variant._replace(short_columns=True))
        built.short_columns, built.arrays = columns, [columns.array]
        return built


def candidates(problem: Problem) -> Iterator[Short]:
    is_narrow = problem.width * problem.operand_type.itemsize <= MOST_ROW_BYTES
    if is_narrow and problem.pattern.nnz >= FEWEST_ENTRIES and problem.fits_32_bits and _short_columns(problem):
        scales = (1, 1), (0.25, 1), (4, 2), (1, 0.25)
        yield from map(Short, distinct(problem, [Variant(None, None, *pair) for pair in scales]))
