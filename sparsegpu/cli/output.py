"""Checks where a command is to write."""

from pathlib import Path

from sparsegpu.files.saving import check_target


def check_output(name: str, *inputs: str) -> None:
    """Before the work, which may be long."""
    check_target(name)
    path = Path(name).resolve()
    for source in inputs if path.exists() else ():
        if Path(source).exists() and any(it.samefile(source) for it in (path, *path.parents)):
            what = "in the input" if Path(source).is_dir() else "the input"
            raise ValueError(f"can't write {name}: it is {what} {source}; choose another output")
