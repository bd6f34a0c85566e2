"""Reads whatever a matrix may be built from as three arrays, without copying where it can."""

import operator
import os
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparsegpu.dense.elementwise.copy import copy_to
from sparsegpu.runtime.arrays import NUMPY, View, as_view, library_of, shared, view_of
from sparsegpu.runtime.context import context_for
from sparsegpu.runtime.devices import CPU
from sparsegpu.runtime.dtypes import DType
from sparsegpu.structure.entries import is_nonzero

_EXACT_IN_FLOAT64 = 2.0**53


@dataclass(slots=True)
class Source:
    format: str  # "csr", "csc" or "coo"
    shape: tuple[int, int]
    data: View
    indices: View  # of "coo", the columns
    major: View  # indptr; of "coo", the rows


def read_source(source: Any, shape: Any, dtype: DType | None = None) -> Source:
    """`dtype` is the one that the values are to get."""
    wanted = None if shape is None else checked_shape(shape)
    if isinstance(source, tuple) and len(source) == 2 and all(np.isscalar(it) for it in source):
        check_same_shape(wanted, extents := checked_shape(source))
        return _compressed("csr", np.zeros(0), np.zeros(0, int), np.zeros(extents[0] + 1, np.int32), extents)
    if isinstance(source, tuple):
        return _from_tuple(source and (listed_exactly(source[0], dtype), *source[1:]), wanted)
    library = library_of(source)
    if is_sparse(source):
        found = _from_sparse(_matrix_shape(source.shape), (library or NUMPY).sparse_parts(source))
    elif library is not None:
        found = _from_dense(as_view(listed_exactly(source, dtype), "source"))
    else:
        raise TypeError(
            "source must be a sparse matrix, a dense 2-D array, a shape, (data, indices, indptr) or "
            f"(data, (row, col)), not {type(source).__name__}{_advice(source)}"
        )
    check_same_shape(wanted, found.shape)
    return found


def _advice(source: Any) -> str:
    if isinstance(source, str | os.PathLike):
        return "; sparsegpu.load reads a file"
    if type(source).__module__.startswith(("anndata.", "h5py.", "zarr.")):
        return "; of an AnnData, give its X, and if that is backed, give it to sparsegpu.StreamedCSR"
    return ""


def index_view(array: Any, name: str) -> View:
    try:
        return as_view(array, name)
    except TypeError:
        if library_of(array) is not NUMPY or (dtype := np.asarray(array).dtype).kind not in "OSTU":
            raise
    raise TypeError(
        f"{name} has the type {dtype}, but must hold positions or booleans, not labels or missing values; "
        "pandas has isin, get_indexer and cat.codes for that"
    )


def is_sparse(source: Any) -> bool:
    if (library := library_of(source)) and library.is_sparse(source):
        return True
    modules = map(sys.modules.get, ("scipy.sparse", "cupyx.scipy.sparse"))  # one that is not imported made nothing
    return any(module and module.issparse(source) for module in modules)


def listed_exactly(values: Any, dtype: DType | None) -> Any:
    """NumPy by itself takes a list such as `[2**63 + 1, 1]` for floats, and rounds it."""
    if dtype is None or dtype.kind not in "iu" or not isinstance(values, list | tuple):
        return values
    guess = as_view(values, "data").owner
    if guess.dtype.kind != "f" or not (abs(guess) >= _EXACT_IN_FLOAT64).any():
        return guess
    try:
        return np.array(values, dtype)
    except OverflowError as error:
        raise ValueError(f"data holds a number that {dtype} can't: {error}") from None


def check_same_shape(wanted: Any, found: tuple[int, int]) -> None:
    if wanted is not None and checked_shape(wanted) != found:
        raise ValueError(f"shape is {checked_shape(wanted)}, but source has the shape {found}")


def integer(number: Any, name: str) -> int:
    """A CuPy array with no axes, which is what a reduction gives, has no `__index__`."""
    if hasattr(number, "__cuda_array_interface__") and getattr(number, "shape", None) == ():
        number = copy_to(as_view(number, name), CPU)
    try:
        return operator.index(number)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {number!r}") from None


