"""The state of a tuned matrix: which format won for each kind of product, and what was built for it."""

import threading
from typing import Any, NamedTuple

from sparsegpu.dense.elementwise.copy import copy_to
from sparsegpu.dense.integers import wrapped
from sparsegpu.product.kernels.interface import Candidate, Format, Problem
from sparsegpu.product.tuning.race import Race, race
from sparsegpu.runtime.arrays import CUPY, View, view_of
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.devices import CPU, Device
from sparsegpu.runtime.driver import cupy
from sparsegpu.runtime.dtypes import DType
from sparsegpu.runtime.jit.kernels import power_of_two
from sparsegpu.structure.pattern import Cache, Held, Pattern
from sparsegpu.structure.storage import Storage

_GLANCE = 256  # words of the values that settle most matrices with no kernel
_PART = 1 << 24  # and that are compared at a time


class Kind(NamedTuple):
    """Products that share one choice."""

    transposed: bool
    value_type: DType
    operand_type: DType
    widest: int  # widths above half of this
    is_whole: bool  # whether rows of the operand are whole 16-byte loads
    is_column_major: bool  # whether the operand is; the race then takes the result to be so too


def kind_of(problem: Problem) -> Kind:
    widths = power_of_two(problem.width), problem.width * problem.operand_type.itemsize % 16 == 0
    return Kind(problem.transposed, problem.value_type, problem.operand_type, *widths, problem.reads_columns)


def _are_all_equal(values: Any, device: Device) -> bool:
    """Bit for bit, for contiguous values on a GPU."""
    size = values.dtype.itemsize
    words, step = values.view(f"int{8 * min(size, 8)}"), max(1, size // 8)
    with LaunchContext(device):
        start = words[:_GLANCE].get()
        if (start[step:] != start[:-step]).any():
            return False
        parts = (words[at : at + _PART + step] for at in range(len(start) - step, len(words) - step, _PART))
        return not any((wrapped(part[step:]) != wrapped(part[:-step])).sum() for part in parts)


class Choices:
    """Shared by a tuned matrix and all that `with_data` makes from it. There are few kinds, so it is bounded."""

    def __init__(self) -> None:
        self.races: dict[Kind, Race] = {}
        self.formats: dict[tuple[bool, bool, Candidate], Format] = {}  # by direction, and whether for one value
        self.changing = threading.Lock()


class Winner(NamedTuple):
    race: Race
    format: Format
    values: Held
    pattern: Pattern  # whose arrays some formats read


class TunedStorage(Storage):
    """Its values never leave it, so all that is derived from them may be kept. Equal ones are stored as one."""

    def __init__(self, pattern: Pattern, values: Any, choices: Choices | None = None) -> None:
        self.has_one_value = pattern.device is not CPU and pattern.nnz > 1 and _are_all_equal(values, pattern.device)
        if self.has_one_value:
            one = copy_to(view_of(values[:1]), pattern.device)
            values = cupy.ndarray(values.shape, values.dtype, one.data, (0,))
        super().__init__(pattern, values)
        self.choices = choices or Choices()
        self._winners: dict[Kind, Winner] = {}
        self._plans = Cache(limit=256)  # they hold packed values, so they can't be the pattern's

    @property
    def plans(self) -> Cache:
        return self._plans

    def clear_cache(self) -> None:
        self._plans.clear()  # a thread that is making one takes the two locks in this order
        super().clear_cache()
        with self.choices.changing:
            self._winners.clear()
            self.choices.formats.clear()

    def values_for(self, context: LaunchContext, transposed: bool) -> View:
        """Products that are not raced read a value for each entry. Equal ones are in both directions' order."""
        if not self.has_one_value or context.is_capturing():
            return super().values_for(context, transposed and not self.has_one_value)
        values = self._reordered = self._reordered or Held(self.copy_of_values(False))
        context.uses(values)
        return values.view

    def copy_of_values(self, transposed: bool) -> Any:
        return super().copy_of_values(transposed and not self.has_one_value)

    def winner_for(self, context: LaunchContext, problem: Problem) -> Winner:
        kind = kind_of(problem)
        winner = self._winners.get(kind)
        if winner is None:
            context.refuse_capture("the matrix must be tuned first; run the product once beforehand")
            with self.choices.changing:
                winner = self._winners[kind] = self._winners.get(kind) or self._prepare(kind, problem.width)
            if set(context.libraries) != {CUPY}:  # another library can't reach what the losers left there
                with LaunchContext(self.device):
                    cupy.get_default_memory_pool().free_all_blocks()
        return winner

    def _prepare(self, kind: Kind, width: int) -> Winner:
        choices, pattern = self.choices, self.pattern_for(kind.transposed)
        found, packed = choices.races.get(kind), None
        sizes = kind.value_type, kind.operand_type, found.width if found else width, self.device.hardware
        problem, key = (
            Problem(pattern, *sizes, is_tuned=True, has_one_value=self.has_one_value),
            (kind.transposed, self.has_one_value),
        )
        problem.reads_columns = problem.writes_columns = kind.is_column_major
        with LaunchContext(self.device) as context:
            values = Held(self.copy_of_values(True)) if kind.transposed or self.has_one_value else self.values
            if found is None:
                found, (_, built, packed) = race(problem, values.array)
                choices.races[kind] = found
            else:
                built = choices.formats.get((*key, found.winner)) or _rebuilt(found.winner, problem)
            built = choices.formats.setdefault((*key, found.winner), built)
            for other_kind, other in self._winners.items():  # another range of widths may have packed them
                same_values = other.format is built or not (other.format.repacks or built.repacks)
                if other_kind.transposed == kind.transposed and same_values:
                    return Winner(found, built, other.values, pattern)
            if built.repacks:
                values = Held(built.pack(values.array) if packed is None else packed)
            context.synchronize()
        return Winner(found, built, values, pattern)


def _rebuilt(candidate: Candidate, problem: Problem) -> Format:
    built = candidate.build(problem)
    if built is None:
        raise RuntimeError(
            f"the format '{candidate}' could not be built again; has the matrix's pattern been written to?"
        )
    return built
