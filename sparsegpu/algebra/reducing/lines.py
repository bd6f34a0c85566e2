"""What a reduction runs along, and what it makes of the entries there. See terms.cuh."""

import enum
from typing import Any, NamedTuple

from sparsegpu.dense.tiles import Binary
from sparsegpu.runtime.dtypes import DType
from sparsegpu.runtime.jit.kernels import template
from sparsegpu.structure.pattern import Pattern


class Lines(NamedTuple):
    """The rows of a pattern, its columns, or with no pattern all values as one line."""

    values: Any
    pattern: Pattern | None
    length: int  # of each line, with its zeros
    are_columns: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """Of a result."""
        return (self.pattern.shape[self.are_columns],) if self.pattern else ()


class Summand(enum.IntEnum):
    VALUE = 0
    NONZERO = 1
    ONE = 2
    DEVIATION = 3  # the squared distance from the line's centre


class Order(NamedTuple):
    operator: Binary  # MAX or MIN
    is_explicit: bool = False  # whether the zeros that are not stored are passed over
    skips_nan: bool = False

    def __str__(self) -> str:
        return template("Order", int(self.operator), self.skips_nan)


class Fold(NamedTuple):
    """One run of the kernels."""

    kind: str  # the struct
    types: tuple[DType, DType]  # of a value and of a result
    terms: dict[str, Any]  # `Terms`
    totals: dict[str, Any]  # `Totals`
    length: int = 0  # of a line, if its zeros count for an extreme
    total: DType | None = None  # what a sum is added in
