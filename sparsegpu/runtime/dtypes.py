"""The element types, how they combine, and which scalars they can hold."""

import contextlib
import functools
import math
import numbers
from typing import Any

import numpy as np

from sparsegpu.runtime.driver import Deferred

DType = np.dtype[Any]
Scalar = int | float | complex

_ml_dtypes = Deferred("ml_dtypes")

# The C++ names are built in, or defined in numbers.cuh.
_CUDA_NAMES = {
    "bool": "bool",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned int",
    "uint64": "unsigned long long",
    "float16": "Half",
    "bfloat16": "BFloat16",
    "float32": "float",
    "float64": "double",
    "complex64": "Complex<float>",
    "complex128": "Complex<double>",
}
INT32, INT64, FLOAT32 = np.dtype("int32"), np.dtype("int64"), np.dtype("float32")


def named(name: str) -> DType:
    """NumPy learns of bfloat16 from ml_dtypes, which only users of that type need."""
    return np.dtype(_ml_dtypes.bfloat16 if name == "bfloat16" else name)


@functools.lru_cache(maxsize=256)
def supported(dtype: object, argument: str) -> DType:
    """The native NumPy type for a NumPy, PyTorch or JAX type, or for the name of one."""
    name = str(dtype).removeprefix("torch.")
    if name not in _CUDA_NAMES:
        with contextlib.suppress(TypeError):
            name = np.dtype(dtype).name  # type: ignore[call-overload]
    if name not in _CUDA_NAMES:
        raise TypeError(
            f"{argument} has the type {name}, but must be bool, an integer type, float16, bfloat16, "
            "float32, float64, complex64 or complex128"
        )
    return named(name)


@functools.cache
def cuda_name(dtype: DType) -> str:
    return _CUDA_NAMES[dtype.name]


def is_exact(dtype: DType) -> bool:
    return dtype.kind in "biu"


def is_16_bit_float(dtype: DType) -> bool:
    return dtype.itemsize == 2 and not is_exact(dtype)


def widened(dtype: DType) -> DType:
    """Float32 for the 16-bit floats, which SciPy lacks and which are too coarse to add in."""
    return FLOAT32 if is_16_bit_float(dtype) else dtype


@functools.cache
def product_type(a: DType, b: DType) -> DType:
    if a == b:
        return a
    if is_exact(a) != is_exact(b):
        return b if is_exact(a) else a
    return np.promote_types(widened(a), widened(b))


@functools.cache
def sum_type(dtype: DType) -> DType:
    """What a kernel adds in. Integers are unsigned, since C++ defines only their wrapping."""
    return np.dtype(f"u{max(4, dtype.itemsize)}") if dtype.kind in "iu" else widened(dtype)


@functools.cache
def blend_type(result: DType, out: DType) -> DType:
    """What `result + beta * out` is computed in."""
    if is_exact(result) and is_exact(out):
        return sum_type(out)
    return product_type(widened(result), widened(out))


@functools.cache
def same_kind(source: DType, target: DType) -> bool:
    return bool(np.can_cast(widened(source), widened(target), "same_kind"))


def scalar(value: Any, dtype: DType, argument: str) -> Scalar:
    """`value` as a Python number, if `dtype` can hold it."""
    if type(value) not in (int, float):
        if getattr(value, "requires_grad", False):
            raise TypeError(f"{argument} must be a plain number, but it requires a gradient")
        if getattr(value, "shape", None) == ():
            value = value.item()
        if not isinstance(value, numbers.Complex):
            raise TypeError(f"{argument} must be a number, not {type(value).__name__}")
    held = _held(value, dtype)
    if held is None:
        raise TypeError(f"{argument} is {value!r}, which the product's type, {dtype}, can't hold")
    return held


@functools.lru_cache(maxsize=256)
def _held(value: Any, dtype: DType) -> Scalar | None:
    if value.imag and dtype.kind != "c":
        return None
    if is_exact(dtype):
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return int(value.real) if low <= value.real <= high and value.real % 1 == 0 else None
    largest = float((_ml_dtypes if dtype.name == "bfloat16" else np).finfo(dtype).max)
    if any(largest < abs(part) < math.inf for part in (value.real, value.imag)):
        return None
    return complex(value) if dtype.kind == "c" else float(value.real)


@functools.lru_cache(maxsize=256)
def scalar_bytes(value: Scalar, dtype: DType) -> bytes:
    """`value` as a kernel reads it."""
    if dtype.kind == "u":
        value = int(value.real) % (1 << 8 * dtype.itemsize)
    return np.array(value if dtype.kind == "c" else value.real, dtype).tobytes()
