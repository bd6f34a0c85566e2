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
_FLOAT8_NAMES = {"float8_e4m3fn": "Float8<3>", "float8_e5m2": "Float8<2>"}  # only transposes take these
BOOL, INT32, INT64, UINT64, FLOAT32, FLOAT64 = map(np.dtype, ("bool", "int32", "int64", "uint64", "float32", "float64"))


def _is_from_ml_dtypes(name: str) -> bool:
    """NumPy learns of these types from ml_dtypes, which only their users need."""
    return name == "bfloat16" or name in _FLOAT8_NAMES


def named(name: str) -> DType:
    return np.dtype(getattr(_ml_dtypes, name) if _is_from_ml_dtypes(name) else name)


@functools.lru_cache(maxsize=256)
def supported(dtype: object, argument: str, float8: bool = False) -> DType:
    """The native NumPy type for a NumPy, PyTorch or JAX type, or for the name of one."""
    name, known = str(dtype).removeprefix("torch."), _CUDA_NAMES | (_FLOAT8_NAMES if float8 else {})
    if name not in known:
        with contextlib.suppress(TypeError):
            name = np.dtype(dtype).name  # type: ignore[call-overload]
    if name not in known:
        raise TypeError(
            f"{argument} has the type {name}, but must be bool, an integer type, float16, bfloat16, "
            "float32, float64, complex64 or complex128 (transpose also takes float8_e4m3fn and float8_e5m2)"
        )
    return named(name)


@functools.lru_cache(maxsize=256)
def native(dtype: DType, argument: str) -> DType:
    """For the type of a GPU array, which is read where it lies."""
    found = supported(dtype, argument, True)
    if not dtype.isnative:
        raise TypeError(f"{argument} must be in native byte order, not {dtype.str}")
    return found


@functools.cache
def name_of(dtype: DType) -> str:
    """NumPy works it out anew each time, which takes microseconds."""
    return dtype.name


@functools.cache
def cuda_name(dtype: DType) -> str:
    return (_CUDA_NAMES | _FLOAT8_NAMES)[dtype.name]


def is_exact(dtype: DType) -> bool:
    return dtype.kind in "biu"


def is_16_bit_float(dtype: DType) -> bool:
    return dtype.itemsize == 2 and not is_exact(dtype)


def is_float8(dtype: DType) -> bool:
    return dtype.itemsize == 1 and not is_exact(dtype)


def widened(dtype: DType) -> DType:
    """Float32 for the narrower floats, which SciPy lacks and which are too coarse to add in."""
    return FLOAT32 if dtype.itemsize < 4 and not is_exact(dtype) else dtype


@functools.cache
def precise(dtype: DType) -> DType:
    """Float64 or complex128."""
    return np.promote_types(widened(dtype), FLOAT64)


def single(dtype: DType) -> DType:
    """Float32 or complex64."""
    return np.dtype("complex64") if dtype.kind == "c" else FLOAT32


def inexact(dtype: DType) -> DType:
    """The type of a mean or a quotient."""
    return FLOAT64 if is_exact(dtype) else dtype


def real(dtype: DType) -> DType:
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def largest(dtype: DType) -> float:
    return float((_ml_dtypes if _is_from_ml_dtypes(dtype.name) else np).finfo(dtype).max)


@functools.lru_cache(maxsize=256)
def promoted(*types: DType) -> DType:
    """NumPy's promotion. Bfloat16 promotes as float16 does, and with it to float32."""
    narrow = {dtype for dtype in types if is_16_bit_float(dtype)}
    found = np.result_type(*(np.float16 if dtype in narrow else dtype for dtype in types))
    return found if found != np.float16 else narrow.pop() if len(narrow) == 1 else FLOAT32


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


def check_cast(source: DType, target: DType, casting: Any = "unsafe") -> None:
    if source.kind == "c" and target.kind != "c":
        raise TypeError(f"dtype is {target}, which would discard the imaginary part of {source} values")
    if casting != "unsafe" and source != target and not np.can_cast(source, target, casting):
        raise TypeError(f"dtype is {target}, to which {source} can't be cast by the rule {casting!r}")


def scalar(value: Any, dtype: DType, argument: str) -> Scalar:
    """`value` as a Python number, if `dtype` can hold it."""
    if type(value) not in (int, float):
        if getattr(value, "requires_grad", False):
            raise TypeError(f"{argument} must be a plain number, but it requires a gradient")
        if getattr(value, "shape", None) == ():
            value = value.item()
        if not isinstance(value, numbers.Complex):
            raise TypeError(f"{argument} must be a number, not {type(value).__name__}")
    number = held(value, dtype)
    if number is None:
        raise TypeError(f"{argument} is {value!r}, which the operation's type, {dtype}, can't hold")
    return number


@functools.lru_cache(maxsize=256)
def held(value: Any, dtype: DType) -> Scalar | None:
    """As `scalar`, for a number; None if `dtype` can't hold it."""
    if value.imag and dtype.kind != "c":
        return None
    if is_exact(dtype):
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return int(value.real) if low <= value.real <= high and value.real % 1 == 0 else None
    if any(largest(dtype) < abs(part) < math.inf for part in (value.real, value.imag)):
        return None
    return complex(value) if dtype.kind == "c" else float(value.real)


@functools.lru_cache(maxsize=256)
def scalar_bytes(value: Scalar, dtype: DType) -> bytes:
    """`value` as a kernel reads it. A zero loses its sign, since to a cache -0.0 is the same key as 0."""
    value += 0j if dtype.kind == "c" else 0
    if dtype.kind == "u":
        value = int(value.real) % (1 << 8 * dtype.itemsize)
    return np.array(value if dtype.kind == "c" else value.real, dtype).tobytes()
