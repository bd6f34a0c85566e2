"""The calls on a graph. In each, edge `e` runs from `j` to `i`, and a target with no edges gets 0."""

import torch
from torch import Tensor

from sparsegpu.graph import operators
from sparsegpu.graph.graph import Graph
from sparsegpu.graph.operands import (
    SOURCES,
    TARGETS,
    check_alike,
    check_edges,
    check_nodes,
    check_row,
    check_tensor,
    result_type,
)
from sparsegpu.graph.structure import heads_and_depth
from sparsegpu.product.aggregation import check_reduce
from sparsegpu.torch.calls import cast
from sparsegpu.torch.operators import widened


def aggregate(g: Graph, x: Tensor, weight: Tensor | None = None, *, reduce: str = "sum") -> Tensor:
    """The `"sum"`, `"mean"`, `"max"` or `"min"` of `weight[e] * x[j]` at each target.

    `x` is (sources, heads, depth), and `weight` is (edges,) or (edges, heads). Equal terms share a gradient evenly.
    """
    check_nodes(g, x, "x", SOURCES, (1, 2, 3))
    check_reduce(reduce, False)
    if x.ndim == 1:
        return aggregate(g, x[:, None], weight, reduce=reduce)[:, 0]
    if weight is not None:
        weight = check_edges(g, weight, "weight", heads_and_depth(x)[0])
    dtype = result_type("x", x, weight)
    weight = None if weight is None else cast(weight, widened(dtype))
    if reduce in ("sum", "mean"):
        return operators.sum_edges(g._key, False, cast(x, dtype), weight, None, None, reduce, g.size[1])
    best, _ = operators.best_edges(g._key, cast(x, widened(dtype)), weight, reduce == "max", g.size[1])
    return cast(best, dtype)


def normalized_sum(g: Graph, x: Tensor, bias: Tensor | None = None) -> Tensor:
    """`bias` plus the sum of `x[j] / sqrt(in_degree[i] * in_degree[j])`, where a degree of 0 gives 0."""
    check_nodes(g, x, "x", SOURCES)
    check_nodes(g, x, "x", TARGETS)
    if bias is not None:
        check_row(g, bias, "bias", x, "x")
    dtype = result_type("x", x, bias)
    bias = None if bias is None else cast(bias, widened(dtype))
    return operators.sum_edges(g._key, False, cast(x, dtype), None, bias, None, "symmetric", g.size[1])


def sum_with_own(g: Graph, x: Tensor, eps: Tensor, reduce: str) -> Tensor:
    """`(1 + eps) * x` plus the `"sum"` or `"mean"` of `x[j]`, where `eps` has the shape (1,)."""
    check_nodes(g, x, "x", SOURCES)
    check_nodes(g, x, "x", TARGETS)
    check_tensor(g, eps, "eps")
    dtype = result_type("x", x, eps)
    return operators.sum_edges(g._key, False, cast(x, dtype), None, None, cast(eps, widened(dtype)), reduce, g.size[1])


def _check_factors(g: Graph, q: Tensor, k: Tensor, q_name: str = "q", k_name: str = "k") -> None:
    check_nodes(g, q, q_name, TARGETS)
    check_nodes(g, k, k_name, SOURCES)
    check_alike(f"a row of {q_name}", q.shape[1:], f"a row of {k_name}", k.shape[1:], "shape")


def edge_dot(g: Graph, q: Tensor, k: Tensor) -> Tensor:
    """`q[i] · k[j]`, as (edges, heads). `q` is (targets, heads, depth), and `k` is (sources, heads, depth)."""
    _check_factors(g, q, k)
    dtype = result_type("q", q, k)
    return cast(operators.dot_edges(g._key, cast(q, dtype), cast(k, dtype), q.ndim == 3, g.num_edges), dtype)


