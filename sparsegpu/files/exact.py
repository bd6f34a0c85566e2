"""Carries values through a format that lacks their type, with every bit."""

from typing import Any

import numpy as np

from sparsegpu.runtime import dtypes
from sparsegpu.runtime.dtypes import DType

_FRACTION_BITS = {"bfloat16": 7, "float16": 10, "float32": 23, "float64": 52}


def recast(values: Any, dtype: DType) -> Any:
    """A contiguous vector in another type of its kind. A NaN keeps its sign and payload, which a cast may drop."""
    if values.dtype == dtype or dtypes.is_exact(dtype):
        return values.astype(dtype, copy=False)
    if dtype.kind == "c":
        return recast(values.view(dtypes.real(values.dtype)), dtypes.real(dtype)).view(dtype)
    with np.errstate(all="ignore"):
        result, is_nan = values.astype(dtype), np.isnan(values)
    old, new = _FRACTION_BITS[values.dtype.name], _FRACTION_BITS[dtype.name]
    bits, sign = bits_of(values)[is_nan].astype(np.uint64), 8 * dtype.itemsize - 1
    payloads = bits << (64 - old) >> (64 - new)
    bits_of(result)[is_nan] = bits >> (8 * values.itemsize - 1) << sign | (1 << sign) - (1 << new) | payloads
    return result


def bits_of(values: Any) -> Any:
    """Those of each real number."""
    return values.view(f"u{dtypes.real(values.dtype).itemsize}")


def restored(values: Any, saved_as: str) -> Any:
    """In the type that `save` noted, unless the file has since been given values which that can't hold."""
    dtype = dtypes.supported(saved_as, "the matrix that was saved")
    if dtype == values.dtype or any(test(dtype) != test(values.dtype) for test in (dtypes.is_exact, _is_complex)):
        return values
    narrow = recast(values, dtype)
    return narrow if np.array_equal(bits_of(recast(narrow, values.dtype)), bits_of(values)) else values


def _is_complex(dtype: DType) -> bool:
    return dtype.kind == "c"
