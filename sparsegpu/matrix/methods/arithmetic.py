"""Arithmetic, element by element: with a scalar, a dense array or another matrix."""

import functools
from typing import Any

import numpy as np

from sparsegpu.algebra.filtering import compressed, merged, without_zeros
from sparsegpu.algebra.mapping import applied, joined, paired
from sparsegpu.algebra.reducing.lines import Lines, Order
from sparsegpu.algebra.reducing.reducing import extremes
from sparsegpu.algebra.stacking import kronecker
from sparsegpu.dense import engine
from sparsegpu.dense.elementwise.copy import start_copy
from sparsegpu.dense.tiles import Arithmetic, Binary, Comparison, Operator, Term, Unary
from sparsegpu.matrix.methods import operands, products
from sparsegpu.matrix.methods.functions import against_number, cast, mapped, negated
from sparsegpu.matrix.methods.operands import OTHER, Sparse, UnsupportedError, number_in
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import View, view_of
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.dtypes import BOOL, DType, Scalar
from sparsegpu.structure.storage import Storage


def _promoted(dtype: DType, number: Any, name: str) -> tuple[Scalar, DType]:
    """The number as Python's, and NumPy's type for it with an array of `dtype`."""
    if isinstance(number, np.generic):
        dtype, number = dtypes.promoted(dtype, dtypes.supported(number.dtype, name)), number.item()
    elif dtypes.is_exact(dtype) or isinstance(number, complex):
        dtype = np.result_type(dtypes.widened(dtype), type(number)())
    if dtype.kind in "iu" and not np.iinfo(dtype).min <= number <= np.iinfo(dtype).max:
        raise operands.ScalarOverflowError(f"{name} is {number}, which the operation's type, {dtype}, can't hold")
    return number, dtype


def _factor(dtype: DType, number: Any, name: str) -> tuple[Scalar, DType]:
    """A factor or a divisor never raises a floating matrix's precision."""
    is_weak = isinstance(number, np.generic) and not dtypes.is_exact(dtype)
    return _promoted(dtype, number.item() if is_weak else number, name)


def _with_number(matrix: Sparse, operator: Operator, number: Scalar, dtype: DType) -> Storage:
    return mapped(matrix, lambda context, values: joined(context, values, operator, number, dtype))


def _with_matrix(left: Sparse, operator: Operator, right: Sparse) -> Storage:
    operands.check_shapes(left, right)
    with left.storage.working(right.storage) as context:
        return Storage(*merged(context, left.entries(), operator, right.entries()))


def _result_type(operator: Operator, own: DType, dense: DType) -> DType:
    """A quotient has that of a product with the reciprocal, which is how SciPy divides."""
    dtype = dtypes.promoted(own, dtypes.inexact(dense) if operator is Arithmetic.DIVIDE else dense)
    if operator is Arithmetic.SUBTRACT and dtype.kind == "b":
        raise TypeError("an array of bool can't be subtracted; call astype first")
    return dtype


def _to_dense(matrix: Sparse, operator: Operator, other: Any, is_reflected: bool = False) -> Any:
    def join(context: LaunchContext, own: View, dense: View, target: View) -> None:
        terms = (Term(dense), Term(own)) if is_reflected else (Term(own), Term(dense))
        engine.combine(context, terms, (operator,), target, target.dtype)

    return operands.with_dense(matrix, other, join, functools.partial(_result_type, operator))


def added(matrix: Sparse, other: Any, subtracts: bool = False, is_reflected: bool = False) -> Any:
    """Storage without zeros, or for a dense operand a dense array. If it `is_reflected`, `other` is on the left."""
    operator = Arithmetic.SUBTRACT if subtracts else Binary.ADD
    if isinstance(other, Sparse):
        left, right = (other, matrix) if is_reflected else (matrix, other)
        is_logical = subtracts and matrix.dtype == other.dtype == BOOL
        return _with_matrix(left, Comparison.NOT_EQUAL if is_logical else operator, right)
    if (number := number_in(other)) is None:
        if operands.dense_operand(matrix, other)[1] != matrix.shape:
            raise ValueError(f"{OTHER} has the shape {np.shape(other)}, which can't be broadcast to {matrix.shape}")
        return _to_dense(matrix, operator, other, is_reflected)
    if number != 0:
        raise UnsupportedError(f"{OTHER} is {number}, which would fill the matrix; use toarray(), or change its data")
    return negated(matrix) if subtracts and is_reflected else cast(matrix, matrix.dtype)


def _holds_multiples(matrix: Sparse, number: Any) -> bool:
    """Whether a matrix of integers can hold this number, and each value times it."""
    if matrix.dtype.kind not in "iu" or (factor := dtypes.held(number.item(), matrix.dtype)) is None:
        return False
    with matrix.storage.working() as context:
        lines = Lines(matrix.storage.entries(False)[1], None, 0)
        ends = [int(extremes(context, lines, Order(it, is_explicit=True))) for it in (Binary.MIN, Binary.MAX)]
    return all(dtypes.held(end * factor, matrix.dtype) is not None for end in ends)


