"""What a graph can do on any device, and the keys that stand for it in PyTorch's operators."""

import abc
import itertools
import secrets
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sparsegpu.torch.operators import as_key

# A term of a sum is divided by powers of the in-degrees of its target and its source. These count halves.
SCALINGS = {"sum": (0, 0), "mean": (2, 0), "symmetric": (1, 1)}


class Layout(NamedTuple):
    """How an `edge_index` is read."""

    sources: int
    targets: int
    loops: bool  # whether its loops are ignored, and one is appended for each node
    flipped: bool  # whether the targets are in row 0

    @property
    def new_loops(self) -> int:
        return min(self.sources, self.targets) if self.loops else 0


class Attention(NamedTuple):
    """The operands of one kind of attention. Those of the score are named for the end of the edge that they are at."""

    score: str  # the name of a struct in scores.cuh
    target: Tensor
    source: Tensor
    values: Tensor | None  # if None, `source`
    weight: Tensor | None
    bias: Tensor | None
    seed: Tensor | None
    scale: float
    slope: float
    dropout: float

    @property
    def summed(self) -> Tensor:
        return self.source if self.values is None else self.values

    @property
    def threshold(self) -> int:
        """An edge is dropped if its 32 random bits are less."""
        return round(self.dropout * 2**32)

    @property
    def rescale(self) -> float:
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0


class Structure(abc.ABC):
    """A graph's edges. Node tensors are (nodes, heads, depth) or (nodes, depth), all of one type.

    Edge tensors are (edges, heads) or (edges,), in the caller's order, and float32 where the others have 16 bits.
    `reverse` turns every edge around. An edge with a node out of range is left out, and makes every result NaN.
    """

    tuned_sum: Callable[[bool, Tensor, str], Tensor] | None = None

    def __init__(self, edge_index: Tensor, layout: Layout) -> None:
        self.layout, self.device = layout, edge_index.device
        self.num_edges = edge_index.shape[1] + layout.new_loops
        self.number = _register(self)

    @abc.abstractmethod
    def has_bad_node(self) -> bool:
        """It waits for the GPU."""

    @abc.abstractmethod
    def edges(self) -> tuple[Tensor, Tensor, Tensor]:
        """The source, the target and the caller's number of each edge in effect. It waits for the GPU."""

    @abc.abstractmethod
    def degrees(self, reverse: bool) -> Tensor: ...

    @abc.abstractmethod
    def sum(
        self, reverse: bool, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: Tensor | None, scaling: str
    ) -> Tensor:
        """Plus `bias`, which is like a row of `x`, and `(1 + eps) * x`. Both have the edge tensors' type."""

    @abc.abstractmethod
    def dot(self, target: Tensor, source: Tensor, by_head: bool) -> Tensor: ...

    @abc.abstractmethod
    def extreme(self, x: Tensor, weight: Tensor | None, is_max: bool) -> tuple[Tensor, Tensor]:
        """The best terms, and how many edges have each. There are no 16-bit tensors."""

    @abc.abstractmethod
    def extreme_gradients(self, x: Tensor, weight: Tensor | None, best: Tensor, share: Tensor) -> list[Tensor]:
        """For `x`, and for `weight` if there is one. Each term that equals `best` gets the gradient `share`."""

    @abc.abstractmethod
    def attend(self, attention: Attention) -> tuple[Tensor, Tensor]:
        """The result; and for each target and head, the largest score and the inverse of the softmax's sum."""

    @abc.abstractmethod
    def attention_gradients(self, attention: Attention, normalizers: Tensor, gradient: Tensor) -> list[Tensor]:
        """For those of `target`, `source`, `values`, `weight` and `bias` that it has."""

    def scale(self, values: Tensor, sources: Tensor, targets: Tensor, scaling: str) -> None:
        """Divides `values`, a float64 row for each of these edges, by the powers of degrees in `SCALINGS`."""
        for halves, ends in zip(SCALINGS[scaling], (targets, sources), strict=True):
            if halves:
                values *= self.degrees(False).double().pow(-halves / 2).nan_to_num(posinf=0)[ends, None]

    def alias(self) -> "Structure":
        """Another structure over the same memory, with a key of its own."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), number=_register(other))
        return other


def heads_and_depth(nodes: Tensor, by_head: bool = True) -> tuple[int, int]:
    """Unless it is taken `by_head`, a row is one head."""
    shape = nodes.shape
    if len(shape) == 2:
        return 1, shape[1]
    return (shape[1], shape[2]) if by_head else (1, shape[1] * shape[2])


def has_heads(edges: Tensor | None) -> bool:
    return edges is not None and edges.ndim > 1


_numbers = itertools.count(secrets.randbits(62))  # so that a key saved by another process names nothing here
_structures: "weakref.WeakValueDictionary[int, Structure]" = weakref.WeakValueDictionary()


def _register(structure: Structure) -> int:
    _structures[number := next(_numbers)] = structure
    return number


class _Holder(bytearray):
    """The memory of a key, which keeps the structure alive for a backward pass to come."""

    __slots__ = ("structure",)
    structure: Structure


def key_for(structure: Structure) -> Tensor:
    """A new tensor each time, since compiled code may write over one that it is done with."""
    holder = _Holder(structure.number.to_bytes(8, "little"))
    holder.structure = structure
    return as_key(holder)


def structure_for(key: Tensor) -> Structure:
    structure = _structures.get(int(key))
    if structure is None:
        raise RuntimeError("the Graph of this operation no longer exists, or belongs to another process")
    return structure


def empty_key() -> Tensor:
    return torch.empty(1, dtype=torch.int64, device="cpu")
