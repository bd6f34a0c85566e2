"""The eigenpairs at the ends of a Hermitian matrix's spectrum, by subspace iteration with Chebyshev filters.

A whole block is iterated, so every copy of a repeated eigenvalue is found, and nearly all the work is in products.
Numbers on the host are in units of the matrix's norm.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy

from sparsegpu.linalg.columns import column_dots, column_norms
from sparsegpu.linalg.spectra.blocks import Space, blend, orthonormal
from sparsegpu.linalg.spectra.chebyshev import Filter, Start, filtered
from sparsegpu.runtime.dtypes import DType, single

REACHES: dict[str, Callable[[Any], Any]] = {"LM": abs, "LA": np.positive, "SA": np.negative}  # the greatest is wanted
DENSE_SIDE = 256  # up to which a whole decomposition is quicker
MOST_CYCLES, _MOST_DEGREE = 500, 2000
_PATIENCE = 5  # cycles that fail to halve the residuals
_WIDEST = 128  # to which a block grows if progress is slow
_LANCZOS_STEPS, _BOUND_MARGIN = 8, 0.02
_INVARIANT = 1e-8  # what Lanczos leaves of a vector, below which the next would be noise
_ASYMMETRY = 1e-6  # of the norm: more than rounding to single precision explains
_DEPENDENT = 1e5  # the weights that make a block's unit columns orthonormal, beyond which one pass loses too much
_LEAST_SINGLE_GAP = 1e-4  # from the last wanted value to the damped interval
# By the bytes of a real number: how far a filter may raise an error along the foremost eigenvector, and the least such
# error that rounding leaves.
_GROWTH = {4: (1e5, 1e-4), 8: (1e6, 1e-10)}


class Hermitian(NamedTuple):
    side: int
    times: Callable[[Any], Any]  # a block in double precision
    in_single: Callable[[float], Callable[[Any], Any]] | None = None  # given the norm, `times` over that
    bounds: tuple[float, float] | None = None  # of the spectrum
    square: Any = None  # its elements, if it is dense and its bounds include 0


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
    count = wanted.count
    width = -(-(count + max(8, count // 2)) // 8) * 8
    if matrix.side <= max(DENSE_SIDE, 4 * width):
        return _from_all_pairs(space, matrix, wanted)
    search, widest = _Search(space, matrix, wanted), min(_WIDEST, matrix.side // 4)
    ritz = search.pairs_in(space.random(matrix.side, width))
    for _ in range(MOST_CYCLES):
        limits = wanted.tolerance * abs(ritz.values[:count]) + wanted.floor + ritz.asymmetry
        # A loose tolerance can be met by random vectors, which have next to nothing of a lone large eigenvalue.
        limits = limits if search.degree else np.minimum(limits, wanted.floor + ritz.asymmetry)
        if ((ritz.residuals[:count] <= limits) & ritz.is_orthonormal[:count]).all():
            return ritz.values[:count] * search.norm, ritz.vectors[:, :count]
        block = search.improved(ritz, limits)
        if search.degree == _MOST_DEGREE and 2 * block.shape[1] <= widest:  # perhaps a cluster is wider than the block
            block, search.degree = space.xp.concatenate([block, space.random(*block.shape)], axis=1), 1
        ritz = search.after(ritz, block)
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
    values = space.get(values)
    order = np.argsort(-REACHES[wanted.which](values), kind="stable")[: wanted.count]
    return values[order] * norm, vectors[:, space.xp.asarray(order)]


def _bounds(space: Space, matrix: Hermitian) -> tuple[float, float]:
    """From a few steps of Lanczos. They may be too tight, which the Ritz values then show."""
    context, vector = space.context, space.random(matrix.side, 1)
    image, last = space.xp.ascontiguousarray(matrix.times(vector)), vector
    lengths, alphas = [np.inf, column_norms(context, vector)[0]], []
    scale = column_norms(context, image)[0] / lengths[-1] or 1
    for step in range(_LANCZOS_STEPS):
        image = space.xp.ascontiguousarray(matrix.times(vector)) if step else image
        alphas.append(column_dots(context, vector, image)[0] / lengths[-1] ** 2 / scale)
        weights = np.array([[1 / scale], [-alphas[-1]], [-(lengths[-1] ** 2) / lengths[-2]]]) / lengths[-1]
        last, vector = vector, blend(context, [image, vector, last], weights, image)
        lengths.append(np.sqrt(column_dots(context, vector, vector)[0]))
        if not lengths[-1] > _INVARIANT:
            break
    if not np.isfinite([*alphas, lengths[-1]]).all():
        raise FloatingPointError
    values, vectors = scipy.linalg.eigh_tridiagonal(alphas, lengths[2:-1])
    gaps = np.diff(values)[[0, -1]] if len(values) > 1 else 0
    margins = np.minimum(lengths[-1] * abs(vectors[-1, [0, -1]]), gaps / 2)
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
        self.widest_gap, self.least_excess, self.failures = np.inf, np.inf, 0

    def pairs_in(self, block: Any) -> _Ritz:
        ritz = self._ritz_pairs(block, width := block.shape[1])
        if self.wanted.which == "LM" and min(-self.lower, self.upper) > abs(ritz.values[self.wanted.count - 1]):
            # No filter tells an eigenvalue from its negative. With its residual, a mixture of the two does.
            return self._ritz_pairs(self.space.xp.concatenate([ritz.vectors, ritz.misses], axis=1), width)
        return ritz

    def after(self, last: _Ritz, block: Any) -> _Ritz:
        """The pairs in a filtered block; or the `last` ones, if an eigenvalue beyond the bounds has swamped it."""
        bounds, count = (self.lower, self.upper), self.wanted.count
        try:
            ritz = self.pairs_in(block)
        except FloatingPointError:
            margin = 5 * _BOUND_MARGIN * (self.upper - self.lower)
            self.lower, self.upper = self.lower - margin, self.upper + margin
            return last
        has_fallen = (self.reach(ritz.values[:count]) < self.reach(last.values[:count]) - self.wanted.floor).any()
        return last if has_fallen and bounds != (self.lower, self.upper) else ritz

    def _ritz_pairs(self, block: Any, width: int) -> _Ritz:
        space = self.space
        while True:
            gram = space.get(block.conj().T @ block)
            if not np.isfinite(gram).all():
                raise FloatingPointError
            units = 1 / np.sqrt(np.where(gram.diagonal().real > 0, gram.diagonal().real, 1))
            if (whitening := _whitening(gram * np.outer(units, units))) is not None:
                break
            block = orthonormal(space, block * space.put(units))[0]
        image = self.matrix.times(block)
        projected, asymmetry = _symmetric_part(space.get(block.conj().T @ image) * np.outer(units, units), self.norm)
        values, rotation = np.linalg.eigh(whitening @ projected @ whitening.conj().T)
        self._widen(values)
        order = np.argsort(-self.reach(values), kind="stable")[:width]
        values, weights = values[order], whitening.conj().T @ rotation[:, order]
        rotation = space.put(units[:, None] * weights)
        vectors, misses = block @ rotation, image @ rotation
        blend(space.context, [misses, vectors], np.array([np.full(width, 1 / self.norm), -values]), misses)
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
        if self.wanted.which == "LM":
            behind = column_norms(self.space.context, start.image)[slowest] / start.scale
        else:
            behind = self.reach(column_dots(self.space.context, start.directions, start.image)[slowest] / start.scale)
        cut = min(reaches[-1], reaches[slowest] - (reaches[slowest] - behind) / 16)
        cut = reaches[slowest] - self._narrowed(reaches[slowest] - cut, (ritz.residuals[:count] / limits).max())
        low, high = max(self.lower, -cut), min(self.upper, cut)
        low, high = {"LA": (self.lower, cut), "SA": (-cut, self.upper), "LM": (low, high)}[self.wanted.which]
        least = max(self.wanted.floor - (high - low), 0) / 2
        polynomial, aside = self._fitted(Filter(low - least, high + least), ritz, limits, start.directions.dtype)
        self.degree = max(self.degree, polynomial.degree)
        self.failures += polynomial.degree < _MOST_DEGREE  # until the next residuals show otherwise
        return filtered(self.space, polynomial, start, (ritz.values, ritz.vectors, ritz.residuals), aside)

    def _narrowed(self, gap: float, excess: float) -> float:
        """If several cycles gain little, what holds them up lies within the gap, and a stray vector hides it."""
        if excess < self.least_excess / 2:
            self.least_excess, self.failures = excess, 0
        elif self.failures >= _PATIENCE:
            self.widest_gap, self.failures = min(gap, self.widest_gap) / 16, 0
        return min(gap, self.widest_gap)

    def _start(self, ritz: _Ritz, may_be_single: bool) -> Start:
        space, times, scale, dtype = self.space, self.matrix.times, self.norm, self.space.dtype
        if self.in_single and may_be_single:
            times, scale, dtype = self.in_single, 1, single(dtype)
        units = 1 / np.maximum(ritz.residuals, 1e-100)[None]
        directions = blend(space.context, [ritz.misses], units, space.xp.empty(ritz.misses.shape, dtype))
        return Start(times, scale, directions, times(directions), self.matrix.square)

    def _fitted(self, interval: Filter, ritz: _Ritz, limits: Any, dtype: DType) -> tuple[Filter, int]:
        """With the degree that would finish, if rounding allows it; and how many pairs to set aside for that."""
        count, (growth, least_error) = len(limits), _GROWTH[np.finfo(dtype).bits // 8]
        values, residuals = ritz.values[:count], ritz.residuals[:count]
        needed = np.max(np.arccosh(np.maximum(2 * residuals / limits, 1)) / (interval.rate_at(values) + 1e-9))
        # The cut moves quickly at first, and a bound may be too tight.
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
    factorise, invert = scipy.linalg.get_lapack_funcs(("potrf", "trtri"), [gram])
    factor, has_failed = factorise(gram, lower=True)
    return None if has_failed or not abs(inverse := invert(factor, lower=True)[0]).max() < _DEPENDENT else inverse
