"""The largest eigenpairs of a positive semidefinite operator, by block Lanczos with thick restarts."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sparsegpu.linalg.spectra.blocks import Space, orthonormal
from sparsegpu.runtime.dtypes import precise

_MOST_RESTARTS = 1000
_NARROW, _WIDE = 16, 32  # blocks; wider ones need more arithmetic, and narrower ones apply the operator more often
_SPARE, _GROWN = 32, 288  # vectors kept at a restart beyond those wanted, and added before the next


def dominant_space(
    space: Space, apply: Callable[[Any], Any], size: int, count: int, tolerance: float, in_stages: bool
) -> Any:
    """Orthonormal columns that span the eigenvectors of the `count` largest eigenvalues.

    Rounding hides eigenvalues that are far below the largest. `in_stages` finds them, by taking out those above.
    """
    xp, eps = space.xp, np.finfo(space.dtype).eps
    found, largest = xp.empty((size, 0), space.dtype), None

    def outside(block: Any) -> Any:
        return block - found @ (found.conj().T @ block) if found.shape[1] else block

    while wanted := count - found.shape[1]:
        values, vectors = _with_every_copy(space, lambda x: outside(apply(outside(x))), size, wanted, tolerance)
        largest = values[0] if largest is None else largest
        if in_stages and values[0] > (10 * eps) ** 2 * largest:
            vectors = vectors[:, : (values >= 100 * eps / tolerance * values[0]).sum()]
        vectors = orthonormal(space, outside(vectors), found.T)[0] if found.shape[1] else vectors
        found = xp.concatenate([found, vectors], axis=1)
    return found


def _with_every_copy(
    space: Space, apply: Callable[[Any], Any], size: int, count: int, tolerance: float
) -> tuple[Any, Any]:
    """A block finds at most its width in copies of one value. If it found that many, there may be more."""
    width = _NARROW if count <= _NARROW else _WIDE
    values, vectors = _largest_eigenpairs(space, apply, size, count, width, tolerance)
    last_copies = values[width - 1 :]
    repeats = last_copies >= values[: len(last_copies)] * (1 - 20 * tolerance)
    if (repeats & (last_copies * (1 - tolerance) > max(values[-1], 0))).any():
        return _largest_eigenpairs(space, apply, size, count, count, tolerance)
    return values, vectors


def _largest_eigenpairs(
    space: Space, apply: Callable[[Any], Any], size: int, count: int, width: int, tolerance: float
) -> tuple[Any, Any]:
    """Eigenvalues on the host, largest first, and their vectors as columns. `apply` takes `width` columns at a time.

    Each residual is at most `tolerance` times its eigenvalue, unless rounding prevents that.
    """
    xp, noise = space.xp, 4 * np.finfo(space.dtype).eps
    kept = -(-(count + _SPARE) // width) * width
    most = kept + max(_GROWN, count, 4 * width) // width * width
    if size <= most + width:
        blocks = [apply(xp.eye(size, min(width, size - at), -at, space.dtype)) for at in range(0, size, width)]
        values, vectors = _ritz_pairs(space, xp.concatenate(blocks, axis=1))
        return values[:count], vectors[:, :count].astype(space.dtype, order="C")

    basis, projected = xp.empty((most, size), space.dtype), xp.zeros((most, most), precise(space.dtype))
    block, filled, least = orthonormal(space, space.random(size, width))[0], 0, np.inf
    for _ in range(_MOST_RESTARTS):
        for end in range(filled + width, most + 1, width):
            basis[end - width : end] = block.T
            image = apply(block)
            parts = projected[:end, end - width : end] = basis[:end].conj() @ image
            block, leftover = orthonormal(space, image - basis[:end].T @ parts, basis[:end])
        values, vectors = _ritz_pairs(space, projected)
        tails = space.get(vectors[-width:, :count])
        residuals = np.sqrt(abs(np.einsum("ik,ij,jk->k", tails.conj(), leftover, tails, optimize=True)))
        wanted, floor = values[:count], noise * abs(values[0])
        limits = np.maximum(tolerance * wanted, floor)
        # The operator's own rounding shows as a lack of symmetry. Near that level, progress may end.
        corner = space.get(projected[-width:, -width:])
        is_near_rounding = (residuals <= limits + 1000 * (floor + np.linalg.norm(corner - corner.conj().T))).all()
        has_stalled, least = is_near_rounding and residuals.max() >= least, min(least, residuals.max())
        basis[:kept], filled = vectors[:, :kept].T.astype(space.dtype) @ basis, kept
        if has_stalled or (residuals <= limits).all():
            return wanted, basis[:count].T.copy()
        projected[:kept, :kept] = xp.asarray(np.diag(values[:kept]))
    raise RuntimeError(f"the iteration did not converge in {_MOST_RESTARTS} restarts")


def _ritz_pairs(space: Space, matrix: Any) -> tuple[Any, Any]:
    """Of a Hermitian matrix that is given by its upper triangle, largest first."""
    if not space.xp.isfinite(matrix).all():
        raise FloatingPointError
    values, vectors = space.xp.linalg.eigh(matrix.astype(precise(matrix.dtype), copy=False), UPLO="U")
    return space.get(values)[::-1], vectors[:, ::-1]
