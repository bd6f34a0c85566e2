"""`A.T @ A` of a fairly full matrix, by cuBLAS in float64, with a band of rows filled in at a time."""

from sparsegpu.dense.contraction import blas
from sparsegpu.product.kernels.nvidia.filling import fill
from sparsegpu.runtime.arrays import View, view_of
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.dtypes import FLOAT64
from sparsegpu.structure.pattern import Entries
from sparsegpu.structure.storage import Storage

LEAST_DENSITY, LEAST_TERMS = 0.07, 1 << 26  # below either, adding up the pairs of entries is about as quick
BAND_BYTES = 256 << 20


def suits(storage: Storage) -> bool:
    rows, columns = storage.shape
    is_full = storage.nnz > LEAST_DENSITY * rows * columns and storage.nnz**2 > LEAST_TERMS * rows
    return is_full and storage.dtype.kind != "c" and storage.device.hardware.has_fast_doubles


def fill_gram(context: LaunchContext, entries: Entries, gram: View) -> None:
    """The upper triangle of `gram`, in float64. An Inf or NaN reaches its diagonal, and spoils the rest."""
    (rows, side), width = entries[0].shape, entries[0].shape[1] + entries[0].shape[1] % 2
    bands = -(-rows // max(1, BAND_BYTES // (FLOAT64.itemsize * width)))
    room = context.scratch((-(-rows // bands), width), FLOAT64)
    for first in range(0, rows, room.shape[0]):
        band = room.sliced(slice(0, min(room.shape[0], rows - first)))
        fill(context, entries[0], view_of(entries[1]), band, (first, 0))
        blas.add_gram(context, band.columns(0, side), gram, int(first > 0))
