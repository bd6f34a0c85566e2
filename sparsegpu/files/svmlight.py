"""Reads the features of an svmlight file, through scikit-learn."""

from collections.abc import Iterator
from typing import TextIO

from sparsegpu.files.building import Parsed
from sparsegpu.files.errors import required, shown, wrong_key
from sparsegpu.files.opening import text_file

SUFFIXES = ".svm", ".svmlight", ".libsvm"
_FIRST_INDEX = {"zero-based": 0, "one-based": 1}
_BASE_NOTE = "# Column indices are "  # scikit-learn writes it above a comment


class _Lines:
    """What scikit-learn takes for a binary file. It knows the line that is being parsed."""

    read = staticmethod(bytes)  # only looked for

    def __init__(self, text: TextIO) -> None:
        self._text, self.number, self.line = text, 0, ""
        self.base: str | None = None

    def __iter__(self) -> Iterator[bytes]:
        for self.number, self.line in enumerate(self._text, 1):  # noqa: B020
            if self.line.startswith(_BASE_NOTE):
                self.base = self.line.removeprefix(_BASE_NOTE).strip()
            yield self.line.encode("ascii", "replace")


def read(name: str, key: str | None) -> Parsed:
    if key is not None and key not in _FIRST_INDEX:
        raise wrong_key(key, _FIRST_INDEX)
    parse = required("sklearn.datasets", name).load_svmlight_file
    with text_file(name) as text:
        lines = _Lines(text)
        try:
            matrix, labels = parse(lines, multilabel=True, zero_based=True)  # which takes single labels too
        except (ValueError, OverflowError) as error:
            raise ValueError(
                f"Line {lines.number}: expected a label and index:value pairs in {shown(lines.line)}: {error}"
            ) from None
    if not labels or (not matrix.nnz and max(map(len, labels)) > 1):  # as a table with commas would be read
        raise ValueError("it is not an svmlight file, as it has no index:value pair")
    has_zero = not matrix.nnz or matrix.indices.min() == 0
    first = _FIRST_INDEX.get(key or lines.base or "", int(not has_zero)) if matrix.nnz else 0
    if first and has_zero:
        raise ValueError("its indices are said to be one-based, but one of them is 0")
    matrix.indices -= first
    return Parsed((matrix.data, matrix.indices, matrix.indptr), (matrix.shape[0], matrix.shape[1] - first))
