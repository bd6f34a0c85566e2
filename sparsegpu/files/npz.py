"""SciPy's `.npz` archives. Its own reader would cut fractions off indices, and drop entries past `indptr`."""

import math
import threading
import zipfile
from concurrent.futures import Future
from typing import Any

import numpy as np
import scipy
from numpy.lib import format as npy

from sparsegpu.files.building import Parsed
from sparsegpu.files.errors import check_room, checked_integers, word_in
from sparsegpu.files.exact import recast, restored
from sparsegpu.files.opening import binary_file, reopened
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
        with zipfile.ZipFile(file) as archive:
            return _parsed(archive, file)


def write(file: Any, data: Any, indices: Any, indptr: Any, shape: tuple[int, int]) -> None:
    wide = dtypes.widened(data.dtype)
    arrays = {"data": recast(data, wide), "indices": indices, "indptr": indptr, "shape": shape}
    np.savez(
        file, format=b"csr", _is_array=True, **arrays, **{} if wide == data.dtype else {_TYPE_KEY: data.dtype.name}
    )


def _parsed(archive: zipfile.ZipFile, file: Any) -> Parsed:
    members = {name.removesuffix(".npy"): name for name in archive.namelist()}
    _check_keys(members, "format", "shape", "data")
    if (form := word_in(_array(archive, members["format"]))) not in _STRUCTURES:
        raise ValueError(f"its format is {form!r}, but must be {' or '.join(_STRUCTURES)}")
    keys = ("coords",) if form == "coo" and "coords" in members else _STRUCTURES[form]
    _check_keys(members, *keys)
    values = _in_background(reopened(file), members["data"])
    extents, *structure = (checked_integers(_array(archive, members[key]), key) for key in ("shape", *keys))
    shape, data = checked_shape(extents.tolist()), values.result()
    dtypes.supported(data.dtype.name, "data")
    if _TYPE_KEY in members:
        data = restored(data, word_in(_array(archive, members[_TYPE_KEY])))
    if keys == ("coords",):
        if structure[0].shape[:-1] != (2,):
            raise ValueError(f"coords must have 2 rows, but its shape is {structure[0].shape}")
        structure = list(structure[0])
    if form == "coo":
        return Parsed((data, tuple(structure)), shape)
    if form in ("csr", "csc"):
        return Parsed((data, *structure), shape[:: 1 if form == "csr" else -1], form == "csc")
    return Parsed(_by_scipy(form, data, structure, shape), shape)


def _array(archive: zipfile.ZipFile, name: str) -> Any:
    """NumPy allocates whatever the header claims, and reads no further, though only the end brings the checksum."""
    with archive.open(name) as member:
        is_first = npy.read_magic(member) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(member)
        held = archive.getinfo(name).file_size - member.tell()
        if math.prod(shape) * dtype.itemsize != held and not dtype.hasobject:
            raise ValueError(f"{name} claims the shape {shape} of {dtype}, but holds {held} bytes")
    with archive.open(name) as member:
        return npy.read_array(member, allow_pickle=False)


def _in_background(file: Any, name: str) -> Future[Any]:
    """Unpacking is most of the time, and two members can be unpacked at once.

    It needs a file of its own, since threads that share a `ZipFile` spoil each other's seeks in Python 3.12.
    """
    future: Future[Any] = Future()

    def unpack() -> None:
        try:
            with file, zipfile.ZipFile(file) as archive:
                future.set_result(_array(archive, name))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=unpack, name="sparsegpu", daemon=True).start()  # no executor works once main has returned
    return future


def _by_scipy(form: str, data: Any, structure: list[Any], shape: tuple[int, int]) -> Any:
    """A CSRArray validates the other forms, but sees these only after SciPy's arithmetic has wrapped them."""
    if form == "dia" and not data.ndim:  # SciPy would take it for an extent
        raise ValueError("data must hold diagonals, but is one number")
    if form == "bsr":
        if data.ndim != 3 or 0 in data.shape[1:] or structure[1].ndim != 1:
            found = f"their shapes are {data.shape} and {structure[1].shape}"
            raise ValueError(f"data must be a stack of blocks and indptr a vector, but {found}")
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


def _check_keys(members: dict[str, str], *keys: str) -> None:
    if missing := [key for key in keys if key not in members]:
        raise ValueError(
            f"it is not from scipy.sparse.save_npz: it lacks {', '.join(missing)}, "
            f"and its keys are {', '.join(members) or 'none'}"
        )
