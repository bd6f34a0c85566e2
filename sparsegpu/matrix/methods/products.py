"""The product of two sparse matrices."""

import math
from typing import Any

from sparsegpu.algebra.mapping import joined
from sparsegpu.algebra.spgemm.factors import Factors, factors_of
from sparsegpu.algebra.spgemm.to_dense import mirror, multiply_to_dense
from sparsegpu.algebra.spgemm.to_sparse import multiply_to_sparse
from sparsegpu.dense import call, engine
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


def _factors(context: LaunchContext, left: Sparse, right: Sparse, dtype: DType | None = None) -> Factors:
    return factors_of(context, left.entries(), right.entries(), _is_gram(left, right), dtype)


def _filled_gram(context: LaunchContext, matrix: Sparse) -> View | None:
    """In float64. None if the matrix is too sparse, or has an Inf or NaN, which the zeros would spread."""
    if not gram.suits(matrix.storage):
        return None
    square = context.device.xp.ndarray((matrix.shape[1],) * 2, dtypes.FLOAT64)
    gram.fill_gram(context, matrix.entries(), view_of(square))
    mirror(context, view_of(square))
    return view_of(square) if math.isfinite(square.trace()) else None


def to_sparse(left: Sparse, right: Sparse, alpha: Any = 1) -> Storage:
    dtype = dtypes.product_type(left.dtype, right.dtype)
    weight = dtypes.scalar(alpha, dtype, "alpha")
    with left.storage.working(right.storage) as context:
        pattern, values = multiply_to_sparse(context, _factors(context, left, right))
        return Storage(pattern, values if weight == 1 else joined(context, values, Binary.MUL, weight, dtype))


def to_dense(left: Sparse, right: Sparse, out: Any, alpha: Any, beta: Any, order: str) -> Any:
    """`alpha * left @ right + beta * out`, in `out` or a new array of the device's own kind."""
    device, shape, dtype = (
        left.storage.device,
        (left.shape[0], right.shape[1]),
        dtypes.product_type(left.dtype, right.dtype),
    )
    result = checked_out(out, shape, dtype, device)
    alpha, beta = dtypes.scalar(alpha, dtype, "alpha"), call.checked_beta(beta, dtype, result)
    result.order, result.like = order, None if result.view else call.native(device)

    def work(context: LaunchContext, _: list[View], target: View) -> None:
        is_apart = not any(target.may_overlap(it.storage.values.view) for it in (left, right))
        is_direct = alpha == 1 and not beta and is_apart and target.dtype == dtype and target.is_c_contiguous()
        product = target if is_direct and target.is_aligned() else None
        if alpha and _is_gram(left, right) and not dtypes.is_exact(dtype) and (filled := _filled_gram(context, right)):
            product = filled
        elif alpha:
            product = product or view_of(device.xp.ndarray(shape, dtypes.widened(dtype)))
            multiply_to_dense(context, _factors(context, left, right), product)
        if product is not target:
            if alpha not in (0, 1) and dtypes.is_exact(dtype):  # it wraps in the product's type
                engine.combine(context, [Term(product, alpha)], (), product, dtype)  # type: ignore[arg-type]
            terms = [Term(product, bool(alpha) if dtypes.is_exact(dtype) else alpha), Term(target, beta)]
            engine.combine(context, terms, (Binary.ADD,), target, dtypes.blend_type(dtype, target.dtype))

    return call.run(work, [], result, device, lambda *_: left.storage.working(right.storage, result.view))


def precise_gram(matrix: Sparse) -> Any:
    """`A.T @ A`, in double precision."""
    dtype, device, side = dtypes.precise(matrix.dtype), matrix.storage.device, matrix.shape[1]
    with matrix.storage.working() as context:
        if filled := _filled_gram(context, matrix):
            return filled.owner
        if (square := device.xp.ndarray((side, side), dtype)).size:
            left = matrix._replace(transposed=not matrix.transposed)
            multiply_to_dense(context, _factors(context, left, matrix, dtype), view_of(square))
        return square
