"""Checks PyTorch operands and calls the operators, in Python that `torch.compile` can trace whole."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from sparsegpu.matrix.handle import Handle, follow_writes
from sparsegpu.product.aggregation import check_reduce
from sparsegpu.product.kernels.sampled import check_factors
from sparsegpu.product.product import summed_axis
from sparsegpu.runtime.arrays.pytorch import is_intercepted, is_tracing, is_transformed
from sparsegpu.torch import operators
from sparsegpu.torch.operators import widened

Function = TypeVar("Function", bound=Callable[..., Any])


def run_while_compiling(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which does only this, but takes seconds to import."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@run_while_compiling
def _follow_writes(number: int) -> None:
    follow_writes(number)


STRIDED = torch.strided


def is_recorded(tensor: Tensor) -> bool:
    """Whether a product with it must go through an operator: for autograd, autocast, a transform or a tracer."""
    return (
        torch.compiler.is_compiling()
        or (tensor.requires_grad and torch.is_grad_enabled())
        or (torch._C._is_any_autocast_enabled() and autocast_type(tensor) is not None)
        or (is_intercepted() and (is_tracing() or is_transformed()))
        or forward_ad._current_level >= 0
    )


@run_while_compiling
def _is_exporting() -> bool:
    """Some versions' compiler takes `is_exporting` to be always true."""
    return torch.compiler.is_exporting()


def _is_traced() -> bool:
    return _is_exporting() if torch.compiler.is_dynamo_compiling() else is_intercepted() and is_tracing()


def _may_run_backward(tensor: Tensor) -> bool:
    return torch.is_grad_enabled() and (tensor.requires_grad or is_transformed())


def autocast_type(tensor: Tensor) -> torch.dtype | None:
    kind = "cuda" if tensor.is_cuda else "cpu"
    is_cast = torch.is_autocast_enabled(kind) and tensor.is_floating_point() and tensor.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if is_cast else None


def checked_dense(tensor: Tensor, name: str) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a PyTorch tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} must be dense, but its layout is {tensor.layout}")
    return tensor


def cast(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Even a `to` that does nothing costs host time."""
    return tensor if dtype is None or dtype == tensor.dtype else tensor.to(dtype)


def _is_exact(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def multiply(
    handle: Handle,
    transposed: bool,
    dense: Tensor,
    on_left: bool,
    values: Tensor | None = None,
    reduce: str = "sum",
    bias: Tensor | None = None,
) -> Tensor:
    """`matrix @ dense`, or `dense @ matrix.T` with the operand `on_left`. `transposed` transposes the matrix first.

    A sum may have a `bias`, with an element for each of the matrix's rows or broadcast, in the result's type.
    """
    name = "the input" if on_left else "B"
    rows, columns = handle.shape[::-1] if transposed else handle.shape
    shape = (columns, rows) if on_left else (rows, columns)
    axis = summed_axis(shape, tuple(checked_dense(dense, name).shape), on_left, "the matrix", name)
    if values is not None and checked_dense(values, "values").shape != (handle.nnz,):
        raise ValueError(f"values has the shape {tuple(values.shape)}, but the matrix has {handle.nnz} stored entries")
    if values is not None and values.device != dense.device:
        raise ValueError(f"values is on {values.device}, but {name} is on {dense.device}")
    if bias is not None and checked_dense(bias, "bias").shape != (rows,):
        product = multiply(handle, transposed, dense, on_left, values, reduce)
        return product + bias.to(product.dtype)
    if bias is not None and bias.device != dense.device:
        raise ValueError(f"bias is on {bias.device}, but {name} is on {dense.device}")

    value_type = getattr(torch, handle.type_name) if values is None else values.dtype
    narrow = None if value_type == torch.float64 or value_type.is_complex else autocast_type(dense)
    if narrow is not None:  # the values stay as they are, so that their gradient keeps its range
        dense = dense.to(narrow)
    full = torch.promote_types(value_type, dense.dtype)
    check_reduce(reduce, full.is_complex)
    if reduce == "mean" and _is_exact(full):
        dense, full = dense.double(), torch.float64
    is_traced = _is_traced()
    if values is None and is_traced:
        _follow_writes(handle.number)
    key, dtype = handle.key, narrow or full
    if values is None and handle.is_writable and (is_traced or _may_run_backward(dense)):
        values = operators.look_up(key, transposed, "values", dense.new_empty(0).detach(), handle.nnz, value_type)

    result: Tensor
    if reduce in ("sum", "mean"):
        is_mean, bias = reduce == "mean", None if bias is None else cast(bias, dtype)
        result = operators.product(
            key, transposed, values, dense, False, axis, rows, widened(full) if is_mean else dtype, is_mean, bias
        )
    else:
        beside = operators.as_matrix(dense, axis).to(handle.device)
        values = None if values is None else values.to(handle.device)
        flat, _ = operators.extreme(key, transposed, values, beside, reduce == "max", rows, widened(full))
        result = flat.reshape(rows, *dense.shape[:axis], *dense.shape[axis + 1 :]).movedim(0, axis).contiguous()
    return result if result.dtype == dtype and result.device == dense.device else result.to(dense.device, dtype)


def sample(handle: Handle, transposed: bool, x: Tensor, y: Tensor) -> Tensor:
    shape = handle.shape[::-1] if transposed else handle.shape
    check_factors(shape, checked_dense(x, "X").shape, checked_dense(y, "Y").shape)
    if x.device != y.device:
        raise ValueError(f"X is on {x.device}, but Y is on {y.device}")
    x, y = cast(x, autocast_type(x)), cast(y, autocast_type(y))
    dtype = torch.promote_types(x.dtype, y.dtype)
    result: Tensor = operators.sample(handle.key, transposed, cast(x, dtype), cast(y, dtype).T, handle.nnz, dtype)
    return result
