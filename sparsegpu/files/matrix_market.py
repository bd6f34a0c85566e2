"""Reads and writes a Matrix Market file, a block of lines at a time.

SciPy parses the numbers, but sees only lines that have been checked and put in its spelling. By itself it reads a
number up to its first odd character and drops the rest of the line, so that 1,5 is 1. It also takes the values that a
symmetric array lacks for zeros, and doubles those that a symmetric file gives in both triangles.
"""

import collections
import decimal
import io
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

import numpy as np
import scipy

from sparsegpu.files.building import Parsed
from sparsegpu.files.errors import check_room, shown
from sparsegpu.files.exact import bits_of, recast, restored
from sparsegpu.files.opening import progress_bar, text_file
from sparsegpu.matrix.sources import checked_shape
from sparsegpu.runtime import dtypes
from sparsegpu.structure.bands import limited_bands

BLOCK = 4 << 20  # characters
_WRITTEN_AT_ONCE = 1 << 20  # entries
_TYPE_NOTE = "% sparsegpu dtype: "  # a comment, since the banner knows no widths

_FIELDS = {name: name for name in ("real", "integer", "unsigned-integer", "complex", "pattern")}
_FIELDS |= {"double": "real", "float": "real"}
_MIRRORS: dict[str, Any] = {"symmetric": np.positive, "skew-symmetric": np.negative, "hermitian": np.conjugate}

_DECIMAL = rb"[+-]?(?:\d++\.?\d*|\.\d+)(?:[de][+-]?\d+)?"
_REAL = rb"(?:%b|[+-]?(?:inf(?:inity)?|nan(?:\(\w*\))?))" % _DECIMAL
_GAP = rb"(?:[ \t]+|(?=-))"  # in fixed-width columns, a minus sign may touch the number before it
_COMMENT = re.compile(rb"(?<!\S)[%#!][^\n\0]*")  # not inside a word, as in 50% or Windows' 1.#INF
_DIGITS_AS_ONES = bytes.maketrans(b"0123456789", b"1" * 10)
_FORTRAN_EXPONENTS = bytes.maketrans(b"Dd", b"ee")
_MOST_DIGITS = 20  # of a 64-bit integer
_QUIET = decimal.Context(traps=[])  # in which an exponent beyond its range gives a NaN
_NAN = re.compile(rb"nan(?:\(0x([0-9a-f]{1,13})\))?", re.IGNORECASE)  # with its payload, as in C
_FRACTION, _PLAIN_NAN = (1 << 52) - 1, 1 << 51  # bits of a double


class Header(NamedTuple):
    layout: str  # "coordinate" or "array"
    field: str
    symmetry: str
    shape: tuple[int, int]
    entries: int  # that follow it
    lines: int  # that it takes
    saved_as: str | None  # the type that `write` was given


def read(name: str, transposed: bool = False) -> Parsed:
    with text_file(name) as text:
        header = _header(text)
        check_room(header.shape, header.entries)
        matrix = _assembled(list(_blocks(text, header)), header)
    matrix = matrix.T if transposed else matrix
    if header.saved_as and header.layout == "coordinate":
        return Parsed((restored(matrix.data, header.saved_as), matrix.coords), matrix.shape)
    return Parsed(matrix, matrix.shape)


def write(file: Any, data: Any, indices: Any, indptr: Any, shape: tuple[int, int]) -> None:
    """Every entry, in order. A float gets the digits of its double, so that any reader finds the same number."""
    integer = data.dtype if data.dtype == np.uint64 else dtypes.INT64
    wide = integer if dtypes.is_exact(data.dtype) else dtypes.precise(data.dtype)
    field = {"i": "integer", "u": "unsigned-integer", "f": "real", "c": "complex"}[wide.kind]
    banner = f"%%MatrixMarket matrix coordinate {field} general"
    file.write(f"{banner}\n{_TYPE_NOTE}{data.dtype}\n{shape[0]} {shape[1]} {len(data)}\n".encode())
    with progress_bar("Writing", len(data)) as bar:
        for band in limited_bands(indptr, _WRITTEN_AT_ONCE) if len(data) else ():
            rows = np.repeat(np.arange(band.rows.start, band.rows.stop), np.diff(indptr[band.offsets]))
            file.write(_lines(recast(data[band.entries], wide), (rows, indices[band.entries]), shape, field))
            bar.update(band.nnz)


def _lines(values: Any, places: tuple[Any, Any], shape: tuple[int, int], field: str) -> bytes:
    text = io.BytesIO()
    scipy.io.mmwrite(text, scipy.sparse.coo_array((values, places), shape=shape), field=field, symmetry="general")
    lines = re.sub(rb"\A(?:%.*\n)*.*\n", b"", text.getvalue())
    nans = iter(_nans(values)[1])

    def spelled(_: re.Match[bytes]) -> bytes:
        sign, payload = divmod(int(next(nans)), 1 << 63)
        return b"-" * sign + b"nan" + (b"" if payload & _FRACTION == _PLAIN_NAN else b"(%#x)" % (payload & _FRACTION))

    return re.sub(rb"(?i)-?nan", spelled, lines) if np.isnan(values).any() else lines


