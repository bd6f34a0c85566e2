"""A sparse matrix as an operator for iterative solvers, its largest singular values, and its norms."""

import functools
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparsegpu.dense import call, engine
from sparsegpu.dense.tiles import Binary, Factor, Term
from sparsegpu.linalg.lanczos import Space, dominant_space, on_host, orthonormal
from sparsegpu.linalg.norms import matrix_norm, vector_norms
from sparsegpu.matrix.csr import CSRArray, checked_matrix
from sparsegpu.matrix.methods.statistics import checked_axis
from sparsegpu.matrix.protocol import Matrix
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import View, as_view, library_of
from sparsegpu.runtime.context import LaunchContext, context_for
from sparsegpu.runtime.devices import CPU, Device
from sparsegpu.runtime.driver import Deferred
from sparsegpu.runtime.dtypes import DType

__all__ = ["aslinearoperator", "norm", "svds"]

_on_cpu, _on_gpu = Deferred("scipy.sparse.linalg"), Deferred("cupyx.scipy.sparse.linalg")

_TOLERANCES = {4: 1e-4, 8: 1e-9}  # of a residual over its singular value, by the size of a real number
_FLOOR = 1e-12  # of the matrix's norm: what rounding in double precision may add to a residual


def _subtract_means(context: LaunchContext, inputs: list[View], target: View) -> None:
    (y,), dtype = inputs, dtypes.precise(target.dtype)
    sums = context.scratch(y.shape[1:], dtype)
    engine.reduce(context, [Factor(y.T)], sums, dtype)
    terms = Term(y), Term(sums.restrided(y.shape, (0, *sums.strides)), -1 / y.shape[0])
    engine.combine(context, terms, (Binary.ADD,), target, dtype)


@dataclass(frozen=True)
class _Products:
    """Subtracting the columns' means from A is subtracting the mean from each `A @ x`, so no mean can go stale."""

    matrix: Matrix
    center: bool

    @property
    def device(self) -> Device:
        return self.matrix._vector_device

    @property
    def dtype(self) -> DType:
        return dtypes.widened(dtypes.inexact(self.matrix.dtype))

    def _floating(self, x: Any) -> Any:
        return x.astype(dtypes.promoted(self.dtype, x.dtype), copy=False)

    def _centred(self, y: Any) -> Any:
        if library_of(y) is None:  # it is lazy
            return (y - y.mean(axis=0, dtype=dtypes.precise(y.dtype))).astype(y.dtype)
        view = as_view(y, "x")
        return call.run(_subtract_means, [view], call.Result(view.shape, view.dtype), self.device)

    def _forward(self, x: Any) -> Any:
        y = self.matrix @ self._floating(x)
        return self._centred(y) if self.center else y

    def _adjoint(self, y: Any) -> Any:
        y = self._floating(y)
        return (self.matrix.T @ (self._centred(y) if self.center else y).conj()).conj()

    def forward(self, x: Any) -> Any:
        return self.matrix._computed(self._forward(x))

    def adjoint(self, y: Any) -> Any:
        return self.matrix._computed(self._adjoint(y))

    def there_and_back(self, x: Any, is_tall: bool) -> Any:
        """The Gram matrix of the shorter side, times `x`."""
        return self.matrix._computed(self._adjoint(self._forward(x)) if is_tall else self._forward(self._adjoint(x)))

    def column_means(self, dtype: DType) -> Any:
        rows = self.matrix.shape[0]
        return self.matrix._computed(self.matrix.T @ self.device.xp.full(rows, 1 / rows, dtype))


def _products_of(A: Any, center: bool) -> _Products:
    if not isinstance(A, Matrix):
        raise TypeError(f"A must be a CSRArray, a StreamedCSR or a DistributedCSR, not {type(A).__name__}")
    return _Products(A, bool(center))


def aslinearoperator(A: Matrix, *, center: bool = False) -> Any:
    """A `LinearOperator` that follows A's values: CuPy's, or SciPy's for a matrix on the CPU or on a cluster.

    `center` subtracts each column's mean, without densifying.
    """
    products = _products_of(A, center)
    forward, adjoint = products.forward, products.adjoint
    library = _on_cpu if products.device is CPU else _on_gpu
    return library.LinearOperator(A.shape, forward, adjoint, matmat=forward, rmatmat=adjoint, dtype=products.dtype)


def svds(A: Matrix, k: int, *, center: bool = False, seed: Any = None) -> tuple[Any, Any, Any]:
    """`U, s, Vt` for the `k` largest singular values, largest first, on A's device or on a cluster's client.

    `center` subtracts each column's mean, without densifying. Each triplet's residual is checked to be at most
    `1e-4 * s` in single precision or `1e-9 * s` in double, plus `1e-12` of A's norm.
    """
    products = _products_of(A, center)
    if not hasattr(k, "__index__"):
        raise TypeError(f"k must be an integer, not {k!r}")
    if not 0 < (k := operator.index(k)) <= min(A.shape):
        raise ValueError(f"k must be from 1 to {min(A.shape)} for a matrix of the shape {A.shape}, not {k}")
    rng, dtype, device = np.random.default_rng(seed), products.dtype, products.device
    with context_for(device), np.errstate(all="ignore"):
        # Single precision fails where the values are far apart, or the means dwarf the spread.
        for working in dict.fromkeys([dtype, dtypes.precise(dtype)]):
            space = Space(device.xp, working, rng)
            try:
                found = _triplets(products, space, k)
            except FloatingPointError:
                found = None
            if found:
                u, s, vt = found
                return u.astype(dtype, copy=False), space.xp.asarray(s.astype(dtypes.real(dtype))), vt.astype(dtype)
    raise ValueError(
        "A holds an infinity or NaN, or numbers so large or small that their fourth powers leave float64's range"
    )


def norm(x: CSRArray, ord: Any = None, axis: Any = None) -> Any:
    """The norm of a matrix, by default Frobenius's, or with one `axis` those of its columns or rows. As SciPy's."""
    checked_matrix(x, "x")
    if (along := checked_axis(axis)) is not None:
        return vector_norms(x, ord, along)
    return svds(x, 1, seed=0)[1][0] if ord == 2 else matrix_norm(x, ord, axis[0] if axis else 0)


def _triplets(products: _Products, space: Space, k: int) -> tuple[Any, Any, Any] | None:
    """None if they are not as accurate as promised."""
    (rows, columns), tolerance = products.matrix.shape, _TOLERANCES[dtypes.real(products.dtype).itemsize]
    is_tall = rows >= columns
    out, back = (products.forward, products.adjoint) if is_tall else (products.adjoint, products.forward)
    is_last_try = space.dtype == dtypes.precise(space.dtype)
    gram = functools.partial(products.there_and_back, is_tall=is_tall)
    short = dominant_space(space, gram, min(rows, columns), k, tolerance / 2, is_last_try)

    image = out(short)
    long = orthonormal(space, image)[0]
    left, s, right = np.linalg.svd(on_host(long.conj().T @ image))
    long, short = long @ space.put(left), short @ space.put(right.conj().T)

    size = s[0]
    if products.center:
        size += np.sqrt(rows) * np.linalg.norm(on_host(products.column_means(space.dtype)))
    misses = (back(long) - short * space.put(s)).astype(dtypes.precise(space.dtype)) / (size or 1)
    allowed = tolerance * s / (size or 1) + (_FLOOR if is_last_try else -np.finfo(space.dtype).eps)
    if not (on_host(space.xp.linalg.norm(misses, axis=0)) <= allowed).all():
        return None
    return (long, s, short.conj().T) if is_tall else (short, s, long.conj().T)
