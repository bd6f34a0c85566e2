"""The operators of elementwise calls and reductions. The numbers are cuTENSOR's, and operators.cuh shares them."""

import enum
import math

from sparsegpu.runtime import dtypes
from sparsegpu.runtime.dtypes import DType


class Binary(enum.IntEnum):
    ADD = 3
    MUL = 5
    MAX = 6
    MIN = 7


class Unary(enum.IntEnum):
    IDENTITY = 1
    SQRT = 2
    RELU = 8
    CONJ = 9
    RCP = 10
    SIGMOID = 11
    TANH = 12
    EXP = 22
    LOG = 23
    ABS = 24
    NEG = 25
    SIN = 26
    COS = 27
    TAN = 28
    SINH = 29
    COSH = 30
    ASIN = 31
    ACOS = 32
    ATAN = 33
    ASINH = 34
    ACOSH = 35
    ATANH = 36
    CEIL = 37
    FLOOR = 38


class Comparison(enum.IntEnum):
    """Ours alone. They give 1 or 0, and have the names of NumPy's functions."""

    EQUAL = 64
    NOT_EQUAL = 65
    LESS = 66
    LESS_EQUAL = 67
    GREATER = 68
    GREATER_EQUAL = 69


class Arithmetic(enum.IntEnum):
    """Ours alone, and named as in NumPy."""

    SUBTRACT = 48
    DIVIDE = 49
    POWER = 50
    HYPOT = 51


class Function(enum.IntEnum):
    """Ours alone, and named as in NumPy. They stand wherever a `Unary` may."""

    LOG1P = 80
    EXPM1 = 81
    SIGN = 82
    RINT = 83
    TRUNC = 84


Operator = Binary | Arithmetic | Comparison
Operators = tuple[Operator, ...]

KEEP_LEFT = 0  # a binary operator that ignores its right side, for calls with fewer inputs than a kernel takes
NEUTRAL = {Binary.ADD: 0, Binary.MUL: 1, Binary.MAX: -math.inf, Binary.MIN: math.inf}
REAL_ONLY = {Binary.MAX, Binary.MIN, Unary.RELU, Unary.CEIL, Unary.FLOOR}  # complex numbers have no order


def compute_type(operator: Operator, dtype: DType) -> DType:
    """What an operator on values of `dtype` is computed in. Integers keep their sign only where their order counts."""
    is_ordering = isinstance(operator, Comparison) or operator in (Binary.MAX, Binary.MIN)
    return dtypes.widened(dtype) if is_ordering else dtypes.sum_type(dtype)
