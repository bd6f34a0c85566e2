"""A graph's work as PyTorch operators, with their gradients. Sizes are arguments, since tracing can't read a key."""

from typing import Any

import torch
from torch import Tensor

from sparsegpu.graph.building import built
from sparsegpu.graph.structure import Attention, Layout, empty_key, heads_and_depth, key_for, structure_for
from sparsegpu.graph.totals import sum_of_rows
from sparsegpu.torch.eager import operator, register
from sparsegpu.torch.operators import widened


@operator
def build_graph(edge_index: Tensor, sources: int, targets: int, loops: bool, check: bool) -> Tensor:
    return key_for(built(edge_index, Layout(sources, targets, loops, flipped=False), check))


@operator
def count_edges(key: Tensor, reverse: bool, rows: int, device: str) -> Tensor:
    return structure_for(key).degrees(reverse)


register(build_graph, lambda *_: empty_key())
register(count_edges, lambda key, reverse, rows, device: torch.empty(rows, dtype=torch.int64, device=device))


@operator
def sum_edges(
    key: Tensor,
    reverse: bool,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: Tensor | None,
    scaling: str,
    rows: int,
) -> Tensor:
    """A sum with weights runs forward if it is a mean, and is never symmetric."""
    structure = structure_for(key)
    if structure.tuned_sum is None or weight is not None or eps is not None:
        return structure.sum(reverse, x, weight, bias, eps, scaling)
    total = structure.tuned_sum(reverse, x, scaling)
    return total if bias is None else total.add_(bias)


@operator
def dot_edges(key: Tensor, target: Tensor, source: Tensor, by_head: bool, edges: int) -> Tensor:
    return structure_for(key).dot(target, source, by_head)


def _empty_sum(key: Tensor, reverse: bool, x: Tensor, *others: Any) -> Tensor:
    return x.new_empty((others[-1], *x.shape[1:]))


def _save_sum(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.key, ctx.reverse, x, weight, _, eps, ctx.scaling, _ = inputs
    ctx.rows = x.shape[0]
    is_read = (weight is not None and weight.requires_grad) or (eps is not None and eps.requires_grad)
    ctx.save_for_backward(x if is_read else None, weight, eps)


def _sum_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight, eps), wanted = ctx.saved_tensors, ctx.needs_input_grad
    by_x = by_weight = None
    if wanted[2]:
        by_x = sum_edges(ctx.key, not ctx.reverse, gradient, weight, None, eps, ctx.scaling, ctx.rows)
    if wanted[3]:
        target, source = (x, gradient) if ctx.reverse else (gradient, x)
        if ctx.scaling == "mean":
            degrees = count_edges(ctx.key, False, target.shape[0], str(target.device)).clamp(min=1)
            wide = widened(target.dtype)
            target, source = target.to(wide) / degrees.view(-1, *[1] * (target.ndim - 1)), source.to(wide)
        by_weight = dot_edges(ctx.key, target, source, weight.ndim > 1, weight.shape[0])
    by_bias = sum_of_rows(gradient) if wanted[4] else None
    by_eps = (gradient * x).sum(dtype=eps.dtype).view(1) if wanted[5] else None
    return None, None, by_x, by_weight, by_bias, by_eps, None, None


def _empty_dots(key: Tensor, target: Tensor, source: Tensor, by_head: bool, edges: int) -> Tensor:
    shape = (edges, heads_and_depth(target)[0]) if by_head else (edges,)
    return target.new_empty(shape, dtype=widened(target.dtype))


def _save_dots(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.key, target, source, _, _ = inputs
    ctx.save_for_backward(target, source)


def _dots_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (target, source), wanted = ctx.saved_tensors, ctx.needs_input_grad
    by_target = sum_edges(ctx.key, False, source, gradient, None, None, "sum", target.shape[0]) if wanted[1] else None
    by_source = sum_edges(ctx.key, True, target, gradient, None, None, "sum", source.shape[0]) if wanted[2] else None
    return None, by_target, by_source, None, None


register(sum_edges, _empty_sum, (_save_sum, _sum_backward))
register(dot_edges, _empty_dots, (_save_dots, _dots_backward))


@operator
def best_edges(key: Tensor, x: Tensor, weight: Tensor | None, is_max: bool, rows: int) -> tuple[Tensor, Tensor]:
    return structure_for(key).extreme(x, weight, is_max)


@operator
def best_edges_backward(key: Tensor, x: Tensor, weight: Tensor | None, best: Tensor, share: Tensor) -> list[Tensor]:
    return structure_for(key).extreme_gradients(x, weight, best, share)


def _empty_like_each(*tensors: Tensor | None) -> list[Tensor]:
    return [it.new_empty(it.shape) for it in tensors if it is not None]


def _empty_best(key: Tensor, x: Tensor, weight: Any, is_max: bool, rows: int) -> tuple[Tensor, Tensor]:
    return x.new_empty((rows, *x.shape[1:])), x.new_empty((rows, *x.shape[1:]))


def _save_best(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.key, x, weight, _, _ = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(x, weight, *output)


def _best_backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, best, ties = ctx.saved_tensors
    by_x, *by_weight = best_edges_backward(ctx.key, x, weight, best, gradient / ties.clamp(min=1))
    return None, by_x, by_weight[0] if by_weight else None, None, None


register(best_edges, _empty_best, (_save_best, _best_backward))
register(best_edges_backward, lambda key, x, weight, best, share: _empty_like_each(x, weight))


def _attention(score: str, tensors: tuple[Any, ...], scale: float | None, slope: float, dropout: float) -> Attention:
    target, source, values, weight, bias, seed = tensors
    scale = max(1, target.shape[-1]) ** -0.5 if scale is None else scale
    return Attention(score, target, source, values, weight, bias, seed, scale, slope, dropout)


@operator
def attend(
    key: Tensor,
    target: Tensor,
    source: Tensor,
    values: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    score: str,
    scale: float | None,
    slope: float,
    dropout: float,
) -> tuple[Tensor, Tensor]:
    tensors = target, source, values, weight, bias, seed
    return structure_for(key).attend(_attention(score, tensors, scale, slope, dropout))


@operator
def attend_backward(
    key: Tensor,
    normalizers: Tensor,
    gradient: Tensor,
    target: Tensor,
    source: Tensor,
    values: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    score: str,
    scale: float | None,
    slope: float,
    dropout: float,
) -> list[Tensor]:
    attention = _attention(score, (target, source, values, weight, bias, seed), scale, slope, dropout)
    return structure_for(key).attention_gradients(attention, normalizers, gradient)


def _empty_attention(key: Tensor, target: Tensor, source: Tensor, values: Tensor | None, *_: Any) -> Any:
    summed, rows = source if values is None else values, target.shape[0]
    normalizers = summed.new_empty((rows, heads_and_depth(summed)[0], 2), dtype=widened(summed.dtype))
    return summed.new_empty((rows, *summed.shape[1:])), normalizers


def _save_attention(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.key, ctx.options = inputs[0], inputs[7:]
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(output[1], *inputs[1:7])


def _attention_backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    normalizers, *tensors = ctx.saved_tensors
    found = iter(attend_backward(ctx.key, normalizers, gradient, *tensors, *ctx.options))
    return None, *[None if it is None else next(found) for it in tensors[:5]], *[None] * 5


register(attend, _empty_attention, (_save_attention, _attention_backward))
register(attend_backward, lambda key, normalizers, gradient, *operands: _empty_like_each(*operands[:5]))
