"""Launches a pass over a graph's edges. See traversal.cuh."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparsegpu.graph.kernels.adjacency import Adjacency, pytorch
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import WIDEST_ACCESS
from sparsegpu.runtime.context import LaunchContext, Step, usual_stream
from sparsegpu.runtime.devices import Device
from sparsegpu.runtime.jit.compiler import Instance
from sparsegpu.runtime.jit.kernels import BLOCK, MOST_GRID_ROWS, WARP, Launch, compile_ahead, power_of_two, template

_THREADS = 64  # kWalkBlock
_LONGEST_ROW = 1 << 31  # in bytes: the kernels step between rows in 32 bits
_GRID_BITS = 5  # a grid is rounded up to these, so that the graphs of a sampler share their launches

Tensors = Sequence[Tensor | None]


@dataclass(frozen=True)
class Tiling:
    """As in traversal.cuh."""

    dtype: torch.dtype
    lanes: int
    vector: int
    loads: int
    depth: int
    blocks: int

    @property
    def columns(self) -> int:
        """Of a lane."""
        return self.vector * self.loads

    @property
    def slab(self) -> int:
        return self.lanes * self.columns


def sum_bytes(dtype: torch.dtype) -> int:
    """Of the `Real` in which a kernel holds an element of this type."""
    return max(4, dtype.itemsize)


def vector_for(dtype: torch.dtype, *depths: int) -> int:
    """By the shapes alone, so that the order of a sum does not depend on where its operands lie."""
    return math.gcd(WIDEST_ACCESS // dtype.itemsize, *depths)


def lanes_for(vectors: float) -> int:
    return min(WARP, power_of_two(vectors))


def readable(tensor: Tensor | None, vector: int = 1) -> Tensor | None:
    """The tensor, or a copy if it is not an `Operand` whose rows can be loaded `vector` elements at a time."""
    if tensor is None:
        return None
    size = tensor.itemsize
    alignment = min(WIDEST_ACCESS, vector * size)
    if tensor.is_contiguous():
        is_good = not tensor.data_ptr() % alignment
    else:
        strides, shape = tensor.stride(), tensor.shape
        is_good = not (tensor.data_ptr() | strides[0] * size) % alignment and strides[0] * size < _LONGEST_ROW
        is_good &= strides[1:] == (shape[-1], 1)[3 - len(shape) :]
    return tensor if is_good and not tensor.is_neg() else tensor.clone(memory_format=torch.contiguous_format)


class Pass:
    """A pass at one shape of operands, for any graph.

    `kernel` takes a struct with the fields `graph`, `pieces` and `parts`, those named in `given`, and the `fixed` ones.
    `name_for` gives the pass's C++ for that of its tiling. Its state has this many `numbers`.
    """

    def __init__(
        self,
        kernel: Callable[..., Instance],
        name_for: Callable[[str], str],
        tiling: Tiling,
        numbers: int,
        parts: tuple[int, int, int],
        is_ragged: bool,
        given: tuple[str, ...],
        **fixed: Any,
    ) -> None:
        """`parts` are the heads, the slabs of each, and how many of them all run together."""
        (heads, slabs, together), size = parts, sum_bytes(tiling.dtype)
        if heads * slabs * tiling.slab * size >= _LONGEST_ROW:
            raise ValueError(f"a node's features must take less than {_LONGEST_ROW} bytes")
        together = max(1, min(together, heads * slabs), -(-heads * slabs // MOST_GRID_ROWS))
        state_bytes = -(-numbers * size // WIDEST_ACCESS) * WIDEST_ACCESS
        shape = tiling.lanes, tiling.vector, tiling.loads, tiling.depth, tiling.blocks, together, slabs > 1, is_ragged
        name = name_for(template("Tiling", dtypes.supported(tiling.dtype, "the nodes' tensors"), *shape, state_bytes))
        self.instances = [kernel(name, merges) for merges in ((False, True) if numbers else (False,))]
        self._lanes, self._rounds = tiling.lanes * together, -(-heads * slabs // together)
        self._piece_bytes = heads * slabs * tiling.lanes * state_bytes
        self._names, self._fixed = ("graph", "pieces", *given), fixed | {"parts": (heads, slabs)}
        self._step = functools.lru_cache(64)(self._make_step)

    def _make_step(self, device: Device, merges: bool, blocks: int) -> Step:
        compile_ahead(device, *self.instances)
        launch = Launch(self.instances[merges], (blocks, self._rounds, 1), BLOCK if merges else _THREADS)
        return launch.as_step(device, self._names, **self._fixed)

    def _blocks(self, tasks: int, threads: int) -> int:
        blocks = -(-tasks * self._lanes // threads)
        shift = max(0, blocks.bit_length() - _GRID_BITS)
        return -(-blocks >> shift) << shift

    def __call__(self, graph: Adjacency, inputs: Tensors, results: Tensors, *pointers: int) -> None:
        """The fields that are `given` are the inputs, which are `readable`, the results, and then the pointers."""
        if not graph.rows or not self._rounds:
            return
        device, library = graph.device, pytorch()
        stream = usual_stream(device, (library,))
        if stream is not None and stream == graph.only_stream:
            return self._launch(graph, stream, inputs, results, pointers)
        with LaunchContext(device, library) as context:
            context.uses(graph, *graph.origins)
            self._launch(graph, context.stream, inputs, results, pointers)

    def _launch(self, graph: Adjacency, stream: int, inputs: Tensors, results: Tensors, more: Sequence[int]) -> None:
        device, library = graph.device, pytorch()
        pieces, _memory = library.allocate(graph.cuts * self._piece_bytes, device)
        words = [*graph.words, pieces]
        for tensor in *inputs, *results:
            words += (0, 0) if tensor is None else (tensor.data_ptr(), tensor.stride(0) * tensor.itemsize)
        words += more
        for tensor in inputs:
            if tensor is not None:
                library.note_use(tensor, device, stream)
        self._step(device, False, self._blocks(graph.cuts + graph.rows, _THREADS))(stream, words)
        if graph.cuts and self._piece_bytes:
            self._step(device, True, self._blocks(graph.cuts, BLOCK))(stream, words)
