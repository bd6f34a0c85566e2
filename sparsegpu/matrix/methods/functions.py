"""Functions of one matrix, element by element."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from sparsegpu.algebra.filtering import compressed, without_zeros
from sparsegpu.algebra.mapping import applied, joined
from sparsegpu.dense.elementwise.copy import start_copy
from sparsegpu.dense.tiles import Arithmetic, Binary, Function, Operator, Unary
from sparsegpu.matrix.methods.operands import Sparse, UnsupportedError
from sparsegpu.matrix.sources import integer
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import view_of
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.dtypes import FLOAT32, FLOAT64, DType, Scalar
from sparsegpu.structure.entries import filled
from sparsegpu.structure.storage import Storage

_FUNCTIONS: dict[str, Unary | Function] = {it.name.lower(): it for it in (*Unary, *Function)}
_FACTORS = {"deg2rad": math.pi / 180, "rad2deg": 180 / math.pi}


def mapped(matrix: Sparse, make: Callable[[LaunchContext, Any], Any]) -> Storage:
    """`make` gives a new array from the values."""
    with matrix.storage.working() as context:
        pattern, values = matrix.entries()
        return Storage(pattern, make(context, values))


def against_number(matrix: Sparse, operator: Operator, number: Scalar, dtype: DType, background: Scalar) -> Storage:
    """Without zeros. `background` is what the operator gives where the matrix has no entry."""
    with matrix.storage.working() as context:
        pattern, values = matrix.entries()
        entries = pattern, joined(context, values, operator, number, dtype)
        if background:
            return Storage(*compressed(context, filled(entries, background=background)))
        return Storage(*without_zeros(context, entries))


def cast(matrix: Sparse, dtype: DType) -> Storage:
    return mapped(matrix, lambda context, values: start_copy(context, view_of(values), dtype))


def _result_type(name: str, dtype: DType) -> DType:
    """NumPy's, but that small integers give float32 for its float16, which SciPy does not have."""
    try:
        found: DType = getattr(np, name).resolve_dtypes((dtypes.widened(dtype), None))[1]
    except TypeError:
        raise TypeError(f"{name} is not defined for a matrix of {dtype}; call astype first") from None
    return dtype if dtypes.is_16_bit_float(dtype) else dtypes.widened(found)


def function_of(matrix: Sparse, name: str) -> Storage:
    """By NumPy's name for it."""
    dtype = _result_type(name, matrix.dtype)
    if name in _FACTORS:
        return mapped(matrix, lambda context, values: joined(context, values, Binary.MUL, _FACTORS[name], dtype))
    if dtypes.is_exact(dtype) and name != "sign":  # it is rounding
        return cast(matrix, dtype)
    return mapped(matrix, lambda context, values: applied(context, _FUNCTIONS[name.replace("arc", "a")], values, dtype))


def negated(matrix: Sparse) -> Storage:
    if matrix.dtype.kind == "b":
        raise UnsupportedError("a matrix of bool can't be negated; call astype first")
    return mapped(matrix, lambda context, values: applied(context, Unary.NEG, values, matrix.dtype))


def conjugated(matrix: Sparse) -> Storage:
    return mapped(matrix, lambda context, values: applied(context, Unary.CONJ, values, matrix.dtype))


def absolute(context: LaunchContext, values: Any) -> Any:
    if values.dtype.kind == "c":
        return joined(context, values.real, Arithmetic.HYPOT, values.imag, dtypes.real(values.dtype))
    return applied(context, Unary.ABS, values, values.dtype)


def part(matrix: Sparse, name: str) -> Storage:
    """The "real" or the "imag" one."""
    if matrix.dtype.kind == "c":
        dtype = dtypes.real(matrix.dtype)
        return mapped(matrix, lambda context, values: start_copy(context, view_of(getattr(values, name)), dtype))
    if name == "real":
        return cast(matrix, matrix.dtype)
    return mapped(matrix, lambda context, values: context.device.xp.zeros(len(values), values.dtype))


def rounded(matrix: Sparse, decimals: Any) -> Storage:
    """By NumPy's steps, and so to the same numbers."""
    decimals, dtype = integer(decimals, "decimals"), FLOAT32 if matrix.dtype.kind == "b" else matrix.dtype
    if dtypes.is_exact(matrix.dtype) and decimals >= 0:
        return cast(matrix, dtype)
    if not decimals:
        return function_of(matrix, "rint")
    real = FLOAT64 if dtypes.is_exact(dtype) else dtypes.widened(dtypes.real(dtype))
    there, back = (Binary.MUL, Arithmetic.DIVIDE)[:: 1 if decimals > 0 else -1]
    factor = float(f"1e{abs(decimals)}")

    def make(context: LaunchContext, values: Any) -> Any:
        parts = values.view(real) if dtype.kind == "c" else values
        whole = applied(context, Function.RINT, joined(context, parts, there, factor, real), real)
        if dtype.kind == "c":
            return joined(context, whole, back, factor, real).view(dtype)
        return joined(context, whole, back, factor, real, dtype)

    return mapped(matrix, make)
