"""A graph's edges in the order of one end, made with no wait for the GPU. See adjacency.cuh."""

import functools
from typing import cast

import torch
from torch import Tensor

from sparsegpu.graph.structure import Layout
from sparsegpu.runtime.arrays import Library, library_of
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.devices import Device
from sparsegpu.runtime.jit.kernels import BLOCK, kernel_template, step_for
from sparsegpu.runtime.lifetimes import Resource
from sparsegpu.structure.transposition.column_sort import DIGITS, passes_and_bits, span_and_spans

BUILD_ADJACENCY = kernel_template(__file__, "build_adjacency")
# The kernel's fields, as in the tuples of these names in `_fill`. To pass them by name would take microseconds more.
_READING = "row_ends", "neighbour_ends", "is_wide", "stride", "given", "drops_loops"
_ORIGIN = "origin", "origin_starts"  # `origin`, `sorted` and `spare` are three words each
_SORTING = "sorted", "spare", "counts"
_INDEX = "findings", "starts", "cut_rows"
_SIZES = "readers", "edges", "rows", "neighbours", "cuts", "cut_shift", "span", "spans", "passes", "bits"
_FIELDS = _READING + _ORIGIN + _SORTING + _INDEX + _SIZES
_NO_EDGE_INDEX, _NO_ORIGIN = (0,) * 6, (0,) * 4
_MOST_BLOCKS, _READS_EACH = 2048, 4  # that read or index, and the edges for a thread of a smaller graph
_GRID_STEP = 64  # a grid is rounded up to this, since a sampler makes a graph of another size at each step
_FINDINGS = 4  # the words of that struct
# The longest row that one group of lanes takes whole is a power of two between these. Shorter runs end closer
# together, but leave more sums to merge; so there are about _CUTS of them.
_LEAST_CUT_SHIFT, _MOST_CUT_SHIFT, _CUTS = 5, 8, 1 << 15


@functools.cache
def pytorch() -> Library:
    return cast(Library, library_of(torch.empty(0, device="cpu")))


class Adjacency(Resource):
    """The struct in traversal.cuh, over one tensor. `rows` are the targets, or if it is reversed, the sources."""

    def __init__(self, context: LaunchContext, rows: int, edges: int, origin: "Adjacency | None" = None) -> None:
        """Its arrays are still to be filled. A reversed one reads the findings and the starts of its `origin`."""
        super().__init__(context.device, context.library.stream)
        self.rows, self.edges, self.is_captured = rows, edges, context.is_capturing()
        self._cut_shift = min(max(_LEAST_CUT_SHIFT, (edges // _CUTS).bit_length()), _MOST_CUT_SHIFT)
        self.cuts = -(-edges >> self._cut_shift)
        self._first_edge = _FINDINGS + rows + 2 + self.cuts
        self._findings, self._memory = context.library.allocate(4 * (self._first_edge + 2 * edges), self.device)
        self.starts = self._findings + 4 * _FINDINGS
        self._cut_rows, self._neighbours = self.starts + 4 * (rows + 2), self._findings + 4 * self._first_edge
        self._numbers = self._neighbours + 4 * edges
        arrays = self.starts, self._neighbours, self._numbers, self._cut_rows, (origin or self)._findings
        self.origins = (origin,) if origin else ()
        # Work on this stream needs no care for the order or the life of its memory.
        self.only_stream = self.own_stream if self.own_stream == (origin or self).own_stream else None
        self.words = [*arrays, rows, self.cuts, self._cut_shift]

    @classmethod
    def of_edges(cls, device: Device, edge_index: Tensor, layout: Layout) -> "Adjacency":
        given, (row_stride, stride), size = edge_index.shape[1], edge_index.stride(), edge_index.element_size()
        ends = edge_index.data_ptr(), edge_index.data_ptr() + row_stride * size
        with LaunchContext(device, pytorch()) as context:
            pytorch().note_use(edge_index, device, context.stream)
            self = cls(context, layout.targets, given + layout.new_loops)
            reading = *ends[:: 1 if layout.flipped else -1], size == 8, stride, given, layout.loops
            self._fill(context, layout.sources, reading, _NO_ORIGIN)
        return self

    def reversed(self, rows: int) -> "Adjacency":
        with LaunchContext(self.device, pytorch()) as context:
            context.uses(self)
            other = Adjacency(context, rows, self.edges, self)
            other._fill(context, self.rows, _NO_EDGE_INDEX, (self._neighbours, self._numbers, 0, self.starts))
        return other

    def _fill(self, context: LaunchContext, neighbours: int, reading: tuple[int, ...], origin: tuple[int, ...]) -> None:
        edges, rows = self.edges, self.rows
        span, spans = span_and_spans(self.device, edges)
        passes, bits = passes_and_bits(rows + 1) if edges else (0, 0)
        readers = 0 if self.origins else min(_MOST_BLOCKS, -(-edges // (_READS_EACH * BLOCK)))
        blocks = readers + passes * (2 * spans + DIGITS) + min(_MOST_BLOCKS, max(rows + 2, self.cuts) // BLOCK + 1)
        keys = context.allocate(16 * edges + 4 * DIGITS * (spans + 1))
        spare, counts = (keys + 4 * edges, keys + 8 * edges, keys + 12 * edges), keys + 16 * edges
        sorting = keys, self._numbers, self._neighbours, *spare, counts
        index = self._findings, self.starts, self._cut_rows
        sizes = readers, edges, rows, neighbours, self.cuts, self._cut_shift, span, spans, passes, bits
        context.zero(self._findings, 4 * _FINDINGS)
        build = step_for(self.device, BUILD_ADJACENCY(), blocks + -blocks % _GRID_STEP, _FIELDS)
        build(context.stream, reading + origin + sorting + index + sizes)
        if not self.is_captured:
            context.fills(self)

    def readable(self) -> Tensor:
        """Its memory, for PyTorch's own operators on the current stream."""
        with LaunchContext(self.device, pytorch()) as context:
            context.uses(self)
            pytorch().note_use(self._memory, self.device, context.stream)
        words: Tensor = self._memory.view(torch.int32)
        return words

    def poison(self) -> Tensor:
        return self.readable()[:1].view(torch.float32)

    def degrees(self) -> Tensor:
        return self.readable()[_FINDINGS : _FINDINGS + self.rows + 1].diff().long()

    def neighbours_and_numbers(self) -> Tensor:
        return self.readable()[self._first_edge :].view(2, self.edges)
