"""The sparse products as PyTorch operators, which `registration.py` completes. Importing this imports PyTorch.

A matrix is given by its handle's `key`. `transposed` says that it is the transpose of what is stored, and `values`, if
given, replace its own. Sizes and types are arguments, since tracing can't look into a key.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsegpu.dense import call, engine
from sparsegpu.dense.tiles import Term
from sparsegpu.matrix.build import with_shared_values
from sparsegpu.matrix.handle import Handle, storage_for
from sparsegpu.product.aggregation import aggregate, row_shares
from sparsegpu.product.biased import multiply_and_add
from sparsegpu.product.dispatch import multiply
from sparsegpu.product.kernels import sampled
from sparsegpu.product.product import check_device
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import Shape, View, as_view, view_of
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.replay import Recorder, replayed
from sparsegpu.structure.storage import Oriented
from sparsegpu.torch.eager import operator

Work = Callable[[LaunchContext, Oriented, list[View], View], None]  # given the matrix, the inputs and the target


def as_key(memory: Any) -> Tensor:
    if not torch.is_inference_mode_enabled():
        return torch.frombuffer(memory, dtype=torch.int64)
    with torch.inference_mode(False):  # or it could not be saved for a backward pass
        return as_key(memory)


Handle.make_keys_with(as_key)


def _run(
    work: Work,
    options: tuple[Any, ...] | None,
    matrix: tuple[Tensor, bool, Tensor | None],
    inputs: dict[str, Tensor],
    shape: Shape,
    dtype: torch.dtype,
) -> Tensor:
    """`matrix` is its key, `transposed` and `values`. With `options`, which name the work, it may be replayed."""
    key, transposed, values = matrix
    original, kind = storage_for(int(key)), dtypes.supported(dtype, "the result")

    def checked(tensor: Tensor, name: str) -> View:
        check_device(original.device, view := as_view(tensor.detach(), name), name)
        return view

    def compute(recorder: Recorder | None) -> Any:
        storage, is_transposed = original, transposed
        if values is not None:
            storage, is_transposed = with_shared_values(original, transposed, checked(values, "values")), False
            storage.values.is_operand = True
        views = [checked(tensor, name) for name, tensor in inputs.items()]
        return call.run(
            lambda context, *arrays: work(context, (storage, is_transposed), *arrays),
            views,
            call.Result(shape, kind),
            storage.device,
            storage.context,
            original.described(recorder),
        )

    arrays = tuple(inputs.values()) if values is None else (*inputs.values(), values)
    result: Tensor = (
        replayed(original.replays, (*options, transposed, kind), arrays, None, compute) if options else compute(None)
    )
    return result


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def as_matrix(dense: Tensor, axis: int) -> Tensor:
    """With `axis` as its rows."""
    moved = dense.movedim(axis, 0)  # a batch of gradients from `torch.autograd` has no `flatten`
    return moved if moved.ndim == 2 else moved.reshape(moved.shape[0], math.prod(moved.shape[1:]))


@operator
def product(
    key: Tensor,
    transposed: bool,
    values: Tensor | None,
    dense: Tensor,
    trans_a: bool,
    axis: int,
    rows: int,
    dtype: torch.dtype,
    is_mean: bool,
    bias: Tensor | None,
) -> Tensor:
    """The matrix, or with `trans_a` its transpose, times `dense` along `axis`. A sum may have a `bias` of `dtype`."""

    def work(context: LaunchContext, matrix: Oriented, views: list[View], target: View) -> None:
        operands = (matrix[0], matrix[1] != trans_a), views[0].leading(axis), target.leading(axis)
        if is_mean:
            aggregate(context, *operands, "mean")
        elif bias is not None:
            multiply_and_add(context, *operands, views[1])
        else:
            multiply(context, *operands, may_overlap=False)

    shape = list(dense.shape)
    shape[axis] = rows
    inputs = {"B": dense} if bias is None else {"B": dense, "bias": bias}
    options = "product", trans_a, axis, is_mean, bias is None
    return _run(work, options, (key, transposed, values), inputs, tuple(shape), dtype)


@operator
def sample(key: Tensor, transposed: bool, x: Tensor, y: Tensor, nnz: int, dtype: torch.dtype) -> Tensor:
    """`x @ y.T` at the matrix's entries."""
    return _run(_sample, ("sample",), (key, transposed, None), {"X": x, "Y": y}, (nnz,), dtype)


