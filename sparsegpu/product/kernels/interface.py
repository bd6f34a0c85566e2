"""What every way to multiply gives: a `Candidate` builds a `Format`, which binds a `Launcher`, which runs.

A module whose candidates are raced also gives `candidates(problem)`, the settings that suit it.
"""

import functools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from sparsegpu.dense import integers
from sparsegpu.product.kernels.product_types import widest_load
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import View
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.devices import Device, Hardware
from sparsegpu.runtime.dtypes import INT32, INT64, DType, Scalar
from sparsegpu.runtime.lifetimes import Resource
from sparsegpu.structure.ordering.communities import community_order
from sparsegpu.structure.pattern import Pattern
from sparsegpu.structure.transposition.transposition import transposition_of
from sparsegpu.structure.validation import validated_pattern

Found = TypeVar("Found")
_SAMPLE = 1 << 16  # entries from which the sharing is estimated


@dataclass
class Problem:
    """All that a choice may depend on, and what has been learned of the matrix so far."""

    pattern: Pattern
    value_type: DType
    operand_type: DType
    width: int
    hardware: Hardware
    transposed: bool = False  # whether the product is with the pattern's transpose
    reduce: str = "sum"  # or "max" or "min"; "gradient", for that of either; or "update", a sum with a beta of 1
    algorithm: str = "auto"  # or "cusparse"; or "sparse", which rules out a transient dense matrix
    winner_type: DType | None = None  # see gather/reductions.py
    is_tuned: bool = False
    # Whether the operand, or the result, is not to be copied though its columns are not adjacent. Only the gather can.
    reads_in_place: bool = False
    writes_in_place: bool = False
    # Whether the operand, or the result, is an aligned column-major matrix. Such a result overlaps no input.
    reads_columns: bool = False
    writes_columns: bool = False
    context: LaunchContext | None = None  # the caller's, for a choice that must first derive something from the pattern
    has_one_value: bool = False  # whether a format may keep the first value alone, since all have its bits
    _last: dict[Hashable, Any] = field(default_factory=dict, init=False)

    def remembered(self, key: Hashable, make: Callable[[], Found]) -> Found:
        """For work that the next candidates share. Only the last is kept, since it may be large."""
        if key not in self._last:
            self._last.clear()
            self._last[key] = make()
        found: Found = self._last[key]
        return found

    def forget(self) -> None:
        self._last.clear()
        self.__dict__.pop("entry_rows", None)

    @property
    def shape(self) -> tuple[int, int]:
        """Of the matrix as it is multiplied."""
        return self.pattern.shape[::-1] if self.transposed else self.pattern.shape

    def multiplied_pattern(self) -> Pattern:
        """It builds the transpose, if the product is with that."""
        return transposition_of(self.pattern, self.context).pattern if self.transposed else self.pattern

    @property
    def result_type(self) -> DType:
        return dtypes.product_type(self.value_type, self.operand_type)

    @property
    def sum_bytes(self) -> int:
        return dtypes.sum_type(self.result_type).itemsize

    @property
    def vector(self) -> int:
        """The columns in one load of a C-order operand."""
        return widest_load(self.width, self.operand_type.itemsize, self.sum_bytes)

    @property
    def fits_32_bits(self) -> bool:
        """With room for padding. Formats that rearrange entries count them in 32 bits."""
        return max(self.pattern.nnz, *self.pattern.shape) < 1 << 29

    @property
    def xp(self) -> Any:
        """For laying out a format. It takes `indices`, `indptr`, `entry_rows` and `community_order`."""
        return integers.namespace(self.pattern.device)

    @property
    def indices(self) -> Any:
        return integers.wrapped(self.pattern.indices)

    @property
    def indptr(self) -> Any:
        return integers.wrapped(self.pattern.indptr)

    @functools.cached_property
    def entry_rows(self) -> Any:
        entries = self.xp.arange(self.pattern.nnz, dtype=self.indptr.dtype)
        return self.xp.searchsorted(self.indptr[1:], entries, "right").astype(INT32, copy=False)

    @functools.cached_property
    def community_order(self) -> Any:
        return community_order(self.pattern) if self.fits_32_bits else None

    def sharing(self, size: int) -> float:
        """Entries to each column that `size` adjacent rows have, in a stretch from the middle of the matrix."""
        first = max(0, self.pattern.nnz - _SAMPLE) // 2
        rows, columns = (array[first : first + _SAMPLE] for array in (self.entry_rows, self.indices))
        keys = (rows // size).astype(INT64) * self.pattern.shape[1] + columns
        return len(keys) / len(self.xp.unique(keys))


@dataclass(slots=True)
class Operands:
    """Of `out = alpha * S @ dense + beta * out`. Both arrays have the rows on their first axis, and `out` has some."""

    pattern: Pattern
    values: View  # contiguous, and in the format's order
    dense: View
    out: View
    alpha: Scalar = 1
    beta: Scalar = 0
    winners: View | None = None  # see gather/reductions.py
    bias: View | None = None  # to add to each row of `out`, for a launcher that `adds_bias`

    def matrices(self) -> tuple[View, View]:
        """`dense` and `out`, each with its other axes merged into one."""
        return self.dense.as_matrix() or self.dense, self.out.as_matrix() or self.out


class Launcher:
    adds_bias = False

    def run(self, context: LaunchContext, operands: Operands) -> None:
        raise NotImplementedError

    def compile_ahead(self, context: LaunchContext, operands: Operands) -> None:
        """Starts on the kernels that `run` would need, unless binding has."""

    def describe(self) -> Iterator[str]:
        """Lines for `explain`."""
        yield f"Kernel: {self}."


class Format(Resource):
    """A structure for one pattern: by default, CSR as it is. It holds no values, so that matrices can share it."""

    is_sparse = True  # if so, it may take at most twice the bytes of CSR
    likes_padding = False  # whether a copy of the operand should have padded rows; see padding.py

    def __init__(self, pattern: Pattern, launcher: Launcher | None = None) -> None:
        """`launcher` is one that serves every layout. With none, a subclass has its own `bind`."""
        super().__init__(pattern.device)
        self.pattern, self._launcher = pattern, launcher or Launcher()
        self.arrays: list[Any] = []  # all that it holds beyond the pattern, `places` aside
        self.places: Any = None  # where each entry's value goes
        self.slots = 0  # the length of the packed values; 0 for a format that reads CSR's

    @property
    def repacks(self) -> bool:
        return self.slots > 0

    def bytes_with(self, value_type: DType) -> int:
        held = sum(array.nbytes for array in (*self.arrays, self.places) if array is not None)
        return int(held) + self.slots * value_type.itemsize

    def pack(self, values: Any) -> Any:
        """CSR's values in this format's order, for a format that repacks."""
        if self.places is None:
            return values[:1].copy()
        packed = self.device.xp.zeros(self.slots, values.dtype)
        packed[integers.unwrapped(self.places)] = values
        return packed

    def keep_one_value(self) -> None:
        """For a problem that has one value."""
        self.places, self.slots = None, 1

    def takes_columns(self, problem: Problem, array: View, is_result: bool) -> bool:
        """Whether it takes this aligned, column-major operand or result in place. If not, it gets a temporary."""
        return False

    def bind(self, context: LaunchContext, value_type: DType, dense: View, out: View) -> Launcher:
        """Prepare for one layout: aligned matrices, with the columns of `dense` adjacent unless it `takes_columns`.

        The launcher may be run on other arrays of that layout that lie at the same offset from 16 bytes. It
        must not refer to the pattern, which keeps its plans, and would then outlive its matrix.
        """
        return self._launcher


class Candidate:
    """A way to multiply, as a frozen dataclass of its settings. It prints as its name."""

    transposes = False  # whether it multiplies by a pattern's transpose itself; if not, it is given a second CSR
    takes_any_layout = False  # if not, its operands are copied to suit `Format.bind`, and never overlap

    def build(self, problem: Problem) -> Format | None:
        """None if the matrix turns out not to suit it. Building twice gives the same format."""
        raise NotImplementedError


class Direct(Candidate, Launcher):
    """A candidate that reads CSR and prepares nothing, and so is its own launcher."""

    def build(self, problem: Problem) -> Format:
        return Format(problem.pattern, self)


def pattern_of(indices: Any, indptr: Any, columns: int, device: Device) -> Pattern:
    """For a structure that a format derives."""
    indices, indptr = map(integers.unwrapped, (indices.astype(INT32, copy=False), indptr.astype(INT32)))
    return validated_pattern((len(indptr) - 1, columns), indices, indptr, device)


def left_to_gather(problem: Problem, entries: Any, their_places: Any, slots: int) -> tuple[Pattern, Any]:
    """The pattern without these entries, and each entry's place. The others' come after the first `slots`."""
    pattern, is_left = problem.pattern, problem.xp.ones(problem.pattern.nnz, bool)
    is_left[entries] = False
    left_before = integers.starts(is_left, problem.xp)
    places = left_before[:-1] + slots
    places[entries] = their_places
    return pattern_of(problem.indices[is_left], left_before[problem.indptr], pattern.shape[1], pattern.device), places