def _nans(values: Any) -> tuple[Any, Any]:
    """Where they are among the real numbers, and their bits."""
    places = np.flatnonzero(np.isnan(values.view(dtypes.real(values.dtype))))
    return places, bits_of(values)[places]


def _assembled(parts: list[tuple[Any, ...]], header: Header) -> Any:
    """A SciPy or NumPy matrix. It empties `parts`."""
    *places, values = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    parts.clear()
    if not len(values):  # NumPy limits the extents even of an empty array
        return scipy.sparse.coo_array(header.shape, dtype=values.dtype)
    if header.layout == "array" and header.symmetry == "general":
        return values.reshape(header.shape, order="F")
    if header.layout == "array":  # the lower triangle, column by column
        columns, rows = np.triu_indices(header.shape[0], header.symmetry == "skew-symmetric")
        places, values = [rows[values != 0], columns[values != 0]], values[values != 0]
    matrix = scipy.sparse.coo_array((values, places), shape=header.shape)
    return matrix if header.symmetry == "general" else _mirrored(matrix, header.symmetry)


def _header(text: TextIO) -> Header:
    lines = ((number, line) for number, line in enumerate(iter(lambda: text.readline(BLOCK), ""), 1) if line.strip())
    _, banner = next(lines, (0, ""))
    words = banner.lower().split()
    if words[:1] not in (["%%matrixmarket"], ["%matrixmarket"]):
        raise ValueError(f"it is not a Matrix Market file, as it starts with {shown(banner)} and not %%MatrixMarket")
    if words[1:2] == ["vector"]:
        raise ValueError("it holds a vector, not a matrix")
    choices = ["matrix"], ["coordinate", "array"], list(_FIELDS), ["general", *_MIRRORS]
    for at, known in enumerate(choices, 1):
        if not set(words[at : at + 1]) & set(known):
            raise ValueError(f"word {at + 1} of the banner {shown(banner)} must be {' or '.join(known)}")
    layout, field, symmetry = words[2], _FIELDS[words[3]], words[4]
    if (layout, field) == ("array", "pattern") or (field, symmetry) == ("unsigned-integer", "skew-symmetric"):
        raise ValueError(f"the words of the banner {shown(banner)} contradict each other")

    names = ["rows", "columns"] + ["entries"] * (layout == "coordinate")
    saved_as = None
    for number, line in lines:  # noqa: B007
        if line.lstrip()[0] not in "%#!":
            break
        if line.startswith(_TYPE_NOTE):
            saved_as = line.removeprefix(_TYPE_NOTE).strip()
    else:
        raise ValueError("Truncated: it ends before its sizes")
    sizes = [_whole(word) for word in _COMMENT.sub(b"", line.encode("ascii", "replace")).split()]
    if len(sizes) != len(names) or not all(size.isdigit() for size in sizes):
        raise ValueError(f"Line {number}: expected the counts of {', '.join(names)}, but found {shown(line)}")
    rows, columns, *count = map(int, sizes)
    if symmetry != "general" and rows != columns:
        raise ValueError(f"a {symmetry} matrix must be square, not {rows} x {columns}")
    triangle = rows * (rows - 1 if symmetry == "skew-symmetric" else rows + 1) // 2
    count = count or [rows * columns if symmetry == "general" else triangle]
    return Header(layout, field, symmetry, checked_shape((rows, columns)), count[0], number, saved_as)


def _blocks(text: TextIO, header: Header) -> Iterator[tuple[Any, ...]]:
    """The rows, columns and values of each block; of an array, the values."""
    found, before = 0, header.lines
    yield _parsed(b"", 0, header, before)  # gives the types, if there is no entry
    while block := text.read(BLOCK) + text.readline():
        # SciPy crashes the process on a last line that has anything after its number but no line end.
        lines, count = _respelled(block.removesuffix("\n").encode("ascii", "replace") + b"\n", header, before)
        found += count
        if count and found <= header.entries:
            arrays = _parsed(lines, count, header, before)
            if header.saved_as and "(" in block:
                _put_payloads(arrays[-1], block)
            yield arrays
        before += lines.count(b"\n")
    if found != header.entries:
        kind = f"a {header.symmetry} array of {header.shape[0]} x {header.shape[1]} has"
        cause = f"it has {found} values, but {kind if header.layout == 'array' else 'its header says'} {header.entries}"
        raise ValueError(cause + ". Truncated?" * (found < header.entries))


