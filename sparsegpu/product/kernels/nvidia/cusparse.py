"""cuSPARSE: when it is asked for by name, and in the race, where it runs the one algorithm that repeats its bits."""

from collections.abc import Iterator
from dataclasses import dataclass

from sparsegpu.product.kernels.interface import Direct, Format, Operands, Problem
from sparsegpu.product.kernels.nvidia import spmm
from sparsegpu.product.kernels.nvidia.repair import Repairing
from sparsegpu.product.kernels.product_types import libraries_take
from sparsegpu.runtime.arrays import view_of
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.structure.pattern import Pattern

_LONGEST_ROW = 1 << 13  # NVIDIA does not say that a longer one is added in stages
_SHORT_ROW, _WIDE_BYTES = 32, 512  # ALG3 is the faster, except where short rows meet a wide operand


@dataclass(frozen=True)
class Cusparse(Direct, Repairing):
    is_tuned: bool

    def __str__(self) -> str:
        return "cuSPARSE"

    def build(self, problem: Problem) -> Format:
        """A pattern of its own, so that in a race the descriptors and their workspace die with the format."""
        own = problem.pattern
        return Format(Pattern(own.shape, own.indices, own.indptr, own.lengths, own.device), self)

    def run(self, context: LaunchContext, operands: Operands) -> None:
        pattern, dense = operands.pattern, operands.dense
        is_wide = dense.size // dense.shape[0] * dense.dtype.itemsize >= _WIDE_BYTES
        alg3 = self.is_tuned or pattern.lengths.mean >= _SHORT_ROW or not is_wide
        arrays = view_of(pattern.indices), view_of(pattern.indptr)
        structure = spmm.Structure(pattern.shape, *arrays, prefers_alg3=alg3, is_tuned=self.is_tuned, pattern=pattern)
        # A graph may be replayed on any stream, so it needs a workspace of its own.
        kept = None if context.is_capturing() else pattern.descriptors
        spmm.multiply(context, structure, operands.values, dense, operands.out, operands.alpha, operands.beta, kept)


class CusparseByName(Cusparse):
    takes_any_layout = True


def may_win(problem: Problem) -> bool:
    is_wide = problem.width * problem.operand_type.itemsize >= 64  # it is never near our kernels on narrower operands
    has_type = libraries_take(problem.result_type, problem.hardware)
    return is_wide and has_type and problem.pattern.lengths.longest <= _LONGEST_ROW


def candidates(problem: Problem) -> Iterator[Cusparse]:
    if may_win(problem) and spmm.can_repeat_its_bits(problem.pattern.device):
        yield Cusparse(is_tuned=True)
