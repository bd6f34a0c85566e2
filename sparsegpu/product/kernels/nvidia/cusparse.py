"""cuSPARSE, when it is asked for by name."""

from dataclasses import dataclass

from sparsegpu.product.kernels.interface import Direct, Operands
from sparsegpu.product.kernels.nvidia import spmm
from sparsegpu.runtime.arrays import view_of
from sparsegpu.runtime.context import LaunchContext

_SHORT_ROW, _WIDE_BYTES = 32, 512  # ALG3 is the faster, except where short rows meet a wide operand


@dataclass(frozen=True)
class Cusparse(Direct):
    takes_any_layout = True

    def __str__(self) -> str:
        return "cuSPARSE"

    def run(self, context: LaunchContext, operands: Operands) -> None:
        pattern, dense = operands.pattern, operands.dense
        is_wide = dense.size // dense.shape[0] * dense.dtype.itemsize >= _WIDE_BYTES
        alg3 = pattern.lengths.mean >= _SHORT_ROW or not is_wide
        arrays = view_of(pattern.indices), view_of(pattern.indptr)
        structure = spmm.Structure(pattern.shape, *arrays, prefers_alg3=alg3, pattern=pattern)
        # A graph may be replayed on any stream, so it needs a workspace of its own.
        kept = None if context.is_capturing() else pattern.descriptors
        spmm.multiply(context, structure, operands.values, dense, operands.out, operands.alpha, operands.beta, kept)
