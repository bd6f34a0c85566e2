"""Writes a matrix to a file, which appears whole or not at all."""

import gzip
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from sparsegpu.files import matrix_market, npz
from sparsegpu.files.opening import checked_path, suffixes
from sparsegpu.matrix import exports
from sparsegpu.matrix.csr import CSRArray, is_matrix
from sparsegpu.runtime.devices import CPU
from sparsegpu.runtime.writing import whole_file

_GZIP_LEVEL = 4  # higher ones take several times as long, to save a few percent


def _write_packed(file: BinaryIO, *arrays: Any) -> None:
    with gzip.GzipFile("", "wb", _GZIP_LEVEL, file, mtime=0) as packed:  # with no name or time, its bytes repeat
        matrix_market.write(packed, *arrays)


WRITERS: dict[tuple[str, str], Callable[..., None]] = {
    (".npz", ""): npz.write,
    (".mtx", ""): matrix_market.write,
    (".mtx", ".gz"): _write_packed,
}


def save(path: str | os.PathLike[str], A: Any) -> None:
    """Write a sparse matrix as SciPy's `.npz`, or as Matrix Market (`.mtx`, `.mtx.gz`), by the suffix.

    `load` gives back its type and its values, bit for bit. The file appears whole or not at all.
    """
    write = writer_of(name := checked_path(path))
    if not is_matrix(A):
        raise TypeError(f"A must be a CSRArray, or a sparse matrix of SciPy, CuPy or PyTorch, not {type(A).__name__}")
    check_target(name)
    matrix = A if isinstance(A, CSRArray) else CSRArray(A, device="cpu", copy=False)
    arrays = exports.arrays_on(CPU, matrix._pattern(), matrix._values(), matrix.dtype)
    write_whole(name, lambda file: write(file, *arrays, matrix.shape))


def writer_of(name: str) -> Callable[..., None]:
    if suffixes(name) not in WRITERS:
        raise ValueError(f"can't write {name}: a sparse matrix's file must end in .npz, .mtx or .mtx.gz")
    return WRITERS[suffixes(name)]


def check_target(name: str) -> None:
    """Before the work, which may be long."""
    path = Path(name).resolve()
    if not path.parent.is_dir():
        raise ValueError(f"can't write {name}: No such file or directory, as its folder does not exist")
    if path.exists() and not path.is_file():
        raise ValueError(f"can't write {name}: it is not a regular file")


def write_whole(name: str, write: Callable[[BinaryIO], object]) -> None:
    try:
        with whole_file(Path(name).resolve()) as file:
            write(file)
    except OSError as error:
        raise ValueError(f"can't write {name}: {error.strerror or error}") from error
