"""The public products. Each checks its arguments and reduces to the one `Product`."""

from typing import Any

import numpy as np

from sparsegpu.runtime.libraries import as_view
from sparsegpu.runtime.views import View
from sparsegpu.sparse.explanation import describe
from sparsegpu.sparse.matrix import CSRArray, checked_order, dense_times_sparse, sparse_times_dense
from sparsegpu.sparse.product import Product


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
) -> Any:
    """Compute `alpha * a @ b + beta * out`, where one of `a` and `b` is a `CSRArray`.

    The dense side may be a vector, a matrix or a stack of matrices. The result is `out`, or a new array of
    the dense side's kind in the layout `order`. `algorithm="cusparse"` runs NVIDIA's routine.
    """
    if reduce != "sum":
        raise ValueError(f"reduce must be 'sum', not {reduce!r}")
    return _either_side(a, b).compute(out, "out", alpha, beta, checked_order(order), algorithm)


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
    a, b = _op_sparse(A_gpu, transA, "A"), _op_dense(B_gpu, transB, "B")
    product = sparse_times_dense(a, b, "op(A_gpu)", "op(B_gpu)" if transB else "B_gpu")
    return product.compute(_given(C_gpu), "C_gpu", alpha, beta, algorithm=algorithm)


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
    a, b = _op_dense(A_gpu, transA, "A"), _op_sparse(B_gpu, transB, "B")
    product = dense_times_sparse(a, b, "op(A_gpu)" if transA else "A_gpu", "op(B_gpu)")
    return product.compute(_given(C_gpu), "C_gpu", alpha, beta, algorithm=algorithm)


def explain(a: Any, b: Any) -> str:
    """Say which kernel and copies `a @ b` uses, and why. It plans the product, but does not run it."""
    return describe(_either_side(a, b))


def _either_side(a: Any, b: Any) -> Product:
    if isinstance(a, CSRArray) == isinstance(b, CSRArray):
        raise TypeError(
            f"exactly one of a and b must be a CSRArray, but a is {type(a).__name__} and b is {type(b).__name__}"
        )
    return sparse_times_dense(a, b, "a", "b") if isinstance(a, CSRArray) else dense_times_sparse(a, b, "a", "b")


def _flag(value: Any, name: str) -> bool:
    if not isinstance(value, int | np.bool_ | np.integer):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    if value not in (0, 1):
        raise ValueError(f"{name} must be True or False (or 1 or 0), not {value!r}")
    return bool(value)


def _op_sparse(matrix: Any, transposed: Any, letter: str) -> CSRArray:
    if not isinstance(matrix, CSRArray):
        raise TypeError(f"{letter}_gpu must be a CSRArray, not {type(matrix).__name__}")
    return matrix.T if _flag(transposed, f"trans{letter}") else matrix


def _op_dense(array: Any, transposed: Any, letter: str) -> View:
    view = as_view(array, f"{letter}_gpu")
    if len(view.shape) not in (1, 2):
        raise ValueError(f"{letter}_gpu must be a matrix or a vector, but its shape is {view.shape}")
    return view.T if _flag(transposed, f"trans{letter}") else view


def _given(out: Any) -> Any:
    if out is None:
        raise TypeError("C_gpu must be a dense array, not None")
    return out
