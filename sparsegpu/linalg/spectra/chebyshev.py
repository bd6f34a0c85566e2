"""A Chebyshev polynomial of a Hermitian matrix, which damps an interval of its spectrum, times Ritz vectors.

With `A x = θ x + r`, it is `T(A) x = T(θ) x + u`, and the recurrence runs on `u` alone. That shrinks with the residual,
and its rounding errors with it. So single precision serves, however accurate the vectors already are.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sparsegpu.dense.elementwise.copy import on_device
from sparsegpu.linalg.spectra.blocks import Space, blend
from sparsegpu.runtime.dtypes import FLOAT64


class Filter(NamedTuple):
    low: float
    high: float
    degree: int = 1

    @property
    def radius(self) -> float:
        return (self.high - self.low) / 2

    def place_of(self, values: Any) -> Any:
        """The damped interval becomes that from -1 to 1."""
        return (values - self.low) / self.radius - 1

    def rate_at(self, values: Any) -> Any:
        """The logarithm of what each degree multiplies their eigenvectors by."""
        return np.arccosh(np.maximum(abs(self.place_of(values)), 1))


class Start(NamedTuple):
    """The first terms of the recurrence."""

    times: Callable[[Any], Any]  # the matrix, times a block of the directions' type
    scale: float  # by which that is too large
    directions: Any  # the residuals over their norms
    image: Any  # `times` of those
    square: Any = None  # the matrix's elements, if it is dense and the damped interval includes 0


def filtered(space: Space, polynomial: Filter, start: Start, pairs: tuple[Any, Any, Any], aside: int) -> Any:
    """`pairs` are the Ritz values, vectors and norms of residuals. The first `aside` are projected out, and stay."""
    (values, vectors, residuals), xp, degree = pairs, space.xp, polynomial.degree
    is_active = np.arange(len(values)) >= aside
    heights = np.polynomial.chebyshev.chebvander(np.where(is_active, polynomial.place_of(values), 1), degree).T
    # A step weighs the image of the last term, the directions, the last term and the one before.
    weights = np.empty((degree + 1, 4, len(values)))
    weights[:, 0], weights[:, 1] = 2 * is_active / (polynomial.radius * start.scale), 2 * is_active * heights
    weights[:, 2], weights[:, 3] = 2 * is_active * polynomial.place_of(0), -1
    weights[1, 3] = 0
    weights[-1, 0], weights[-1, 1] = heights[-1], is_active * residuals / polynomial.radius
    weights, times, taken_out = on_device(space.context, weights, FLOAT64), start.times, None
    if aside:
        taken_out = vectors[:, :aside].astype(start.directions.dtype, order="C")
        if start.square is not None:  # then once is enough
            square = taken_out @ (taken_out.conj().T @ start.square)
            times, taken_out = xp.subtract(start.square, square, out=square).__matmul__, None

    older = last = start.directions
    for step in range(1, degree):
        image = xp.ascontiguousarray(start.image if step == 1 else times(last))
        older, last = last, blend(space.context, [image, start.directions, last, older], weights[step], image)
        if taken_out is not None:
            last -= taken_out @ (taken_out.conj().T @ last)
    last = last.astype(space.dtype)
    return blend(space.context, [vectors, last], weights[-1, :2], last)
