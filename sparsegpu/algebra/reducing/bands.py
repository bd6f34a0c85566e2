"""Sums each column of a matrix with long rows. See bands.cuh."""

from sparsegpu.algebra.reducing.lines import Fold
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.jit.kernels import WARP, Launch, compile_ahead, grid_for, kernel_template, power_of_two
from sparsegpu.structure.pattern import Pattern

ADD_BANDS, JOIN_BANDS = kernel_template(__file__, "add_bands"), kernel_template(__file__, "join_bands")
_THREADS, _ROW_COST = 1024, 64  # kBandThreads and kRowCost
_SUM_BYTES, _STATIC_BYTES = 16, 512  # of shared memory: for each column, and besides
_MOST_SLABS = 8  # each reads every entry
LEAST_LENGTH = 32  # of the mean row, for each slab; with less, atomics are quicker than a barrier for each row
_MOST_COST = 1 << 30  # a band counts its entries in 32 bits


def _slabs(pattern: Pattern) -> int:
    return -(-pattern.shape[1] // ((pattern.device.hardware.shared_bytes - _STATIC_BYTES) // _SUM_BYTES))


def suits(pattern: Pattern) -> bool:
    return _slabs(pattern) <= min(_MOST_SLABS, pattern.lengths.mean / LEAST_LENGTH)


def sum_bands(context: LaunchContext, pattern: Pattern, fold: Fold) -> None:
    (rows, columns), slabs = pattern.shape, _slabs(pattern)
    cost, slab = pattern.nnz + _ROW_COST * rows, -(-columns // slabs)
    bands = min(context.device.hardware.multiprocessors // slabs, cost // max(columns, 4 * _THREADS))
    bands = max(bands, -(-cost // _MOST_COST))
    team, types = min(WARP, power_of_two(bands / 8)), (fold.kind, *fold.types, *pattern.index_types)
    compile_ahead(context.device, ADD_BANDS(*types), JOIN_BANDS(*types))
    fields = {"terms": fold.terms, "totals": fold.totals, "indices": pattern.indices, "indptr": pattern.indptr}
    fields |= {"partials": context.allocate(bands * columns * _SUM_BYTES), "rows": rows, "columns": columns}
    fields |= {"bands": bands, "cost": -(-cost // bands), "slab": slab, "team": team}
    Launch(ADD_BANDS(*types), (slabs, bands, 1), _THREADS, slab * _SUM_BYTES)(context, **fields)
    Launch(JOIN_BANDS(*types), grid_for(columns * team))(context, **fields)
