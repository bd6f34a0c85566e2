"""Reads a matrix from a file."""

import bz2
import gzip
import io
import os
from typing import Any

import scipy.io
import scipy.sparse

from sparsegpu.runtime import dtypes
from sparsegpu.sparse.matrix import CSRArray
from sparsegpu.sparse.matrix_market import check_entries

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open}
_ROW_BYTES, _ENTRY_BYTES = 24, 16  # the least that reading and validating take


def load(path: str | os.PathLike[str], *, dtype: Any = None, device: Any = None) -> CSRArray:
    """Read a SciPy `.npz` file, or a Matrix Market file (also `.gz` and `.bz2`).

    A file that can't be read is a `ValueError` that names it and the cause.
    """
    name = os.fsdecode(path)
    dtype = None if dtype is None else dtypes.supported(dtype, "dtype")
    suffix = os.path.splitext(name)[1].lower()
    try:
        with _OPENERS.get(suffix, open)(name, "rb") as file:
            # mmread crashes the process on a last line that has anything after its number but no line end.
            source = scipy.sparse.load_npz(file) if suffix == ".npz" else _matrix_market(file.read() + b"\n")
        _check_room(source.shape, 0)
        matrix = CSRArray(source, dtype=dtype, device="cpu", copy=False)
    except Exception as error:  # the readers raise many types, some of them private to their decoders
        raise unreadable(name, error) from error
    return matrix.to(device)


def _check_room(shape: tuple[int, ...], entries: int) -> None:
    """Linux would grant the memory, and kill the process once it was used."""
    needed = _ROW_BYTES * shape[0] + _ENTRY_BYTES * entries
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > memory:
        claim = f"the shape {shape}" + (f" with {entries} entries" if entries else "")
        raise ValueError(f"it claims {claim}, which needs {needed / 1e9:.0f} GB of this machine's {memory / 1e9:.0f}")


def _matrix_market(text: bytes) -> Any:
    rows, columns, entries, layout, field, symmetry = scipy.io.mminfo(io.BytesIO(text))
    _check_room((rows, columns), rows * columns if layout == "array" else entries)
    if layout == "array" and not rows * columns:  # mmread would divide by zero
        return scipy.sparse.csr_array((rows, columns))
    check_entries(text, (rows, columns), layout, field, symmetry)
    return scipy.io.mmread(io.BytesIO(text), spmatrix=False)


def unreadable(name: str, error: Exception) -> ValueError:
    cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return ValueError(f"can't read {name}: {' '.join(cause.split())}")
