"""The product of two sparse matrices."""

import math
from typing import Any

from sparsegpu.algebra.mapping import joined
from sparsegpu.algebra.spgemm.factors import Factors
from sparsegpu.algebra.spgemm.to_dense import mirror, multiply_to_dense
from sparsegpu.algebra.spgemm.to_sparse import multiply_to_sparse
from sparsegpu.dense import call, engine
from sparsegpu.dense.elementwise.copy import converted
from sparsegpu.dense.tiles import Binary, Term
from sparsegpu.matrix.methods.operands import Sparse, checked_out
from sparsegpu.product.kernels.nvidia import gram
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import View, view_of
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.dtypes import DType
from sparsegpu.structure.storage import Storage


def check_extents(left: Sparse, right: Sparse, left_name: str, right_name: str) -> None:
    if left.shape[1] != right.shape[0]:
        raise ValueError(f"{right_name} has {right.shape[0]} rows, but {left_name} has {left.shape[1]} columns")


def _is_gram(left: Sparse, right: Sparse) -> bool:
    return left.storage is right.storage and left.transposed != right.transposed


def _factors(context: LaunchContext, left: Sparse, right: Sparse, dtype: DType) -> Factors:
    first, second = ((own, converted(context, values, dtype)) for own, values in (left.entries(), right.entries()))
    return Factors(first, second, _is_gram(left, right))


def _filled_gram(context: LaunchContext, matrix: Sparse) -> View | None:
    """In float64. None if the matrix is too sparse, or has an Inf or NaN, which the zeros would spread."""
    if not gram.suits(matrix.storage):
        return None
    square = context.device.xp.ndarray((matrix.shape[1],) * 2, dtypes.FLOAT64)
    gram.fill_gram(context, matrix.entries(), view_of(square))
    mirror(context, view_of(square))
    return view_of(square) if math.isfinite(square.trace()) else None


def _dense_product(context: LaunchContext, left: Sparse, right: Sparse, dtype: DType, room: View | None = None) -> View:
    """It is in `room` if the method can use that, and otherwise in a new array, which may be of a wider type."""
    if _is_gram(left, right) and not dtypes.is_exact(dtype) and (square := _filled_gram(context, right)):
        return square
    product = room or view_of(context.device.xp.ndarray((left.shape[0], right.shape[1]), dtypes.widened(dtype)))
    if product.size:
        multiply_to_dense(context, _factors(context, left, right, dtype), product)
    return product


def to_sparse(left: Sparse, right: Sparse, alpha: Any = 1) -> Storage:
    dtype = dtypes.product_type(left.dtype, right.dtype)
    weight = dtypes.scalar(alpha, dtype, "alpha")
    with left.storage.working(right.storage) as context:
        pattern, values = multiply_to_sparse(context, _factors(context, left, right, dtype))
        return Storage(pattern, values if weight == 1 else joined(context, values, Binary.MUL, weight, dtype))


def to_dense(left: Sparse, right: Sparse, out: Any, alpha: Any, beta: Any, order: str) -> Any:
    """`alpha * left @ right + beta * out`, in `out` or a new array of the device's own kind."""
    device, dtype = left.storage.device, dtypes.product_type(left.dtype, right.dtype)
    result = checked_out(out, (left.shape[0], right.shape[1]), dtype, device)
    alpha, beta = dtypes.scalar(alpha, dtype, "alpha"), call.checked_beta(beta, dtype, result)
    result.order, result.like = order, None if result.view else call.native(device)

    def work(context: LaunchContext, _: list[View], target: View) -> None:
        is_apart = not any(target.may_overlap(it.storage.values.view) for it in (left, right))
        is_direct = alpha == 1 and not beta and is_apart and target.dtype == dtype and target.is_c_contiguous()
        room = target if is_direct and target.is_aligned() else None
        product = _dense_product(context, left, right, dtype, room) if alpha else None
        if product is not target:
            if product and alpha != 1 and dtypes.is_exact(dtype):  # it wraps in the product's type
                engine.combine(context, [Term(product, alpha)], (), product, dtype)
            terms = [Term(product, bool(alpha) if dtypes.is_exact(dtype) else alpha), Term(target, beta)]
            engine.combine(context, terms, (Binary.ADD,), target, dtypes.blend_type(dtype, target.dtype))

    return call.run(work, [], result, device, lambda *_: left.storage.working(right.storage, result.view))


def precise_gram(matrix: Sparse) -> Any:
    """`A.T @ A`, in double precision."""
    with matrix.storage.working() as context:
        return _dense_product(context, matrix.T, matrix, dtypes.precise(matrix.dtype)).owner
