"""A matrix in the arrays of an HDF5 file or a Zarr store, of which any rows can be read alone."""

import dataclasses
import math
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from sparsegpu.dense.elementwise.copy import copy_to
from sparsegpu.files.building import Parsed, nonzeros_of
from sparsegpu.files.errors import ABOUT_CONTENT, check_room, checked_integers, reading, required
from sparsegpu.files.opening import progress_bar
from sparsegpu.matrix.csr import CSRArray
from sparsegpu.matrix.sources import checked_shape
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import view_of
from sparsegpu.runtime.context import LaunchContext, context_for, with_cpu_twin
from sparsegpu.runtime.devices import Device
from sparsegpu.runtime.dtypes import INT64, DType
from sparsegpu.runtime.transfer.staged_copy import PIECE, StagedCopier, Transfers, finish
from sparsegpu.structure.pattern import index_type
from sparsegpu.structure.validation import check_indptr

BAND_BYTES = 32 << 20  # read at a time; malloc reuses blocks up to this size, so that their pages don't fault again
_MOST_BYTES = 1 << 30  # of a band that is made taller to hold whole chunks
_GZIP = 1  # H5Z_FILTER_DEFLATE


@dataclasses.dataclass(frozen=True)
class Slab:
    """Consecutive rows of an array in a file. Slicing reads nothing; NumPy's conversion does, in whichever thread."""

    array: Any
    name: str  # of the file
    dtype: DType
    rows: range
    row_shape: tuple[int, ...] = ()
    chunk_height: int = 1  # the rows that are unpacked together
    is_deflated: bool = False  # whether it is a vector in HDF5, all of whose chunks are plain gzip

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: slice) -> "Slab":
        return dataclasses.replace(self, rows=self.rows[rows])

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        with reading(self.name):
            check_open(self.array)
            if not self.size:
                found = np.empty(self.shape, self.dtype)
            else:
                found = self._inflated() if self.is_deflated else self.array[self.rows.start : self.rows.stop]
            if self.dtype.kind in "iu":
                found = checked_integers(found, "indices")
            return np.asarray(found, dtype or self.dtype, order="C")

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.row_shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * self.itemsize

    def sendable(self) -> Any:
        """For a `StagedCopier`: itself, whose pieces its threads then read, unless they would each unpack one chunk."""
        return self if self.chunk_height * self.row_bytes <= PIECE // 2 else np.asarray(self)

    def bands(self) -> Iterator[slice]:
        """Its rows, cut between chunks where those are not too large."""
        height, first = max(BAND_BYTES // self.row_bytes, 1), self.rows.start
        height = min(max(height - height % self.chunk_height, self.chunk_height), _MOST_BYTES // self.row_bytes) or 1
        return (slice(max(at, 0), at + height) for at in range(-(first % height), len(self), height))

    def _inflated(self) -> Any:
        """h5py unpacks under a lock, and zlib in any number of threads at once."""
        rows, height, dtype, chunks = self.rows, self.chunk_height, self.array.dtype, []
        for first in range(rows.start - rows.start % height, rows.stop, height):
            skipped, stored = self.array.id.read_direct_chunk((first,))  # a bit for each filter
            content = stored if skipped & 1 else zlib.decompress(stored)
            if len(content) != (size := height * dtype.itemsize):
                raise ValueError(f"its chunk at element {first} has {len(content)} bytes, but must have {size}")
            chunk = np.frombuffer(content, dtype)
            chunks.append(chunk[max(rows.start - first, 0) : rows.stop - first])
        return np.concatenate(chunks)


class Backed(NamedTuple):
    """Rows as they are stored, which may be unsorted and hold duplicates. Only `indptr` has been read and checked."""

    name: str
    shape: tuple[int, int]
    data: Slab
    indices: Slab | None  # None if `data` is dense
    indptr: Any
    transposed: bool = False  # whether the matrix is the transpose of those rows

    def matrix(self, dtype: DType | None, device: Device) -> CSRArray:
        return self._read(slice(0, self.shape[0]), dtype, device, self.transposed)

    def stored_rows(self, rows: slice, device: Device) -> CSRArray:
        return self._read(rows, None, device, False)

    def _read(self, rows: slice, dtype: DType | None, device: Device, transposed: bool) -> CSRArray:
        first, end = int(self.indptr[rows.start]), int(self.indptr[rows.stop])
        with reading(self.name, ABOUT_CONTENT), context_for(device) as context:
            check_room(shape := (rows.stop - rows.start, self.shape[1]))  # a dense array need not store its chunks
            with progress_bar("Reading", (end - first) * (1 if self.indices is None else 2), " numbers") as bar:
                if self.indices is None:
                    arrays = _read_dense(self.data[rows], device, bar)
                else:
                    data = _read(context, self.data[first:end], self.data.dtype, bar)
                    indices = _read(context, self.indices[first:end], index_type(self.shape[1]), bar)
                    arrays = data, indices, self.indptr[rows.start : rows.stop + 1] - first
            return Parsed(arrays, shape, transposed).matrix(dtype, device)


def sparse_rows(group: Any, name: str, shape: Any, transposed: bool) -> Backed:
    """From a group that holds CSR arrays, or with `transposed` CSC ones. `shape` is the matrix's."""
    nnz, count, offsets = (length_of(group, key) for key in ("data", "indices", "indptr"))
    extents = checked_shape(checked_integers(np.asarray(shape), "shape").tolist())
    stored = extents[::-1] if transposed else extents
    if nnz != count:
        raise ValueError(f"data has {nnz} elements, but indices has {count}")
    if nnz and not stored[1]:  # an empty product would never look at the indices
        raise ValueError(f"data has {nnz} elements, but the shape {extents} has room for none")
    if offsets != stored[0] + 1:
        raise ValueError(f"indptr has {offsets} elements, but the shape {extents} needs {stored[0] + 1}")
    check_indptr(indptr := checked_integers(np.asarray(_slab(group["indptr"], name)), "indptr"), nnz)
    data, indices = _slab(_vector(group, "data", name), name), _slab(_vector(group, "indices", name), name, True)
    return Backed(name, stored, data, indices, indptr.astype(index_type(nnz), copy=False), transposed)


def length_of(group: Any, key: str) -> int:
    """What a vector claims, which is to be checked before it is read."""
    if len(shape := getattr(group.get(key), "shape", None) or []) != 1:
        raise ValueError(f"{group.name} lacks the vector {key}")
    return int(shape[0])


def dense_rows(array: Any, name: str) -> Backed:
    data, (rows, columns) = _slab(array, name), checked_shape(array.shape)
    if columns and rows:
        return Backed(name, (rows, columns), data, None, range(0, (rows + 1) * columns, columns))
    check_room((rows, columns))
    values, indices = (Slab(None, name, dtype, range(0)) for dtype in (data.dtype, INT64))
    return Backed(name, (rows, columns), values, indices, np.zeros(rows + 1, INT64))


def check_open(node: Any) -> None:
    if hasattr(node, "id") and not node.id.valid:
        raise ValueError("the file of the backed matrix has been closed")


def _vector(group: Any, key: str, name: str) -> Any:
    """HDF5's cache of chunks doubles the time of a vector that is read once. A dense matrix can't do without it."""
    if not hasattr(group, "id"):
        return group[key]
    h5py = required("h5py", name)
    (access := h5py.h5p.create(h5py.h5p.DATASET_ACCESS)).set_chunk_cache(1, 0, 1)
    return h5py.Dataset(h5py.h5d.open(group.id, key.encode(), access), readonly=group.file.mode == "r")


def _slab(array: Any, name: str, is_index: bool = False) -> Slab:
    filters, height = [], max((array.chunks or [1])[0], 1)
    if hasattr(array, "id"):  # HDF5's other compressions are plugins, which register as they are imported
        settings = array.id.get_create_plist()
        filters = [settings.get_filter(at)[0] for at in range(settings.get_nfilters())]
        if not all(map(required("h5py", name).h5z.filter_avail, filters)):
            required("hdf5plugin", name, "hdf5plugin, for the compression that it has")
    dtype = dtypes.supported(np.dtype(array.dtype).name, array.name)
    dtype = INT64 if is_index and dtype.kind not in "iu" else dtype
    is_deflated = filters == [_GZIP] and array.ndim == 1 and array.id.get_num_chunks() * height >= len(array)
    return Slab(array, name, dtype, range(array.shape[0]), array.shape[1:], height, is_deflated)


def _read_on_cpu(_: LaunchContext, slab: Slab, dtype: DType, bar: Any) -> Any:
    """Indices keep their width until they have been validated."""
    array = np.empty(slab.shape, slab.dtype)
    for band in slab.bands():
        array[band] = np.asarray(slab[band])
        bar.update(len(slab[band]))
    return array


@with_cpu_twin(_read_on_cpu)
def _read(context: LaunchContext, slab: Slab, dtype: DType, bar: Any) -> Any:
    """One band is read while the one before crosses the bus, so the host never holds the whole."""
    context.refuse_capture("it copies from the host")
    array = context.device.xp.ndarray(slab.shape, dtype)
    context.synchronize()  # earlier work may still be using that memory
    with StagedCopier(context.device) as copier:
        earlier: Transfers = ()
        for band in slab.bands():
            moves = copier.send(slab[band].sendable(), view_of(array[band]))
            finish(earlier)
            earlier = moves
            bar.update(len(slab[band]))
    return array


def _read_dense(slab: Slab, device: Device, bar: Any) -> tuple[Any, Any, Any]:
    """Zeros are dropped on the device, a few rows at a time."""
    xp, height = device.xp, max(BAND_BYTES // slab.row_bytes, 1)
    data, indices, indptr, nnz = [], [], [xp.zeros(1, INT64)], 0
    for band in slab.bands():
        rows = np.asarray(slab[band])
        for at in range(0, len(rows), height):
            values, columns, offsets = nonzeros_of(copy_to(view_of(rows[at : at + height]), device))
            data.append(values)
            indices.append(columns)
            indptr.append(offsets[1:].astype(INT64) + nnz)
            nnz += len(values)
        bar.update(rows.size)
    return xp.concatenate(data), xp.concatenate(indices), xp.concatenate(indptr)
