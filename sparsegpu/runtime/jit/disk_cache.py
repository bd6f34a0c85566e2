"""Compiled kernels on disk. A cache that is damaged or can't be written costs only the time to compile.

The folder may be the user's own, so only files with the names that we give are ever read or deleted.
"""

import contextlib
import hashlib
import os
import re
from pathlib import Path

from sparsegpu.runtime.writing import DRAFT_NAME, whole_file

MOST_BYTES = 256 << 20
_CHECKSUM_BYTES = 32
_OWN_NAME = re.compile(rf"[0-9a-f]{{64}}\.sparsegpu-kernel|{DRAFT_NAME}")
_TRIMS = 64  # while a process fills the cache once; each looks at every file, and a full cache has ten thousand
_untrimmed: dict[Path, int] = {}  # the bytes written to a folder since it was trimmed


def directory() -> Path:
    if setting := os.environ.get("SPARSEGPU_CACHE_DIR"):
        return Path(setting)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "sparsegpu")


def read(key: str) -> bytes | None:
    path = _path(key)
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # so that those in use are the last to go
    checksum, entry = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return entry if checksum == hashlib.sha256(entry).digest() else None


def write(key: str, entry: bytes) -> None:
    path = _path(key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with whole_file(path) as file:
            file.write(hashlib.sha256(entry).digest() + entry)
        if _untrimmed.get(path.parent, MOST_BYTES) + len(entry) > MOST_BYTES // _TRIMS:
            _untrimmed[path.parent] = 0
            _trim(path.parent)
        else:
            _untrimmed[path.parent] += len(entry)


def _path(key: str) -> Path:
    return directory() / f"{hashlib.sha256(key.encode()).hexdigest()}.sparsegpu-kernel"


def _trim(folder: Path) -> None:
    files = {}
    for name in filter(_OWN_NAME.fullmatch, os.listdir(folder)):
        with contextlib.suppress(FileNotFoundError):  # another process has renamed or deleted it
            files[name] = (folder / name).stat()
    total = 0
    for name in sorted(files, key=lambda name: files[name].st_mtime_ns, reverse=True):
        total += files[name].st_size
        if total > MOST_BYTES:
            (folder / name).unlink(missing_ok=True)
