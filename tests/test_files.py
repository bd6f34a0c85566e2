"""`load`, and the command that is built on it."""

import bz2
import gzip
import pickle

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from support import assert_product, assert_same, random_dense, random_sparse, run_python

import sparsegpu as sg
from sparsegpu.cli import main

DENSE = random_sparse(6, 8, "float64")
HEADER = "%%MatrixMarket matrix coordinate real general\n"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scipy.io.mmwrite("a.mtx", scipy.sparse.coo_array(DENSE), precision=17)
    scipy.io.mmwrite("full.mtx", DENSE, precision=17)
    scipy.sparse.save_npz("a.npz", scipy.sparse.csc_array(DENSE))
    for suffix, module in {"gz": gzip, "bz2": bz2}.items():
        (tmp_path / f"a.mtx.{suffix}").write_bytes(module.compress((tmp_path / "a.mtx").read_bytes()))
    np.save("b.npy", random_dense((8, 3), order="F"))
    np.save("x.npy", random_dense((3, 6)))
    return tmp_path


@pytest.mark.parametrize("name", ["a.mtx", "a.mtx.gz", "a.mtx.bz2", "a.npz", "full.mtx"])
def test_each_format_loads(device, folder, name):
    matrix = sg.load(folder / name, dtype="float32", device=device)
    assert matrix.device.startswith(device)
    assert_same(matrix.toarray(), DENSE.astype("float32"))


@pytest.mark.parametrize("end", ["", " ", "\r", "\n\n"])
def test_the_last_line_may_end_in_any_way(folder, end):
    (folder / "end.mtx").write_text(HEADER + "% 1,5\n1 2 2\n1 1 inf\n1 2 1.5e1" + end)
    assert_same(sg.load("end.mtx", device="cpu").toarray(), [[np.inf, 15]])


@pytest.mark.parametrize(
    ("field", "line", "value"),
    [
        ("real", "\t1  1\t-.5E+1 % a note", -5),
        ("real", "1 1 5.", 5),
        ("real", "    1    1-0.15E+01", -1.5),
        ("real", "1 1 -Infinity", -np.inf),
        ("integer", "1 1 -70.00", -70),
        ("complex", "1 1 1 -2e0", 1 - 2j),
        ("pattern", "1 1 0.25", 1),
    ],
)
def test_numbers_as_other_programs_write_them(folder, field, line, value):
    (folder / "one.mtx").write_text(HEADER.replace("real", field) + f"\n1 1 1\n{line}\n")
    assert sg.load("one.mtx", device="cpu").data.tolist() == [value]


@pytest.mark.parametrize("sign", [1, -1])
def test_a_symmetric_array_needs_its_whole_triangle(folder, sign):
    scipy.io.mmwrite("s.mtx", square := DENSE[:, :6] + sign * DENSE[:, :6].T, precision=17)
    whole = (folder / "s.mtx").read_bytes()
    assert b"symmetric" in whole
    assert_same(sg.load("s.mtx", device="cpu").toarray(), square)
    (folder / "s.mtx").write_bytes(whole[: whole.rindex(b"\n", 0, -1)])
    with pytest.raises(ValueError, match="can't read s.mtx: it has .. values, but a .*symmetric array of 6 x 6 has"):
        sg.load("s.mtx", device="cpu")


def test_a_dense_file_with_no_rows(folder):
    (folder / "none.mtx").write_text(HEADER.replace("coordinate", "array") + "0 2\n")
    assert sg.load("none.mtx", device="cpu").shape == (0, 2)


def test_a_symmetric_pattern_with_windows_line_ends(device, folder):
    (folder / "s.mtx").write_bytes(b"%%MatrixMarket matrix coordinate pattern symmetric\r\n% note\r\n2 2 1\r\n2 1\r\n")
    assert_same(sg.load("s.mtx", device=device).toarray(), [[0.0, 1], [1, 0]])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("missing.mtx", None, "No such file"),
        ("empty.mtx", "", "Matrix Market"),
        ("short.mtx", HEADER + "2 2 2\n1 1 1\n", "Truncated"),
        ("range.mtx", HEADER + "2 2 1\n3 1 1\n", "out of bounds"),
        ("comma.mtx", HEADER + "2 2 1\n1 1 1,5\n", "Line 3: not a valid real entry"),
        ("fortran.mtx", HEADER + "% D\n2 2 1\n1 1 1.5D+02\n", "Line 4: not a valid real entry"),
        ("cut.mtx", HEADER + "2 2 1\n1 1 1.5e-", "Line 3: not a valid real entry"),
        ("zeros.mtx", HEADER + "2 2 1\n1 1 1 \0\0\0", "Line 3"),
        ("fraction.mtx", HEADER.replace("real", "integer") + "2 2 1\n1 1 1.9\n", "not a valid integer entry"),
        ("exponent.mtx", HEADER + "2 2 1\n1 1 1.5-100\n", "Line 3: not a valid real entry: '1 1 1.5-100'"),
        ("dots.mtx", HEADER + "2 2 2\n1 1 1\n\n1 2 1.234.567\n", "Line 5"),
        ("column.mtx", HEADER + "2 2 1\n1 2.0e+00 7\n", "Line 3"),
        ("complex.mtx", HEADER + "2 2 1\n1 1 1.0 2.0\n", "Line 3"),
        ("oblong.mtx", "%%MatrixMarket matrix array real symmetric\n1 2\n1\n", "must be square, not 1 x 2"),
        ("vector.mtx", HEADER.replace(" matrix", " vector") + "2 1\n1 1\n", "a vector, not a matrix"),
        ("entries.mtx", HEADER + f"2 2 {10**13}\n1 1 1\n", "claims the shape .* with 10000000000000 entries"),
        ("rows.mtx", HEADER + f"{10**12} 2 1\n1 1 1\n", "needs 24000 GB"),
        ("area.mtx", HEADER.replace("coordinate", "array") + f"{1 << 24} {1 << 40}\n1\n", "claims the shape"),
        ("plain.mtx.gz", HEADER, "gzip"),
        ("text.npz", "not an archive", ""),
    ],
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(folder, name, content, cause):
    if content is not None:
        (folder / name).write_text(content)
    with pytest.raises(ValueError, match=f"can't read {name}: .*{cause}"):
        sg.load(name, device="cpu")


