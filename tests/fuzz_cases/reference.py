"""Independent readers, in plain Python. Each gives a `Matrix`, or raises whatever it meets in an invalid file."""

import bz2
import gzip
import io
import lzma
import math
import re
import zipfile
from decimal import Decimal
from typing import NamedTuple

import numpy as np

PACKERS = {".gz": gzip, ".bz2": bz2, ".xz": lzma}
GENES = "Gene Expression"
LARGE = 10**6  # rows or stored elements, beyond which a valid file may exceed the caps


class TooLarge(Exception):
    """The file is valid as far as its sizes go, but they are large."""


class Matrix(NamedTuple):
    shape: tuple
    entries: list  # of a row, a column and a value; a place may come again

    @property
    def T(self):
        return Matrix(self.shape[::-1], [(j, i, value) for i, j, value in self.entries])


def require(condition):
    if not condition:
        raise ValueError("the file is invalid")


def checked(shape, entries):
    require(len(shape) == 2 and all(0 <= extent < 2**63 for extent in shape))
    require(all(0 <= i < shape[0] and 0 <= j < shape[1] for i, j, _ in entries))
    return Matrix(tuple(shape), entries)


def from_dense(array):
    require(len(array.shape) == 2 and array.dtype.kind in "biufc")
    if 0 in array.shape:
        return Matrix(array.shape, [])
    if math.prod(array.shape) > LARGE:
        raise TooLarge
    array = array[...]
    return Matrix(array.shape, [(int(i), int(j), array[i, j]) for i, j in np.argwhere(array != 0)])


def integers(array):
    require(len(array.shape) == 1 and array.shape[0] < LARGE and array.dtype.kind in "iuf")
    require(all(it == int(it) for it in array[...].tolist()))
    return [int(it) for it in array[...].tolist()]


def _values(array, rank=1):
    require(len(array.shape) == rank and array.shape[0] < LARGE and array.dtype.kind in "biufc")
    return array[...]


def _places(group, lines):
    indices, indptr = integers(group["indices"]), integers(group["indptr"])
    require(len(indptr) == lines + 1 and indptr == sorted(indptr) and (indptr[0], indptr[-1]) == (0, len(indices)))
    return [(i, j) for i in range(lines) for j in indices[indptr[i] : indptr[i + 1]]]


def compressed(group, shape, form):
    if form == "csc":
        return compressed(group, shape[::-1], "csr").T
    require(form == "csr")
    return checked(shape, [(*at, it) for at, it in zip(_places(group, shape[0]), _values(group["data"]), strict=True)])


def _word(value):
    word = np.asarray(value).item()
    return word.decode() if isinstance(word, bytes) else word


def _npy(content):
    array = np.load(file := io.BytesIO(content))
    require(not file.read())
    return array