def positive(number: Any, name: str) -> int:
    if (count := integer(number, name)) < 1:
        raise ValueError(f"{name} must be at least 1, not {count}")
    return count


def checked_shape(shape: Any) -> tuple[int, int]:
    try:
        extents = [it if type(it) is int else integer(it, "shape") for it in shape]
    except TypeError:
        raise TypeError(f"shape must be two integers, not {shape!r}") from None
    if len(extents) != 2 or min(extents) < 0 or max(extents) >= 1 << 63:
        raise ValueError(f"shape must be two extents from 0 to 2**63 - 1, not {shape!r}")
    return extents[0], extents[1]


def _matrix_shape(shape: Any) -> tuple[int, int]:
    if len(shape) != 2:
        raise ValueError(f"source must have 2 dimensions, but its shape is {tuple(shape)}")
    return int(shape[0]), int(shape[1])


def _vector(array: Any, name: str, is_index: bool = False) -> View:
    view = index_view(array, name) if is_index else as_view(array, name)
    if len(view.shape) != 1:
        raise ValueError(f"{name} must have 1 dimension, but its shape is {view.shape}")
    if is_index and view.dtype.kind not in "iu" and view.size:
        raise TypeError(f"{name} must hold integers, not {view.dtype}")
    return view


def _extent(indices: View) -> int:
    """The least extent that holds `indices`, for a source with no shape."""
    if not indices.size:
        raise ValueError("shape must be given for a matrix with no entries")
    with context_for(indices.device):
        array = indices.owner if indices.device is CPU else copy_to(indices, indices.device)
        return max(int(array.max()) + 1, 0)


def _compressed(format: str, data: Any, indices: Any, indptr: Any, shape: tuple[int, int] | None) -> Source:
    views = _vector(data, "data"), _vector(indices, "indices", True), _vector(indptr, "indptr", True)
    (nnz,), (count,), (offsets,) = views[0].shape, views[1].shape, views[2].shape
    if nnz != count:
        raise ValueError(f"data has {nnz} elements, but indices has {count}")
    shape = shape or (max(offsets - 1, 0), _extent(views[1]))
    if offsets != (needed := shape[format == "csc"] + 1):
        raise ValueError(f"indptr has {offsets} elements, but the shape {shape} needs {needed}")
    return Source(format, shape, *views)


def _coordinates(data: Any, row: Any, col: Any, shape: tuple[int, int] | None) -> Source:
    values, rows, columns = _vector(data, "data"), _vector(row, "row", True), _vector(col, "col", True)
    if not values.size == rows.size == columns.size:
        raise ValueError(f"data has {values.size} elements, but row has {rows.size} and col {columns.size}")
    return Source("coo", shape or (_extent(rows), _extent(columns)), values, columns, rows)


def _from_tuple(source: tuple[Any, ...], shape: tuple[int, int] | None) -> Source:
    if len(source) == 3:
        return _compressed("csr", source[0], source[1], source[2], shape)
    if len(source) == 2 and hasattr(source[1], "__len__") and len(source[1]) == 2:
        return _coordinates(source[0], source[1][0], source[1][1], shape)
    raise ValueError("source, as a tuple, must be a shape, (data, indices, indptr) or (data, (row, col))")


def _from_sparse(shape: tuple[int, int], parts: Any) -> Source:
    if parts.format == "coo":
        return _coordinates(parts.data, parts.row, parts.col, shape)
    return _compressed(parts.format, parts.data, parts.indices, parts.indptr, shape)


def _from_dense(dense: View) -> Source:
    shape = _matrix_shape(dense.shape)
    with context_for(dense.device, dense):
        usable = dense.device is CPU or dense.is_aligned()
        array = shared(dense) if usable else copy_to(dense, dense.device)
        rows, columns = is_nonzero(dense).nonzero()
        return Source("coo", shape, view_of(array[rows, columns]), view_of(columns), view_of(rows))
