"""Writes the commands' files."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO


def write_whole(name: str, write: Callable[[BinaryIO], object]) -> None:
    """The file appears whole or not at all."""
    path = Path(name).resolve()
    if path.exists() and not path.is_file():
        raise ValueError(f"can't write {name}: it is not a regular file")
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, "draft")
            with draft.open("wb") as file:
                write(file)
            os.replace(draft, path)
    except OSError as error:
        raise ValueError(f"can't write {name}: {error.strerror or error}") from error
