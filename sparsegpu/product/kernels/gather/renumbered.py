"""The gather over plain CSR, taking rows in a better order.

That is community by community, so that the dense rows in use stay in L2; or by exact length, so that neighbours end
together, and the longest start first.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sparsegpu.dense import integers
from sparsegpu.product.kernels.gather.plain import Gathered, described, lane_choices
from sparsegpu.product.kernels.gather.settings import Variant
from sparsegpu.product.kernels.interface import Candidate, Format, Problem
from sparsegpu.structure.ordering.row_order import RowOrder
from sparsegpu.structure.pattern import Pattern
from sparsegpu.structure.row_lengths import FIRST_BUCKET, LENGTH_BUCKETS, bucket_of

# Rows up to this many buckets above the mean count as mean. Each further part of the list would sweep
# through all the communities again.
SPREAD = 3


def listed_in_order(pattern: Pattern, order: Any, spread: int = SPREAD) -> RowOrder:
    xp, indptr, lengths = integers.namespace(pattern.device), integers.wrapped(pattern.indptr), pattern.lengths
    common = bucket_of(int(lengths.mean)) if spread else FIRST_BUCKET
    sizes = xp.diff(indptr)[order]
    buckets = xp.searchsorted(1 << xp.arange(LENGTH_BUCKETS - 1), sizes)
    buckets = buckets + (buckets <= common + spread) * (common - buckets)
    longest_first = xp.argsort(-buckets, kind="stable")
    rows, listing = order[longest_first], xp.empty(3 * len(order), indptr.dtype)
    for number, field in enumerate([rows, indptr[rows], sizes[longest_first]]):
        listing[xp.arange(len(order)) * 3 + number] = field
    counts = tuple(xp.bincount(buckets, minlength=LENGTH_BUCKETS).tolist())
    return RowOrder(integers.unwrapped(listing).reshape(-1, 3), lengths._replace(counts=counts), pattern.device)


@dataclass(frozen=True)
class Renumbered(Candidate):
    variant: Variant
    by_length: bool = False

    def __str__(self) -> str:
        return "renumbered" + " by length" * self.by_length + described(self.variant)

    def build(self, problem: Problem) -> Format | None:
        if self.by_length:
            order = listed_in_order(
                problem.pattern, problem.xp.argsort(-problem.xp.diff(problem.indptr), kind="stable"), 0
            )
        elif problem.community_order is None:
            return None
        else:
            order = listed_in_order(problem.pattern, problem.community_order)
        built = Gathered(problem, self.variant._replace(listed=True))
        built.order, built.arrays = order, [order.list]
        return built


def candidates(problem: Problem) -> Iterator[Renumbered]:
    if problem.pattern.lengths.is_irregular and problem.fits_32_bits:
        yield Renumbered(Variant(), by_length=True)
    if problem.community_order is not None:
        for choice in lane_choices(problem)[-3:]:
            yield Renumbered(Variant(choice))
        yield Renumbered(Variant(warp_scale=0.25))
