"""The graph that users make from an `edge_index`."""

import operator
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from sparsegpu.graph import operators
from sparsegpu.graph.structure import key_for, structure_for
from sparsegpu.graph.tuned import tuned
from sparsegpu.torch.calls import checked_dense

_PICKLE_VERSION = 1


def plain_edges(edge_index: Tensor) -> Tensor:
    if type(edge_index) is not Tensor and isinstance(edge_index, Tensor) and hasattr(edge_index, "as_tensor"):
        edge_index = edge_index.as_tensor()  # PyTorch Geometric's EdgeIndex
    if checked_dense(edge_index, "edge_index").dtype not in (torch.int32, torch.int64):
        raise TypeError(f"edge_index must be int32 or int64, not {edge_index.dtype}")
    if edge_index.ndim != 2 or edge_index.shape[0] != 2:
        raise ValueError(f"edge_index must have the shape (2, edges), not {tuple(edge_index.shape)}")
    return edge_index


def _pair(size: Any) -> tuple[int, int]:
    counts = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(counts) != 2:
        raise ValueError(f"size must be a number of nodes or (sources, targets), not {size}")
    if not all(isinstance(it, int | torch.SymInt) or hasattr(it, "__index__") for it in counts):
        raise TypeError(f"size must be an integer or a pair of them, not {size!r}")
    sources, targets = (it if isinstance(it, int | torch.SymInt) else operator.index(it) for it in counts)
    if sources < 0 or targets < 0:
        raise ValueError(f"size must not be negative, but it is {size}")
    return sources, targets  # type: ignore[return-value]


class Graph:
    """Directed edges, from the nodes in row 0 of `edge_index` to those in row 1. Parallel edges and loops stay edges.

    `size` is the number of nodes, or `(sources, targets)`; by default, the largest node plus 1. A node out of range is
    an `IndexError`. With a `size` and `check=False` nothing waits for the GPU, and such a node makes the results NaN.
    """

    __module__ = "sparsegpu.graph"
    size: tuple[int, int]
    num_edges: int

    def __init__(
        self,
        edge_index: Tensor,
        size: SupportsIndex | tuple[SupportsIndex, SupportsIndex] | None = None,
        *,
        check: bool = True,
    ) -> None:
        edge_index = plain_edges(edge_index)
        if size is None:
            size = max(0, int(edge_index.max()) + 1) if edge_index.numel() else 0
        pair = _pair(size)
        self._hold(operators.build_graph(edge_index, *pair, False, bool(check)), edge_index, pair, False)

    def _hold(self, key: Tensor, edge_index: Tensor, size: tuple[int, int], loops: bool) -> None:
        self._key, self._device, self.size = key, edge_index.device, size
        self.num_edges = edge_index.shape[1] + (min(size[0], size[1]) if loops else 0)

    def in_degree(self) -> Tensor:
        """The number of edges that end at each target, as int64."""
        return operators.count_edges(self._key, False, self.size[1], str(self._device))

    def out_degree(self) -> Tensor:
        """The number of edges that start at each source, as int64."""
        return operators.count_edges(self._key, True, self.size[0], str(self._device))

    def tuned(self) -> "Graph":
        """The same graph, whose unweighted sums and means are products with tuned matrices. It waits for the GPU."""
        structure = structure_for(self._key)
        if structure.tuned_sum is not None:
            return self
        if structure.has_bad_node():
            raise IndexError(f"edge_index has a node out of range for the size {self.size}")
        other = Graph.__new__(Graph)
        vars(other).update(vars(self), _key=key_for(tuned(structure)))
        return other

    def __repr__(self) -> str:
        return f"<Graph of {self.num_edges} edges, from {self.size[0]} to {self.size[1]} nodes, on {self._device}>"

    def __getstate__(self) -> dict[str, Any]:
        structure = structure_for(self._key)
        sources, targets, numbers = structure.edges()
        # An edge that is left out comes back as a node out of range, or else as the loop that it was.
        edge_index = sources.new_full((2, self.num_edges), -1 if structure.has_bad_node() else 0, dtype=torch.int32)
        edge_index[:, numbers.long()] = torch.stack([sources, targets]).int()
        return {
            "version": _PICKLE_VERSION,
            "edge_index": edge_index[:, : self.num_edges - structure.layout.new_loops],
            "size": self.size,
            "loops": structure.layout.loops,
            "is_tuned": structure.tuned_sum is not None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > _PICKLE_VERSION:
            raise ValueError(f"this pickle has format version {state['version']}, and needs a newer sparsegpu")
        edge_index, (sources, targets), loops = state["edge_index"], state["size"], state["loops"]
        key = operators.build_graph(edge_index, sources, targets, loops, False)
        self._hold(key, edge_index, (sources, targets), loops)
        if state["is_tuned"]:
            self._key = self.tuned()._key


class SharedGraph(Graph):
    """A graph whose structure exists already."""

    def __init__(self, key: Tensor, edge_index: Tensor, size: tuple[int, int], loops: bool) -> None:
        self._hold(key, edge_index, size, loops)

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (Graph,), self.__getstate__()


torch.serialization.add_safe_globals([Graph])
