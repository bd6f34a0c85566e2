"""SciPy's `.npz` archives. Its own reader would cut fractions off indices, and drop entries past `indptr`."""

import threading
import zipfile
from concurrent.futures import Future
from typing import Any

import numpy as np
import scipy

from sparsegpu.files.building import Parsed
from sparsegpu.files.errors import check_room, checked_integers
from sparsegpu.files.exact import recast, restored
from sparsegpu.files.opening import binary_file
from sparsegpu.matrix.sources import checked_shape
from sparsegpu.runtime import dtypes
from sparsegpu.structure.validation import check_indptr, check_range

_COMPRESSED = "indices", "indptr"
_STRUCTURES = {"csr": _COMPRESSED, "csc": _COMPRESSED, "bsr": _COMPRESSED, "coo": ("row", "col"), "dia": ("offsets",)}
_TYPE_KEY = "sparsegpu_dtype"  # of 16-bit floats, which SciPy can open only as float32


def read(name: str) -> Parsed:
    with binary_file(name) as file:
        start = file.peek(40)[:40]
        if not start.startswith(b"PK") or not zipfile.is_zipfile(file):
            cause = "its end is missing" if start.startswith(b"PK") else f"it starts with {start!r}"
            raise ValueError(f"it is not a zip archive: {cause}")
        file.seek(0)
        with np.load(file, allow_pickle=False) as archive:
            return _parsed(archive, name)


def write(file: Any, data: Any, indices: Any, indptr: Any, shape: tuple[int, int]) -> None:
    wide = dtypes.widened(data.dtype)
    arrays = {"data": recast(data, wide), "indices": indices, "indptr": indptr, "shape": shape}
    np.savez(
        file, format=b"csr", _is_array=True, **arrays, **{} if wide == data.dtype else {_TYPE_KEY: data.dtype.name}
    )


def _parsed(archive: Any, name: str) -> Parsed:
    _check_keys(archive, "format", "shape", "data")
    form = str(archive["format"].astype(str).item())
    if form not in _STRUCTURES:
        raise ValueError(f"its format is {form!r}, but must be {' or '.join(_STRUCTURES)}")
    keys = ("coords",) if form == "coo" and "coords" in archive else _STRUCTURES[form]
    _check_keys(archive, *keys)
    values = _in_background(name, "data")
    extents, *structure = (checked_integers(archive[key], key) for key in ("shape", *keys))
    shape, data = checked_shape(extents.tolist()), values.result()
    if _TYPE_KEY in archive:
        data = restored(data, archive[_TYPE_KEY].item())
    if form == "coo":
        return Parsed((data, tuple(structure[0] if keys == ("coords",) else structure)), shape)
    if form in ("csr", "csc"):
        return Parsed((data, *structure), shape[:: 1 if form == "csr" else -1], form == "csc")
    return Parsed(_by_scipy(form, data, structure, shape), shape)


def _in_background(name: str, key: str) -> Future[Any]:
    """Unpacking is most of the time, and two members can be unpacked at once.

    The file is opened again, since threads that share a `ZipFile` spoil each other's seeks in Python 3.12.
    """
    future: Future[Any] = Future()

    def unpack() -> None:
        try:
            with np.load(name, allow_pickle=False) as archive:
                future.set_result(archive[key])
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=unpack, name="sparsegpu", daemon=True).start()  # no executor works once main has returned
    return future


def _by_scipy(form: str, data: Any, structure: list[Any], shape: tuple[int, int]) -> Any:
    """A CSRArray validates the other forms, but sees these only after SciPy's arithmetic has wrapped them."""
    if form == "bsr":
        check_indptr(structure[1], len(data))
    matrix = getattr(scipy.sparse, f"{form}_array")((data, *structure), shape=shape)
    if form == "dia" and (matrix.offsets != structure[0]).any():
        raise ValueError(f"offsets holds a diagonal far outside the shape {matrix.shape}")
    if form == "bsr":
        if np.remainder(matrix.shape, matrix.blocksize).any():
            raise ValueError(f"blocks of {matrix.blocksize} don't divide the shape {matrix.shape}")
        check_range(structure[0], matrix.shape[1] // matrix.blocksize[1], "indices")
    check_room(shape)
    return matrix.tocsr()


def _check_keys(archive: Any, *keys: str) -> None:
    if missing := [key for key in keys if key not in archive]:
        raise ValueError(
            f"it is not from scipy.sparse.save_npz: it lacks {', '.join(missing)}, "
            f"and its keys are {', '.join(archive) or 'none'}"
        )
