"""Sums, extremes and the places of extremes, on either device."""

from typing import Any, cast

import numpy as np
import scipy

from sparsegpu.algebra.reducing import bands
from sparsegpu.algebra.reducing.columns import fold_columns
from sparsegpu.algebra.reducing.lines import Fold, Lines, Order, Summand
from sparsegpu.algebra.reducing.rows import fold_rows
from sparsegpu.dense.tiles import Binary
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.context import LaunchContext, with_cpu_twin
from sparsegpu.runtime.driver import cupy
from sparsegpu.runtime.dtypes import FLOAT64, INT64, UINT64, DType
from sparsegpu.runtime.jit.kernels import template
from sparsegpu.structure.pattern import Pattern, entry_rows


def _run(context: LaunchContext, lines: Lines, fold: Fold) -> None:
    if 0 in lines.shape:
        return
    if not (lines.pattern and lines.are_columns):
        fold_rows(context, lines, fold)
    elif fold.total is not None and bands.suits(lines.pattern, fold):
        bands.sum_bands(context, lines.pattern, fold)
    else:
        fold_columns(context, lines.pattern, fold)


def _line_of_each_entry(lines: Lines) -> Any:
    if not (pattern := lines.pattern):
        return np.zeros(len(lines.values), int)
    return pattern.indices if lines.are_columns else entry_rows(pattern.indptr, pattern.device)


def _by_line(lines: Lines, terms: Any) -> Any:
    """NumPy adds each run of terms pairwise, so the error does not grow with its length."""
    pattern = cast(Pattern, lines.pattern)
    runs = scipy.sparse.csr_array((terms, pattern.indices, pattern.indptr), pattern.shape)
    runs, totals = runs.tocsc() if lines.are_columns else runs, np.zeros(lines.shape, terms.dtype)
    filled = np.flatnonzero(np.diff(runs.indptr))
    totals[filled] = np.add.reduceat(runs.data, runs.indptr[filled])
    return totals


def _sums_on_cpu(
    _: LaunchContext, lines: Lines, summand: Summand, dtype: DType, divisor: float = 1, centres: Any = None
) -> Any:
    terms = lines.values
    with np.errstate(all="ignore"):
        if summand is Summand.DEVIATION:
            own_centres = 0 if centres is None else centres.flat[_line_of_each_entry(lines)]
            terms = abs(terms.astype(dtypes.precise(terms.dtype)) - own_centres) ** 2
        elif summand is not Summand.VALUE:
            terms = (terms != 0) | (summand is Summand.ONE)
        terms = terms.astype(UINT64 if dtypes.is_exact(dtype) else dtypes.precise(dtype))
        totals = _by_line(lines, terms) if lines.pattern else terms.sum()
        return np.array(totals if divisor == 1 else totals / np.float64(divisor)).astype(dtype)


@with_cpu_twin(_sums_on_cpu)
def sums(
    context: LaunchContext, lines: Lines, summand: Summand, dtype: DType, divisor: float = 1, centres: Any = None
) -> Any:
    """Added in 64 bits or more. `dtype` is exact only if the terms are, and complex just if they are.

    `centres` are float64, or complex128 for complex values.
    """
    values, out, total = lines.values, cupy.ndarray(lines.shape, dtype), UINT64 if dtypes.is_exact(dtype) else FLOAT64
    parts = 1 + (dtype.kind == "c")  # the real and imaginary ones are added apart
    types = dtypes.real(values.dtype) if parts == 2 else values.dtype, dtypes.real(dtype)
    kind = template("Sum", int(summand), total)
    for part in range(parts):
        terms = {"values": values.data.ptr + part * types[0].itemsize, "centres": centres, "step": parts}
        totals = {"out": out.data.ptr + part * types[1].itemsize, "step": parts, "divisor": divisor}
        _run(context, lines, Fold(kind, types, terms, totals, total=total))
    return out


def _extremes_on_cpu(_: LaunchContext, lines: Lines, order: Order) -> Any:
    is_max, owners = order.operator is Binary.MAX, _line_of_each_entry(lines)
    better = (np.fmax if is_max else np.fmin) if order.skips_nan else np.maximum if is_max else np.minimum
    values = lines.values.astype(dtypes.widened(lines.values.dtype))
    best = np.zeros(lines.shape or 1, values.dtype)
    best[owners] = values
    with np.errstate(all="ignore"):
        better.at(best, owners, values)
        if not order.is_explicit:
            better(best, best.dtype.type(0), out=best, where=np.bincount(owners, minlength=len(best)) < lines.length)
    return best.astype(lines.values.dtype).reshape(lines.shape)


def _find(context: LaunchContext, lines: Lines, order: Order, locates: bool) -> Any:
    values, out = lines.values, cupy.ndarray(lines.shape, INT64 if locates else lines.values.dtype)
    kind = template("Extreme", order, values.dtype, *[locates][lines.are_columns :])
    terms, totals = {"values": values, "centres": None, "step": 1}, {"out": out, "step": 1, "divisor": 1}
    length = 0 if order.is_explicit else min(lines.length, len(values) + 1)
    _run(context, lines, Fold(kind, (values.dtype, out.dtype), terms, totals, length))
    return out


@with_cpu_twin(_extremes_on_cpu)
def extremes(context: LaunchContext, lines: Lines, order: Order) -> Any:
    """A line with no entries gives 0. Complex values must not lie along columns."""
    return _find(context, lines, order, False)


def _places_on_cpu(context: LaunchContext, lines: Lines, order: Order) -> Any:
    owners, values, pattern = _line_of_each_entry(lines), lines.values, lines.pattern
    best = _extremes_on_cpu(context, lines, order).ravel()
    columns = pattern.indices if pattern else np.arange(len(values))
    found, wins = np.full(len(best), none := np.iinfo(INT64).max), (values == best[owners]) | (values != values)
    np.minimum.at(found, owners[wins], columns[wins])
    if pattern and not order.is_explicit:
        before_a_zero = columns == np.arange(len(values)) - pattern.indptr[owners]
        np.minimum(found, np.bincount(owners[before_a_zero], minlength=len(best)), out=found, where=best == 0)
    return np.where(found == none, 0, found).reshape(lines.shape)


@with_cpu_twin(_places_on_cpu)
def places(context: LaunchContext, lines: Lines, order: Order) -> Any:
    """The column of each row's first extreme, or 0 if it has none. With no pattern, the place among the values."""
    return _find(context, lines, order if lines.pattern else order._replace(is_explicit=True), True)
