"""Checks the tensors of a call on a graph, and finds their common type, in Python that `torch.compile` can trace."""

import torch
from torch import Tensor

from sparsegpu.graph.graph import Graph
from sparsegpu.torch.calls import autocast_type, checked_dense

SOURCES, TARGETS = 0, 1
FLOATS = torch.float32, torch.float64, torch.float16, torch.bfloat16


def check_tensor(g: Graph, tensor: Tensor, name: str) -> None:
    if not isinstance(g, Graph):
        raise TypeError(f"g must be a sparsegpu.graph.Graph, not {type(g).__name__}")
    if checked_dense(tensor, name).device != g._device:
        raise ValueError(f"{name} is on {tensor.device}, but the graph is on {g._device}")
    if tensor.dtype not in FLOATS and (tensor.dtype.is_floating_point or tensor.dtype.is_complex):
        raise TypeError(f"{name} must be float32, float64, float16 or bfloat16, not {tensor.dtype}")


def check_nodes(g: Graph, tensor: Tensor, name: str, end: int, dimensions: tuple[int, ...] = (2, 3)) -> None:
    check_tensor(g, tensor, name)
    if tensor.ndim not in dimensions:
        counts = " or ".join([str(it) for it in dimensions])
        raise ValueError(f"{name} must have {counts} dimensions, but its shape is {tuple(tensor.shape)}")
    if tensor.shape[0] != g.size[end]:
        nodes = "targets" if end == TARGETS else "sources"
        raise ValueError(f"{name} has {tensor.shape[0]} rows, but the graph has {g.size[end]} {nodes}")


def check_edges(g: Graph, tensor: Tensor, name: str, heads: int | None) -> Tensor:
    """Returns it as (edges,) if it is the same for all of several `heads`."""
    check_tensor(g, tensor, name)
    if tensor.ndim not in (1, 2) or tensor.shape[0] != g.num_edges:
        raise ValueError(f"{name} has the shape {tuple(tensor.shape)}, but the graph has {g.num_edges} edges")
    if tensor.ndim == 1 or heads is None or tensor.shape[1] == heads:
        return tensor
    if tensor.shape[1] != 1:
        raise ValueError(f"{name} has {tensor.shape[1]} columns, but the nodes' tensors have {heads} heads")
    return tensor[:, 0]


def check_row(g: Graph, tensor: Tensor, name: str, nodes: Tensor, nodes_name: str) -> None:
    check_tensor(g, tensor, name)
    check_alike(name, tensor.shape, f"a row of {nodes_name}", nodes.shape[1:], "shape")


def check_alike(name: str, own: torch.Size, other_name: str, other: torch.Size, what: str) -> None:
    if own != other:
        raise ValueError(f"{name} has the {what} {tuple(own)}, but {other_name} has {tuple(other)}")


def result_type(name: str, first: Tensor, *others: Tensor | None) -> torch.dtype:
    """The promoted type of them all, or that of autocast. `name` is the first one's."""
    widest = first
    dtype = first.dtype
    for tensor in others:
        if tensor is not None and tensor.dtype != dtype:
            dtype = torch.promote_types(dtype, tensor.dtype)
            widest = tensor if tensor.is_floating_point() else widest
    if dtype not in FLOATS:
        raise TypeError(f"{name} must be float32, float64, float16 or bfloat16, not {first.dtype}")
    return dtype if dtype == torch.float64 else autocast_type(widest) or dtype
