"""Cases of Matrix Market, svmlight and 10x Genomics' folders."""

import numpy as np

from fuzz_cases import reference
from fuzz_cases.reference import GENES, PACKERS, from_dense

_FIELDS = {"real": "f8", "integer": "i8", "unsigned-integer": "u8", "complex": "c16", "pattern": "f8"}


def _write(case, path, text, is_damaged=True):
    """Gives the path, which may have gained the suffix of a compression."""
    for _ in case.turns() if is_damaged else ():
        text = case.damaged_text(text)
    packing = case.pick(["", "", "", *([".gz"] if path.parent != case.folder else PACKERS)])
    content = text.replace("\n", case.pick(["\n", "\n", "\r\n"])).encode()
    options = {"mtime": 0} if packing == ".gz" else {}
    path = path.with_name(path.name + packing)
    path.write_bytes(PACKERS[packing].compress(content, **options) if packing else content)
    if is_damaged:
        case.damage_file(path)
    return path


def _market_text(case, dense, layout, field, symmetry):
    below = {"general": -dense.shape[1], "skew-symmetric": 1}.get(symmetry, 0)
    places = [(i, j) for j, i in np.ndindex(dense.T.shape) if i >= j + below and (dense[i, j] or layout == "array")]
    if layout == "coordinate" and case.chance(0.5):
        places.sort()
    spelling = {"pattern": "", "complex": "{0.real} {0.imag}", "real": case.pick(["{}", "{:.6e}"])}.get(field, "{}")
    lines = [f"{i + 1} {j + 1} " * (layout != "array") + spelling.format(dense[i, j]) + "\n" for i, j in places]
    note = case.pick(["", "%\n", f"% sparsegpu dtype: {'complex64' if field == 'complex' else 'float32'}\n"])
    sizes = f"{len(dense)} {dense.shape[1]}" + f" {len(lines)}" * (layout != "array")
    return f"%%MatrixMarket matrix {layout} {field} {symmetry}\n{note}{sizes}\n{''.join(lines)}"


def matrix_market(case):
    field = case.pick(list(_FIELDS))
    layout = "array" if field != "pattern" and case.chance(0.3) else "coordinate"
    signed = ["skew-symmetric", "hermitian"] if field in ("real", "integer", "complex") else []
    symmetry = case.pick(["general", "general", "symmetric", *signed])
    dense = case.dense(_FIELDS[field], symmetry != "general")
    if symmetry != "general":
        dense = dense + {"symmetric": dense.T, "skew-symmetric": -dense.T, "hermitian": dense.T.conj()}[symmetry]
    case.original = from_dense(1.0 * (dense != 0) if field == "pattern" else dense)
    case.path = _write(case, case.folder / "a.mtx", _market_text(case, dense, layout, field, symmetry))
    case.reference = lambda: reference.matrix_market(case.path)


def svmlight(case):
    dense, first = np.pad(case.dense("float64"), 1, constant_values=0.5), case.pick([0, 1])  # so its extents show
    starts = [case.pick(["1", "-1", "0.5", "1,2"]) + " qid:3" * case.chance(0.1) for _ in dense]
    pairs = ["".join(f" {j + first}:{row[j]}" for j in np.flatnonzero(row)) for row in dense]
    text = "# a note\n" * case.chance(0.3) + "".join(f"{a}{b}\n" for a, b in zip(starts, pairs, strict=True))
    case.original, case.path = from_dense(dense), _write(case, case.folder / "a.svm", text)
    case.reference = lambda: reference.svmlight(case.path)


def feature_types(case, count):
    """It also picks the key."""
    types = [GENES if at == 0 or case.chance(0.7) else "Antibody Capture" for at in range(count)]
    case.key = case.pick([None, None, "all", *types[-1:]])
    return types


def tenx_folder(case):
    case.path, counts, hits_table = case.folder / "counts", case.dense("int64"), case.chance(0.4)
    case.path.mkdir()
    text = _market_text(case, counts.T, "coordinate", "integer", "general")
    matrix = _write(case, case.path / "matrix.mtx", text, not hits_table)
    types, table = feature_types(case, counts.shape[1]) if case.chance(0.7) else [], None
    if types:
        text = "".join(f"ENSG{at}\tname\t{kind}\n" for at, kind in enumerate(types))
        table = _write(case, case.path / "features.tsv", text, hits_table)

    def read():
        rows = [line.split("\t") for line in reference.lines_of(table)] if table and case.key != "all" else []
        listed = [" ".join(cells[2].split()) for cells in rows if len(cells) > 2]
        return reference.features_of(reference.matrix_market(matrix).T, listed, case.key)

    case.original, case.reference = reference.features_of(from_dense(counts), types, case.key), read
