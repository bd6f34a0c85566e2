"""Sums each column of a matrix with long rows. See bands.cuh."""

from sparsegpu.algebra.reducing.lines import Fold
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.jit.kernels import WARP, Launch, compile_ahead, grid_for, kernel_template, power_of_two
from sparsegpu.structure.pattern import Pattern

ADD_BANDS, JOIN_BANDS = kernel_template(__file__, "add_bands"), kernel_template(__file__, "join_bands")
_THREADS, _ROW_COST = 1024, 64  # kBandThreads and kRowCost
_PLAIN_BYTES, _SUM_BYTES, _STATIC_BYTES = 8, 16, 512  # of shared memory: for a column's `BandSum`, and besides
_MOST_SLABS = 8  # each reads every entry
LEAST_LENGTH = 32  # of the mean row, for each slab; with less, atomics are quicker than a barrier for each row
_MOST_COST = 1 << 30  # a band counts its entries in 32 bits


def _sum_bytes(fold: Fold) -> int:
    """Integers are added exactly, and what a band loses in float64 is far below the rounding of a narrower type."""
    is_plain = fold.total != dtypes.FLOAT64 or dtypes.real(fold.types[0]).itemsize < 8
    return _PLAIN_BYTES if is_plain else _SUM_BYTES


def _slabs(pattern: Pattern, sum_bytes: int) -> int:
    return -(-pattern.shape[1] // ((pattern.device.hardware.shared_bytes - _STATIC_BYTES) // sum_bytes))


def suits(pattern: Pattern, fold: Fold) -> bool:
    return _slabs(pattern, _sum_bytes(fold)) <= min(_MOST_SLABS, pattern.lengths.mean / LEAST_LENGTH)


def sum_bands(context: LaunchContext, pattern: Pattern, fold: Fold) -> None:
    (rows, columns), slabs = pattern.shape, _slabs(pattern, sum_bytes := _sum_bytes(fold))
    cost, slab = pattern.nnz + _ROW_COST * rows, -(-columns // slabs)
    bands = min(context.device.hardware.multiprocessors // slabs, cost // max(columns, 4 * _THREADS))
    bands = max(bands, -(-cost // _MOST_COST))
    team, types = min(WARP, power_of_two(bands / 8)), (fold.kind, *fold.types, *pattern.index_types)
    add, join = ADD_BANDS(*types, sum_bytes == _PLAIN_BYTES), JOIN_BANDS(*types, sum_bytes == _PLAIN_BYTES)
    compile_ahead(context.device, add, join)
    fields = {"terms": fold.terms, "totals": fold.totals, "indices": pattern.indices, "indptr": pattern.indptr}
    fields |= {"partials": context.allocate(bands * columns * sum_bytes), "rows": rows, "columns": columns}
    fields |= {"bands": bands, "cost": -(-cost // bands), "slab": slab, "team": team}
    Launch(add, (slabs, bands, 1), _THREADS, slab * sum_bytes)(context, **fields)
    Launch(join, grid_for(columns * team))(context, **fields)
