"""The gather over plain CSR, with its own settings and with nearby ones."""

from collections.abc import Iterator
from dataclasses import dataclass

from sparsegpu.product.kernels.gather.gather import Gather, ShortColumns
from sparsegpu.product.kernels.gather.reductions import Reduction
from sparsegpu.product.kernels.gather.settings import (
    PLAIN,
    GatherProblem,
    Variant,
    choose_shape,
    choose_tiers,
    writes_columns,
)
from sparsegpu.product.kernels.interface import Candidate, Format, Launcher, Problem
from sparsegpu.product.kernels.padding import vector_of, with_padding
from sparsegpu.product.kernels.product_types import widest_load
from sparsegpu.runtime.arrays import View
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.dtypes import DType
from sparsegpu.runtime.jit.kernels import WARP, power_of_two
from sparsegpu.structure.ordering.row_order import RowOrder
from sparsegpu.structure.pattern import Pattern
from sparsegpu.structure.row_lengths import RowLengths

_COLUMNS_EACH = 8  # for a thread that has a row to itself


class Gathered(Format):
    """Any format that is one run of the gather kernel."""

    likes_padding = True
    order: RowOrder | None = None
    short_columns: ShortColumns | None = None

    def __init__(self, problem: Problem, variant: Variant, pattern: Pattern | None = None) -> None:
        """`pattern` is the one that the kernel reads, if that is not the problem's."""
        super().__init__(pattern or problem.pattern)
        self._variant, self._lengths = variant._replace(one_value=problem.has_one_value), problem.pattern.lengths
        self._is_tuned = problem.is_tuned
        if problem.has_one_value:
            self.keep_one_value()

    def takes_columns(self, problem: Problem, array: View, is_result: bool) -> bool:
        lengths = (self.order or self.pattern).lengths
        return is_result and stores_in_place(problem, lengths, self._variant, array)

    def bind(self, context: LaunchContext, value_type: DType, dense: View, out: View) -> Launcher:
        def gather(dense: View) -> Gather:
            structure = self._variant, self.order, (0, 0), self.short_columns
            return Gather(context, self.pattern, value_type, dense, out, *structure)

        return with_padding(self._lengths, dense, gather, self._is_tuned)


def _gather_problem(problem: Problem, lengths: RowLengths, variant: Variant, vector: int) -> GatherProblem:
    sizes = problem.operand_type.itemsize, problem.sum_bytes
    return GatherProblem(lengths, problem.pattern.shape[1], problem.width, vector, *sizes, problem.hardware, variant)


def stores_in_place(problem: Problem, lengths: RowLengths, variant: Variant, out: View) -> bool:
    """For a column-major result. The operand is then seldom in C order, and so is taken to be a padded copy."""
    vector = widest_load(power_of_two(problem.width), problem.operand_type.itemsize, problem.sum_bytes)
    return writes_columns(_gather_problem(problem, lengths, variant, vector), (out.as_matrix() or out).layout)


def described(variant: Variant) -> str:
    words = []
    if variant.lanes_and_loads:
        words.append("{} lanes x {} loads".format(*variant.lanes_and_loads))
    if variant.listed is not None:
        words.append("rows by length" if variant.listed else "rows in order")
    if (variant.warp_scale, variant.block_scale) != (1, 1):
        words.append(f"steps x {variant.warp_scale:g} in a warp and x {variant.block_scale:g} beyond")
    return "".join(f", {word}" for word in words)


@dataclass(frozen=True)
class Plain(Candidate):
    variant: Variant = PLAIN

    def __str__(self) -> str:
        return "gather" + described(self.variant)

    def build(self, problem: Problem) -> Format:
        return Gathered(problem, self.variant)


_PLAIN = Plain()


def fitted(problem: Problem) -> Plain:
    """With no race."""
    if problem.reduce == "sum" and not problem.writes_in_place:
        return _PLAIN
    # With a thread for each row, neighbouring threads write neighbouring elements of a column.
    vector = 1 if problem.reads_in_place else problem.vector
    loads = power_of_two(min(problem.width, _COLUMNS_EACH) / vector)
    reduction = Reduction(problem.reduce, problem.winner_type)
    return Plain(Variant((1, loads) if problem.writes_in_place else None, reduction=reduction))


def lane_choices(problem: Problem) -> list[tuple[int, int]]:
    """Ways to cover one to four cache lines of a dense row, or all of a narrower one."""
    in_row = power_of_two(problem.width / vector_of(problem))
    choices = [(in_row, 1), (in_row // 2, 2)] if in_row <= 8 else [(8, 1), (16, 1), (8, 2), (16, 2), (8, 4)]
    return [(lanes, loads) for lanes, loads in choices if 1 <= lanes <= WARP and lanes * loads <= in_row]


def distinct(problem: Problem, variants: list[Variant]) -> Iterator[Variant]:
    """Those that differ in their launches, and then one that takes the rows in order, if they allow."""
    lengths, seen = problem.pattern.lengths, set()
    for variant in variants + [Variant(listed=False)] * (not lengths.needs_a_list):
        gather = _gather_problem(problem, lengths, variant, vector_of(problem))
        shape = choose_shape(gather)
        if (plan := (shape, *choose_tiers(gather, shape))) not in seen:
            seen.add(plan)
            yield variant


def candidates(problem: Problem) -> Iterator[Plain]:
    variants = [PLAIN, *(Variant(choice) for choice in lane_choices(problem)), Variant(listed=True)]
    scales = (0.25, 1), (0.5, 1), (2, 1), (4, 2), (1, 0.5), (1, 0.25)
    variants += [Variant(warp_scale=warp, block_scale=block) for warp, block in scales]
    return map(Plain, distinct(problem, variants))
