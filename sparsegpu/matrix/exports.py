"""Copies of a matrix in other libraries' forms."""

from typing import Any

import scipy

from sparsegpu.dense.elementwise.copy import copy_to
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import pytorch, view_of
from sparsegpu.runtime.context import context_for
from sparsegpu.runtime.devices import CPU, Device, resolve
from sparsegpu.runtime.driver import Deferred
from sparsegpu.runtime.dtypes import INT64, DType
from sparsegpu.structure.pattern import Pattern

_cupy_sparse = Deferred("cupyx.scipy.sparse")


def arrays_on(device: Device, pattern: Pattern, values: Any, dtype: DType) -> tuple[Any, Any, Any]:
    """New `(data, indices, indptr)`, the last two of one type. `values` must be a copy already."""
    index = INT64 if INT64 in (pattern.indices.dtype, pattern.indptr.dtype) else pattern.indices.dtype
    if (device, dtype) != (pattern.device, values.dtype):
        values = copy_to(view_of(values), device, dtype)
    return values, copy_to(view_of(pattern.indices), device, index), copy_to(view_of(pattern.indptr), device, index)


def to_scipy(pattern: Pattern, values: Any) -> "scipy.sparse.csr_array":
    arrays = arrays_on(CPU, pattern, values, dtypes.widened(values.dtype))
    return scipy.sparse.csr_array(arrays, shape=pattern.shape)


def to_cupy(pattern: Pattern, values: Any) -> Any:
    if values.dtype.kind in "iu":
        raise TypeError(f"CuPy's sparse matrices can't hold {values.dtype}; call astype with a floating type first")
    device = resolve("cuda", pattern.device)
    with context_for(device):
        arrays = arrays_on(device, pattern, values, dtypes.widened(values.dtype))
        matrix = _cupy_sparse.csr_matrix(arrays, shape=pattern.shape)
    matrix.has_canonical_format = True
    return matrix


def to_torch(pattern: Pattern, values: Any) -> Any:
    with context_for(pattern.device):
        return pytorch.csr_tensor(*arrays_on(pattern.device, pattern, values, values.dtype), pattern.shape)
