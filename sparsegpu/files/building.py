"""Makes a matrix of arrays that were just read. They are validated, sorted and transposed once, on its device."""

from typing import Any, NamedTuple

import numpy as np

from sparsegpu.algebra.filtering import compressed
from sparsegpu.dense.elementwise.copy import copy_to
from sparsegpu.files.errors import check_room
from sparsegpu.matrix.build import adopted, build
from sparsegpu.matrix.csr import CSRArray, wrap
from sparsegpu.matrix.sources import Source, read_source
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import view_of
from sparsegpu.runtime.context import context_for
from sparsegpu.runtime.devices import CPU, Device
from sparsegpu.runtime.dtypes import DType

COMPRESSING_BYTES = 25  # the most that `nonzeros_of` takes for each element, besides its value


class Parsed(NamedTuple):
    """Arrays that nobody writes to while the matrix lives, so that it may keep them."""

    source: Any  # as `CSRArray` takes it
    shape: tuple[int, ...]
    transposed: bool = False  # whether the matrix is the transpose of that

    def matrix(self, dtype: DType | None, device: Device) -> CSRArray:
        parts = read_source(self.source, self.shape)
        check_room(parts.shape[::-1] if self.transposed else parts.shape)
        dtypes.check_cast(parts.data.dtype, dtype := parts.data.dtype if dtype is None else dtype)
        with context_for(device) as context:
            parts = _from_coordinates(parts, device) if parts.format == "coo" else parts
            if parts.format == "coo":
                storage = build(parts, dtype, device, copy=False)
            else:
                arrays = parts.data.owner, parts.indices.owner, parts.major.owner
                storage = adopted(context, arrays, parts.shape, dtype)
            return wrap(storage.copied(transposed=True) if self.transposed else storage)


def _from_coordinates(parts: Source, device: Device) -> Source:
    """Entries that come row by row need only their offsets. Others are sorted where their coordinates are."""
    rows, height = parts.major.owner, parts.shape[0]
    if not len(rows) or (rows[0] >= 0 and rows[-1] < height and (rows[1:] >= rows[:-1]).all()):
        indptr = np.searchsorted(rows, np.arange(height + 1, dtype=np.result_type(rows, np.min_scalar_type(height))))
        return Source("csr", parts.shape, parts.data, parts.indices, view_of(indptr))
    if device is CPU:
        return parts
    columns, rows = (view_of(copy_to(view, device)) for view in (parts.indices, parts.major))
    return Source("coo", parts.shape, parts.data, columns, rows)


def nonzeros_of(dense: Any) -> tuple[Any, Any, Any]:
    """The data, indices and indptr of a C-order array, on its device."""
    with context_for(view_of(dense).device) as context:
        pattern, values = compressed(context, dense)
    return values, pattern.indices, pattern.indptr
