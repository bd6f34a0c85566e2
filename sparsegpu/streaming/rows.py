"""The rows of a matrix in host memory or in a file: how they are cut into blocks, and what is sent for each."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from sparsegpu.files.backed import Backed, Slab
from sparsegpu.files.building import COMPRESSING_BYTES, nonzeros_of
from sparsegpu.files.errors import ABOUT_CONTENT, reading
from sparsegpu.runtime.arrays import Shape
from sparsegpu.runtime.dtypes import INT32, INT64, DType
from sparsegpu.runtime.transfer.page_locks import PageLock
from sparsegpu.structure.bands import Band, limited_bands
from sparsegpu.structure.pattern import index_type

SLOTS = 3  # one block is multiplied while the next two arrive; a fourth share of the budget is workspace
_ROW_BYTES = 12  # an offset, and a share of the row list
_PARTIAL_SUMS = 256  # entries for which a row of partial sums is counted
# No copy overlaps the last block's product, so it should be a small share. But each block costs a millisecond to plan.
_FEWEST_BLOCKS, _EFFICIENT_BYTES = 8, 192 << 20


@dataclasses.dataclass(frozen=True, eq=False)
class HostRows:
    """A CSR matrix in the user's NumPy arrays, or in a file's. Its rows may be unsorted, and hold duplicates.

    Nothing is kept that derives from them, since even SciPy's `max` may compact all three in place.
    """

    shape: tuple[int, int]
    dtype: DType
    data: Any
    indices: Any
    indptr: Any
    locks: tuple[PageLock | None, ...] = (None, None)  # of the data and the indices
    file: str | None = None

    canonical_bytes: ClassVar[int] = 96  # of workspace for each entry: to sort a block, or for its Gram matrix

    @property
    def sent_index(self) -> DType:
        """Wide indices are narrowed on the host only if they must be copied there anyway."""
        return self.indices.dtype if self.locks[1] else index_type(self.shape[1])

    @property
    def entry_bytes(self) -> int:
        return self.dtype.itemsize + self.sent_index.itemsize

    def bands(self, block_bytes: int, dense_row_bytes: int, workspace: int = 0, is_sent: bool = True) -> list[Band]:
        """`workspace` is what the work takes for each entry, in bytes. Dense rows need slots only if `is_sent`."""
        entry = _quarter(self.entry_bytes, workspace) if workspace else self.entry_bytes
        entry += dense_row_bytes // _PARTIAL_SUMS
        row = _ROW_BYTES + (dense_row_bytes if is_sent else _quarter(0, dense_row_bytes))
        share = (entry * len(self.data) + row * self.shape[0]) // _FEWEST_BLOCKS
        bands = limited_bands(self.indptr, min(block_bytes, max(share, _EFFICIENT_BYTES)), entry, row)
        if self.indptr[0] or not all(0 <= band.entries.start <= band.entries.stop <= len(self.data) for band in bands):
            raise ValueError("indptr has been overwritten since the StreamedCSR was built, and is no longer valid")
        return bands

    def forms(self, band: Band) -> list[tuple[Shape, DType]]:
        """Of a block's parts, as they are sent."""
        offset = INT32 if self.indptr.dtype == INT32 else INT64
        return [((band.nnz,), self.dtype), ((band.nnz,), self.sent_index), ((band.height + 1,), offset)]

    def parts(self, band: Band) -> list[Any]:
        """Those in a file may not have been read yet. The offsets still count from the matrix's first entry."""
        parts = self.data[band.entries], self.indices[band.entries], self.indptr[band.offsets]
        return [part.sendable() if isinstance(part, Slab) else part for part in parts]

    def arrays(self, parts: Sequence[Any], band: Band) -> tuple[Any, Any, Any]:
        """A block's data, indices and indptr, from its parts on the device."""
        data, indices, indptr = parts
        offsets = indptr.astype(INT64) if isinstance(indptr, np.ndarray) else indptr
        return data.astype(self.dtype, copy=False), indices, offsets - band.entries.start

    def named_in_errors(self) -> contextlib.AbstractContextManager[None]:
        return reading(self.file, ABOUT_CONTENT) if self.file else contextlib.nullcontext()


class DenseRows(HostRows):
    """`data` is a dense array in a file, and `indptr` counts its elements. Zeros are dropped on the device."""

    canonical_bytes = 48  # its blocks need no sort

    def bands(self, block_bytes: int, dense_row_bytes: int, workspace: int = 0, is_sent: bool = True) -> list[Band]:
        """They are as tall as they may be, since each must unpack every chunk that it touches."""
        (rows, columns), chunk = self.shape, self.data.chunk_height
        element = _quarter(self.dtype.itemsize, self.entry_bytes + max(workspace, COMPRESSING_BYTES))
        row = columns * (element + dense_row_bytes // _PARTIAL_SUMS) + _ROW_BYTES + dense_row_bytes
        height = max(block_bytes // row, 1)
        return limited_bands(self.indptr, min(height - height % chunk or height, rows), 0, 1)

    def forms(self, band: Band) -> list[tuple[Shape, DType]]:
        return [((band.height, self.shape[1]), self.dtype)]

    def parts(self, band: Band) -> list[Any]:
        return [self.data[band.rows].sendable()]

    def arrays(self, parts: Sequence[Any], band: Band) -> tuple[Any, Any, Any]:
        return nonzeros_of(parts[0].astype(self.dtype, copy=False))


def rows_in(file: Backed) -> HostRows:
    kind = DenseRows if file.indices is None else HostRows
    return kind(file.shape, file.data.dtype, file.data, file.indices, file.indptr, file=file.name)


def _quarter(sent: int, workspace: int) -> int:
    """An entry's share of `block_bytes`, of which four are to hold the slots and the workspace."""
    return (SLOTS * sent + workspace) // (SLOTS + 1) + 1
