"""Indexing, on the matrix's device. See selection.cuh."""

from typing import Any

import numpy as np

from sparsegpu.algebra.filtering import adjacent_columns, ascending_columns, compressed
from sparsegpu.dense.elementwise.copy import copy_to
from sparsegpu.matrix.methods.operands import IndexTypeError, Sparse, delivered
from sparsegpu.matrix.methods.reshaping import nonzero
from sparsegpu.matrix.sources import index_view, integer
from sparsegpu.runtime.arrays import View, shared
from sparsegpu.runtime.context import LaunchContext, with_cpu_twin
from sparsegpu.runtime.devices import Device
from sparsegpu.runtime.driver import cupy
from sparsegpu.runtime.dtypes import BOOL, INT64
from sparsegpu.runtime.jit.kernels import Launch, grid_for, kernel_template
from sparsegpu.runtime.transfer.direct import receive
from sparsegpu.structure.entries import derived, elements
from sparsegpu.structure.pattern import Entries, Pattern, index_type
from sparsegpu.structure.row_lengths import LENGTH_BUCKETS, RowLengths
from sparsegpu.structure.storage import Storage
from sparsegpu.structure.validation import ascend

_MEASURERS, _ENTRIES_EACH = 1024, 4  # kMeasurers and kEntriesEach
MEASURE_ROWS, COPY_ROWS = kernel_template(__file__, "measure_rows"), kernel_template(__file__, "copy_rows")

Choice = range | View  # a view with no axes is one integer


def select(matrix: Sparse, keys: list[Any]) -> Any:
    """Storage; or for one element, or a vector of pairs, a dense array."""
    both = _two_keys(matrix, keys)
    rows, columns = (_choice(*it) for it in zip(both, matrix.shape, ("row", "column"), strict=True))
    with matrix.storage.working(rows, columns) as context:
        if isinstance(rows, View) and isinstance(columns, View):
            is_block = rows.shape[1:] == (1,) and columns.shape[:-1] in ((), (1,)) and columns.shape != ()
            if not is_block and len(rows.shape) + len(columns.shape) != 1:
                return _pairs(context, matrix, rows, columns)
        elif any(isinstance(it, View) and len(it.shape) == 2 for it in (rows, columns)):
            raise IndexError("an index beside a slice must have 1 dimension, since a CSRArray has only 2")
        return _block(context, matrix, rows, columns)


def diagonal(matrix: Sparse, offset: Any) -> Any:
    offset = integer(offset, "the diagonal's offset") * (-1 if matrix.transposed else 1)
    storage, firsts = matrix.storage, (max(-offset, 0), max(offset, 0))
    length = max(0, min(extent - first for extent, first in zip(storage.shape, firsts, strict=True)))
    with storage.working() as context:
        rows, columns = (context.device.xp.arange(length, dtype=INT64) + (first if length else 0) for first in firsts)
        return elements(context, storage.entries(False), rows, columns)


def _mask(matrix: Sparse, key: Any) -> tuple[Any, Any] | None:
    """The true places of a mask with two dimensions, if the key is one."""
    if not isinstance(key, Sparse):
        if getattr(key, "ndim", 0) != 2 and not (isinstance(key, list) and key and isinstance(key[0], list)):
            return None
        if (key := _index_view(key, "the index")).dtype != BOOL:
            return None
    if key.dtype != BOOL or key.shape != matrix.shape:
        raise IndexError(f"a mask must be of bool and have the shape {matrix.shape}, not {key.dtype} and {key.shape}")
    if isinstance(key, Sparse):
        return nonzero(key)
    with matrix.storage.working(key):
        return tuple(copy_to(key, matrix.storage.device).nonzero())


def _two_keys(matrix: Sparse, keys: list[Any]) -> list[Any]:
    if len(ellipses := [at for at, it in enumerate(keys) if it is ...]) == len(keys) == 2:
        return [slice(None)] * 2  # SciPy refuses it, but version 0.1 took it
    if len(ellipses) > 1:
        raise IndexError("an index of over two parts can have only one ellipsis")
    if (count := len(keys) - len(ellipses)) > 2:
        raise IndexError(f"a matrix takes at most 2 indices, not {count}")
    if count == 1 and (mask := _mask(matrix, keys[keys[0] is ...])) is not None:
        return list(mask)
    at = ellipses[0] if ellipses else count
    return [*keys[:at], *[slice(None)] * (2 - count), *keys[at + 1 :]]


def _index_view(key: Any, name: str) -> View:
    if key is None:
        raise IndexTypeError(f"{name} must be an integer, a slice or an array, not None: a CSRArray is always 2-D")
    if isinstance(key, Sparse):
        raise IndexTypeError(f"{name} is sparse, which only a mask of the whole matrix may be")
    try:
        return index_view(np.array(key) if isinstance(key, range | int | float) else key, name)
    except TypeError as error:
        raise IndexTypeError(*error.args) from None


def _choice(key: Any, extent: int, name: str) -> Choice:
    if isinstance(key, slice):
        parts, words = (key.start, key.stop, key.step), f"each part of the {name} slice"
        return range(extent)[slice(*[it if it is None else integer(it, words) for it in parts])]
    if isinstance(key, int) and not isinstance(key, bool):
        _check_range(np.array([key]), extent, name)
    view = _index_view(key, f"the {name} index")
    if len(view.shape) > 2 or (view.dtype == BOOL and len(view.shape) != 1):
        raise IndexError(f"the {name} index must have 1 dimension, but its shape is {view.shape}")
    if view.dtype == BOOL and view.size != extent:
        raise IndexError(f"the {name} mask has {view.size} elements, but the matrix has {extent} {name}s")
    if view.dtype.kind not in "biu" and view.size:
        raise IndexError(f"the {name} index must hold integers or booleans, not {view.dtype}")
    return view


