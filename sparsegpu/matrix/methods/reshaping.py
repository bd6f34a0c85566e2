"""A matrix with another shape, or without its explicit zeros."""

import math
from typing import Any

from sparsegpu.algebra import stacking
from sparsegpu.algebra.filtering import without_zeros
from sparsegpu.matrix.methods.operands import Sparse
from sparsegpu.matrix.sources import integer
from sparsegpu.runtime.dtypes import INT64
from sparsegpu.structure.pattern import entry_rows, index_type
from sparsegpu.structure.storage import Storage


def new_shape(own: tuple[int, int], given: tuple[Any, ...]) -> tuple[int, int]:
    """From two extents or a pair of them, one of which may be negative to be worked out."""
    if not given:
        raise TypeError("shape must be given")
    listed = given[0] if len(given) == 1 and hasattr(given[0], "__len__") else given
    extents = [integer(it, "each extent of shape") for it in listed]
    if len(extents) != 2:
        raise ValueError(
            f"shape must have 2 extents, as a CSRArray always has, not {extents}; use toarray() for others"
        )
    size = math.prod(own)
    if min(extents) < 0 < max(extents):
        extents[extents.index(min(extents))] = size // max(extents)
    if min(extents) < 0 or math.prod(extents) != size:
        raise ValueError(f"shape is {given[0] if len(given) == 1 else given}, but the matrix has {size} elements")
    return extents[0], extents[1]


def reshaped(matrix: Sparse, shape: tuple[int, int], order: str) -> Storage:
    if math.prod(shape) >= 1 << 8 * INT64.itemsize - 1:
        raise ValueError(f"a matrix of the shape {matrix.shape} has too many elements to number them in 64 bits")
    if order == "F":
        return reshaped(matrix.T, shape[::-1], "C").copied(True)
    return matrix.remade(lambda context, entries: stacking.reshaped(context, entries, shape))


def pruned(storage: Storage) -> Storage:
    """Without explicit zeros: itself, if it has none."""
    with storage.working() as context:
        pattern, values = without_zeros(context, storage.entries(False))
        return storage if pattern is storage.pattern else Storage(pattern, values)


def nonzero(matrix: Sparse) -> tuple[Any, Any]:
    with matrix.storage.working() as context:
        pattern, index = without_zeros(context, matrix.entries())[0], index_type(*matrix.shape)
        return entry_rows(pattern.indptr, pattern.device).astype(index), pattern.indices.astype(index)
