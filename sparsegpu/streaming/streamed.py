"""The public class for a matrix that stays in host memory, and its products."""

import dataclasses
import math
from typing import Any, NoReturn

from sparsegpu.dense import call, engine
from sparsegpu.dense.elementwise.copy import copy, packed
from sparsegpu.dense.tiles import Term
from sparsegpu.matrix.csr import CSRArray
from sparsegpu.matrix.protocol import Matrix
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
from sparsegpu.streaming.pipeline import HostRows, run_pipeline, with_progress
from sparsegpu.structure.bands import limited_bands
from sparsegpu.structure.pattern import index_type
from sparsegpu.structure.storage import Storage
from sparsegpu.structure.transposition.column_sort import MOST_ENTRIES
from sparsegpu.structure.transposition.transposition import transposed_once
from sparsegpu.structure.validation import check_indptr, check_range

BLOCK_BYTES = 512 << 20
_CHECKED_AT_ONCE = 1 << 22  # entries; the second pass over them finds them in the processor's cache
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
        return int(self.matrix.indptr[-1])


class StreamedCSR(Matrix):
    """A sparse matrix that stays in host memory or in memory-mapped files, and passes through the GPU in blocks.

    `source` is whatever `CSRArray` takes, on the host. CSR and CSC arrays are used where they are, and other forms are
    converted in memory. A product takes at most four times `block_bytes` of GPU memory for the blocks. The dense
    arrays and workspace whose length is the count of columns come on top.
    """

    __module__ = "sparsegpu"

    _storage: _Stream

    def __init__(self, source: Any, block_bytes: int | None = None, *, shape: Any = None, device: Any = None) -> None:
        block_bytes = BLOCK_BYTES if block_bytes is None else positive(block_bytes, "block_bytes")
        target = resolve(device)
        self._storage = _Stream(*_read(source, shape), block_bytes, target)

    @property
    def device(self) -> str:
        """Where its products are computed."""
        return self._storage.device.name

    def __reduce__(self) -> NoReturn:
        raise TypeError("a StreamedCSR can't be pickled or copied; make another from its source")

    @property
    def _place(self) -> str:
        return f"through {self.device}"

    @property
    def _vector_device(self) -> Device:
        return self._storage.device

    def _times(self, other: Any, on_left: bool, name: str, own_name: str) -> Any:
        stream, dense = self._storage, as_view(other, name)
        axis = summed_axis(self.shape, dense.shape, on_left, own_name, name)
        check_device(stream.device, dense, name)
        shape = (*dense.shape[:axis], self.shape[on_left], *dense.shape[axis + 1 :])
        with context_for(stream.device, dense) as context:
            context.refuse_capture("it copies from the host")
            array, out = call.Result(shape, dtypes.product_type(self.dtype, dense.dtype)).target(dense)
            if out.size:
                run = _summed_over_blocks if stream.transposed ^ self._transposed ^ on_left else _block_by_block
                run(context, stream, dense.leading(axis), out.leading(axis))
        return out.library.written(array, out.device)


def _read(source: Any, shape: Any) -> tuple[HostRows, bool]:
    """With whether the source is the transpose of those rows."""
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

    def work(step: LaunchContext, block: Storage, rows: View) -> None:
        multiply(step, (block, False), dense, rows, algorithm="sparse")

    bands = stream.matrix.bands(stream.block_bytes, _row_bytes(dense, out), False)
    run_pipeline(context, stream.matrix, bands, out, True, work)


def _summed_over_blocks(context: LaunchContext, stream: _Stream, dense: View, out: View) -> None:
    """Each block is transposed on the device, and adds to the whole result."""
    bands, dtype = stream.matrix.bands(stream.block_bytes, _row_bytes(dense, out), True), dtypes.widened(out.dtype)
    if len(bands) > _MANY_BLOCKS and not dtypes.is_exact(dtype):
        dtype = dtypes.precise(dtype)
    sums = out if out.device is stream.device and out.is_ready(dtype) else context.scratch(out.shape, dtype)
    engine.combine(context, [Term(None, 0)], (), sums, dtype)

    def work(step: LaunchContext, block: Storage, rows: View) -> None:
        matrix = block, True
        if step.device is not CPU and block.nnz <= MOST_ENTRIES:
            matrix = Storage(*transposed_once(step, block.pattern, block.values.view)), False
        multiply(step, matrix, rows, sums, beta=1, algorithm="sparse")

    run_pipeline(context, stream.matrix, bands, dense, False, work)
    if out.device is not context.device:
        download(context, sums if dtype == out.dtype else packed(context, sums, out.dtype), out)
    elif sums is not out:
        copy(context, sums, out)