def _respelled(lines: bytes, header: Header, before: int) -> tuple[bytes, int]:
    """The lines as SciPy reads them rightly, and the count of their entries. `before` lines come before them."""
    if any(mark in lines for mark in b"%#!"):
        lines = _COMMENT.sub(b"", lines)
    # Millions of lines have only some hundred forms, which are quicker to collect than the lines are to match.
    forms = collections.Counter(io.BytesIO(lines.translate(_DIGITS_AS_ONES)))
    plain = _line_pattern(header, rb"[+-]?\d+")
    if odd := {form for form in forms if not plain.fullmatch(form)}:
        loose = _line_pattern(header, _DECIMAL)
        lines = b"".join(
            _with_whole_numbers(line, loose, number, header) if line.translate(_DIGITS_AS_ONES) in odd else line
            for number, line in enumerate(io.BytesIO(lines), before + 1)
        )
    return lines.translate(_FORTRAN_EXPONENTS, b"+"), sum(count for form, count in forms.items() if form.strip())


def _line_pattern(header: Header, integer: bytes) -> re.Pattern[bytes]:
    """A blank line, or an entry. Each integer is a group."""
    reals = {"real": 1, "complex": 2}.get(header.field, 0)
    integers = 2 * (header.layout == "coordinate") + ("integer" in header.field)
    return re.compile(rb"\s*+(?:%b\s*)?" % _GAP.join([b"(%b)" % integer] * integers + [_REAL] * reals), re.IGNORECASE)


def _with_whole_numbers(line: bytes, loose: re.Pattern[bytes], number: int, header: Header) -> bytes:
    """R writes 100000 as 1e+05, and NumPy's `savetxt` writes every index as a float."""
    if (match := loose.fullmatch(line)) and all(integers := [_whole(word) for word in match.groups()]):
        return b" ".join([*integers, line[match.end(len(integers)) :]])
    too_many = header.field == "pattern" and len(line.split()) > 2
    advice = "; a pattern has no values, so the banner should say real" if too_many else ""
    raise ValueError(f"Line {number}: not a valid {header.field} entry: {shown(line.decode())}{advice}")


def _whole(word: bytes) -> bytes:
    """A number in plain digits; nothing, if it is not a whole one."""
    if not re.fullmatch(_DECIMAL, word, re.IGNORECASE):
        return b""
    value = decimal.Decimal(word.translate(_FORTRAN_EXPONENTS).decode(), _QUIET)
    return b"%d" % int(value) if value.adjusted() < _MOST_DIGITS and value == value.to_integral_value() else b""


def _parsed(lines: bytes, count: int, header: Header, before: int) -> tuple[Any, ...]:
    is_array = header.layout == "array"
    if is_array and not count:  # SciPy would divide by zero
        return _parsed(lines, count, header._replace(layout="coordinate"), before)[2:]
    sizes = (count, 1) if is_array else (*header.shape, count)
    start = f"%%MatrixMarket matrix {header.layout} {header.field} general\n{' '.join(map(str, sizes))}\n"
    try:
        part = scipy.io.mmread(io.BytesIO(start.encode() + lines), spmatrix=False)
    except (ValueError, OverflowError) as error:
        raise ValueError(re.sub(r"(?<=^Line )\d+", lambda it: str(int(it[0]) - 2 + before), str(error))) from None
    return (part.ravel(),) if is_array else (*part.coords, part.data)


def _put_payloads(values: Any, block: str) -> None:
    """SciPy reads only the sign of a NaN."""
    places, bits = _nans(values)
    words = _NAN.findall(_COMMENT.sub(b"", block.encode("ascii", "replace")))
    payloads = np.array([int(word or b"0", 16) or _PLAIN_NAN for word in words], np.uint64)
    bits_of(values)[places] = bits >> 52 << 52 | payloads


def _mirrored(matrix: Any, symmetry: str) -> Any:
    """An entry stands for its mirror image too, unless the file gives that as well."""
    (rows, columns), values, mirror = matrix.coords, matrix.data, _MIRRORS[symmetry]
    is_single = rows != columns
    if (rows < columns).any() and (rows > columns).any():
        matrix.sum_duplicates()
        (rows, columns), values = matrix.coords, matrix.data
        own, turned = (np.ravel_multi_index(it, matrix.shape) for it in ((rows, columns), (columns, rows)))
        partners = np.searchsorted(own, turned).clip(max=len(own) - 1)
        is_single, images = own[partners] != turned, mirror(values[partners])
        differs = (values != images) & ~(np.isnan(values) & np.isnan(images)) & ~is_single & (rows > columns)
        for at in np.flatnonzero(differs)[:1]:
            row, column = rows[at] + 1, columns[at] + 1
            raise ValueError(
                f"it is not {symmetry}: ({row}, {column}) is {values[at]}, "
                f"but ({column}, {row}) is {values[partners[at]]}"
            )
    places = np.concatenate([rows, columns[is_single]]), np.concatenate([columns, rows[is_single]])
    return scipy.sparse.coo_array((np.concatenate([values, mirror(values[is_single])]), places), shape=matrix.shape)
