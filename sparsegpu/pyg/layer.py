"""The base of the accelerated layers: from a call's arguments to its graph."""

from typing import Any, ClassVar, TypeAlias

from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.nn import MessagePassing

from sparsegpu.graph import Graph
from sparsegpu.graph.sharing import graph_of
from sparsegpu.pyg.coverage import REDUCTIONS, uncovered_input, uncovered_setting, warn_once

Features: TypeAlias = Tensor | tuple[Tensor, Tensor | None]
Size: TypeAlias = tuple[int | None, int | None] | None


class Layer(MessagePassing):  # type: ignore[misc]
    """The first base of an accelerated layer. The second is PyG's class, which has all the state."""

    _original: ClassVar[type[MessagePassing]]
    _reductions: ClassVar[tuple[str, ...]] = ("sum", "mean", "max", "min")
    _model_key = ""  # the same in all of a model's layers, so that they warn once between them

    def __init_subclass__(cls) -> None:
        if cls.__bases__[0] is Layer:
            cls._original, cls.__module__ = cls.__bases__[1], "sparsegpu.pyg"

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        """On unpickling, PyG writes a `propagate` into the layer's class. It belongs in PyG's, where we inherit it."""
        layer: Any = self
        own, layer.__class__ = type(self), self._original
        try:
            layer._set_jittable_templates(raise_on_error)
        finally:
            layer.__class__ = own

    def _covered_size(
        self, source: Tensor, target: Tensor | None, edge_index: Tensor, size: Size = None, reason: str | None = None
    ) -> tuple[int, int] | None:
        """The numbers of sources and targets, or None, with a warning, if PyG must run this call.

        `reason` names an option that the layer itself has found to be uncovered.
        """
        if size is not None and isinstance(size, Tensor) and size.shape != (2,):
            raise TypeError(f"size must be a pair of counts, not a tensor; {type(self).__name__} takes no edge_weight")
        reason = uncovered_setting(self, self._reductions) or uncovered_input(source, target, edge_index) or reason
        if reason is None:
            is_sized = isinstance(edge_index, EdgeIndex)
            rows, columns = edge_index.sparse_size() if is_sized else size or (None, None)  # type: ignore[attr-defined]
            sources = source.shape[0]
            targets = target.shape[0] if target is not None else sources if columns is None else columns
            if self.flow != "source_to_target" and (target is None or sources != targets):
                reason = "flow='target_to_source' on a bipartite graph"
            elif (rows is None or rows == sources) and (columns is None or columns == targets):
                return sources, targets
            elif is_sized:
                reason = "an EdgeIndex whose size differs from the features'"
            else:
                raise ValueError(f"size is {size}, but x has {sources} sources and {targets} targets")
        warn_once(self._model_key, type(self).__name__, reason)
        return None

    def _graph(self, edge_index: Tensor, size: tuple[int, int], loops: bool = False) -> Graph:
        return graph_of(edge_index, size, loops, self.flow != "source_to_target")

    def _reduction(self) -> str:
        return REDUCTIONS[type(self._modules["aggr_module"])]


def pair(x: Features) -> tuple[Tensor, Tensor | None]:
    """The features of the sources and of the targets."""
    return (x[0], x[1]) if isinstance(x, (tuple, list)) else (x, x)


def full_pair(x: Features) -> tuple[Tensor, Tensor]:
    source, target = pair(x)
    if target is None:
        raise ValueError("this layer needs the targets' features, but x[1] is None")
    return source, target
