"""Solvers for a sparse matrix: linear systems, eigenvalues and singular values. Also its norms."""

import numbers
from typing import Any

import numpy as np

from sparsegpu.linalg.norms import matrix_norm, vector_norms
from sparsegpu.linalg.products import Products
from sparsegpu.linalg.spectra.eigenpairs import eigenpairs
from sparsegpu.linalg.spectra.subspace import REACHES
from sparsegpu.linalg.spectra.svd import largest_triplets
from sparsegpu.linalg.systems.solving import solve
from sparsegpu.matrix.csr import CSRArray, checked_matrix
from sparsegpu.matrix.methods.statistics import checked_axis
from sparsegpu.matrix.protocol import Matrix
from sparsegpu.matrix.sources import integer
from sparsegpu.runtime.devices import CPU
from sparsegpu.runtime.driver import Deferred

__all__ = ["aslinearoperator", "cg", "eigsh", "norm", "svds"]

_on_cpu, _on_gpu = Deferred("scipy.sparse.linalg"), Deferred("cupyx.scipy.sparse.linalg")


def aslinearoperator(A: Matrix, *, center: bool = False) -> Any:
    """A `LinearOperator` that follows A's values: CuPy's, or SciPy's for a matrix on the CPU or on a cluster.

    `center` subtracts each column's mean, without densifying.
    """
    products = Products(_checked(A), bool(center))
    forward, adjoint = products.forward, products.adjoint
    library = _on_cpu if products.device is CPU else _on_gpu
    return library.LinearOperator(A.shape, forward, adjoint, matmat=forward, rmatmat=adjoint, dtype=products.dtype)


def cg(
    A: Matrix,
    b: Any,
    x0: Any = None,
    *,
    rtol: float = 1e-5,
    atol: float = 0.0,
    maxiter: int | None = None,
    M: Any = None,
) -> tuple[Any, int]:
    """`x, info` for `A @ x = b`, where A is Hermitian and definite. `x` has the shape and the kind of `b`.

    `info` is 0 only if each column's true residual is at most `max(rtol * norm(b), atol)`. It is -1 after a breakdown,
    a NaN or a sign that A or M is indefinite, and otherwise the count of iterations. `M` is `"jacobi"`, or a `CSRArray`
    that is near to A's inverse.
    """
    return solve(_checked(A, is_square=True), b, x0, rtol, atol, maxiter, M)


def eigsh(A: Matrix, k: int = 6, *, which: str = "LM", tol: float = 0, seed: Any = None) -> tuple[Any, Any]:
    """`w, v` for `k` eigenvalues of a Hermitian matrix, ascending, on A's device or on a cluster's client.

    They are those of the largest magnitude ("LM"), the largest ("LA") or the smallest ("SA"). Each pair's residual is
    checked to be at most `tol * abs(w)`, plus `1e-7` of A's norm in single precision or `1e-12` in double.
    """
    products, k = Products(_checked(A, is_square=True), False), _checked_count(k, A)
    if not (isinstance(which, str) and which in REACHES):
        raise ValueError(f"which must be 'LM', 'LA' or 'SA', not {which!r}")
    if not (isinstance(tol, numbers.Real) and 0 <= tol < 1):
        raise ValueError(f"tol must be a real number from 0 up to 1, not {tol!r}")
    return eigenpairs(products, k, which, float(tol), np.random.default_rng(seed))


def svds(A: Matrix, k: int, *, center: bool = False, seed: Any = None) -> tuple[Any, Any, Any]:
    """`U, s, Vt` for the `k` largest singular values, largest first, on A's device or on a cluster's client.

    `center` subtracts each column's mean, without densifying. Each triplet's residual is checked to be at most
    `1e-4 * s` in single precision or `1e-9 * s` in double, plus `1e-12` of A's norm.
    """
    return largest_triplets(Products(_checked(A), bool(center)), _checked_count(k, A), np.random.default_rng(seed))


def norm(x: CSRArray, ord: Any = None, axis: Any = None) -> Any:
    """The norm of a matrix, by default Frobenius's, or with one `axis` those of its columns or rows. As SciPy's."""
    checked_matrix(x, "x")
    if (along := checked_axis(axis)) is not None:
        return vector_norms(x, ord, along)
    return svds(x, 1, seed=0)[1][0] if ord == 2 else matrix_norm(x, ord, axis[0] if axis else 0)


def _checked(A: Any, is_square: bool = False) -> Matrix:
    if not isinstance(A, Matrix):
        raise TypeError(f"A must be a CSRArray, a StreamedCSR or a DistributedCSR, not {type(A).__name__}")
    if is_square and A.shape[0] != A.shape[1]:
        raise ValueError(f"A must be square, but its shape is {A.shape}")
    return A


def _checked_count(k: Any, A: Matrix) -> int:
    if not 0 < (count := integer(k, "k")) <= min(A.shape):
        raise ValueError(f"k must be from 1 to {min(A.shape)} for a matrix of the shape {A.shape}, not {k}")
    return count