def npz(path):
    with zipfile.ZipFile(path) as archive:
        own = {name.removesuffix(".npy"): _npy(archive.read(name)) for name in archive.namelist()}
    form, shape = _word(own["format"]), integers(own["shape"])
    if form == "coo":
        places = map(integers, own["coords"] if "coords" in own else (own["row"], own["col"]))
        return checked(shape, list(zip(*places, _values(own["data"]), strict=True)))
    if form == "dia":
        diagonals = zip(integers(own["offsets"].ravel()), _values(np.atleast_2d(own["data"]), 2), strict=True)
        entries = [(j - offset, j, it) for offset, line in diagonals for j, it in enumerate(line[: shape[1]])]
        return checked(shape, [entry for entry in entries if 0 <= entry[0] < shape[0]])
    if form == "bsr":
        _, height, width = _values(own["data"], 3).shape
        require(shape[0] % height == shape[1] % width == 0)
        blocks = zip(_places(own, shape[0] // height), own["data"], strict=True)
        cells = [(i * height + a, j * width + b, it) for (i, j), own in blocks for (a, b), it in np.ndenumerate(own)]
        return checked(shape, cells)
    return compressed(own, shape, form)


def annotated(node):
    if hasattr(node, "dtype"):
        return from_dense(node)
    form, shape = (
        node.attrs[old if old in node.attrs else new]
        for old, new in (("h5sparse_format", "encoding-type"), ("h5sparse_shape", "shape"))
    )
    return compressed(node, integers(np.asarray(shape)), _word(form).removesuffix("_matrix"))


def features_of(cells, types, key):
    """Those of one type, as float32 if they are integers."""
    cells = Matrix(cells.shape, [(i, j, it if it.dtype.kind in "fc" else np.float32(it)) for i, j, it in cells.entries])
    if key == "all" or not types:
        return cells
    require(len(types) == cells.shape[1])
    wanted = key or (GENES if len(set(types)) > 1 else types[0])
    kept = {j: at for at, j in enumerate(j for j, kind in enumerate(types) if kind == wanted)}
    require(kept)
    return Matrix((cells.shape[0], len(kept)), [(i, kept[j], it) for i, j, it in cells.entries if j in kept])


def tenx_group(group, key):
    cells = compressed(group, integers(group["shape"]), "csc").T
    types = group.get("features/feature_type") if key != "all" else None
    require(types is None or types.size < LARGE)
    return features_of(cells, [] if types is None else [it.decode(errors="replace") for it in np.ravel(types)], key)


def lines_of(path):
    content = PACKERS[path.suffix].decompress(path.read_bytes()) if path.suffix in PACKERS else path.read_bytes()
    return re.split("\r\n?|\n", content.decode("utf-8-sig", "replace"))


def _real(word):
    require(word.isascii() and "_" not in word)
    return float(word.lower().replace("d", "e"))


def _whole(word):
    require(math.isfinite(_real(word)) and (number := Decimal(word.lower().replace("d", "e"))) == int(number))
    return int(number)


def matrix_market(path):
    banner, *lines = (line for line in lines_of(path) if line.strip())
    mark, what, layout, field, symmetry = banner.lower().split()[:5]
    require((mark.lstrip("%"), what) == ("matrixmarket", "matrix") and layout in ("array", "coordinate"))
    bare = (re.sub(r"(^|\s)[%#!].*", "", line) for line in lines)
    sizes, *lines = (re.sub(r"(?<=[\d.])-", " -", line).split() for line in bare if line.strip())
    rows, columns, *count = map(_whole, sizes)
    require(symmetry == "general" or rows == columns)
    if layout == "coordinate":
        require(count == [len(lines)])
        places, lines = [(_whole(it[0]) - 1, _whole(it[1]) - 1) for it in lines], [it[2:] for it in lines]
    else:
        require(not count and rows * columns <= 4 * len(lines) + 1)
        below = {"general": -columns, "skew-symmetric": 1}.get(symmetry, 0)
        places = [(i, j) for j in range(columns if rows else 0) for i in range(max(j + below, 0), rows)]
    value = {
        "real": lambda word: np.float64(_real(word)),
        "integer": lambda word: np.int64(_whole(word)),
        "unsigned-integer": lambda word: np.uint64(_whole(word)),
        "complex": lambda real, imaginary: np.complex128(_real(real), _real(imaginary)),
        "pattern": lambda: np.float64(1),
    }[field]
    entries = [(*place, value(*words)) for place, words in zip(places, lines, strict=True)]
    if symmetry != "general":
        mirror = {"symmetric": np.positive, "skew-symmetric": np.negative, "hermitian": np.conjugate}[symmetry]
        given = set(places)
        entries += [(j, i, mirror(it)) for i, j, it in entries if (j, i) not in given]
    return checked((rows, columns), entries)


def svmlight(path):
    lines = [words for line in lines_of(path) if (words := line.partition("#")[0].split())]
    entries = []
    for i, words in enumerate(lines):
        pairs = [word.split(":") for word in words[":" not in words[0] :] if not word.startswith("qid")]
        entries += [(i, int(j), np.float64(it)) for j, it in pairs]
    columns = [j for _, j, _ in entries] or [0]
    first = int(min(columns) > 0)
    return checked((len(lines), max(columns) + 1 - first), [(i, j - first, it) for i, j, it in entries])