def _pairs(context: LaunchContext, matrix: Sparse, rows: View, columns: View) -> Any:
    xp, listed, shapes = context.device.xp, [], []
    for choice, extent, name in zip((rows, columns), matrix.shape, ("row", "column"), strict=True):
        listed.append(own := _from_zero(_listed(choice, extent, name, context.device), extent, name))
        shapes.append(own.shape if choice.dtype == BOOL else choice.shape)
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError:
        raise IndexError(
            f"the row and column indices have the shapes {shapes}, which can't be broadcast; "
            "two arrays choose elements in pairs, so for a block write A[rows][:, columns]"
        ) from None
    listed = [
        xp.broadcast_to(own.reshape(own_shape), shape).flatten() for own, own_shape in zip(listed, shapes, strict=True)
    ]
    found = elements(context, matrix.storage.entries(False), *listed[:: -1 if matrix.transposed else 1]).reshape(shape)
    return Storage(*compressed(context, found)) if len(shape) == 2 else delivered(found)


def _block(context: LaunchContext, matrix: Sparse, rows: Choice, columns: Choice) -> Storage:
    (height, width), device = matrix.shape, context.device
    if rows == range(height) and columns == range(width):
        return matrix.storage.copied(matrix.transposed)
    if rows != range(height):
        matrix = Sparse(_rows(context, *matrix.entries(), _listed(rows, height, "row", device)))
    if columns == range(width):
        return matrix.storage
    if isinstance(columns, range) and columns.step == 1:
        return Storage(*adjacent_columns(context, matrix.entries(), columns))
    return _columns(context, matrix.entries(), _listed(columns, width, "column", device))


def _check_range(listed: Any, extent: int, name: str) -> None:
    for index in (int(listed.min()), int(listed.max())) if len(listed) else ():
        if not -extent <= index < extent:
            raise IndexError(f"the {name} index holds {index}, but the matrix has {extent} {name}s")


def _from_zero(listed: Any, extent: int, name: str) -> Any:
    """Checked, and with none counted from the end."""
    _check_range(listed, extent, name)
    return listed % max(extent, 1)


def _listed(choice: Choice, extent: int, name: str, device: Device) -> Any:
    """A contiguous vector of int64 on the device. They may be negative, or out of range."""
    xp = device.xp
    if isinstance(choice, range):
        return xp.arange(len(choice), dtype=INT64) * (choice.step if len(choice) > 1 else 0) + choice.start
    if choice.dtype.kind == "b":
        return xp.flatnonzero(copy_to(choice, device))
    if choice.dtype == np.uint64:  # a cast could turn a huge one into a valid negative one
        _check_range(copy_to(choice, device).ravel(), extent, name)
    if choice.device == device and choice.is_ready(INT64):
        return shared(choice).ravel()
    return copy_to(choice, device, INT64).ravel()


def _rows_on_cpu(context: LaunchContext, pattern: Pattern, values: Any, rows: Any) -> Storage:
    _check_range(rows, pattern.shape[0], "row")
    begins, ends = pattern.indptr[:-1][rows], pattern.indptr[1:][rows]
    starts = np.concatenate([[0], (ends - begins).cumsum(dtype=INT64)])
    sources = np.arange(starts[-1]) + np.repeat(begins - starts[:-1], ends - begins)
    return Storage(derived(context, (len(rows), pattern.shape[1]), pattern.indices[sources], starts), values[sources])


@with_cpu_twin(_rows_on_cpu)
def _rows(context: LaunchContext, pattern: Pattern, values: Any, rows: Any) -> Storage:
    (extent, width), count, measures = pattern.shape, len(rows), np.empty(3 + LENGTH_BUCKETS, INT64)
    report = context.allocate(measures.nbytes + INT64.itemsize * (count + 1))
    chosen = {"indptr": pattern.indptr, "rows": rows, "starts": report + measures.nbytes}
    chosen |= {"count": count, "extent": extent}
    Launch(MEASURE_ROWS(pattern.indptr.dtype), (1, 1, 1), _MEASURERS)(context, chosen=chosen, measures=report)
    receive(context, report, measures)
    faults, nnz, longest, *counts = measures.tolist()
    if faults:
        _check_range(rows, extent, "row")

    data, indices = cupy.ndarray(nnz, values.dtype), cupy.ndarray(nnz, pattern.indices.dtype)
    indptr, grid = cupy.ndarray(count + 1, index_type(nnz, count)), grid_for(max(nnz // _ENTRIES_EACH, count))
    copy = Launch(COPY_ROWS(values.dtype, *pattern.index_types, indptr.dtype), grid, chosen=chosen, nnz=nnz)
    copy(context, values=values, indices=pattern.indices, new_values=data, new_indices=indices, new_indptr=indptr)
    lengths = RowLengths(count, nnz, longest, tuple(counts))
    return Storage(Pattern((count, width), indices, indptr, lengths, context.device), data)


def _columns(context: LaunchContext, entries: Entries, columns: Any) -> Storage:
    xp, extent = context.device.xp, entries[0].shape[1]
    if ascend(context, columns, extent):
        return Storage(*ascending_columns(context, entries, columns))
    distinct, places = xp.unique(_from_zero(columns, extent, "column"), return_inverse=True)
    # Columns that repeat or change order are rows of the transpose.
    return _rows(context, *Storage(*ascending_columns(context, entries, distinct)).entries(True), places).copied(True)
