"""Some eigenpairs of a sparse Hermitian matrix."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from sparsegpu.algebra.mapping import joined
from sparsegpu.dense.tiles import Arithmetic
from sparsegpu.linalg.products import Products
from sparsegpu.linalg.spectra.blocks import Space
from sparsegpu.linalg.spectra.subspace import Hermitian, Wanted, extreme_pairs
from sparsegpu.matrix.csr import CSRArray, wrap
from sparsegpu.matrix.methods.functions import mapped
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.context import context_for

# Of a residual over the norm, by the size of a real number. Rounding to float32 splits equal eigenvalues so far.
_FLOORS = {4: 1e-7, 8: 1e-12}


def eigenpairs(products: Products, k: int, which: str, tolerance: float, rng: np.random.Generator) -> tuple[Any, Any]:
    matrix, dtype, wide = products.matrix, products.dtype, dtypes.precise(products.dtype)

    def in_single(norm: float) -> Callable[[Any], Any]:
        oriented, single = cast(CSRArray, matrix)._oriented, dtypes.single(dtype)
        scaled = mapped(oriented, lambda own, values: joined(own, values, Arithmetic.DIVIDE, norm, wide, single))
        return wrap(scaled, is_copy=False).__matmul__

    problem = Hermitian(matrix.shape[0], products.forward, in_single if isinstance(matrix, CSRArray) else None)
    wanted = Wanted(k, which, tolerance, _FLOORS[dtypes.real(dtype).itemsize])
    with context_for(products.device) as context, np.errstate(all="ignore"):
        try:
            values, vectors = extreme_pairs(Space(context, wide, rng), problem, wanted)
        except FloatingPointError:
            raise ValueError("A holds an infinity or NaN, or numbers near the end of float64's range") from None
        order, xp = np.argsort(values, kind="stable"), products.device.xp
        return xp.asarray(values[order].astype(dtypes.real(dtype))), vectors[:, xp.asarray(order)].astype(dtype)