def scaled(matrix: Sparse, number: Any) -> Storage:
    """A NumPy scalar does not change a type that can hold the result, which programs for version 0.1 count on."""
    if isinstance(number, np.generic) and number.dtype != matrix.dtype and _holds_multiples(matrix, number):
        number = int(number.real)
    return _with_number(matrix, Binary.MUL, *_factor(matrix.dtype, number, "the factor"))


def multiplied(matrix: Sparse, other: Any, name: str = OTHER) -> Any:
    """By a matrix or a dense array. Only where that has more than two axes is the result dense."""
    if not isinstance(other, Sparse):
        return _paired(matrix, Binary.MUL, other, name)
    if (shape := operands.common_shape(matrix.shape, other.shape, name)) == matrix.shape == other.shape:
        return _with_matrix(matrix, Binary.MUL, other)
    if shape not in (matrix.shape, other.shape):  # a column and a row
        dtype, pair = dtypes.promoted(matrix.dtype, other.dtype), sorted((matrix, other), key=lambda it: it.shape[1])
        return products.to_sparse(*(Sparse(cast(it, dtype)) for it in pair))
    whole, line = (matrix, other) if shape == matrix.shape else (other, matrix)
    product = _paired(whole, Binary.MUL, operands.to_dense(line))
    if line.shape == (1, 1):
        return product
    with product.working() as context:
        return Storage(*without_zeros(context, product.entries(False)))


def _paired(matrix: Sparse, operator: Operator, other: Any, name: str = OTHER) -> Any:
    view, shape = operands.dense_operand(matrix, other, name)
    if len(shape) > 2:
        return _to_dense(matrix, operator, other)
    dtype = _result_type(operator, matrix.dtype, view.dtype)
    with matrix.storage.working(view) as context:
        entries = matrix.entries()
        if shape != matrix.shape:  # its one row or column is repeated
            repeats = [wanted if own == 1 else 1 for own, wanted in zip(matrix.shape, shape, strict=True)]
            ones = compressed(context, context.device.xp.ones(repeats, BOOL))
            entries = kronecker(context, entries, ones, matrix.dtype)
        return Storage(entries[0], paired(context, entries, operator, view, dtype))


def divided(matrix: Sparse, other: Any) -> Any:
    """Storage; but by a matrix, whose zeros give NaN, a dense array."""
    if isinstance(other, Sparse):
        operands.check_shapes(matrix, other)
        wide = matrix if matrix.dtype.kind == "c" else Sparse(cast(matrix, dtypes.precise(matrix.dtype)))
        return _to_dense(wide, Arithmetic.DIVIDE, operands.to_dense(other))
    if (number := number_in(other)) is None:
        return _paired(matrix, Arithmetic.DIVIDE, other)
    divisor, dtype = _factor(dtypes.inexact(matrix.dtype), number, "the divisor")
    if not divisor:
        raise operands.ZeroDivisorError("the divisor is 0, which would turn every zero of the matrix into NaN")
    wide_type = dtypes.precise(dtype)
    return mapped(matrix, lambda context, values: joined(context, values, Binary.MUL, 1 / divisor, wide_type, dtype))


def raised(matrix: Sparse, exponent: Any, given_type: Any) -> Storage:
    """Only the stored values are, even to a negative power."""
    if (number := number_in(exponent)) is None:
        raise UnsupportedError(f"the exponent must be a number, not {type(exponent).__name__}")
    if not number:
        raise UnsupportedError("the exponent is 0, which would fill the matrix with ones")
    own = matrix.dtype if given_type is None else dtypes.supported(given_type, "dtype")
    dtypes.check_cast(matrix.dtype, own)
    if own.kind == "b" and type(number) is int and number == 2:  # NumPy's square
        own = np.dtype("int8")
    power, dtype = _promoted(own, number, "the exponent")
    if dtypes.is_exact(dtype) and power.real < 0 and matrix.storage.nnz:
        raise ValueError(f"the exponent is {power}, but integers have no negative powers; give a floating dtype")
    dtype = np.dtype("int8") if dtype.kind == "b" else dtype

    def make(context: LaunchContext, values: Any) -> Any:
        values = values if given_type is None else start_copy(context, view_of(values), own)
        if power == 0.5:
            return applied(context, Unary.SQRT, values, dtype)
        if power == 2:
            return joined(context, values, Binary.MUL, values, dtype)
        return joined(context, values, Arithmetic.POWER, power, dtype)

    return mapped(matrix, make)


def bounded(matrix: Sparse, operator: Binary, other: Any) -> Any:
    """The maximum or the minimum: storage without zeros, or for a dense operand a dense array."""
    if isinstance(other, Sparse):
        return _with_matrix(matrix, operator, other)
    if (number := number_in(other)) is None:
        return _to_dense(matrix, operator, other)
    bound, dtype = _promoted(matrix.dtype, number, OTHER)
    function = np.maximum if operator is Binary.MAX else np.minimum
    if background := function(0, bound):
        operands.warn_of_filling(
            f"Taking the {function.__name__} with {bound} changes every zero, and fills the result"
        )
    return against_number(matrix, operator, bound, dtype, background)
