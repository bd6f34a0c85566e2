"""Sorts a run of entries by column, on the GPU and without waiting for it. See column_sort.cuh."""

import functools

from sparsegpu.runtime.context import LaunchContext, Step
from sparsegpu.runtime.devices import Device
from sparsegpu.runtime.dtypes import DType
from sparsegpu.runtime.jit.kernels import BLOCK, Launch, compile_ahead, kernel_template
from sparsegpu.structure.pattern import Pattern, index_type

MOST_ENTRIES = 1 << 30  # the kernels count in 32 bits
_DIGIT_BITS, _MOST_SPANS, _TILE = 8, 4 * BLOCK, 16 * BLOCK  # kDigitBits, kMostSpans and kTile
DIGITS = 1 << _DIGIT_BITS
_SPANS_EACH = 4  # for a multiprocessor: two rounds of the blocks that it holds
STEPS = [kernel_template(__file__, name) for name in ("count_digits", "scan_digits", "scatter_entries")]

Entries = tuple[int, int, int]  # as in column_sort.cuh: the addresses of the columns, the loads and the rows


def passes_and_bits(columns: int) -> tuple[int, int]:
    """The bits are spread evenly over the passes, since fewer digits make longer runs to write."""
    bits = (columns - 1).bit_length()
    passes = max(1, -(-bits // _DIGIT_BITS))
    return passes, -(-bits // passes)


def _most_spans(device: Device) -> int:
    return min(_MOST_SPANS, _SPANS_EACH * device.hardware.multiprocessors)


def span_and_spans(device: Device, count: int) -> tuple[int, int]:
    """The entries of a block, and the blocks."""
    span = max(1, -(-count // (_most_spans(device) * _TILE))) * _TILE
    return span, -(-count // span)


@functools.lru_cache(256)
def _steps(device: Device, types: tuple[DType, ...], span: int, spans: int, shift: int, bits: int) -> list[Step]:
    """Those of one pass."""
    compile_ahead(device, *(instances := [step(*types) for step in STEPS]))
    names = "source", "target", "counts", "count", "indptr", "height", "first"
    fixed = {"span": span, "spans": spans, "shift": shift, "mask": (1 << bits) - 1}
    launches = map(Launch, instances, [(blocks, 1, 1) for blocks in (spans, DIGITS, spans)])
    return [launch.as_step(device, names, **fixed) for launch in launches]


class ColumnSort:
    """With workspace for runs of up to `most` of a pattern's entries, each of which takes along a `load`."""

    def __init__(self, context: LaunchContext, pattern: Pattern, load: DType, most: int) -> None:
        self._context, self._pattern, self._most = context, pattern, most
        self.types = *pattern.index_types, index_type(pattern.shape[0]), load  # a column, an offset, a row and a load
        self._passes, self._bits = passes_and_bits(pattern.shape[1])
        self._counts = context.allocate(4 * DIGITS * (min(_most_spans(context.device), -(-most // _TILE)) + 1))
        self._spare: Entries | None = None

    def scratch(self) -> Entries:
        (column, _, row, load), room = self.types, self._most + -self._most % 16  # which keeps each array aligned
        columns = self._context.allocate(room * (column.itemsize + load.itemsize + row.itemsize))
        return columns, (loads := columns + room * column.itemsize), loads + room * load.itemsize

    def run(self, first: int, count: int, result: Entries, loads: int = 0) -> None:
        """`loads` is the address of the run's own. Without it, an entry takes along its place in the pattern."""
        context, pattern, (span, spans) = self._context, self._pattern, span_and_spans(self._context.device, count)
        source = pattern.indices.data.ptr + first * pattern.indices.itemsize, loads, 0
        rest = self._counts, count, pattern.indptr.data.ptr, pattern.shape[0], first
        if self._passes > 1:
            self._spare = self._spare or self.scratch()
        for number in range(self._passes):
            target = self._spare if self._spare and (self._passes - number) % 2 == 0 else result
            for step in _steps(context.device, self.types, span, spans, number * self._bits, self._bits):
                context.submit(step, *source, *target, *rest)
            source = target
