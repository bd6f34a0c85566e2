"""Turns a source into validated, canonical storage on a device."""

from typing import Any

from sparsegpu.dense.elementwise.copy import copy_to, start_copy
from sparsegpu.matrix.sorting import Arrays, sorted_coordinates, sorted_rows
from sparsegpu.matrix.sources import Source
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import View, shared, view_of
from sparsegpu.runtime.context import LaunchContext, context_for
from sparsegpu.runtime.devices import CPU, Device
from sparsegpu.runtime.dtypes import INT32, INT64, DType
from sparsegpu.runtime.lifetimes import BorrowedMemory
from sparsegpu.structure.pattern import Pattern, index_type
from sparsegpu.structure.row_lengths import RowLengths
from sparsegpu.structure.storage import Storage
from sparsegpu.structure.validation import check_range, validate

_INDEX_TYPES = {INT32, INT64}
_UNKNOWN = RowLengths(0, 0, 0, ())


def build(source: Source, dtype: DType, device: Device, copy: bool) -> Storage:
    dtypes.check_cast(source.data.dtype, dtype)
    with context_for(device, source.data, source.indices, source.major) as context:
        if source.format == "coo":
            return _from_coordinates(context, source, dtype)
        if source.format == "csr":
            return _from_rows(context, source, source.shape, dtype, copy, borrows=not copy)
        turned = _from_rows(context, source, source.shape[::-1], dtype, copy=False, borrows=False)
        return turned.copied(transposed=True)


def with_shared_values(original: Storage, transposed: bool, values: View, borrows: bool = False) -> Storage:
    """It is often a temporary, so what a captured graph uses stays reserved for as long as the original lives too.

    It `borrows` values that are a user's, if it outlives the call.
    """
    pattern = original.pattern_for(transposed)
    if _can_share(values, values.dtype, pattern.device):
        storage = _sharing(pattern, values, borrows)
    else:
        storage = Storage(pattern, copy_to(values, pattern.device))
    storage.reserved = original.reserved
    return storage


def _sharing(pattern: Pattern, values: View, borrows: bool) -> Storage:
    storage = Storage(pattern, shared(values), shared_with=values.library)
    if borrows and (loans := values.library.borrow(values)):
        storage.values.borrowed = (BorrowedMemory(pattern.device, loans),)
    return storage


def _can_share(view: View, dtype: DType, device: Device) -> bool:
    if view.device is not device or view.dtype != dtype or not view.library.mutable:
        return False
    return bool(view.owner.dtype.isnative) if device is CPU else view.is_aligned()


def _is_usable(indices: View, device: Device) -> bool:
    return indices.dtype in _INDEX_TYPES and _can_share(indices, indices.dtype, device) and indices.is_c_contiguous()


def _wide_type(indices: View) -> DType:
    """One that keeps every value, so that a wrong one is still seen as wrong."""
    return indices.dtype if indices.dtype in _INDEX_TYPES else INT64


def _index_arrays(context: LaunchContext, view: View, dtype: DType, copy: bool) -> tuple[Any, Any, bool]:
    """The array to validate; the one to keep, of `dtype`; and whether that is the user's own."""
    if not copy and view.dtype == dtype and _is_usable(view, context.device):
        return (array := shared(view)), array, True
    if (wide_type := _wide_type(view)) == dtype:
        return (array := start_copy(context, view, dtype)), array, False
    wide = shared(view) if _is_usable(view, context.device) else start_copy(context, view, wide_type)
    return wide, start_copy(context, view_of(wide), dtype), False


def _from_rows(
    context: LaunchContext, source: Source, shape: tuple[int, int], dtype: DType, copy: bool, borrows: bool
) -> Storage:
    """The one wait for the verdict completes the copies too, and the rest is done meanwhile."""
    device, values, offset = context.device, source.data, index_type(source.data.shape[0], shape[0])
    wide_indices, indices, shares_indices = _index_arrays(context, source.indices, index_type(shape[1]), copy)
    wide_indptr, indptr, shares_indptr = _index_arrays(context, source.major, offset, copy)
    verdict = validate(context, wide_indices, wide_indptr, shape)
    pattern, storage = Pattern(shape, indices, indptr, _UNKNOWN, device), None
    if borrows and (shares_indices or shares_indptr):
        loans = source.indices.library.borrow(source.indices) if shares_indices else []
        loans += source.major.library.borrow(source.major) if shares_indptr else []
        pattern.is_shared, pattern.borrowed = True, (BorrowedMemory(device, loans),) if loans else ()
    try:
        if device is not CPU and values.device is device:
            storage = _with_values(context, pattern, values, dtype, copy, borrows)
    finally:
        canonical, pattern.lengths = verdict()
    if canonical:
        return storage or _with_values(context, pattern, values, dtype, copy, borrows)
    del storage, verdict, wide_indices
    return adopted(context, sorted_rows(values, indices, wide_indptr, shape, dtype), shape, dtype)


def _with_values(
    context: LaunchContext, pattern: Pattern, values: View, dtype: DType, copy: bool, borrows: bool
) -> Storage:
    if copy or not _can_share(values, dtype, pattern.device):
        return Storage(pattern, start_copy(context, values, dtype))
    return _sharing(pattern, values, borrows)


def _from_coordinates(context: LaunchContext, source: Source, dtype: DType) -> Storage:
    """Entries are sorted where their coordinates are: on the host by SciPy, on a GPU by CuPy."""
    site = CPU if source.indices.device is CPU else context.device
    rows, columns = (
        shared(view) if _is_usable(view, site) else copy_to(view, site, _wide_type(view))
        for view in (source.major, source.indices)
    )
    check_range(rows, source.shape[0], "row")
    check_range(columns, source.shape[1], "col")
    arrays = sorted_coordinates(source.data, rows, columns, source.shape, dtype)
    return adopted(context, arrays, source.shape, dtype)


def adopted(context: LaunchContext, arrays: Arrays, shape: tuple[int, int], dtype: DType) -> Storage:
    storage = _from_rows(context, Source("csr", shape, *map(view_of, arrays)), shape, dtype, False, borrows=False)
    storage.writers = ()  # the arrays that it shares are ours
    return storage