@operator
def sample_winners(
    key: Tensor, transposed: bool, x: Tensor, y: Tensor, winners: Tensor, nnz: int, dtype: torch.dtype
) -> Tensor:
    inputs = {"X": x, "Y": y, "winners": winners.contiguous()}
    return _run(_sample, ("sample",), (key, transposed, None), inputs, (nnz,), dtype)


def _sample(context: LaunchContext, matrix: Oriented, views: list[View], target: View) -> None:
    sampled.sample(context, matrix[0].pattern_for(matrix[1], context), views[0], views[1], target, *views[2:])


def winner_type(dense: Tensor) -> torch.dtype:
    return torch.int32 if dense.shape[0] < 1 << 31 else torch.int64


@operator
def extreme(
    key: Tensor, transposed: bool, values: Tensor | None, dense: Tensor, is_max: bool, rows: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The extreme terms, in the product's widened type `dtype`, and their winners. `dense` is beside the matrix."""
    winners, reduce = dense.new_empty((rows, dense.shape[1]), dtype=winner_type(dense)), "max" if is_max else "min"

    def work(context: LaunchContext, matrix: Oriented, views: list[View], target: View) -> None:
        multiply(context, matrix, views[0], target, reduce=reduce, winners=views[1], may_overlap=False)

    inputs = {"B": dense, "winners": winners}
    return _run(work, (reduce,), (key, transposed, values), inputs, tuple(winners.shape), dtype), winners


@operator
def extreme_gradient(
    key: Tensor, transposed: bool, values: Tensor | None, gradient: Tensor, winners: Tensor, rows: int
) -> Tensor:
    def work(context: LaunchContext, matrix: Oriented, views: list[View], target: View) -> None:
        multiply(context, (matrix[0], not matrix[1]), views[0], target, reduce="gradient", winners=views[1])

    inputs = {"the gradient": gradient, "winners": winners.contiguous()}
    return _run(work, ("gradient",), (key, transposed, values), inputs, (rows, gradient.shape[1]), gradient.dtype)


@operator
def look_up(key: Tensor, transposed: bool, what: str, like: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    """A copy of the matrix's "values", "indices" or "indptr", or its rows' "shares" in a mean, beside `like`."""

    def work(context: LaunchContext, matrix: Oriented, _: list[View], target: View) -> None:
        storage = matrix[0]
        if what == "shares":
            source = row_shares(context, storage.pattern_for(transposed, context))
        elif what == "values":
            source = storage.values_for(context, transposed)
        else:
            context.uses(pattern := storage.pattern_for(transposed, context))
            source = view_of(getattr(pattern, what))
        engine.combine(context, [Term(source)], (), target, source.dtype)

    return _run(work, None, (key, transposed, None), {"B": like}, (count,), dtype)


@operator
def winning_terms(
    key: Tensor, transposed: bool, values: Tensor | None, dense: Tensor, winners: Tensor, dtype: torch.dtype
) -> Tensor:
    """The terms that `winners` name. `sample_winners` and `extreme_gradient` are its gradients."""
    rows, nnz, device = winners.shape[0], storage_for(int(key)).pattern.nnz, dense.device
    if not nnz:
        return dense.new_zeros(winners.shape, dtype=dtype)
    if values is None:
        values = look_up(key, transposed, "values", dense, nnz, widened(dtype))
    indices = look_up(key, transposed, "indices", dense, nnz, torch.int64)
    indptr = look_up(key, transposed, "indptr", dense, rows + 1, torch.int64)
    # A winner is a column. Its entry is found by its place in the flattened matrix, since those places ascend.
    starts, columns = torch.arange(rows, device=device) * dense.shape[0], winners.long().clamp(min=0)
    places = starts.repeat_interleave(indptr.diff(), output_size=nnz) + indices
    entries = torch.searchsorted(places, (starts[:, None] + columns).contiguous()).clamp(max=nnz - 1)
    terms = values[entries].to(widened(dtype)) * dense.gather(0, columns).to(widened(dtype))
    return terms.masked_fill(winners < 0, 0).to(dtype).contiguous()