@pytest.mark.parametrize("name", ["a.mtx", "a.mtx.gz", "a.mtx.bz2", "a.npz", "full.mtx"])
def test_a_file_that_is_cut_anywhere_is_refused(folder, name):
    whole = (folder / name).read_bytes()
    # Plain text that is cut inside its last number is still a valid file.
    for size in range(whole.rindex(b"\n", 0, -1) if name.endswith("mtx") else len(whole)):
        (folder / name).write_bytes(whole[:size])
        with pytest.raises(ValueError, match=f"can't read {name}: ."):
            sg.load(name, device="cpu")


@pytest.mark.parametrize("form", [scipy.sparse.coo_array, scipy.sparse.csc_array])
def test_an_archive_that_claims_more_rows_than_memory_holds_is_refused(folder, form):
    scipy.sparse.save_npz("tall.npz", form(([1.0], ([0], [0])), (10**12, 2)))
    with pytest.raises(ValueError, match="can't read tall.npz: it claims the shape"):
        sg.load("tall.npz", device="cpu")


class Marker:
    def __reduce__(self):
        return open, ("unpickled", "w")


@pytest.mark.parametrize("form", ["archive", "pickle"])
def test_nothing_is_unpickled(folder, form):
    np.savez("objects.npz", format="csr", shape=(1, 1), data=np.array([Marker()]), indices=[0], indptr=[0, 1])
    if form == "pickle":
        (folder / "objects.npz").write_bytes(pickle.dumps(Marker()))
    with pytest.raises(ValueError, match="can't read objects.npz: .*pickle"):
        sg.load("objects.npz", device="cpu")
    assert not (folder / "unpickled").exists()


def test_an_archive_with_a_bad_structure_is_refused(folder):
    np.savez("bad.npz", format="csr", shape=(1, 2), data=[1.0], indices=[2], indptr=[0, 1])
    with pytest.raises(ValueError, match="can't read bad.npz: indices holds 2"):
        sg.load("bad.npz", device="cpu")


def test_the_command_multiplies_in_either_order(device, folder, monkeypatch):
    monkeypatch.setenv("SPARSEGPU_DEVICE", device)
    done = run_python("-m", "sparsegpu", "multiply", "a.mtx.gz", "b.npy", "-o", "c.npy", cwd=folder)
    assert (done.returncode, done.stderr) == (0, "") and f"computed on {device}" in done.stdout
    assert_product(np.load("c.npy"), DENSE, np.load("b.npy"))
    assert main(["multiply", "x.npy", "a.npz", "-o", "c.npy"]) == 0
    assert_product(np.load("c.npy"), np.load("x.npy"), DENSE)


@pytest.mark.parametrize(
    ("left", "right", "output", "message"),
    [
        ("a.mtx", "x.npy", "c.npy", "x.npy has 3 rows, but a.mtx has 8 columns"),
        ("a.mtx", "a.npz", "c.npy", "exactly one of"),
        ("a.mtx", "none.npy", "c.npy", "can't read none.npy: No such file"),
        ("a.mtx", "objects.npy", "c.npy", "can't read objects.npy: Object arrays"),
        ("a.mtx", "cut.npy", "c.npy", "can't read cut.npy"),
        ("a.mtx", "b.npy", "nowhere/c.npy", "can't write nowhere/c.npy: No such file"),
        ("a.mtx", "b.npy", ".", "not a regular file"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_the_output_alone(folder, capsys, left, right, output, message):
    np.save("objects.npy", np.array([{}]))
    (folder / "cut.npy").write_bytes((folder / "b.npy").read_bytes()[:-4])
    (folder / "c.npy").write_text("earlier")
    before = sorted(folder.iterdir())
    assert main(["multiply", left, right, "-o", output]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert (folder / "c.npy").read_text() == "earlier" and sorted(folder.iterdir()) == before


def test_a_full_disk_leaves_nothing_half_written(folder, monkeypatch, capsys):
    def fail(file, array):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np, "save", fail)
    before = sorted(folder.iterdir())
    assert main(["multiply", "a.mtx", "b.npy", "-o", "c.npy"]) == 1
    assert "No space left" in capsys.readouterr().err and sorted(folder.iterdir()) == before


def test_info_names_the_device(device, monkeypatch, capsys):
    monkeypatch.setenv("SPARSEGPU_DEVICE", device)
    assert main(["info"]) == 0
    assert f"default device: {device}" in capsys.readouterr().out
