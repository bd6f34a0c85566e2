"""What a user is told when a file can't be read."""

import contextlib
import importlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

ABOUT_CONTENT = ValueError, TypeError  # for work on a device, whose own failures are not the file's
_ROW_BYTES, _ENTRY_BYTES = 24, 16  # the least that reading and validating take


class UnreadableError(ValueError):
    """Its message names the file already."""


@contextlib.contextmanager
def reading(name: str, kinds: tuple[type[Exception], ...] = (Exception,)) -> Iterator[None]:
    """Names the file in an error. Readers raise many types, some of them private to their decoders."""
    try:
        yield
    except (UnreadableError, ImportError):
        raise
    except kinds as error:
        number = getattr(error, "errno", None)  # h5py buries the system's words in a paragraph
        cause = os.strerror(number) if number else str(error) or type(error).__name__
        raise UnreadableError(f"can't read {name}: {' '.join(cause.split())}") from error


def required(module: str, name: str, package: str = "sparsegpu[io]") -> Any:
    """A module that only some files need."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"reading {name} needs {module} ({error}); install {package}", name=module) from error


def shown(line: str) -> str:
    return repr(line.strip()[:70])


def wrong_key(key: str, keys: Iterable[str]) -> ValueError:
    listed = ", ".join(map(repr, keys))
    return ValueError(f"it has no matrix with the key {key!r}" + (f"; its keys are {listed}" if listed else ", or any"))


def check_room(shape: tuple[int, ...], entries: int = 0) -> None:
    """Linux would grant the memory, and kill the process once it was used. Windows refuses it."""
    if not hasattr(os, "sysconf"):
        return
    needed = _ROW_BYTES * shape[0] + _ENTRY_BYTES * entries
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > memory:
        claim = f"the shape {shape}" + (f" with {entries} entries" if entries else "")
        raise ValueError(f"it claims {claim}, which needs {needed / 1e9:.0f} GB of this machine's {memory / 1e9:.0f}")


def word_in(value: Any) -> str:
    """The text of a string or of bytes, which may be the one element of an array, as R stores them."""
    return " ".join(np.ravel(value).astype(str))


def checked_integers(array: Any, key: str) -> Any:
    """R and MATLAB store whole numbers as floats."""
    if array.dtype.kind in "iu":
        return array
    if array.dtype.kind != "f":
        raise ValueError(f"{key} must hold integers, not {array.dtype}")
    with np.errstate(invalid="ignore"):
        whole = array.astype(np.int64)
    if (wrong := array[whole != array]).size:
        raise ValueError(f"{key} must hold integers, but holds {wrong[0]}")
    return whole
