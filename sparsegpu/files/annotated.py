"""Finds a matrix in AnnData's layout, in an HDF5 file or a Zarr store."""

import os
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from sparsegpu.files.backed import Backed, check_open, dense_rows, sparse_rows
from sparsegpu.files.errors import reading, required, word_in, wrong_key
from sparsegpu.files.opening import is_path, suffixes

_ZARR_MARKS = "zarr.json", ".zgroup"  # of versions 3 and 2
_BLOSC_HEADER = 16  # bytes, of which the last four give the chunk's size
_CHUNK_NAME = re.compile(r"(c\.)?\d[\d.]*")
_EARLIER_KEYS = {"raw/X": "raw.X"}  # before anndata 0.7
_TABLES = "obs", "var"  # they have many members, and no matrix


def is_annotated(name: str) -> bool:
    is_store = any(os.path.isfile(os.path.join(name, mark)) for mark in _ZARR_MARKS)
    return is_store or suffixes(name) in ((".h5ad", ""), (".zarr", ""))


def opened(name: str, key: str | None) -> Backed:
    """The file stays open for as long as the result lives."""
    with reading(name):
        return read(root_of(name), name, key)


def root_of(name: str) -> Any:
    if not os.path.isdir(name):
        os.stat(name)
        return required("h5py", name).File(name, "r")
    zarr = required("zarr", name)
    # Consolidated metadata misses whatever was added to the store later.
    return zarr.open_group(
        zarr.storage.LocalStore(os.path.abspath(name), read_only=True), mode="r", use_consolidated=False
    )


def read(root: Any, name: str, key: str | None) -> Backed:
    return _backed(_node(root, key), name)


def _node(root: Any, key: str | None) -> Any:
    key = "X" if key is None else key.strip("/")
    for own in key, _EARLIER_KEYS.get(key):
        if own and _form(node := root.get(own)):
            return node
    raise wrong_key(key, sorted(_keys(root)))


def _keys(group: Any) -> Iterator[str]:
    for key in group:
        if _form(member := group.get(key)):
            yield key
        elif hasattr(member, "keys") and key not in _TABLES:
            yield from (f"{key}/{inner}" for inner in _keys(member))


def _form(node: Any) -> str | None:
    """One of "csr", "csc" and "dense", if it is a matrix."""
    if hasattr(node, "dtype"):
        return "dense" if len(node.shape or ()) == 2 and node.dtype.kind in "biufc" else None
    words = (node.attrs.get(key, "") for key in ("h5sparse_format", "encoding-type") if hasattr(node, "attrs"))
    forms = (word_in(word).removesuffix("_matrix") for word in words)
    return next((form for form in forms if form in ("csr", "csc")), None)


def _backed(node: Any, name: str) -> Backed:
    if (form := _form(node)) is None:
        raise ValueError(f"{node.name} is not a matrix of numbers")
    is_store = os.path.isdir(name)
    for array in ([node] if form == "dense" else node.array_values()) if is_store else ():
        _check_whole(array, name)
    if form == "dense":
        return dense_rows(node, name)
    if (shape := node.attrs.get("shape", node.attrs.get("h5sparse_shape"))) is None:
        raise ValueError(f"{node.name} lacks the attribute shape")
    rows = sparse_rows(node, name, shape, form == "csc")
    if is_store and len(rows.data):
        _check_present(node, rows)
    return rows


def _check_whole(array: Any, name: str) -> None:
    """Blosc, which is anndata's default, trusts the size in its header, and reads past the end of a cut chunk."""
    if array.shards or "Blosc" not in repr(array.compressors[-1:]):
        return
    for folder, _, files in os.walk(os.path.join(name, array.path)):  # its shape may claim any number of chunks
        for path in (Path(folder, own) for own in files if _CHUNK_NAME.fullmatch(own)):
            with open(path, "rb", 0) as file:
                size = int.from_bytes(file.read(_BLOSC_HEADER)[-4:], "little")
                if os.fstat(file.fileno()).st_size < max(size, _BLOSC_HEADER):
                    raise ValueError(f"its chunk {path.relative_to(name).as_posix()} is cut short")


def _absent(vector: Any, name: str) -> Iterator[tuple[range, str]]:
    """The elements of each file that a Zarr vector lacks, and its path in the store."""
    elements, step = range(vector.shape[0]), (vector.shards or vector.chunks)[0] or 1
    for at, first in enumerate(elements[::step]):
        path = f"{vector.path}/{vector.metadata.encode_chunk_key((at,))}"
        if not os.path.exists(os.path.join(name, path)):
            yield elements[first : first + step], path


def _check_present(group: Any, rows: Backed) -> None:
    """Zarr leaves out a chunk of zeros, and so reads one that was lost as zeros."""
    data, indices, indptr = (list(_absent(group[key], rows.name)) for key in ("data", "indices", "indptr"))
    for span, path in indices:
        starts = rows.indptr[slice(*np.searchsorted(rows.indptr, [span.start + 1, span.stop]))]
        if len(np.unique(starts)) < len(span) - 1:  # a row would have column 0 twice
            raise ValueError(f"its chunk {path} is missing")
    for span, path in (data + indices + indptr)[:1]:
        warnings.warn(f"{rows.name} has no chunk {path}, so {len(span)} stored values are read as zeros", stacklevel=2)


def is_backed(source: Any, key: Any) -> bool:
    """Whether it is a backed matrix, or a path. That must be AnnData's, and only it takes a key."""
    if not is_path(source):
        if key is not None:
            raise ValueError(f"key is {key!r}, but is only for the path of an .h5ad or .zarr")
        return node_of(source) is not None
    if not is_annotated(name := os.fsdecode(source)):
        raise TypeError(
            f"source must be a sparse matrix, a backed one, or the path of an .h5ad or .zarr; read {name} with load"
        )
    return True


def backed_of(source: Any, key: Any) -> Backed:
    """For a source that `is_backed`."""
    if is_path(source):
        return opened(os.fsdecode(source), checked_key(key))
    with reading(name := file_of(node := node_of(source))):
        return _backed(node, name)


def node_of(source: Any) -> Any:
    """The group or array of h5py or Zarr that a backed matrix is or wraps. None for anything else."""
    node = getattr(source, "group", source)
    kinds = ("h5py", "Dataset"), ("h5py", "Group"), ("zarr", "Array"), ("zarr", "Group")
    is_node = any(isinstance(node, getattr(sys.modules.get(module), kind, ())) for module, kind in kinds)
    return node if is_node else None


def file_of(node: Any) -> str:
    """The path of its file or folder; or for a store of another kind, what that calls itself."""
    check_open(node)
    return str(node.file.filename if hasattr(node, "id") else getattr(node.store, "root", node.store))


def checked_key(key: Any) -> str | None:
    if key is not None and not isinstance(key, str):
        raise TypeError(f"key must be a string, not {key!r}")
    return key
