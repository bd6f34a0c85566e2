"""The eigenpairs at the ends of a Hermitian matrix's spectrum, by subspace iteration with Chebyshev filters.

A whole block is iterated, so every copy of a repeated eigenvalue is found, and nearly all the work is in products.
Numbers on the host are in units of the matrix's norm.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy

from sparsegpu.linalg.columns import column_norms, on_host
from sparsegpu.linalg.spectra.blocks import Space, blend, orthonormal
from sparsegpu.linalg.spectra.chebyshev import Filter, Start, filtered
from sparsegpu.runtime.dtypes import DType

REACHES: dict[str, Callable[[Any], Any]] = {"LM": abs, "LA": np.positive, "SA": np.negative}  # the greatest is wanted
DENSE_SIDE = 256  # up to which a whole decomposition is quicker
MOST_CYCLES, _MOST_DEGREE = 500, 2000
_WIDEST = 128  # to which a block grows if progress is slow
_LANCZOS_STEPS, _BOUND_MARGIN = 10, 0.02
_ASYMMETRY = 1e-6  # of the norm: more than rounding to single precision explains
_DEPENDENT = 1e5  # the weights that make a block's unit columns orthonormal, beyond which one pass loses too much
_LEAST_SINGLE_GAP = 1e-4  # from the last wanted value to the damped interval
# By the bytes of a real number: how far a filter may raise an error along the foremost eigenvector, and the least such
# error that rounding leaves.
_GROWTH = {4: (1e4, 1e-5), 8: (1e6, 1e-10)}


class Hermitian(NamedTuple):
    side: int
    times: Callable[[Any], Any]  # a block in double precision
    in_single: Callable[[float], Callable[[Any], Any]] | None = None  # given the norm, `times` over that
    bounds: tuple[float, float] | None = None  # of the spectrum


class Wanted(NamedTuple):
    """Each residual may be `tolerance` times its eigenvalue, plus `floor` times the norm."""

    count: int  # type: ignore[assignment]
    which: str
    tolerance: float
    floor: float


class _Ritz(NamedTuple):
    """The most wanted come first."""

    values: Any
    vectors: Any
    misses: Any  # the residuals
    residuals: Any  # their norms
    asymmetry: float  # what the matrix's own lack of symmetry may add to those
    is_orthonormal: Any  # whether each is, to rounding


def extreme_pairs(space: Space, matrix: Hermitian, wanted: Wanted) -> tuple[Any, Any]:
    """Eigenvalues on the host, the most wanted first, and their vectors as columns."""
    count, reach = wanted.count, REACHES[wanted.which]
    width = -(-(count + max(8, count // 2)) // 8) * 8
    if matrix.side <= max(DENSE_SIDE, 4 * width):
        return _from_all_pairs(space, matrix, wanted)
    search = _Search(space, matrix, wanted)
    block, widest = space.random(matrix.side, width), min(max(width, _WIDEST), matrix.side // 4)
    for _ in range(MOST_CYCLES):
        ritz = search.ritz_pairs(block, width)
        if wanted.which == "LM" and min(-search.lower, search.upper) > reach(ritz.values[count - 1]):
            # No filter tells an eigenvalue from its negative. With its residual, a mixture of the two does.
            ritz = search.ritz_pairs(space.xp.concatenate([ritz.vectors, ritz.misses], axis=1), width)
        limits = wanted.tolerance * abs(ritz.values[:count]) + wanted.floor + ritz.asymmetry
        # A loose tolerance can be met by random vectors, which have next to nothing of a lone large eigenvalue.
        limits = limits if search.degree else np.minimum(limits, wanted.floor + ritz.asymmetry)
        if ((ritz.residuals[:count] <= limits) & ritz.is_orthonormal[:count]).all():
            return ritz.values[:count] * search.norm, ritz.vectors[:, :count]
        block = search.improved(ritz, limits)
        if search.degree == _MOST_DEGREE and 2 * width <= widest:  # perhaps a cluster is wider than the block
            block, width = space.xp.concatenate([block, space.random(matrix.side, width)], axis=1), 2 * width
            search.degree = 1
    raise RuntimeError(
        f"the iteration did not converge in {MOST_CYCLES} cycles; a residual is still "
        f"{(ritz.residuals[:count] / limits).max():.3g} times its limit"
    )


def _symmetric_part(square: Any, norm: float) -> tuple[Any, float]:
    """Over the norm; and the largest element of the rest."""
    square = square / norm
    if not math.isfinite(asymmetry := float(abs(square - square.conj().T).max())):
        raise FloatingPointError
    if asymmetry > _ASYMMETRY:
        raise ValueError("A must be Hermitian (or real and symmetric), but it differs from its conjugate transpose")
    return (square + square.conj().T) / 2, asymmetry


def _from_all_pairs(space: Space, matrix: Hermitian, wanted: Wanted) -> tuple[Any, Any]:
    square = matrix.times(space.xp.eye(matrix.side, dtype=space.dtype))
    norm = float(abs(square).max()) or 1
    values, vectors = space.xp.linalg.eigh(_symmetric_part(square, norm)[0])
    values = on_host(values)
    order = np.argsort(-REACHES[wanted.which](values), kind="stable")[: wanted.count]
    return values[order] * norm, vectors[:, space.xp.asarray(order)]


def _bounds(space: Space, matrix: Hermitian) -> tuple[float, float]:
    """From a few steps of Lanczos. They may be too tight, which the Ritz values then show."""
    xp, vector = space.xp, space.random(matrix.side, 1)
    vector /= xp.linalg.norm(vector)
    image, last, beta, terms = matrix.times(vector), vector, 0, []
    scale = float(abs(image).max()) or 1
    for step in range(_LANCZOS_STEPS):
        image = (matrix.times(vector) if step else image) / scale - beta * last
        image -= (alpha := xp.vdot(vector, image).real) * vector
        terms += [alpha, beta := xp.sqrt(xp.vdot(image, image).real)]
        last, vector = vector, image / beta
    alphas, betas = on_host(xp.stack(terms)).reshape(-1, 2).T
    steps = 1 + np.argmax([*(betas[:-1] < 1e-8), True])  # what follows an invariant subspace is noise
    if not np.isfinite([alphas[:steps], betas[:steps]]).all():
        raise FloatingPointError
    values, vectors = scipy.linalg.eigh_tridiagonal(alphas[:steps], betas[: steps - 1])
    gaps = np.diff(values)[[0, -1]] if steps > 1 else 0
    margins = np.minimum(betas[steps - 1] * abs(vectors[-1, [0, -1]]), gaps / 2)
    return (values[0] - margins[0]) * scale, (values[-1] + margins[-1]) * scale


class _Search:
    """What is learnt from one cycle to the next."""

    def __init__(self, space: Space, matrix: Hermitian, wanted: Wanted) -> None:
        self.space, self.matrix, self.wanted, self.reach = space, matrix, wanted, REACHES[wanted.which]
        lower, upper = matrix.bounds or _bounds(space, matrix)
        self.norm = max(-lower, upper) or 1
        self.lower, self.upper = lower / self.norm, upper / self.norm
        self.in_single = matrix.in_single and matrix.in_single(self.norm)
        self.degree = 0  # the highest so far

    def ritz_pairs(self, block: Any, width: int) -> _Ritz:
        space = self.space
        while True:
            gram = on_host(block.conj().T @ block)
            if not np.isfinite(gram).all():
                raise FloatingPointError
            units = 1 / np.sqrt(np.where(gram.diagonal().real > 0, gram.diagonal().real, 1))
            if (whitening := _whitening(gram * np.outer(units, units))) is not None:
                break
            block = orthonormal(space, block * space.put(units))[0]
        image = self.matrix.times(block)
        projected, asymmetry = _symmetric_part(on_host(block.conj().T @ image) * np.outer(units, units), self.norm)
        values, rotation = np.linalg.eigh(whitening @ projected @ whitening.conj().T)
        self._widen(values)
        order = np.argsort(-self.reach(values), kind="stable")[:width]
        values, weights = values[order], whitening.conj().T @ rotation[:, order]
        rotation = space.put(units[:, None] * weights)
        vectors, misses = block @ rotation, image @ rotation
        blend(space.context, [misses, vectors], space.xp.asarray([np.full(width, 1 / self.norm), -values]), misses)
        is_orthonormal = np.linalg.norm(weights, axis=0) < 30
        return _Ritz(values, vectors, misses, column_norms(space.context, misses), width * asymmetry, is_orthonormal)

    def _widen(self, values: Any) -> None:
        margin = _BOUND_MARGIN * (self.upper - self.lower)
        self.lower = self.lower if values[0] > self.lower - self.wanted.floor else values[0] - margin
        self.upper = self.upper if values[-1] < self.upper + self.wanted.floor else values[-1] + margin

    def improved(self, ritz: _Ritz, limits: Any) -> Any:
        reaches, count = self.reach(ritz.values), len(limits)
        slowest = np.flatnonzero(np.append(True, ritz.residuals[:count] > limits))[-1] - 1
        gap = max(reaches[count - 1] - reaches[-1], ritz.residuals[count - 1] / 16)
        start = self._start(ritz, gap > _LEAST_SINGLE_GAP)
        # The block's last value is the usual cut. But in a cluster wider than the block, that is next to the wanted
        # ones, and their residuals lie far behind it.
        direction, image = start.directions[:, slowest], start.image[:, slowest] / start.scale
        if self.wanted.which == "LM":
            behind = float(self.space.xp.linalg.norm(image))
        else:
            behind = self.reach(float(self.space.xp.vdot(direction, image).real))
        cut = min(reaches[-1], reaches[slowest] - (reaches[slowest] - behind) / 16)
        low, high = max(self.lower, -cut), min(self.upper, cut)
        low, high = {"LA": (self.lower, cut), "SA": (-cut, self.upper), "LM": (low, high)}[self.wanted.which]
        least = max(self.wanted.floor - (high - low), 0) / 2
        polynomial, aside = self._fitted(Filter(low - least, high + least), ritz, limits, start.directions.dtype)
        self.degree = max(self.degree, polynomial.degree)
        return filtered(self.space, polynomial, start, (ritz.values, ritz.vectors, ritz.residuals), aside)

    def _start(self, ritz: _Ritz, may_be_single: bool) -> Start:
        space, times, scale, dtype = self.space, self.matrix.times, self.norm, self.space.dtype
        if self.in_single and may_be_single:
            times, scale, dtype = self.in_single, 1, np.dtype("complex64" if dtype.kind == "c" else "float32")
        units = space.xp.asarray([1 / np.maximum(ritz.residuals, 1e-100)])
        directions = blend(space.context, [ritz.misses], units, space.xp.empty(ritz.misses.shape, dtype))
        return Start(times, scale, directions, times(directions))

    def _fitted(self, interval: Filter, ritz: _Ritz, limits: Any, dtype: DType) -> tuple[Filter, int]:
        """With the degree that would finish, if rounding allows it; and how many pairs to set aside for that."""
        count, (growth, least_error) = len(limits), _GROWTH[np.finfo(dtype).bits // 8]
        values, residuals = ritz.values[:count], ritz.residuals[:count]
        needed = np.max(np.arccosh(np.maximum(2 * residuals / limits, 1)) / (interval.rate_at(values) + 1e-9))
        # A bound that is too tight must show before it can overflow.
        needed = min(math.ceil(needed), max(3 * self.degree, 8), _MOST_DEGREE)
        leads = self.reach(values) - self.reach(ritz.values[-1])

        def allowed(first: int) -> int:
            edges = values[first:] + np.outer([-1, 1], residuals[first:])
            rate = interval.rate_at(edges if self.degree else np.array([self.lower, self.upper])).max()
            error = np.clip(residuals[first] / (leads[first] + 1e-100), least_error, 1)
            return max(1, min(needed, int(np.arccosh(growth / error) / (rate + 1e-9))))

        is_settled = (residuals <= limits) & (100 * residuals**2 <= limits.min() * leads)
        aside = int(np.argmin([*is_settled[:-1], False]))
        aside *= allowed(aside) > 1.5 * allowed(0)
        return interval._replace(degree=allowed(aside)), aside


def _whitening(gram: Any) -> Any:
    """The inverse of its Cholesky factor; None if the columns are too near to being dependent."""
    try:
        inverse = np.linalg.inv(np.linalg.cholesky(gram))
    except np.linalg.LinAlgError:
        return None
    return inverse if abs(inverse).max() < _DEPENDENT else None
