"""The public products. Each checks its arguments and reduces to the one `Product`."""

from typing import Any

import numpy as np

from sparsegpu.dense import call
from sparsegpu.matrix.build import with_shared_values
from sparsegpu.matrix.csr import CSRArray, checked_matrix, checked_order, is_matrix, on_one_device, wrap
from sparsegpu.matrix.methods import products
from sparsegpu.matrix.protocol import Matrix
from sparsegpu.product.aggregation import check_reduce
from sparsegpu.product.explanation import describe
from sparsegpu.product.kernels.sampled import check_factors, sample
from sparsegpu.product.product import Product, check_device, product_of
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import View, as_view
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.devices import CPU
from sparsegpu.runtime.replay import Recorder, replayed

_FLAG_TYPES = int, np.bool_, np.integer


def matmul(
    a: Any,
    b: Any,
    out: Any = None,
    *,
    alpha: Any = 1,
    beta: Any = 0,
    order: str = "C",
    reduce: str = "sum",
    algorithm: str = "auto",
    dense: bool = False,
) -> Any:
    """Compute `alpha * a @ b + beta * out`, where at least one of `a` and `b` is a `CSRArray`.

    The dense side may be a vector, a matrix or a stack of matrices. The result is `out`, or a new array of
    the dense side's kind in the layout `order`. `algorithm="cusparse"` runs NVIDIA's routine.
    `reduce` may be `"mean"`, `"max"` or `"min"`, over the stored entries; where there are none, it gives 0.

    If both are sparse, so is the result, unless there is an `out` or `dense` is true.
    """
    matrix, other = (a, b) if isinstance(a, CSRArray) else _sides(a, b)

    def compute(recorder: Recorder | None) -> Any:
        if is_matrix(other):
            if (reduce, algorithm) != ("sum", "auto"):
                raise ValueError(
                    f"two sparse matrices take no reduce or algorithm, but got {reduce!r} and {algorithm!r}"
                )
            return _both_sparse(a, b, out, alpha, beta, checked_order(order), dense)
        product = _either_side(a, b)
        check_reduce(reduce, product.dtype.kind == "c")
        return product.compute(recorder, out, "out", alpha, beta, checked_order(order), algorithm, reduce)

    options = "matmul", matrix._transposed, matrix is a, alpha, beta, order, reduce, algorithm
    return replayed(matrix._storage.replays, options, (other,), out, compute)


def _both_sparse(a: Any, b: Any, out: Any, alpha: Any, beta: Any, order: str, dense: bool) -> Any:
    left, right = on_one_device([a, b], "b")
    products.check_extents(left, right, "a", "b")
    if dense or out is not None or beta:  # with no `out`, a beta is refused there
        return products.to_dense(left, right, out, alpha, beta, order)
    return wrap(products.to_sparse(left, right, alpha))


def csrmm2(
    A_gpu: CSRArray,
    B_gpu: Any,
    C_gpu: Any,
    transA: bool = False,
    transB: bool = False,
    alpha: Any = 1.0,
    beta: Any = 0.0,
    *,
    algorithm: str = "auto",
) -> Any:
    """Compute `C = alpha * op(A) @ op(B) + beta * C` for a sparse A, and return `C_gpu`."""
    if isinstance(B_gpu, CSRArray) and not is_matrix(A_gpu):
        raise TypeError(f"A_gpu must be a CSRArray, not {type(A_gpu).__name__}; csrmmB takes a sparse B_gpu")
    return _into(C_gpu, A_gpu, transA, B_gpu, transB, "AB", alpha, beta, algorithm)


def csrmmB(
    A_gpu: Any,
    B_gpu: CSRArray,
    C_gpu: Any,
    transA: bool = False,
    transB: bool = False,
    alpha: Any = 1.0,
    beta: Any = 0.0,
    *,
    algorithm: str = "auto",
) -> Any:
    """Compute `C = alpha * op(A) @ op(B) + beta * C` for a sparse B, and return `C_gpu`."""
    if isinstance(A_gpu, CSRArray):
        raise TypeError("A_gpu must be a dense array, not a CSRArray; csrmm2 takes a sparse A_gpu")
    return _into(C_gpu, B_gpu, transB, A_gpu, transA, "BA", alpha, beta, algorithm)


