"""The two operations behind every dense call, on either device, for any extents and any overlap."""

import math
from collections.abc import Sequence

import numpy as np

from sparsegpu.dense import cpu
from sparsegpu.dense.contraction.contraction import contract
from sparsegpu.dense.elementwise import elementwise
from sparsegpu.dense.elementwise.copy import copy, packed
from sparsegpu.dense.reduction import reduction
from sparsegpu.dense.tiles import (
    NEUTRAL,
    PLAIN,
    Binary,
    Comparison,
    Epilogue,
    Factor,
    Operators,
    Term,
    Unary,
    compute_type,
)
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import View
from sparsegpu.runtime.context import LaunchContext, with_cpu_twin
from sparsegpu.runtime.dtypes import INT64, UINT64, DType


def _is_same(view: View, target: View) -> bool:
    """Whether each element lies where the target's does, so that a thread can read it and then write there."""
    strides = zip(target.shape, view.strides, target.strides, strict=True)
    in_step = all(extent == 1 or own == theirs for extent, own, theirs in strides)
    return in_step and view.pointer == target.pointer and view.dtype.itemsize == target.dtype.itemsize


def combine(context: LaunchContext, terms: Sequence[Term], operators: Operators, target: View, dtype: DType) -> None:
    """`target` becomes the terms, joined from left to right in the type `dtype`. They have its shape."""
    if 0 in target.shape:
        return
    source, scalar, unary = terms[0]
    is_copy = len(terms) == 1 and scalar == 1 and unary is Unary.IDENTITY
    compute = source.dtype if source and is_copy else dtypes.sum_type(dtype)
    if operators:
        compute = compute_type(operators[0], dtype)
    overlapping = [view for view, weight, _ in terms if view and weight and view.may_overlap(target)]
    if not all(_is_same(view, target) for view in overlapping):
        staged = context.scratch(target.shape, target.dtype)
        combine(context, terms, operators, staged, dtype)
        copy(context, staged, target)
    elif source and is_copy and not overlapping:
        copy(context, source, target)
    else:
        elementwise.combine(context, terms, operators, target, compute)


def compare(context: LaunchContext, left: View, comparison: Comparison, right: View, target: View) -> None:
    """As NumPy does, for views of the target's shape."""
    terms, dtype = [Term(left), Term(right)], dtypes.promoted(left.dtype, right.dtype)
    if dtypes.is_exact(dtype) or not (dtypes.is_exact(left.dtype) and dtypes.is_exact(right.dtype)):
        combine(context, terms, (comparison,), target, dtype)
        return
    # No type holds both uint64 and a signed one. Where the signed number is negative, that decides.
    combine(context, terms, (comparison,), target, UINT64)
    signed, example = (left, (-1, 0)) if left.dtype.kind == "i" else (right, (0, -1))
    holds = getattr(np, comparison.name.lower())(*example)
    operators = (Comparison.LESS, Binary.MAX) if holds else (Comparison.GREATER_EQUAL, Binary.MIN)
    combine(context, [Term(signed), Term(None, 0), Term(target)], operators, target, INT64)


def reduce(
    context: LaunchContext,
    factors: Sequence[Factor],
    target: View,
    dtype: DType,
    epilogue: Epilogue = PLAIN,
    operator: Binary = Binary.ADD,
) -> None:
    """Reduce one factor, or sum the product of two, in the type `dtype`."""
    if 0 in target.shape:
        return
    count = math.prod(factors[0].view.shape[len(target.shape) :])
    old = [Term(target, epilogue.beta, epilogue.unary)] if epilogue.beta else []
    if count == 0 or not epilogue.alpha:
        empty = Term(None, epilogue.alpha and epilogue.alpha * NEUTRAL[operator])
        combine(context, [empty, *old], (Binary.ADD,) * len(old), target, dtype)
    elif count == 1:
        views = [_along(view, range(len(target.shape))) for view, _ in factors]
        weights = epilogue.alpha, 1
        terms = [Term(view, weight, it.unary) for view, weight, it in zip(views, weights, factors, strict=False)]
        combine(context, terms + old, (Binary.MUL,) * (len(terms) - 1) + (Binary.ADD,) * len(old), target, dtype)
    elif len(factors) == 2 and (presummed := _presummed(context, factors, len(target.shape), dtype)):
        reduce(context, presummed, target, dtype, epilogue)
    elif any(view.may_overlap(target) for view, _ in factors):
        staged = packed(context, target) if epilogue.beta else context.scratch(target.shape, target.dtype)
        reduce(context, factors, staged, dtype, epilogue, operator)
        copy(context, staged, target)
    else:
        _reduce_apart(context, factors, operator, target, dtype, epilogue)


@with_cpu_twin(cpu.reduce)
def _reduce_apart(
    context: LaunchContext, factors: Sequence[Factor], operator: Binary, target: View, dtype: DType, epilogue: Epilogue
) -> None:
    if len(factors) == 1:
        reduction.reduce(context, factors, operator, target, dtypes.sum_type(dtype), epilogue)
    else:
        contract(context, factors, target, dtype, epilogue)


def _presummed(context: LaunchContext, factors: Sequence[Factor], kept: int, dtype: DType) -> list[Factor] | None:
    """With one factor already summed over the axes that the other lacks, if there are such axes."""
    for (view, unary), other in factors, factors[::-1]:
        axes = range(len(view.shape))
        if alone := tuple([axis for axis in axes[kept:] if view.shape[axis] > 1 and not other.view.strides[axis]]):
            rest = tuple(axis for axis in axes if axis not in alone)
            own = tuple(axis for axis in rest if view.strides[axis])
            sums = context.scratch(tuple(view.shape[axis] for axis in own), dtypes.widened(dtype))
            reduce(context, [Factor(_along(view, own + alone), unary)], sums, dtype)
            partner, strides = _along(other.view, rest), dict(zip(own, sums.strides, strict=True))
            summed = sums.restrided(partner.shape, tuple(strides.get(axis, 0) for axis in rest))
            return [Factor(summed), Factor(partner, other.unary)]
    return None


def _along(view: View, axes: Sequence[int]) -> View:
    """Only these axes, at the start of the others."""
    return view.restrided(tuple([view.shape[axis] for axis in axes]), tuple([view.strides[axis] for axis in axes]))
