"""Reads a matrix from a file."""

import os
from typing import Any

import scipy.io
import scipy.sparse

from sparsegpu.runtime import dtypes
from sparsegpu.sparse.matrix import CSRArray


def load(path: str | os.PathLike[str], *, dtype: Any = None, device: Any = None) -> CSRArray:
    """Read a SciPy `.npz` file, or a Matrix Market file (also `.gz` and `.bz2`).

    A file that can't be read is a `ValueError` that names it and the cause.
    """
    name = os.fsdecode(path)
    dtype = None if dtype is None else dtypes.supported(dtype, "dtype")
    try:
        with open(name, "rb"):  # mmread would report a missing file as a malformed one
            source = (
                scipy.sparse.load_npz(name) if name.lower().endswith(".npz") else scipy.io.mmread(name, spmatrix=False)
            )
        matrix = CSRArray(source, dtype=dtype, device="cpu", copy=False)
    except Exception as error:  # the readers raise many types, some of them private to their decoders
        raise unreadable(name, error) from error
    return matrix.to(device)


def unreadable(name: str, error: Exception) -> ValueError:
    cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return ValueError(f"can't read {name}: {' '.join(cause.split())}")
