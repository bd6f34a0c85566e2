"""The largest singular triplets: from the Gram matrix of a short side, or else by block Lanczos."""

import contextlib
import functools
from typing import Any

import numpy as np

from sparsegpu.linalg.columns import column_norms
from sparsegpu.linalg.products import Products
from sparsegpu.linalg.spectra.blocks import Space, orthonormal
from sparsegpu.linalg.spectra.lanczos import dominant_space
from sparsegpu.linalg.spectra.subspace import Hermitian, Wanted, extreme_pairs
from sparsegpu.matrix.csr import CSRArray
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.context import context_for
from sparsegpu.runtime.devices import CPU

Triplets = tuple[Any, Any, Any]  # the vectors of the long side, the values on the host, and those of the short side

_TOLERANCES = {4: 1e-4, 8: 1e-9}  # of a residual over its singular value, by the size of a real number
_FLOOR = 1e-12  # of the matrix's norm: what rounding in double precision may add to a residual
GRAM_SIDE = 4096  # beyond it, Lanczos is quicker on a matrix that is on the GPU
GRAM_SHARE = 1 / 8  # of the GPU's memory: if each product is a pass over the host's, any Gram matrix is worth its cost
_GRAM_ROUNDING = 1e-13  # of its trace: a thousand roundings, all one way
_TRACES = 1e-140, 1e140  # within which the squares of its elements are in range


def largest_triplets(products: Products, k: int, rng: np.random.Generator) -> tuple[Any, Any, Any]:
    dtype, wide, (rows, columns) = products.dtype, dtypes.precise(products.dtype), products.matrix.shape
    # Single precision fails where the values are far apart, or the means dwarf the spread.
    ways = [(_by_gram, wide), *((_by_lanczos, working) for working in dict.fromkeys([dtype, wide]))]
    with context_for(products.device) as context, np.errstate(all="ignore"):
        for way, working in ways:
            with contextlib.suppress(FloatingPointError):
                if found := way(products, Space(context, working, rng), k):
                    u, s, v = found if rows >= columns else found[::-1]
                    s = products.device.xp.asarray(s.astype(dtypes.real(dtype)))
                    return u.astype(dtype, copy=False), s, v.conj().T.astype(dtype)
    raise ValueError(
        "A holds an infinity or NaN, or numbers so large or small that their fourth powers leave float64's range"
    )


def _tolerance(products: Products) -> float:
    return _TOLERANCES[dtypes.real(products.dtype).itemsize]


def _is_tall(products: Products) -> bool:
    return products.matrix.shape[0] >= products.matrix.shape[1]


def _suits_gram(products: Products) -> bool:
    matrix, device = products.matrix, products.device
    if matrix.dtype.kind == "c":
        return False
    if not isinstance(matrix, CSRArray):
        return min(matrix.shape) <= max(GRAM_SIDE, np.sqrt(GRAM_SHARE * device.hardware.memory_bytes / 8))
    return min(matrix.shape) <= GRAM_SIDE and (device is CPU or device.hardware.has_fast_doubles)


def _by_gram(products: Products, space: Space, k: int) -> Triplets | None:
    """A residual is that of the Gram matrix's eigenpair over `s`, so it seldom needs a product to check it."""
    matrix, is_tall, tolerance = products.matrix, _is_tall(products), _tolerance(products)
    if not _suits_gram(products) or not (moments := (matrix if is_tall else matrix.T)._moments()):
        return None
    (gram, sums), trace = moments, float(moments[0].trace())
    if not _TRACES[0] < trace < _TRACES[1]:
        return None
    norm = float(space.xp.linalg.norm(gram))  # at least the square of the matrix's, before centring
    if products.center and is_tall:
        sums = sums / matrix.shape[0] ** 0.5
        gram -= sums[:, None] * sums
    elif products.center:
        means = gram.mean(axis=1)
        gram -= means[:, None] + means - means.mean()
    rounding = _GRAM_ROUNDING * trace
    upper = (min(norm, float(space.xp.linalg.norm(gram))) if products.center else norm) + rounding
    problem = Hermitian(len(gram), gram.__matmul__, bounds=(-rounding, upper), square=gram)
    squares, short = extreme_pairs(space, problem, Wanted(k, "LA", tolerance / 4, rounding / upper))
    if squares[-1] * tolerance / 4 < 2 * rounding:
        return _checked(products, space, short)
    # The product is in single precision if its rounding, and that of the vectors, can't use up the tolerance.
    is_harmless = np.finfo(products.dtype).eps * np.sqrt(norm * squares[0]) < squares[-1] * tolerance / 2
    s, out = np.sqrt(squares), products.forward if is_tall else products.adjoint
    return out((short / space.put(s)).astype(products.dtype if is_harmless else space.dtype, order="C")), s, short


def _by_lanczos(products: Products, space: Space, k: int) -> Triplets | None:
    gram, side = functools.partial(products.there_and_back, is_tall=_is_tall(products)), min(products.matrix.shape)
    is_last_try = space.dtype == dtypes.precise(space.dtype)
    return _checked(products, space, dominant_space(space, gram, side, k, _tolerance(products) / 2, is_last_try))


def _checked(products: Products, space: Space, short: Any) -> Triplets | None:
    """The triplets in the span of these vectors of the short side; None if they are not as accurate as promised."""
    out, back = (products.forward, products.adjoint)[:: 1 if _is_tall(products) else -1]
    image = out(short)
    long = orthonormal(space, image)[0]
    left, s, right = np.linalg.svd(space.get(long.conj().T @ image))
    long, short = long @ space.put(left), short @ space.put(right.conj().T)

    size, wide = s[0], dtypes.precise(space.dtype)
    if products.center:
        size += np.sqrt(products.matrix.shape[0]) * np.linalg.norm(space.get(products.column_means(space.dtype)))
    misses = column_norms(space.context, (back(long) - short * space.put(s)).astype(wide))
    allowed = _tolerance(products) * s + size * (_FLOOR if space.dtype == wide else -np.finfo(space.dtype).eps)
    return (long, s, short) if (misses <= allowed).all() else None
