"""A layer's linear maps in fewer launches and passes, where nobody could tell that their modules were not called."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.nn.modules import module as modules
from torch_geometric.nn import Linear

from sparsegpu.graph.totals import sum_of_rows

_LARGE = 1 << 22  # with fewer elements, a pass over a result takes less time than a launch


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    )


def is_plain(module: nn.Module) -> bool:
    """Whether calling it is just `linear` with its weight and bias. A lazy one has a hook until its first call."""
    return (
        type(module) is Linear
        and not has_hooks(module)
        and "forward" not in module.__dict__
        and type(module._parameters.get("weight")) in (nn.Parameter, Tensor)
        and not (modules._global_forward_pre_hooks or modules._global_forward_hooks)
        and not (modules._global_backward_pre_hooks or modules._global_backward_hooks)
    )


def is_autocast(x: Tensor) -> bool:
    return x.dtype != torch.float64 and torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")


def gain_of_mapping_first(module: Any, x: Tensor) -> int:
    """How many fewer columns a sum over the edges reads, backward pass included, if `module` comes before it.

    A sum of features that need no gradient has no backward pass, so a first layer may gain by summing the wider side.
    """
    columns: int = module.out_channels
    if not torch.is_grad_enabled() or torch._C._get_tracing_state():  # a trace is checked with gradients off
        return x.shape[1] - columns
    return 2 * (x.shape[1] - columns) if x.requires_grad else x.shape[1] - 2 * columns


def plus_root(module: Any, x: Tensor, root: Any, target: Any) -> Tensor:
    """`module(x) + root(target)`, where `root` may be None. The second product adds to the first in place."""
    if root is not None and not is_autocast(target) and is_plain(module) and is_plain(root) and root.bias is None:
        return linear(x, module.weight, module.bias).addmm_(target, root.weight.t())
    out: Tensor = module(x) if root is None else module(x) + root(target)
    return out


def apply_each(x: Tensor, *linears: Any) -> Sequence[Tensor]:
    """Each module's result for the same features."""
    if all(is_plain(it) for it in linears):
        return project(x, [it.weight for it in linears], [it.bias for it in linears])
    return [it(x) for it in linears]


def project(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> Sequence[Tensor]:
    """`linear` with each weight and its bias.

    One wide product makes the fewest launches and casts, but its backward pass must first join the gradients. So large
    results get a product for each weight. The compiler fuses the additions of those by itself.
    """
    if not torch.compiler.is_compiling():
        if x.shape[0] * weights[0].shape[0] < _LARGE or is_autocast(x):
            given = [it for it in biases if it is not None]
            if len(given) in (0, len(biases)):
                wide = linear(x, torch.cat(list(weights)), torch.cat(given) if given else None)
                return wide.split_with_sizes([it.shape[0] for it in weights], 1)
        elif x.requires_grad:
            return _Projections.apply(x, *weights, *biases)  # type: ignore[no-untyped-call, no-any-return]
    return [linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]


class _Projections(torch.autograd.Function):
    """Each backward product adds to the gradient of `x` as it goes. Autograd would make three more passes for each."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
        count = len(parameters) // 2
        return tuple(linear(x, parameters[at], parameters[count + at]) for at in range(count))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
        ctx.save_for_backward(*inputs[: 1 + len(output)])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, *weights), count = ctx.saved_tensors, len(gradients)
        with torch.autocast(x.device.type, enabled=False):
            of_x = gradients[0] @ weights[0]
            for gradient, weight in zip(gradients[1:], weights[1:], strict=True):
                of_x.addmm_(gradient, weight)
            of_weights = [it.t() @ x if ctx.needs_input_grad[1 + at] else None for at, it in enumerate(gradients)]
        wanted = ctx.needs_input_grad[1 + count :]
        of_biases = [sum_of_rows(it) if is_wanted else None for it, is_wanted in zip(gradients, wanted, strict=True)]
        return of_x, *of_weights, *of_biases
