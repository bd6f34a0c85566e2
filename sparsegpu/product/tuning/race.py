"""Builds each format that could win, times it on scratch arrays, and keeps the fastest."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from sparsegpu.dense.integers.integers import OPERATE
from sparsegpu.product.copies import Copies, with_copies
from sparsegpu.product.kernels.direct import merge_path
from sparsegpu.product.kernels.gather import grouped, plain, renumbered, short
from sparsegpu.product.kernels.interface import Candidate, Format, Operands, Problem
from sparsegpu.product.kernels.nvidia import dense
from sparsegpu.product.kernels.resident import resident
from sparsegpu.product.kernels.structured import structured
from sparsegpu.product.kernels.windows import windows
from sparsegpu.product.tuning.timer import Timer
from sparsegpu.runtime.arrays import View, view_of
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.driver import cupy
from sparsegpu.runtime.dtypes import INT32
from sparsegpu.runtime.jit.kernels import compile_ahead, unfinished_builds
from sparsegpu.runtime.jit.waiting import progress, wait
from sparsegpu.runtime.nvidia import LibraryError

FORMATS: list[Any] = [plain, short, merge_path, renumbered, grouped, windows, resident, structured, dense]

MARGIN, MARGIN_US = 0.99, 0.4  # a later candidate must win by both, so that noise does not displace a simpler one
MOST_MEMORY = 2  # for a sparse format, over the bytes of CSR
_CACHED_SECONDS = 0.05  # by when a kernel has come from the disk cache
_NO_MEMORY = "not enough memory"


class Entry(NamedTuple):
    name: str
    microseconds: float = math.inf
    size: int = 0  # bytes, beyond the CSR matrix
    why_skipped: str = ""
    workspace: int = 0  # bytes, for the time of each product


@dataclass(frozen=True)
class Race:
    winner: Candidate
    width: int
    entries: tuple[Entry, ...]
    seconds: float


class Built(NamedTuple):
    candidate: Candidate
    format: Format
    values: Any  # packed, or None if the format reads CSR's


def race(problem: Problem, values: Any) -> tuple[Race, Built]:
    """`values` are contiguous, and in the order of the problem's pattern."""
    start, fastest = time.perf_counter(), math.inf
    entries: list[Entry] = []
    best = Built(plain.Plain(), plain.Plain().build(problem), None)
    with LaunchContext(problem.pattern.device) as context, progress("Tuning") as advance:
        try:
            harness = _Harness(context, problem, values)
        except MemoryError:
            return Race(best.candidate, problem.width, (Entry("all but the gather", why_skipped=_NO_MEMORY),), 0), best
        for entrant in harness.entrants(entries, advance):
            try:
                entry = harness.timed(entrant, hopeless=1.3 * fastest)
            except (MemoryError, LibraryError) as error:
                entry = Entry(str(entrant.built.candidate), why_skipped=_why(error))
                problem.forget()
            entries.append(entry)
            if entry.microseconds < MARGIN * fastest - MARGIN_US:
                best, fastest = entrant.built, entry.microseconds
            del entrant  # a loser's memory is free for the next one
        context.synchronize()
    return Race(best.candidate, problem.width, tuple(entries), time.perf_counter() - start), best


def _candidates(problem: Problem, entries: list[Entry]) -> Iterator[Candidate]:
    for module in FORMATS:
        try:
            yield from module.candidates(problem)
        except (MemoryError, LibraryError) as error:
            entries.append(Entry(module.__name__.rpartition(".")[2], why_skipped=_why(error)))


def _why(error: Exception) -> str:
    return _NO_MEMORY if isinstance(error, MemoryError) else str(error)


class _Entrant(NamedTuple):
    built: Built
    size: int
    copies: Copies
    operands: Operands


class _Harness:
    def __init__(self, context: LaunchContext, problem: Problem, values: Any) -> None:
        self._context, self._problem, self._values, self._timer = context, problem, values, Timer(context)
        compile_ahead(context.device, OPERATE(INT32))
        (rows, columns), order = problem.pattern.shape, "F" if problem.reads_columns else "C"
        self._dense: View = view_of(cupy.zeros((columns, problem.width), problem.operand_type, order))
        self._out: View = view_of(cupy.empty((rows, problem.width), problem.result_type, order))
        self._csr_bytes = values.nbytes + problem.pattern.indices.nbytes + problem.pattern.indptr.nbytes

    def entrants(self, entries: list[Entry], advance: Callable[[int], object]) -> Iterator[_Entrant]:
        """In the candidates' order, and one at a time. Those that can't run go to `entries`.

        Once one has kernels to compile, the rest are first built only to start on theirs, and are built again later.
        """
        later: list[Candidate] = []
        for candidate in _candidates(self._problem, entries):
            if (ready := self._prepared(candidate, entries)) and (later or unfinished_builds(_CACHED_SECONDS)):
                later.append(candidate)
                ready.clear()
            if ready:
                yield ready.pop()
            advance(1)
        wait(unfinished_builds())
        for candidate in later:
            if ready := self._prepared(candidate, entries):
                yield ready.pop()
            advance(1)

    def _prepared(self, candidate: Candidate, entries: list[Entry]) -> list[_Entrant]:
        """One or none, in a list so that it can be handed on and not kept."""
        try:
            found = self._entrant(candidate)
        except (MemoryError, LibraryError) as error:
            found = Entry(str(candidate), why_skipped=_why(error))
            self._problem.forget()
        if isinstance(found, _Entrant):
            return [found]
        entries.append(found)
        return []

    def _entrant(self, candidate: Candidate) -> _Entrant | Entry:
        built = candidate.build(self._problem)
        if built is None:
            return Entry(str(candidate), why_skipped="the matrix does not suit it")
        size = built.bytes_with(self._problem.value_type)
        if built.is_sparse and size > MOST_MEMORY * self._csr_bytes:
            return Entry(str(candidate), size=size, why_skipped="over twice the bytes of CSR")
        packed = built.pack(self._values) if built.repacks else None
        operands = Operands(built.pattern, view_of(self._values if packed is None else packed), self._dense, self._out)
        with LaunchContext(built.device) as context:
            copies = with_copies(context, self._problem, built, self._dense, self._out)
            copies.launcher.compile_ahead(context, operands)
        return _Entrant(Built(candidate, built, packed), size, copies, operands)

    def timed(self, entrant: _Entrant, hopeless: float) -> Entry:
        workspaces = [0]
        with LaunchContext(self._context.device) as context:

            def product() -> None:
                entrant.copies.run(context, entrant.operands)
                workspaces.append(context.release_workspace())

            microseconds = self._timer.microseconds(product, hopeless)
        return Entry(str(entrant.built.candidate), microseconds, entrant.size, workspace=workspaces[-1])
