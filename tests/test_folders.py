"""The package keeps a shape that a newcomer can see."""

import configparser
import re

import pytest
from support import ROOT

FOLDERS = sorted(path.parent.relative_to(ROOT) for path in (ROOT / "sparsegpu").rglob("__init__.py"))


@pytest.mark.parametrize("folder", FOLDERS, ids=str)
def test_a_folder_is_small_and_its_imports_are_checked(folder):
    (contracts := configparser.ConfigParser()).read(ROOT / ".importlinter", "utf-8")
    files = [path for path in (ROOT / folder).iterdir() if path.suffix in (".py", ".cuh") and path.stem != "__init__"]
    assert len(files) <= 12
    assert len({path.stem for path in files}) < 2 or f"importlinter:contract:{'.'.join(folder.parts)}" in contracts


def test_inline_ptx_stands_only_where_the_emulator_has_twins():
    with_ptx = [
        path.name for path in (ROOT / "sparsegpu").rglob("*.cuh") if re.search(r"\basm\b", path.read_text("utf-8"))
    ]
    assert sorted(with_ptx) == sorted(path.name for path in (ROOT / "tests/emulator/include/runtime/jit").iterdir())
