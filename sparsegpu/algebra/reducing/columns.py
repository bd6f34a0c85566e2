"""Folds each column, with no transpose. See columns.cuh."""

from sparsegpu.algebra.reducing.lines import Fold
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.jit.kernels import BLOCK, Launch, compile_ahead, grid_for, kernel_template, power_of_two
from sparsegpu.structure.pattern import Pattern

ADD_TO_COLUMNS = kernel_template(__file__, "add_to_columns")
FINISH_COLUMNS = kernel_template(__file__, "finish_columns")
_MOST_LIMB_BITS = 44  # so that the low limb and what rounding leaves of the high one fit in a double
_ENOUGH_COUNTERS, _MOST_COPIES = 1 << 16, 128  # atomics on one address run one at a time


def fold_columns(context: LaunchContext, pattern: Pattern, fold: Fold) -> None:
    (rows, columns), types = pattern.shape, (fold.kind, *fold.types, pattern.indices.dtype)
    is_scaled = fold.total is not None and fold.total.kind == "f"
    passes = [ADD_TO_COLUMNS(*types, measures) for measures in (True, False)[not is_scaled :]]
    compile_ahead(context.device, *passes, finish := FINISH_COLUMNS(*types))
    copies = min(power_of_two(_ENOUGH_COUNTERS / columns), _MOST_COPIES)
    size = 8 * columns * (1 + copies * len(passes))
    context.zero(keys := context.allocate(size), size)
    fields = {"terms": fold.terms, "totals": fold.totals, "length": fold.length, "indices": pattern.indices}
    fields |= {"keys": keys, "high": keys + 8 * columns, "low": keys + 8 * columns * (1 + copies), "copies": copies}
    fields |= {"columns": columns, "nnz": pattern.nnz, "limb_bits": min(_MOST_LIMB_BITS, 62 - rows.bit_length())}
    for instance in passes:
        Launch(instance, grid_for(pattern.nnz, 4 * BLOCK))(context, **fields)
    Launch(finish, grid_for(columns))(context, **fields)
