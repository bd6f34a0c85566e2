"""The dense kernels' twins for the CPU, through NumPy."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sparsegpu.dense.tiles import NEUTRAL, Arithmetic, Binary, Comparison, Epilogue, Factor, Operators, Term, Unary
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import View
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.dtypes import DType


def _sigmoid(x: Any) -> Any:
    small = np.exp(np.where(x.real < 0, x, -x))
    return np.where(x.real < 0, small, 1) / (1 + small)


_BINARY: dict[int, Any] = {Binary.ADD: np.add, Binary.MUL: np.multiply, Binary.MAX: np.maximum, Binary.MIN: np.minimum}
_BINARY |= {operator: getattr(np, operator.name.lower()) for operator in (*Arithmetic, *Comparison)}
# NumPy has the other operators under their own names.
_UNARY: dict[int, Callable[[Any], Any]] = {
    Unary.IDENTITY: np.asarray,
    Unary.RELU: lambda x: np.maximum(x, 0),
    Unary.RCP: np.reciprocal,
    Unary.SIGMOID: _sigmoid,
    Unary.NEG: np.negative,
}


def _value(term: Term, compute: DType) -> Any:
    scalar = np.frombuffer(dtypes.scalar_bytes(term.scalar, compute), compute)[0]
    if term.view is None or not term.scalar:
        return scalar
    # A broadcast axis is computed once.
    array = term.view.owner[(*(slice(None if stride else 1) for stride in term.view.strides), ...)]
    value = (_UNARY.get(term.unary) or getattr(np, term.unary.name.lower()))(array.astype(compute, copy=False))
    return value if term.scalar == 1 else scalar * value


def _store(value: Any, target: View) -> None:
    if dtypes.is_float8(target.dtype) and value.dtype != target.dtype:
        largest = dtypes.largest(target.dtype)
        value = np.clip(value.astype(np.float64), -largest, largest)
    target.owner[...] = value.copy() if np.may_share_memory(value, target.owner) else value


def move(_: LaunchContext, source: View, target: View) -> None:
    target.owner[...] = source.owner


def combine(_: LaunchContext, terms: Sequence[Term], operators: Operators, target: View, compute: DType) -> None:
    with np.errstate(all="ignore"):
        value = _value(terms[0], compute)
        for operator, term in zip(operators, terms[1:], strict=True):
            value = _BINARY[operator](value, _value(term, compute))
        _store(np.asarray(value), target)


def reduce(
    _: LaunchContext, factors: Sequence[Factor], operator: Binary, target: View, dtype: DType, epilogue: Epilogue
) -> None:
    # NumPy adds some axes term by term, which would lose float32's accuracy.
    compute = dtypes.sum_type(dtype) if dtypes.is_exact(dtype) else dtypes.precise(dtype)
    shape, kept = factors[0].view.shape, len(target.shape)
    with np.errstate(all="ignore"):
        values = [np.asarray(_value(Term(view, 1, unary), compute)) for view, unary in factors]
        if len(values) == 1:
            summed = tuple(range(kept, len(shape)))
            total = _BINARY[operator].reduce(
                np.broadcast_to(values[0], shape), summed, compute, initial=NEUTRAL[operator]
            )
        else:
            axes = list(range(len(shape)))
            total = np.einsum(values[0], axes, values[1], axes, axes[:kept], optimize=True)
        if epilogue.alpha != 1:
            total = total * _value(Term(None, epilogue.alpha), compute)
        if epilogue.beta:
            total = total + _value(Term(target, epilogue.beta, epilogue.unary), compute)
        _store(np.asarray(total), target)
