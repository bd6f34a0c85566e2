"""The derivatives of the products' operators, in reverse and forward mode."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsegpu.torch.eager import Arguments, Tangent, replaced
from sparsegpu.torch.operators import (
    as_matrix,
    extreme_gradient,
    look_up,
    product,
    sample,
    sample_winners,
    winning_terms,
)


def _gradient_type(gradient: Tensor, dtype: torch.dtype) -> torch.dtype:
    """What to compute an input's gradient in: a real input's is the real part of a complex one."""
    return gradient.dtype if gradient.is_complex() else dtype


def _as_gradient(found: Tensor, dtype: torch.dtype) -> Tensor:
    return found if found.dtype == dtype else (found if dtype.is_complex else found.real).to(dtype)


def _save(ctx: Any, key: Tensor, *tensors: Tensor | None) -> None:
    ctx.key = key  # a hook may save a copy, which would not keep the matrix alive
    ctx.save_for_backward(key, *tensors)


def save_product(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    key, ctx.transposed, values, dense, ctx.trans_a, ctx.axis, _, _, ctx.is_mean, _ = inputs
    ctx.inner, ctx.dtype = dense.shape[ctx.axis], dense.dtype
    _save(ctx, key, values, dense if values is not None and values.requires_grad else None)


def product_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    key, values, dense = ctx.saved_tensors
    of_values = of_dense = of_bias = None
    if ctx.needs_input_grad[9]:
        others = [axis for axis in range(gradient.ndim) if axis != ctx.axis]
        of_bias = gradient.sum(others) if others else gradient
    if ctx.is_mean:
        like, rows = torch.empty(0, device=gradient.device), gradient.shape[ctx.axis]
        shares = look_up(key, ctx.transposed, "shares", like, rows, gradient.real.dtype)
        gradient = gradient * along(shares, ctx.axis, gradient.ndim)
    if ctx.needs_input_grad[2]:
        sides = as_matrix(gradient, ctx.axis), as_matrix(dense.conj(), ctx.axis)
        x, y = sides[::-1] if ctx.trans_a else sides
        of_values = _as_gradient(
            sample(key, ctx.transposed, x, y, values.shape[0], _gradient_type(gradient, values.dtype)), values.dtype
        )
    if ctx.needs_input_grad[3]:
        options = not ctx.trans_a, ctx.axis, ctx.inner, _gradient_type(gradient, ctx.dtype), False, None
        of_dense = _as_gradient(product(key, ctx.transposed, values, gradient.conj(), *options).conj(), ctx.dtype)
    return None, None, of_values, of_dense, *[None] * 5, of_bias


def save_sample(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    key, ctx.transposed, x, y, *_ = inputs
    _save(ctx, key, x, y)


def sample_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    key, x, y = ctx.saved_tensors

    def of(own: Tensor, other: Tensor, trans_a: bool) -> Tensor:
        options = trans_a, 0, own.shape[0], _gradient_type(gradient, own.dtype), False, None
        return _as_gradient(product(key, ctx.transposed, gradient, other.conj(), *options), own.dtype)

    needs_x, needs_y = ctx.needs_input_grad[2:4]
    return None, None, of(x, y, False) if needs_x else None, of(y, x, True) if needs_y else None, None, None


def save_extreme(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    key, ctx.transposed, values, dense, *_ = inputs
    _save(ctx, key, values, dense, output[1])
    ctx.set_materialize_grads(False)


def extreme_backward(ctx: Any, gradient: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    key, values, dense, winners = ctx.saved_tensors
    of_values = of_dense = None
    if gradient is not None and ctx.needs_input_grad[2]:
        of_values = sample_winners(key, ctx.transposed, gradient, dense, winners, values.shape[0], values.dtype)
    if gradient is not None and ctx.needs_input_grad[3]:
        of_dense = extreme_gradient(key, ctx.transposed, values, gradient, winners, dense.shape[0]).to(dense.dtype)
    return None, None, of_values, of_dense, None, None, None


def save_factors(ctx: Any, inputs: Arguments, output: Any) -> None:
    key, ctx.transposed, first, second, winners, *_ = inputs
    _save(ctx, key, first, second, winners)


def winning_terms_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return extreme_backward(ctx, gradient, None)[:-1]


def sample_winners_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    key, x, y, winners = ctx.saved_tensors
    of_x = of_y = None
    if ctx.needs_input_grad[2]:
        of_x = winning_terms(key, ctx.transposed, gradient, y, winners, x.dtype)
    if ctx.needs_input_grad[3]:
        of_y = extreme_gradient(key, ctx.transposed, gradient, x, winners, y.shape[0]).to(y.dtype)
    return None, None, of_x, of_y, None, None, None


def extreme_gradient_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    key, values, first, winners = ctx.saved_tensors
    of_values = of_first = None
    if ctx.needs_input_grad[2]:
        of_values = sample_winners(key, ctx.transposed, first, gradient, winners, values.shape[0], values.dtype)
    if ctx.needs_input_grad[3]:
        of_first = winning_terms(key, ctx.transposed, values, gradient, winners, first.dtype)
    return None, None, of_values, of_first, None, None


def bilinear(call: Callable[..., Tensor]) -> Tangent:
    """The product rule. Every operator has its two factors right after `key` and `transposed`."""

    def tangent(inputs: Arguments, _: Any, tangents: Arguments) -> Tensor:
        terms = [call(*replaced(inputs, {at: tangents[at]})) for at in (2, 3) if tangents[at] is not None]
        return sum(terms[1:], terms[0])

    return tangent


def product_tangent(inputs: Arguments, output: Tensor, tangents: Arguments) -> Any:
    _, _, of_values, of_dense, *_, of_bias = tangents
    if of_values is None and of_dense is None:
        found = torch.zeros_like(output)
    else:
        found = bilinear(product)((*inputs[:-1], None), output, tangents)
    return found if of_bias is None else found + along(of_bias, inputs[5], output.ndim)


def extreme_tangent(inputs: Arguments, output: tuple[Tensor, Tensor], tangents: Arguments) -> tuple[Tensor, None]:
    key, transposed, values, dense, *_, dtype = inputs
    return bilinear(winning_terms)((key, transposed, values, dense, output[1], dtype), None, tangents), None


def along(vector: Tensor, axis: int, ndim: int) -> Tensor:
    """Shaped to broadcast along `axis` of an array with `ndim` axes."""
    return vector.reshape(*vector.shape, *[1] * (ndim - 1 - axis))
