"""Folds each row, or all entries. See rows.cuh."""

import math

from sparsegpu.algebra.reducing.lines import Fold, Lines
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.dtypes import INT32
from sparsegpu.runtime.jit.kernels import BLOCK, WARP, Launch, compile_ahead, grid_for, kernel_template, power_of_two

FOLD_CHUNKS, FOLD_ROWS = kernel_template(__file__, "fold_chunks"), kernel_template(__file__, "fold_rows")
_FOLD_BYTES = 32  # the largest: an extreme of complex128
_ENTRIES_EACH = 8  # for a lane in a row of the mean length; with fewer, the closing shuffles take most of the time
_LEAST_CHUNK = 128  # entries for each lane of a team


def fold_rows(context: LaunchContext, lines: Lines, fold: Fold) -> None:
    pattern, nnz = lines.pattern, len(lines.values)
    rows, longest = (pattern.shape[0], pattern.lengths.longest) if pattern else (1, nnz)
    team = min(WARP, power_of_two(nnz / rows / _ENTRIES_EACH))
    # A team folds up to two chunks' worth of entries, and all the chunks of its row.
    chunk = power_of_two(max(_LEAST_CHUNK * team, math.sqrt(longest)))
    types = fold.kind, *fold.types, *(pattern.index_types if pattern else (INT32, INT32))
    fields = {"terms": fold.terms, "totals": fold.totals, "length": fold.length, "rows": rows, "nnz": nnz}
    fields |= {"indices": pattern and pattern.indices, "indptr": pattern and pattern.indptr}
    fields |= {"team": team, "chunk_bits": chunk.bit_length() - 1, "chunks": None}
    if longest > 2 * chunk:
        compile_ahead(context.device, FOLD_ROWS(*types))
        fields["chunks"] = context.allocate(nnz // chunk * _FOLD_BYTES)
        Launch(FOLD_CHUNKS(*types), grid_for(nnz // chunk, BLOCK // WARP))(context, **fields)
    Launch(FOLD_ROWS(*types), grid_for(rows, BLOCK // team))(context, **fields)
