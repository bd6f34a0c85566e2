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
from sparsegpu.product.kernels.interface import Candidate, Format, Launcher, Problem
from sparsegpu.product.kernels.padding import Padding, with_pitch
from sparsegpu.product.kernels.product_types import SECTOR
from sparsegpu.runtime.arrays import View
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.dtypes import INT64, DType
from sparsegpu.runtime.jit.kernels import power_of_two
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


class RelabelledGather(Gathered):
    def __init__(self, problem: Problem, variant: Variant, row_order: Any, column_order: Any) -> None:
        original, xp, self._column_order = problem.pattern, problem.xp, column_order
        self.order = listed_in_order(original, row_order)
        listing, places = integers.wrapped(self.order.list.reshape(-1)), xp.arange(original.shape[0]) * 3
        columns = integers.inverse(self._column_order, xp)[problem.indices]
        keys = (
            integers.inverse(listing[places], xp)[problem.entry_rows].astype(INT64) * len(self._column_order) + columns
        )
        entries = xp.argsort(keys, kind="stable")
        listing[places + 1] = integers.starts(listing[places + 2], xp)[:-1]
        indices = integers.unwrapped(columns[entries])
        pattern = Pattern(original.shape, indices, original.indptr, original.lengths, original.device)
        super().__init__(problem, variant._replace(listed=True), pattern)
        self.arrays = [self.order.list, indices, self._column_order]
        if not problem.has_one_value:
            self.places, self.slots = integers.inverse(entries, xp), original.nnz

    def bind(self, context: LaunchContext, value_type: DType, dense: View, out: View) -> Launcher:
        pitch = power_of_two(dense.shape[1]) * dense.dtype.itemsize
        return Padding(
            super().bind(context, value_type, with_pitch(dense, pitch), out), pitch, self._column_order.data.ptr
        )


@dataclass(frozen=True)
class Relabelled(Candidate):
    """The columns too follow the communities, so that one sector of a narrow operand serves several entries."""

    variant: Variant

    def __str__(self) -> str:
        return "renumbered with its columns" + described(self.variant)

    def build(self, problem: Problem) -> Format | None:
        order = problem.community_order
        return None if order is None else RelabelledGather(problem, self.variant, order, order)


def candidates(problem: Problem) -> Iterator[Candidate]:
    if problem.pattern.lengths.is_irregular and problem.fits_32_bits:
        yield Renumbered(Variant(), by_length=True)
    if problem.community_order is not None:
        for choice in lane_choices(problem)[-3:]:
            yield Renumbered(Variant(choice))
        yield Renumbered(Variant(warp_scale=0.25))
        if problem.width * problem.operand_type.itemsize <= SECTOR:
            yield from (Relabelled(Variant(warp_scale=scale)) for scale in (1, 2))
