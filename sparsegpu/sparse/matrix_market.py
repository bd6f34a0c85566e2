"""Refuses the Matrix Market files that SciPy would misread in silence.

It reads a number up to its first odd character and drops the rest of the line, so that 1,5 is 1 and 1.5D+02 is 1.5.
And it takes the values that a symmetric array lacks for zeros.
"""

import collections
import io
import re

_HEADER = re.compile(rb"[^\n]*\n(\s*%[^\n]*\n)*\s*[^\n]*\n")  # the banner, comments and sizes
_INDEX, _INTEGER = rb"\+?\d+", rb"[+-]?\d+(\.0*)?"
_REAL = rb"[+-]?((\d++\.?\d*|\.\d+)(e[+-]?\d+)?|inf(inity)?|nan(\(\w*\))?)"
_GAP = rb"(?:[ \t]+|(?=-))"  # in fixed-width columns, a minus sign may touch the number before it
_DIGITS_AS_ONES = bytes.maketrans(b"0123456789", b"1" * 10)


def check_entries(text: bytes, shape: tuple[int, int], layout: str, field: str, symmetry: str) -> None:
    """`text` ends a line, and has a header that SciPy has read."""
    if re.match(rb"\s*\S+\s+vector", text, re.IGNORECASE):
        raise ValueError("it holds a vector, not a matrix")
    header, valid = _HEADER.match(text), _line_pattern(layout, field)
    start = header.end() if header else 0
    # Millions of lines have only some hundred forms, which are quicker to collect than the lines are to match.
    forms = collections.Counter(_lines(text.translate(_DIGITS_AS_ONES), start))
    if not all(map(valid.fullmatch, forms)):
        for number, line in enumerate(_lines(text, start), text.count(b"\n", 0, start) + 1):
            if not valid.fullmatch(line):
                raise ValueError(f"Line {number}: not a valid {field} entry: {line[:60].decode('latin-1').strip()!r}")

    if layout == "array" and symmetry != "general":
        rows, columns = shape
        if rows != columns:
            raise ValueError(f"a {symmetry} matrix must be square, not {rows} x {columns}")
        needed = rows * (rows - 1 if symmetry == "skew-symmetric" else rows + 1) // 2
        if (found := sum(count for form, count in forms.items() if form.strip())) != needed:
            raise ValueError(f"it has {found} values, but a {symmetry} array of {rows} x {rows} has {needed}")


def _line_pattern(layout: str, field: str) -> re.Pattern[bytes]:
    """A blank line, or an entry. A comment may follow it, or in a pattern anything."""
    values = [] if field == "pattern" else [_INTEGER] if "integer" in field else [_REAL] * (1 + (field == "complex"))
    numbers = _GAP.join([_INDEX] * 2 * (layout == "coordinate") + values)
    unread = rb"[ \t]*[%#!]" if values else rb"[ \t]"
    return re.compile(rb"\s*+(%b(%b[^\0]*+|\s*))?" % (numbers, unread), re.IGNORECASE)


def _lines(text: bytes, start: int) -> io.BytesIO:
    (lines := io.BytesIO(text)).seek(start)
    return lines