def edge_softmax(g: Graph, scores: Tensor) -> Tensor:
    """The softmax of `scores`, which are (edges, heads), over each target's edges. If they are all -inf, zeros."""
    check_edges(g, scores, "scores", None)
    result_type("scores", scores)
    wide, by_head = cast(scores, widened(scores.dtype)), scores.ndim == 2
    ones = wide.new_ones((1, *scores.shape[1:], 1)).expand(g.size[0], *scores.shape[1:], 1)

    def at_edges(nodes: Tensor) -> Tensor:
        return operators.dot_edges(g._key, nodes, ones, by_head, g.num_edges)

    largest, _ = operators.best_edges(g._key, ones, wide.detach(), True, g.size[1])
    powers = (wide - at_edges(largest.clamp(min=torch.finfo(wide.dtype).min))).exp()
    total = operators.sum_edges(g._key, False, ones, powers, None, None, "sum", g.size[1])
    return cast(powers / at_edges(total.masked_fill(total == 0, 1)), scores.dtype)


def _attend(
    g: Graph,
    score: str,
    operands: tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None],
    scale: float | None,
    slope: float,
    dropout: float,
) -> Tensor:
    """`operands` are those of an `Attention`, from `target` to `bias`."""
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout must be from 0 to 1, not {dropout}")
    seed = torch.randint(1 << 62, (1,), device=g._device) if dropout else None
    return operators.attend(g._key, *operands, seed, score, scale, slope, float(dropout))[0]


def _number(value: float, name: str) -> float:
    if isinstance(value, Tensor) and value.requires_grad:
        raise TypeError(f"{name} must be a number, not a tensor that requires a gradient")
    return float(value)


def attention(
    g: Graph,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    bias: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """The sum of `softmax(scale * q[i] · k[j] + bias[e]) * v[j]` at each target. `scale` defaults to `depth ** -0.5`.

    `bias` is (edges,) or (edges, heads). `dropout` is the share of the softmax's weights to drop.
    """
    _check_factors(g, q, k)
    check_nodes(g, v, "v", SOURCES)
    check_alike("v", v.shape[1:-1], "k", k.shape[1:-1], "heads")
    bias = None if bias is None else check_edges(g, bias, "bias", heads_and_depth(v)[0])
    dtype = result_type("v", v, q, k, bias)
    bias = None if bias is None else cast(bias, widened(dtype))
    operands = cast(q, dtype), cast(k, dtype), cast(v, dtype), None, bias
    return _attend(g, "Dot", operands, None if scale is None else _number(scale, "scale"), 0.0, dropout)


def gat(
    g: Graph,
    source_score: Tensor,
    target_score: Tensor,
    v: Tensor,
    *,
    negative_slope: float = 0.2,
    bias: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """`attention` with the score `leaky_relu(source_score[j] + target_score[i] + bias[e])`. They are (nodes, heads)."""
    check_nodes(g, source_score, "source_score", SOURCES, (1, 2))
    check_nodes(g, target_score, "target_score", TARGETS, (1, 2))
    check_nodes(g, v, "v", SOURCES)
    check_alike("source_score", source_score.shape[1:], "v", v.shape[1:-1], "heads")
    check_alike("target_score", target_score.shape[1:], "v", v.shape[1:-1], "heads")
    bias = None if bias is None else check_edges(g, bias, "bias", heads_and_depth(v)[0])
    dtype = result_type("v", v, source_score, target_score, bias)
    wide = widened(dtype)
    bias = None if bias is None else cast(bias, wide)
    operands = cast(target_score, wide), cast(source_score, wide), cast(v, dtype), None, bias
    return _attend(g, "Additive", operands, 1.0, _number(negative_slope, "negative_slope"), dropout)


def gatv2(
    g: Graph, source: Tensor, target: Tensor, weight: Tensor, *, negative_slope: float = 0.2, dropout: float = 0.0
) -> Tensor:
    """`attention` to `source`, with the score `weight · leaky_relu(source[j] + target[i])`. `weight` is like a row."""
    _check_factors(g, target, source, "target", "source")
    check_row(g, weight, "weight", source, "source")
    dtype = result_type("source", source, target, weight)
    operands = cast(target, dtype), cast(source, dtype), None, cast(weight, widened(dtype)), None
    return _attend(g, "Rectified", operands, 1.0, _number(negative_slope, "negative_slope"), dropout)
