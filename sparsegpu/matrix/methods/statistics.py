"""Sums, means, variances, counts and extremes, in which zeros count."""

import math
import numbers
import operator
from typing import Any

import numpy as np
from numpy.exceptions import AxisError

from sparsegpu.algebra.reducing.lines import Lines, Order, Summand
from sparsegpu.algebra.reducing.reducing import extremes, places, sums
from sparsegpu.dense.elementwise.copy import converted
from sparsegpu.matrix.methods.operands import Sparse, delivered, with_toarray
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import view_of
from sparsegpu.runtime.context import LaunchContext, context_for
from sparsegpu.runtime.dtypes import FLOAT64, INT64, UINT64, DType


def checked_axis(axis: Any) -> int | None:
    """0, 1, or None for both."""
    if axis is None:
        return None
    axes = axis if isinstance(axis, tuple) else (axis,)
    if not all(hasattr(it, "__index__") for it in axes):
        raise TypeError(f"axis must be None or an integer, or a tuple of them, not {axis!r}")
    if not all(-2 <= operator.index(it) < 2 for it in axes):
        raise AxisError(f"axis must be None, or from -2 to 1, not {axis}")
    if not axes or len({operator.index(it) % 2 for it in axes}) < len(axes):
        raise ValueError(f"axis must name at least one axis, and none twice, not {axis}")
    return operator.index(axes[0]) % 2 if len(axes) == 1 else None


def lines_of(matrix: Sparse, axis: int | None, as_rows: bool = False) -> Lines:
    """They lie in what is stored; or `as_rows`, in its transpose if need be."""
    if axis is None:
        return Lines(matrix.storage.entries(False)[1], None, math.prod(matrix.shape))
    are_columns = (axis == 0) != matrix.transposed
    pattern, values = matrix.storage.entries(are_columns and as_rows)
    return Lines(values, pattern, matrix.shape[axis], are_columns and not as_rows)


def total_type(dtype: DType) -> DType:
    return UINT64 if dtype.kind == "u" else INT64 if dtypes.is_exact(dtype) else dtype


def _chosen_type(matrix: Sparse, given: Any, default: DType) -> DType:
    dtype = default if given is None else dtypes.supported(given, "dtype")
    dtypes.check_cast(matrix.dtype, dtype)
    return dtype


def _sums(context: LaunchContext, lines: Lines, dtype: DType, divisor: float = 1) -> Any:
    own = dtype if lines.values.dtype.kind == "c" else dtypes.real(dtype)
    return converted(context, sums(context, lines, Summand.VALUE, own, divisor), dtype)


def total(matrix: Sparse, axis: Any, given_type: Any, out: Any) -> Any:
    """As in NumPy, the values of an exact sum are cast before they are added."""
    axis, dtype = checked_axis(axis), _chosen_type(matrix, given_type, total_type(matrix.dtype))
    with matrix.storage.working() as context:
        lines = lines_of(matrix, axis)
        if dtype.kind == "b" or (dtypes.is_exact(dtype) and not dtypes.is_exact(matrix.dtype)):
            lines = lines._replace(values=converted(context, lines.values, dtype))
        found = _sums(context, lines, dtype)
    return delivered(found, out)


def mean(matrix: Sparse, axis: Any, given_type: Any, out: Any) -> Any:
    axis, dtype = checked_axis(axis), _chosen_type(matrix, given_type, dtypes.inexact(matrix.dtype))
    with matrix.storage.working() as context:
        lines = lines_of(matrix, axis)
        found = converted(context, _sums(context, lines, dtypes.inexact(dtype), lines.length), dtype)
    return delivered(found, out)


def variance(matrix: Sparse, axis: Any, ddof: Any, given_type: Any, out: Any) -> Any:
    """In two passes, since the mean of the squares less the square of the mean can lose every digit."""
    if not isinstance(ddof, numbers.Real):
        raise TypeError(f"ddof must be a real number, not {ddof!r}")
    axis, xp = checked_axis(axis), matrix.storage.device.xp
    dtype = dtypes.real(_chosen_type(matrix, given_type, dtypes.inexact(matrix.dtype)))
    with matrix.storage.working() as context, np.errstate(all="ignore"):
        lines = lines_of(matrix, axis)
        means = _sums(context, lines, dtypes.precise(matrix.dtype), lines.length)
        zeros = float(lines.length) - sums(context, lines, Summand.ONE, INT64)
        squares = sums(context, lines, Summand.DEVIATION, FLOAT64, centres=means)
        squares = squares + xp.where(zeros > 0, zeros * abs(means) ** 2, 0)
        found = converted(context, squares / np.float64(max(lines.length - float(ddof), 0)), dtype)
    return delivered(found, out)


def count(matrix: Sparse, axis: Any, summand: Summand) -> Any:
    """Of the entries, or of those that are not zero."""
    if (axis := checked_axis(axis)) is None and summand is Summand.ONE:
        return matrix.storage.nnz
    with matrix.storage.working() as context:
        counts = sums(context, lines_of(matrix, axis), summand, INT64)
        return int(counts) if axis is None else counts


def _axis_with_elements(matrix: Sparse, axis: Any, out: Any) -> int | None:
    if out is not None:
        raise ValueError("out is not taken by a sparse matrix's extremes; assign the result to it")
    own = checked_axis(axis)
    if 0 in (matrix.shape if own is None else [matrix.shape[own]]):
        raise ValueError(f"a matrix of the shape {matrix.shape} has no elements to compare along the axis {axis}")
    return own


def extreme(matrix: Sparse, axis: Any, out: Any, order: Order) -> Any:
    axis = _axis_with_elements(matrix, axis, out)
    with matrix.storage.working() as context:
        found = extremes(context, lines_of(matrix, axis, as_rows=matrix.dtype.kind == "c"), order)
    return delivered(found) if axis is None else with_toarray(found)


def place_of_extreme(matrix: Sparse, axis: Any, out: Any, order: Order) -> Any:
    """The first. Over the whole matrix it is counted in C order, or if explicit among the stored values."""
    axis = _axis_with_elements(matrix, axis, out)
    if axis is None and order.is_explicit and not matrix.storage.nnz:
        raise ValueError("explicit is true, but the matrix has no stored entries to compare")
    with matrix.storage.working() as context:
        rows = lines_of(matrix, 1 if axis is None else axis, as_rows=True)
        if axis is None and order.is_explicit:
            return int(places(context, Lines(rows.values, None, 0), order))
        columns = places(context, rows, order)
        if axis is not None:
            return columns
        row = int(places(context, Lines(extremes(context, rows, order), None, 0), order))
        return row * matrix.shape[1] + int(columns[row])


def vector_total(vector: Any) -> Any:
    """Of a dense one of our own making."""
    with context_for(view_of(vector).device) as context:
        found = _sums(context, Lines(vector, None, len(vector)), total_type(vector.dtype))
        context.synchronize()
    return delivered(found)
