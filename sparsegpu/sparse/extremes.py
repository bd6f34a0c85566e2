"""The largest or smallest term of each result in place of their sum, and its gradient. See extremes.cuh.

`dense` is a matrix. `out` and `winners` are in C order and not empty, and `out` has the product's widened type.
A winner is the column of the entry whose term was taken, or -1 for an empty row.
"""

import functools
import math
import struct
from typing import Any

import numpy as np

from sparsegpu.dense.copy import ready
from sparsegpu.runtime import dtypes, kernels
from sparsegpu.runtime.compiler import Instance
from sparsegpu.runtime.dtypes import DType
from sparsegpu.runtime.queues import Queue
from sparsegpu.runtime.views import WIDEST_ACCESS, View
from sparsegpu.sparse.formats.gather_settings import LINE, power_of_two
from sparsegpu.sparse.formats.product_types import ProductTypes, product_types
from sparsegpu.sparse.pattern import entry_rows
from sparsegpu.sparse.storage import Storage

_ROWS_EACH = kernels.BLOCK // kernels.WARP  # kRowsEach
_MOST_SLABS = 65535  # the limit of a grid's second dimension


@functools.cache
def instance(types: ProductTypes, fold: str, argument: DType | bool, lanes: int, vector: int) -> Instance:
    folding = kernels.template(fold, str(types), argument)
    return Instance("sparse/extremes.cuh", kernels.template("fold_rows", str(types), folding, lanes, vector))


def _launch(queue: Queue, storage: Storage, transposed: bool, dense: View, out: View, winners: int, *fold: Any) -> None:
    pattern, values = storage.operands_for(queue, transposed)
    dense, (rows, width) = ready(queue, dense, dense.dtype), out.shape
    vector = math.gcd(width, 4, WIDEST_ACCESS // dense.dtype.itemsize)
    lanes = min(power_of_two(width / vector), 2 * LINE if vector > 1 else kernels.WARP)
    types = product_types(values.dtype, dense.dtype, out.dtype, pattern.indices.dtype, pattern.indptr.dtype)
    pointers = pattern.indices.data.ptr, pattern.indptr.data.ptr, values.pointer, dense.pointer, out.pointer, winners
    grid = -(-rows // _ROWS_EACH), min(-(-width // (lanes * vector)), _MOST_SLABS), 1
    kernel = kernels.load(instance(types, *fold, lanes, vector), queue.device)
    kernel.launch(queue, grid, struct.pack("6Q2q", *pointers, rows, width))


def extreme(
    queue: Queue | None, storage: Storage, transposed: bool, dense: View, out: View, winners: View | None, is_max: bool
) -> None:
    if queue:
        _launch(queue, storage, transposed, dense, out, winners.pointer if winners else 0, "Extreme", is_max)
        return
    pattern, values = storage.entries(transposed)
    filled = np.flatnonzero(np.diff(pattern.indptr))
    starts, rows = pattern.indptr[filled], entry_rows(pattern.indptr, pattern.device)
    dtype = dtypes.product_type(values.dtype, dense.dtype)
    out.owner[...] = 0
    with np.errstate(all="ignore"):
        values = values.astype(dtype).astype(out.dtype)
        for at, column in enumerate(dense.owner.T):
            terms = values * column.astype(dtype).astype(out.dtype)[pattern.indices]
            out.owner[filled, at] = (np.maximum if is_max else np.minimum).reduceat(terms, starts)
            if winners:
                best = np.flatnonzero((terms == out.owner[rows, at]) | (terms != terms))
                winners.owner[:, at] = -1
                winners.owner[filled, at] = pattern.indices[best[np.searchsorted(best, starts)]]


def send_back(
    queue: Queue | None, storage: Storage, transposed: bool, gradient: View, winners: View, out: View
) -> None:
    """The gradient of `extreme`'s dense operand: each result's goes to the row of its winner alone."""
    if queue:
        _launch(queue, storage, not transposed, gradient, out, winners.pointer, "Won", winners.dtype)
        return
    pattern, values = storage.entries(transposed)
    rows, out.owner[...] = entry_rows(pattern.indptr, pattern.device), 0
    with np.errstate(all="ignore"):
        for at in range(out.shape[1]):
            won = np.flatnonzero(winners.owner[rows, at] == pattern.indices)
            terms = values[won].astype(np.float64) * gradient.owner[rows[won], at].astype(np.float64)
            out.owner[:, at] = np.bincount(pattern.indices[won], terms, out.shape[0])
