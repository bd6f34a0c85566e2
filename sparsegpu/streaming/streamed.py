"""The public class for a matrix that stays in host memory or in a file, and its products."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from sparsegpu.dense import call, engine
from sparsegpu.dense.elementwise.copy import copy, packed
from sparsegpu.dense.tiles import Term
from sparsegpu.files import annotated
from sparsegpu.matrix.csr import CSRArray
from sparsegpu.matrix.making import hstack
from sparsegpu.matrix.sources import check_same_shape, positive, read_source
from sparsegpu.product.copies import why_pack
from sparsegpu.product.dispatch import multiply
from sparsegpu.product.product import check_device, summed_axis
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import View, as_view
from sparsegpu.runtime.context import LaunchContext, context_for
from sparsegpu.runtime.devices import CPU, Device, resolve
from sparsegpu.runtime.dtypes import DType
from sparsegpu.runtime.transfer.direct import download, upload
from sparsegpu.runtime.transfer.page_locks import page_lock_of
from sparsegpu.streaming.blockwise import Blockwise, Measure, Merge, Part, Place, pair_product
from sparsegpu.streaming.pipeline import Block, run_pipeline, with_progress
from sparsegpu.streaming.rows import DenseRows, HostRows, rows_in
from sparsegpu.structure.bands import Band, band_of, limited_bands
from sparsegpu.structure.pattern import index_type
from sparsegpu.structure.storage import Storage
from sparsegpu.structure.transposition.column_sort import MOST_ENTRIES
from sparsegpu.structure.transposition.transposition import transposed_once
from sparsegpu.structure.validation import check_indptr, check_range

BLOCK_BYTES = 512 << 20
_CHECKED_AT_ONCE = 1 << 22  # entries; the second pass over them finds them in the processor's cache
_RESULT_ROW_BYTES = 32  # that a variance takes for each row
_FEW_ENTRIES = 8  # of a block for each column, below which much of `A.T @ G` gets nothing from it
_MANY_BLOCKS = 64  # adding up more than this one by one would lose float32's accuracy


@dataclasses.dataclass(frozen=True)
class _Stream:
    matrix: HostRows
    transposed: bool  # whether the source is the transpose of those rows
    block_bytes: int
    device: Device

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape[::-1] if self.transposed else self.matrix.shape

    @property
    def dtype(self) -> DType:
        return self.matrix.dtype

    @property
    def nnz(self) -> int:
        return self._nonzeros if isinstance(self.matrix, DenseRows) else int(self.matrix.indptr[-1])

    @functools.cached_property
    def _nonzeros(self) -> int:
        counts: list[int] = []
        self.visit(self.bands(), lambda block: counts.append(block.storage().nnz))
        return sum(counts)

    def bands(self) -> list[Band]:
        """For work on canonical blocks."""
        return self.matrix.bands(self.block_bytes, _RESULT_ROW_BYTES, self.matrix.canonical_bytes)

    def visit(self, bands: list[Band], work: Callable[[Block], None]) -> None:
        with context_for(self.device) as context:
            context.refuse_capture("it copies from the host")
            run_pipeline(context, self.matrix, bands, lambda _, block: work(block))


class StreamedCSR(Blockwise):
    """A sparse matrix that stays in host memory or in a file, and passes through the GPU in blocks.

    `source` is whatever `CSRArray` takes, on the host. CSR and CSC arrays are used where they are, and other forms are
    converted in memory. It may also be a backed AnnData matrix, or the path of an `.h5ad` or `.zarr` with a `key` as
    in `load`. Those are read a block at a time, in each pass. With a `dtype`, each block is cast as it is read.

    A pass takes at most four times `block_bytes` of GPU memory for the blocks. The dense arrays and workspace whose
    length is the count of columns come on top.
    """

    __module__ = "sparsegpu"

    _storage: _Stream

    def __init__(
        self,
        source: Any,
        block_bytes: int | None = None,
        *,
        shape: Any = None,
        device: Any = None,
        key: str | None = None,
        dtype: Any = None,
    ) -> None:
        block_bytes = BLOCK_BYTES if block_bytes is None else positive(block_bytes, "block_bytes")
        target = resolve(device)
        rows, transposed = _opened(source, shape, key)
        rows = rows if dtype is None else _cast(rows, dtypes.supported(dtype, "dtype"))
        self._storage = _Stream(rows, transposed, block_bytes, target)

    @property
    def device(self) -> str:
        """Where its products are computed."""
        return self._storage.device.name

    def __getitem__(self, rows: slice) -> CSRArray:
        """A copy of a band of rows, on the `device`. If the blocks are columns, that takes a pass."""
        if not isinstance(rows, slice) or rows.step not in (None, 1):
            raise TypeError("a StreamedCSR takes only a band of rows, as in A[first:end]; index that band further")
        if self._blocks_are_columns:
            return hstack(self._folded(lambda block: (block[:, rows].T,), operator.add))
        stream, chosen = self._storage, range(self.shape[0])[rows]
        band = band_of(stream.matrix.indptr, chosen.start, chosen.start + len(chosen))
        parts = [np.array(part) for part in stream.matrix.parts(band)]
        return Block(stream.matrix, band, parts, stream.device, None).canonical()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a StreamedCSR can't be pickled or copied; make another from its source")

    def __repr__(self) -> str:
        if not isinstance(self._storage.matrix, DenseRows):
            return super().__repr__()
        rows, columns = self.shape  # counting its entries would read the file
        return f"<StreamedCSR {rows} x {columns}, stored as a dense array of {self.dtype}, {self._place}>"

    @property
    def _place(self) -> str:
        return f"through {self.device}"

    @property
    def _vector_device(self) -> Device:
        return self._storage.device

    @property
    def _blocks_are_columns(self) -> bool:
        return self._storage.transposed != self._transposed

    def _folded(self, measure: Measure, merge: Merge) -> Part:
        so_far: list[Part] = []

        def work(block: Block) -> None:
            part = measure(block.canonical())
            so_far.append(merge(so_far.pop(), part) if so_far else part)

        self._storage.visit(self._storage.bands(), work)
        return so_far[0]

    def _each_pair(self, place: Place) -> None:
        """Each pass starts one block later, and keeps that one."""
        bands, kept = self._storage.bands(), list[tuple[slice, CSRArray]]()

        def work(block: Block) -> None:
            matrix = block.canonical()
            if not kept:
                kept.append((block.band.rows, matrix.T.copy()))
            place(block.band.rows, kept[0][0], pair_product(matrix, kept[0][1]))

        for first in range(len(bands)):
            self._storage.visit(bands[first:], work)
            kept.clear()

    def _times(self, other: Any, on_left: bool, name: str, own_name: str) -> Any:
        stream, dense = self._storage, as_view(other, name)
        axis = summed_axis(self.shape, dense.shape, on_left, own_name, name)
        check_device(stream.device, dense, name)
        shape = (*dense.shape[:axis], self.shape[on_left], *dense.shape[axis + 1 :])
        with context_for(stream.device, dense) as context:
            context.refuse_capture("it copies from the host")
            array, out = call.Result(shape, dtypes.product_type(self.dtype, dense.dtype)).target(dense)
            if out.size:
                run = _summed_over_blocks if self._blocks_are_columns != on_left else _block_by_block
                run(context, stream, dense.leading(axis), out.leading(axis))
        return out.library.written(array, out.device)


def _opened(source: Any, shape: Any, key: Any) -> tuple[HostRows, bool]:
    """With whether the source is the transpose of those rows."""
    if not annotated.is_backed(source, key):
        return _read(source, shape)
    file = annotated.backed_of(source, key)
    check_same_shape(shape, file.shape[::-1] if file.transposed else file.shape)
    return rows_in(file), file.transposed


def _cast(rows: HostRows, dtype: DType) -> HostRows:
    if not (np.can_cast(rows.dtype, dtype) if dtypes.is_exact(dtype) else dtypes.same_kind(rows.dtype, dtype)):
        raise TypeError(f"dtype is {dtype}, which can't hold the source's {rows.dtype}")
    return rows if dtype == rows.dtype else dataclasses.replace(rows, dtype=dtype, locks=(None, rows.locks[1]))


def _read(source: Any, shape: Any) -> tuple[HostRows, bool]:
    if isinstance(source, CSRArray):
        check_same_shape(shape, source.shape)
        _check_on_host(source._storage.device)
        source, shape = (source.data, source.indices, source.indptr), source.shape
    parts = read_source(source, shape)
    views = parts.data, parts.indices, parts.major
    _check_on_host(*(view.device for view in views))
    data, indices, major = (view.owner for view in views)
    if parts.format == "coo":
        return _read(CSRArray((data, (major, indices)), parts.shape, device="cpu"), None)
    for view in views:
        view.library.borrow(view)

    transposed = parts.format == "csc"
    shape = parts.shape[::-1] if transposed else parts.shape
    as_sent = (data, [parts.data.dtype]), (indices, [index_type(shape[1]), dtypes.INT64])
    locks = tuple(page_lock_of(array) if array.dtype in types else None for array, types in as_sent)
    matrix = HostRows(shape, parts.data.dtype, data, indices, major, locks)
    check_indptr(major, len(indices))
    for band in with_progress(limited_bands(major, _CHECKED_AT_ONCE), "Checking"):
        check_range(indices[band.entries], matrix.shape[1], "indices")
    return matrix, transposed


def _check_on_host(*devices: Device) -> None:
    for device in set(devices) - {CPU}:
        raise ValueError(f"source must be in host memory, but it is on {device}")


def _row_bytes(dense: View, out: View) -> int:
    return math.prod(out.shape[1:]) * max(dense.dtype.itemsize, out.dtype.itemsize)


def _block_by_block(context: LaunchContext, stream: _Stream, dense: View, out: View) -> None:
    """Each block makes its own rows of the result."""
    if dense.size:
        dense = upload(context, dense)
        dense = packed(context, dense) if why_pack(dense) else dense

    def work(step: LaunchContext, block: Block) -> None:
        multiply(step, (block.storage(), False), dense, block.tall_rows, algorithm="sparse")

    bands = stream.matrix.bands(stream.block_bytes, _row_bytes(dense, out))
    run_pipeline(context, stream.matrix, bands, work, out, True)


def _summed_over_blocks(context: LaunchContext, stream: _Stream, dense: View, out: View) -> None:
    """Each block is transposed on the device, and adds to the whole result."""
    sorting = 2 * (stream.matrix.entry_bytes + 4)  # two more copies of each entry, with its row
    bands = stream.matrix.bands(stream.block_bytes, _row_bytes(dense, out), sorting, dense.device is CPU)
    dtype = dtypes.widened(out.dtype)
    if len(bands) > _MANY_BLOCKS and not dtypes.is_exact(dtype):
        dtype = dtypes.precise(dtype)
    sums = out if out.device is stream.device and out.is_ready(dtype) else context.scratch(out.shape, dtype)
    engine.combine(context, [Term(None, 0)], (), sums, dtype)

    def work(step: LaunchContext, arrived: Block) -> None:
        matrix, reduce = ((block := arrived.storage()), True), "sum"
        if step.device is not CPU and block.nnz <= MOST_ENTRIES:
            matrix = Storage(*transposed_once(step, block.pattern, block.values.view)), False
            reduce = "update" if 0 < block.nnz < _FEW_ENTRIES * block.shape[1] else "sum"
        multiply(step, matrix, arrived.tall_rows, sums, beta=1, reduce=reduce, algorithm="sparse")

    run_pipeline(context, stream.matrix, bands, work, dense)
    if out.device is not context.device:
        download(context, sums if dtype == out.dtype else packed(context, sums, out.dtype), out)
    elif sums is not out:
        copy(context, sums, out)
