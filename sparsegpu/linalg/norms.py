"""The norms of a matrix, and of its rows or columns."""

import math
import numbers
from typing import Any

import numpy as np

from sparsegpu.algebra.reducing.lines import Lines, Order, Summand
from sparsegpu.algebra.reducing.reducing import extremes, sums
from sparsegpu.dense.elementwise.copy import converted
from sparsegpu.dense.tiles import Binary
from sparsegpu.matrix.csr import CSRArray
from sparsegpu.matrix.methods.operands import UnsupportedError, delivered
from sparsegpu.matrix.methods.statistics import checked_axis, lines_of
from sparsegpu.runtime import dtypes


def _magnitudes(x: CSRArray) -> Any:
    """Those of integers are floats, since the least one's would wrap."""
    return abs(x.astype(dtypes.inexact(x.dtype), copy=False))


def _root_of_sum(x: CSRArray, power: float, axis: int | None) -> Any:
    """Of the magnitudes' powers, in double precision."""
    powers = x if power == 2 else abs(x.astype(dtypes.precise(x.dtype), copy=False)).power(power)
    with powers._storage.working() as context, np.errstate(all="ignore"):
        summand = Summand.DEVIATION if power == 2 else Summand.VALUE
        roots = sums(context, lines_of(powers._oriented, axis), summand, dtypes.FLOAT64) ** (1 / power)
        return delivered(converted(context, roots, dtypes.real(dtypes.inexact(x.dtype))))


def vector_norms(x: CSRArray, order: Any, axis: int) -> Any:
    if order is not None and not isinstance(order, numbers.Real):
        raise ValueError(f"ord must be a number for the norms along an axis, not {order!r}")
    if order in (math.inf, -math.inf):
        return (_magnitudes(x).max(axis) if order == math.inf else _magnitudes(x).min(axis)).toarray()
    if order in (0, 1):
        return _magnitudes(x).sum(axis) if order else x.count_nonzero(axis)
    return _root_of_sum(x, 2 if order is None else float(order), axis)


def matrix_norm(x: CSRArray, order: Any, row_axis: Any) -> Any:
    """For any order but 2."""
    if order in (None, "fro", "f"):
        return _root_of_sum(x, 2, None)
    if order not in (1, -1, math.inf, -math.inf):
        error = UnsupportedError if order == -2 else ValueError
        raise error(f"ord must be 'fro', 1, -1, 2, inf or -inf for the norm of a sparse matrix, not {order!r}")
    totals = _magnitudes(x).sum(checked_axis(row_axis if abs(order) == 1 else row_axis % 2 - 1))
    if not len(totals):
        raise ValueError(f"a matrix of the shape {x.shape} has no sums to compare for the norm {order}")
    extreme = Order(Binary.MAX if order > 0 else Binary.MIN, is_explicit=True)
    with x._storage.working() as context:
        return delivered(extremes(context, Lines(totals, None, 0), extreme))
