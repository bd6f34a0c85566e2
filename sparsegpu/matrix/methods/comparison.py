"""The six comparisons, element by element: with a scalar, a dense array or another matrix."""

import math
from typing import Any

import numpy as np

from sparsegpu.algebra.filtering import compressed, merged
from sparsegpu.dense import engine
from sparsegpu.dense.tiles import Comparison
from sparsegpu.matrix.methods import operands
from sparsegpu.matrix.methods.functions import against_number
from sparsegpu.matrix.methods.operands import Sparse
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import View
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.dtypes import BOOL, FLOAT64, INT64, DType, Scalar
from sparsegpu.structure.entries import filled
from sparsegpu.structure.storage import Storage


def compared(matrix: Sparse, comparison: Comparison, other: Any) -> Any:
    """Storage of the true elements; or for a dense operand, a dense array of its kind."""
    if isinstance(other, Sparse):
        if other.shape != matrix.shape and comparison in (Comparison.EQUAL, Comparison.NOT_EQUAL):
            return comparison is Comparison.NOT_EQUAL  # as in SciPy
        return _with_matrix(matrix, comparison, other)
    if (number := operands.number_in(other)) is not None:
        return _with_number(matrix, comparison, number)

    def join(context: LaunchContext, own: View, dense: View, target: View) -> None:
        engine.compare(context, own, comparison, dense, target)

    return operands.with_dense(matrix, other, join, lambda *_: BOOL)


def _with_matrix(left: Sparse, comparison: Comparison, right: Sparse) -> Storage:
    operands.check_shapes(left, right)
    fills = _fills(comparison, 0, "another")
    with left.storage.working(right.storage) as context:
        entries = merged(context, left.entries(), comparison, right.entries(), inverts=fills)
        return Storage(*(compressed(context, filled(entries, background=True)) if fills else entries))


def _with_number(matrix: Sparse, comparison: Comparison, number: Any) -> Storage:
    value, dtype = _common(number, matrix.dtype)
    return against_number(matrix, comparison, value, dtype, _fills(comparison, value, repr(value)))


def _common(scalar: Any, dtype: DType) -> tuple[Scalar, DType]:
    """The number, and the type in which NumPy would compare it with values of `dtype`."""
    if dtypes.is_exact(dtype) and isinstance(scalar, int | np.integer | np.bool_):
        limits = np.iinfo(dtype if dtype == np.uint64 else INT64)
        if limits.min <= int(scalar) <= limits.max:
            return int(scalar), np.dtype(limits.dtype)
        return math.inf if scalar > 0 else -math.inf, FLOAT64
    if isinstance(scalar, np.generic):
        dtype = dtypes.promoted(dtype, scalar.dtype)
    elif dtypes.is_exact(dtype) or isinstance(scalar, complex):  # a Python number otherwise takes the values' type
        dtype = np.result_type(dtypes.widened(dtype), scalar)
    with np.errstate(over="ignore"):
        return np.array(scalar if dtype.kind == "c" else float(scalar)).astype(dtype).item(), dtype


def _fills(comparison: Comparison, value: Scalar, shown: str) -> bool:
    """Whether it holds where the matrix has no entry."""
    with np.errstate(invalid="ignore"):
        holds = bool(getattr(np, name := comparison.name.lower())(0.0, value))
    if holds:
        advice = "is true for every zero, and fills the result; the opposite comparison would be sparse"
        operands.warn_of_filling(f"Comparing a sparse matrix with {shown} by {name} {advice}")
    return holds
