"""Replaces a model's pruned linear layers."""

import numbers
import warnings
from collections import Counter
from collections.abc import Hashable

import torch
from torch import Tensor, nn

from sparsegpu.torch.linear import WEIGHT_HOOKS, SparseLinear, present_tensors

_TYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128}
_HOOK_TABLES = "_forward_hooks", "_backward_hooks", "_backward_pre_hooks"


def sparsify(model: nn.Module, min_sparsity: float = 0.5) -> nn.Module:
    """Replace, in place, each `nn.Linear` whose weight has at least this share of zeros, and return the model.

    A layer that a `SparseLinear` can't stand for is left, with a warning that says why. A model that is itself such a
    `Linear` can't be changed in place, so its replacement is returned. Make the optimizer afterwards.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(min_sparsity, bool) or not isinstance(min_sparsity, numbers.Real):
        raise TypeError(f"min_sparsity must be a number from 0 to 1, not {type(min_sparsity).__name__}")
    if not 0 <= min_sparsity <= 1:
        raise ValueError(f"min_sparsity must be from 0 to 1, not {min_sparsity}")

    owners, replacements, left = _owners(model), {}, []
    for name, module in model.named_modules():
        if not isinstance(module, nn.Linear):
            continue
        if not (reason := _why_unreadable(module)):
            weight = present_tensors(module)[0].detach()
            if not weight.numel() or int((weight == 0).sum()) / weight.numel() < min_sparsity:
                continue
        if reason := reason or _why_irreplaceable(module, owners):
            left.append(f"{name or 'the model'} ({reason})")
        else:
            replacements[id(module)] = SparseLinear(module)
    if left:  # before any change, since a warning may be raised as an error
        warnings.warn(f"sparsify left these layers dense: {', '.join(left)}", stacklevel=2)
    for parent in list(model.modules()):
        for name, child in list(parent._modules.items()):  # `named_children` would skip a second use
            if id(child) in replacements:
                parent.register_module(name, replacements[id(child)])
    return replacements.get(id(model), model)


def _has_values(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and (tensor.is_cuda or tensor.is_cpu)
    )


def _identity(parameter: Tensor) -> Hashable:
    """Parameters may also be tied by sharing their memory."""
    return (parameter.device, parameter.data_ptr()) if _has_values(parameter) and parameter.numel() else id(parameter)


def _owners(model: nn.Module) -> Counter[Hashable]:
    """How many modules have each parameter. A module that is used twice counts once."""
    return Counter(_identity(it) for module in model.modules() for it in module.parameters(recurse=False))


def _why_unreadable(linear: nn.Linear) -> str | None:
    if any(nn.parameter.is_lazy(it) or it.is_meta for it in linear.parameters()):
        return "it has no values yet"
    if not all(_has_values(it) and it.dtype in _TYPES for it in linear.parameters()):
        return "its parameters are not plain floating tensors on the CPU or a CUDA device"
    return None


def _why_irreplaceable(linear: nn.Linear, owners: Counter[Hashable]) -> str | None:
    if getattr(linear.forward, "__func__", None) is not nn.Linear.forward:
        return "it has its own forward"
    if any(owners[parameter] > count for parameter, count in _owners(linear).items()):
        return "a parameter is tied to another module"
    has_own_hook = not all(isinstance(hook, WEIGHT_HOOKS) for hook in linear._forward_pre_hooks.values())
    if has_own_hook or any(getattr(linear, table) for table in _HOOK_TABLES):
        return "it has hooks"
    # Pruning and normalizing keep what they need under names such as `weight_orig`.
    members = [*linear._parameters, *linear._buffers, *linear._modules]
    if any(name.partition("_")[0] not in ("weight", "bias", "parametrizations") for name in members):
        return "it holds more than a weight and a bias"
    return None