def _into(out: Any, sparse: Any, trans: Any, dense: Any, dense_trans: Any, letters: str, *settings: Any) -> Any:
    """`letters` name the sparse operand and then the dense one. The `settings` are alpha, beta and the algorithm."""
    (own, other), (alpha, beta, algorithm) = tuple(letters), settings
    storage = checked_matrix(sparse, f"{own}_gpu")._storage
    transposed, is_turned = sparse._transposed != _flag(trans, own), _flag(dense_trans, other)

    def compute(recorder: Recorder | None) -> Any:
        name, view = f"{other}_gpu", as_view(dense, f"{other}_gpu")
        if len(view.shape) not in (1, 2):
            raise ValueError(f"{name} must be a matrix or a vector, but its shape is {view.shape}")
        view, name = (view.T, f"op({name})") if is_turned else (view, name)
        product = product_of((storage, transposed), view, own == "B", f"op({own}_gpu)", name)
        if out is None:
            raise TypeError("C_gpu must be a dense array, not None; matmul makes a new one")
        return product.compute(recorder, out, "C_gpu", alpha, beta, algorithm=algorithm)

    return replayed(storage.replays, (letters, transposed, is_turned, *settings), (dense,), out, compute)


def sddmm(A: CSRArray, X: Any, Y: Any) -> CSRArray:
    """A matrix with A's pattern that holds `(X @ Y)[i, j]`, in that product's type. A's own values play no part."""
    storage, transposed = checked_matrix(A, "A")._oriented

    def compute(recorder: Recorder | None) -> Any:
        x, y = as_view(X, "X"), as_view(Y, "Y")
        check_factors(A.shape, x.shape, y.shape)
        check_device(storage.device, x, "X")
        check_device(storage.device, y, "Y")
        # The matrix shares its values with the library on whose stream they are made, so nothing has to wait.
        like = x if x.device is not CPU and x.library.has_own_pool else call.native(storage.device)
        result = call.Result((A.nnz,), dtypes.promoted(x.dtype, y.dtype), like=like)

        def work(context: LaunchContext, views: list[View], target: View) -> None:
            sample(context, storage.pattern_for(transposed, context), views[0], views[1].T, target)

        return call.run(work, [x, y], result, storage.device, storage.context, storage.described(recorder))

    values = replayed(storage.replays, ("sddmm", transposed), (X, Y), None, compute)
    return wrap(with_shared_values(storage, transposed, as_view(values, "the result")), is_copy=False)


def explain(a: Any, b: Any) -> str:
    """Say which kernel and copies `a @ b` uses, and why. It plans the product, but does not run it."""
    return "\n".join(describe(_either_side(a, b)))


def _sides(a: Any, b: Any) -> tuple[CSRArray, Any]:
    """The matrix, and the dense operand."""
    if isinstance(a, CSRArray) == isinstance(b, CSRArray):
        raise TypeError(
            f"exactly one of a and b must be a CSRArray, but a is {type(a).__name__} and b is {type(b).__name__}"
            + "; a streamed or distributed matrix takes @" * any(map(_is_in_blocks, (a, b)))
        )
    return (a, b) if isinstance(a, CSRArray) else (b, a)


def _is_in_blocks(operand: Any) -> bool:
    return isinstance(operand, Matrix) and not isinstance(operand, CSRArray)


def _either_side(a: Any, b: Any) -> Product:
    matrix, dense = _sides(a, b)
    return product_of(matrix._oriented, dense, matrix is b, *("ab" if matrix is a else "ba"))


def _flag(value: Any, letter: str) -> bool:
    if not isinstance(value, _FLAG_TYPES):
        raise TypeError(f"trans{letter} must be True or False, not {value!r}; alpha and beta come after transB")
    if value not in (0, 1):
        raise ValueError(f"trans{letter} must be True or False (or 1 or 0), not {value!r}; conj() conjugates")
    return bool(value)
