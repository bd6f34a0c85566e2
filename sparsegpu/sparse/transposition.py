"""The transposed pattern, as a second CSR: scattering with atomics would be slow and not repeatable."""

import functools
import struct
from typing import Any

import numpy as np
import scipy.sparse

from sparsegpu.dense.transfer import copy_to, view_of
from sparsegpu.runtime import kernels
from sparsegpu.runtime.compiler import Instance
from sparsegpu.runtime.devices import HOST
from sparsegpu.runtime.driver import checked, cuda, cupy
from sparsegpu.runtime.dtypes import INT64, DType
from sparsegpu.runtime.queues import Lasting, Queue
from sparsegpu.runtime.views import View
from sparsegpu.sparse.pattern import Pattern, index_type
from sparsegpu.sparse.survey import survey

CHUNK = 1 << 22  # entries sorted at once, which bounds the workspace at about 150 MB
_STEPS = 3


class Transposition(Lasting):
    def __init__(self, original: Pattern) -> None:
        super().__init__(original.device)
        shape = original.shape[::-1]
        indices, indptr, self.sources = (_on_host if self.device == HOST else _on_gpu)(original)
        lengths = survey(indices, indptr, shape, self.device).lengths
        self.pattern = Pattern(shape, indices, indptr, lengths, self.device)

    def reorder(self, queue: Queue, values: View, target: int) -> None:
        """Write the original's `values`, in the transposed pattern's order, to the address `target`."""
        queue.uses(self)
        if nnz := self.pattern.nnz:
            stride = values.strides[0] // values.dtype.itemsize
            arguments = struct.pack("3Q2q", values.pointer, self.sources.data.ptr, target, stride, nnz)
            kernel = kernels.load(instance("take", values.dtype, self.sources.dtype), self.device)
            kernel.launch(queue, kernels.grid_for(nnz, 4 * kernels.BLOCK), arguments)


def transposition_of(pattern: Pattern, queue: Queue | None = None) -> Transposition:
    def build() -> Transposition:
        if queue:
            queue.refuse_capture("the matrix must be transposed first; run the product once beforehand")
        return Transposition(pattern)

    return pattern.structures.get("transposition", build)


@functools.cache
def instance(name: str, *types: DType) -> Instance:
    return Instance("sparse/transposition.cuh", kernels.template(name, *types))


def _types(pattern: Pattern) -> tuple[DType, DType]:
    rows, columns = pattern.shape
    return index_type(rows), index_type(pattern.nnz, columns)


def _on_host(pattern: Pattern) -> tuple[Any, Any, Any]:
    index, offset = _types(pattern)
    places = np.arange(pattern.nnz, dtype=pattern.indptr.dtype)
    turned = scipy.sparse.csr_array((places, pattern.indices, pattern.indptr), shape=pattern.shape).tocsc()
    return turned.indices.astype(index), turned.indptr.astype(offset), turned.data


def _on_gpu(pattern: Pattern) -> tuple[Any, Any, Any]:
    (rows, columns), nnz, device = pattern.shape, pattern.nnz, pattern.device
    index, offset = _types(pattern)
    with Queue(device) as queue:
        cursors = cupy.ndarray(columns + 1, INT64)
        checked(cuda.cuMemsetD8Async(cursors.data.ptr, 0, cursors.nbytes, queue.stream))
        arguments = struct.pack("2Qq", pattern.indices.data.ptr, cursors.data.ptr + INT64.itemsize, nnz)
        count = kernels.load(instance("count_columns", pattern.indices.dtype), device)
        count.launch(queue, kernels.grid_for(nnz), arguments)
        cursors = cursors.cumsum()
        indptr = copy_to(view_of(cursors), device, offset)

        indices, sources = cupy.ndarray(nnz, index), cupy.ndarray(nnz, pattern.indptr.dtype)
        place = kernels.load(instance("place_entries", pattern.indices.dtype, sources.dtype, index), device)
        for first in range(0, nnz, CHUNK):
            order = pattern.indices[first : first + CHUNK].argsort()
            arrays = pattern.indices, pattern.indptr, order, cursors, indices, sources
            pointers = [array.data.ptr for array in arrays]
            for step in range(_STEPS):
                arguments = struct.pack("6Q4q", *pointers, rows, first, len(order), step)
                place.launch(queue, kernels.grid_for(len(order)), arguments)
    return indices, indptr, sources
