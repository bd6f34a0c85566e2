"""Turns a source into validated, canonical storage on a device."""

from typing import Any

import numpy as np
import scipy.sparse

from sparsegpu.dense.transfer import copy_to, shared, view_of
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.devices import HOST
from sparsegpu.runtime.driver import cupy
from sparsegpu.runtime.dtypes import INT32, INT64, DType
from sparsegpu.runtime.libraries import CUPY
from sparsegpu.runtime.queues import on_device
from sparsegpu.runtime.views import View
from sparsegpu.sparse.pattern import Pattern, entry_rows, index_type
from sparsegpu.sparse.product import Product
from sparsegpu.sparse.sources import Source
from sparsegpu.sparse.storage import Storage
from sparsegpu.sparse.survey import check_range, survey


def build(source: Source, dtype: DType, device: int, copy: bool) -> Storage:
    dtypes.check_cast(source.data.dtype, dtype)
    with on_device(device, source.data, source.indices, source.major):
        if source.format == "coo":
            return _from_coordinates(source, dtype, device)
        if source.format == "csr":
            return _from_rows(source, source.shape, dtype, device, copy)
        turned = _from_rows(source, source.shape[::-1], dtype, device, copy=False)
        return turned.copied(transposed=True)


def with_values(pattern: Pattern, values: View, dtype: DType, copy: bool) -> Storage:
    if not copy and _can_share(values, dtype, pattern.device):
        return Storage(pattern, shared(values), shared_with=values.library)
    return Storage(pattern, copy_to(values, pattern.device, dtype))


def _can_share(view: View, dtype: DType, device: int) -> bool:
    if view.device != device or view.dtype != dtype or not view.library.mutable:
        return False
    return bool(view.owner.dtype.isnative) if device == HOST else view.is_aligned()


def _index_array(view: View, device: int, copy: bool) -> Any:
    """In a type that keeps every value, so that a wrong one is still seen as wrong."""
    dtype = view.dtype if view.dtype in (INT32, INT64) else INT64
    if not copy and _can_share(view, dtype, device) and view.is_c_contiguous():
        return shared(view)
    return copy_to(view, device, dtype)


def _narrowed(array: Any, dtype: DType, device: int) -> Any:
    return array if array.dtype == dtype else copy_to(view_of(array), device, dtype)


def _from_rows(source: Source, shape: tuple[int, int], dtype: DType, device: int, copy: bool) -> Storage:
    indices, indptr = _index_array(source.indices, device, copy), _index_array(source.major, device, copy)
    canonical, lengths = survey(indices, indptr, shape, device)
    if not canonical:
        entries = Source("coo", shape, source.data, view_of(indices), view_of(entry_rows(indptr, device)))
        return _from_coordinates(entries, dtype, device)
    indices = _narrowed(indices, index_type(shape[1]), device)
    indptr = _narrowed(indptr, index_type(lengths.nnz, shape[0]), device)
    return with_values(Pattern(shape, indices, indptr, lengths, device), source.data, dtype, copy)


def _from_coordinates(source: Source, dtype: DType, device: int) -> Storage:
    """Entries are sorted where their coordinates are: on the host by SciPy, on a GPU by CuPy."""
    site = HOST if source.indices.device == HOST else device
    rows, columns = (_index_array(view, site, copy=False) for view in (source.major, source.indices))
    check_range(rows, source.shape[0], "row")
    check_range(columns, source.shape[1], "col")
    # Duplicates are added before a cast to a coarser float, and integers in the type that was asked for.
    summed = dtype if dtypes.is_exact(source.data.dtype) else dtypes.product_type(source.data.dtype, dtype)
    values = copy_to(source.data, site, summed)
    arrays = (_sort_on_host if site == HOST else _sort_on_gpu)(values, rows, columns, source.shape)
    data, indices, indptr = map(view_of, arrays)
    storage = _from_rows(Source("csr", source.shape, data, indices, indptr), source.shape, dtype, device, False)
    storage.writers = ()  # the arrays that it shares are ours
    return storage


def _sort_on_host(values: Any, rows: Any, columns: Any, shape: tuple[int, int]) -> tuple[Any, Any, Any]:
    wide = values.astype(dtypes.widened(values.dtype), copy=False)
    matrix = scipy.sparse.coo_array((wide, (rows, columns)), shape=shape).tocsr()
    matrix.sum_duplicates()
    return matrix.data.astype(values.dtype, copy=False), matrix.indices, matrix.indptr


def _sort_on_gpu(values: Any, rows: Any, columns: Any, shape: tuple[int, int]) -> tuple[Any, Any, Any]:
    if not len(values):
        return values, columns.copy(), cupy.zeros(shape[0] + 1, INT64)
    order = columns.argsort()
    order = order[rows[order].argsort()]  # both sorts are stable
    rows, columns = rows[order], columns[order]
    starts_run = cupy.ones(len(order) + 1, bool)
    starts_run[1:-1] = (rows[1:] != rows[:-1]) | (columns[1:] != columns[:-1])
    runs = cupy.flatnonzero(starts_run)
    if len(runs) > len(order):
        values = values[order]
    else:
        values, rows, columns = _sum_runs(values, order, runs), rows[runs[:-1]], columns[runs[:-1]]
    return values, columns, cupy.searchsorted(rows, cupy.arange(shape[0] + 1))


def _sum_runs(values: Any, order: Any, runs: Any) -> Any:
    """A product with a matrix of ones, so that duplicates are added accurately and in a fixed order."""
    shape, operand = (len(runs) - 1, len(values)), CUPY.view(values, "data")
    ones = Source("csr", shape, view_of(cupy.ones(len(values), bool)), view_of(order), view_of(runs))
    adder = _from_rows(ones, shape, np.dtype(bool), operand.device, copy=False)
    return Product(adder, False, operand, 0, "data").compute()
