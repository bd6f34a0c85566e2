"""Which settings and inputs only PyG's own code honours, and the warning that says so."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing, aggr

from sparsegpu.graph.operands import FLOATS
from sparsegpu.pyg.linears import has_hooks

REDUCTIONS = {
    aggr.SumAggregation: "sum",
    aggr.MeanAggregation: "mean",
    aggr.MaxAggregation: "max",
    aggr.MinAggregation: "min",
    aggr.MultiAggregation: "several",
}
_STEPS = "message", "aggregate", "message_and_aggregate", "update", "edge_update", "edge_updater"


def uncovered_setting(layer: MessagePassing, reductions: tuple[str, ...]) -> str | None:
    """Asked at every call, since hooks and explain mode come and go."""
    if layer._explain:
        return "explain mode"
    if not _is_one_of(layer._modules.get("aggr_module"), reductions):
        return f"aggr={layer.aggr}"
    if (
        layer._propagate_forward_pre_hooks
        or layer._propagate_forward_hooks
        or layer._message_forward_pre_hooks
        or layer._message_forward_hooks
        or layer._aggregate_forward_pre_hooks
        or layer._aggregate_forward_hooks
        or layer._message_and_aggregate_forward_pre_hooks
        or layer._message_and_aggregate_forward_hooks
        or layer._edge_update_forward_pre_hooks
        or layer._edge_update_forward_hooks
        or has_hooks(layer._modules["aggr_module"])
    ):
        return "hooks on propagate, message, aggregate or edge_update"
    if layer._decomposed_layers != 1:
        return "decomposed_layers"
    if layer.node_dim != -2 and layer.node_dim != 0:
        return f"node_dim={layer.node_dim}"
    members = layer.__dict__
    for step in _STEPS:
        if step in members:
            return f"a replaced {step} method"
    # Leaving explain mode binds the class's own method to the layer.
    if "propagate" in members and getattr(layer.propagate, "__func__", None) is not type(layer).propagate:
        return "a replaced propagate method"
    return None


def _is_one_of(aggregation: Any, reductions: tuple[str, ...]) -> bool:
    name = REDUCTIONS.get(type(aggregation))
    if name == "several" and not all(_is_one_of(it, ("sum", "mean", "max", "min")) for it in aggregation.aggrs):
        return False
    return name in reductions


def uncovered_input(source: Tensor, target: Tensor | None, edge_index: Tensor) -> str | None:
    if not isinstance(edge_index, Tensor) and type(edge_index).__name__ != "SparseTensor":
        return f"an edge_index of the type {type(edge_index).__name__}"
    if not isinstance(edge_index, Tensor) or edge_index.layout != torch.strided:
        return "a sparse adjacency matrix in place of edge_index"
    if not _is_matrix(source) or not (target is None or target is source or _is_matrix(target)):
        return "node features other than a dense floating matrix"
    if not (source.is_cuda or source.is_cpu):
        return f"the device {source.device.type}"
    return None


def _is_matrix(x: Tensor) -> bool:
    return isinstance(x, Tensor) and x.ndim == 2 and x.dtype in FLOATS and x.layout == torch.strided


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def warn_once(model_key: str, layer: str, reason: str) -> None:
    """The compiler runs this as it traces, and leaves it out of the graph."""
    said = _said(model_key)
    if (layer, reason) not in said:
        warnings.warn(f"{layer} runs PyG's own code, since sparsegpu does not cover {reason}", stacklevel=3)
        said.add((layer, reason))


@functools.lru_cache(256)
def _said(model_key: str) -> set[tuple[str, str]]:
    return set()
