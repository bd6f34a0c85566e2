"""Reads a matrix from a file."""

import contextlib
import os
from typing import Any

from sparsegpu.files import annotated, matrix_market, npz, svmlight, tenx
from sparsegpu.files.backed import Backed
from sparsegpu.files.building import Parsed
from sparsegpu.files.errors import ABOUT_CONTENT, reading
from sparsegpu.files.opening import checked_path, suffixes
from sparsegpu.matrix.csr import CSRArray
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.devices import resolve

_HDF5 = ".h5", ".hdf5"


def load(path: str | os.PathLike[str], *, dtype: Any = None, device: Any = None, key: str | None = None) -> CSRArray:
    """Read a matrix from a file or folder, by its suffix.

    The formats are SciPy's `.npz`; AnnData's `.h5ad` and `.zarr`; 10x Genomics' `.h5` and folders, as cells by genes;
    svmlight (`.svm`, `.svmlight`, `.libsvm`); and else Matrix Market. Text may be in `.gz`, `.bz2` or `.xz`.

    `key` picks among a file's matrices: "layers/counts" or "raw/X" in place of AnnData's "X", or a type of feature or a
    genome of 10x's. A file that can't be read is a `ValueError` that names it and the cause.
    """
    name, key = checked_path(path), annotated.checked_key(key)
    dtype, target = None if dtype is None else dtypes.supported(dtype, "dtype"), resolve(device)
    with contextlib.ExitStack() as files:
        with reading(name):
            found = _found(name, key, files)
        with reading(name, ABOUT_CONTENT):
            return found.matrix(dtype, target)


def _found(name: str, key: str | None, files: contextlib.ExitStack) -> Backed | Parsed | tenx.Counts:
    suffix, packing = suffixes(name)
    if os.path.isdir(name):
        return annotated.opened(name, key) if annotated.is_annotated(name) else tenx.read_folder(name, key)
    if suffix in svmlight.SUFFIXES:
        return svmlight.read(name, key)
    if suffix in (".npz", ".h5ad", ".zarr", *_HDF5) and packing:
        os.stat(name)
        raise ValueError(f"only text is read through {packing}; unpack it first")
    if suffix in (".h5ad", ".zarr", *_HDF5):
        root = files.enter_context(annotated.root_of(name))
        is_annotated = suffix not in _HDF5 or "X" in root or "obs" in root
        return (annotated.read if is_annotated else tenx.read_file)(root, name, key)
    if key is not None:
        raise ValueError(f"it holds one matrix, so key must be left out, and not be {key!r}")
    return npz.read(name) if suffix == ".npz" else matrix_market.read(name)
