"""Opens a file by its suffixes, and shows how far a long read has come."""

import bz2
import contextlib
import gzip
import io
import json
import lzma
import os
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any, TextIO

from sparsegpu.runtime.driver import Deferred
from sparsegpu.runtime.jit.waiting import PATIENCE

_tqdm = Deferred("tqdm")

_UNPACKERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_BUFFER = 1 << 16


def checked_path(path: Any) -> str:
    if not is_path(path):
        raise TypeError(f"path must be a string or a path, not {type(path).__name__}")
    return os.fsdecode(path)


def is_path(source: Any) -> bool:
    return isinstance(source, str | bytes | os.PathLike)


def suffixes(name: str) -> tuple[str, str]:
    """That of the format, and that of any compression around it, in lower case."""
    path = PurePath(name.lower())
    return (PurePath(path.stem).suffix, path.suffix) if path.suffix in _UNPACKERS else (path.suffix, "")


def progress_bar(what: str, total: int | None, unit: str = " entries") -> Any:
    """A context manager with `update`. It appears only once the user has waited."""
    return _tqdm.tqdm(desc=what, total=total, unit=unit, unit_scale=True, delay=PATIENCE, leave=False)


class _Watched(io.FileIO):
    bar: Any

    def readinto(self, buffer: Any) -> Any:
        self.bar.update(count := super().readinto(buffer))
        return count

    def read(self, size: int | None = -1) -> bytes:
        self.bar.update(len(content := super().read(size)))
        return content


@contextlib.contextmanager
def binary_file(name: str) -> Iterator[io.BufferedReader]:
    with _Watched(name) as raw, progress_bar("Reading", os.fstat(raw.fileno()).st_size or None, "B") as raw.bar:
        yield io.BufferedReader(raw, _BUFFER)


def reopened(file: Any) -> io.FileIO:
    """A `binary_file` for another thread's long reads. It has a place of its own, and moves the same bar."""
    (raw := _Watched(file.name)).bar = file.raw.bar
    return raw


@contextlib.contextmanager
def text_file(name: str) -> Iterator[TextIO]:
    """Unpacked and decoded, with every kind of line end as a newline."""
    with binary_file(name) as packed, _UNPACKERS.get(suffixes(name)[1], contextlib.nullcontext)(packed) as file:
        # That function knows UTF-8 and UTF-16 by their first bytes, as Windows programs write them.
        yield io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), "replace")
