"""How `vmap` runs a batch of products as one."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from sparsegpu.torch.derivatives import along
from sparsegpu.torch.eager import Arguments, Axes, Batch, Batched, replaced
from sparsegpu.torch.operators import look_up, product


def product_batch(size: int, axes: Axes, arguments: Arguments) -> Batched | None:
    """The batch is one more axis of the dense operand, which may have any number."""
    _, _, of_values, of_dense, *_, of_bias = axes
    axis, bias = arguments[5], arguments[9]
    if of_values is not None:
        return None
    moved = axis + 1 if of_dense is not None and of_dense <= axis else axis
    found = product(*replaced(arguments, {5: moved, 9: bias if of_bias is None else None}))
    if of_bias is None:
        return found, of_dense
    found = found[None] if of_dense is None else found.movedim(of_dense, 0)
    bias = bias.movedim(of_bias, 0).reshape(size, *[1] * axis, found.shape[axis + 1])
    return found + along(bias, axis + 1, found.ndim), 0


def side_by_side(call: Callable[..., Any], *matrices: int) -> Batch:
    """For an operator that treats each column of its `matrices` alone: a batch of those is more columns."""

    def batch(size: int, axes: Axes, arguments: Arguments) -> Batched | None:
        if axes[2] is not None:  # each item has its own values
            return None
        stacks = {
            at: arguments[at][:, None].expand(-1, size, -1) if axes[at] is None else arguments[at].movedim(axes[at], 1)
            for at in matrices
        }
        found = call(*replaced(arguments, {at: it.flatten(1) for at, it in stacks.items()}))
        shape = stacks[matrices[0]].shape[1:]
        if isinstance(found, Tensor):
            return found.reshape(found.shape[0], *shape), 1
        return tuple(it.reshape(it.shape[0], *shape) for it in found), 1

    return batch


def look_up_batch(size: int, axes: Axes, arguments: Arguments) -> Batched:
    return look_up(*arguments), None  # it reads nothing of `like`
