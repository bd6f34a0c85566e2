"""`save`, whose files `load` and SciPy open."""

import ml_dtypes
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from support import EXACT, FLOATING, assert_holds, assert_same, host, precise, random_sparse

import sparsegpu as sg
from sparsegpu.files import matrix_market

NAMES = ["a.npz", "a.mtx", "A.MTX.GZ"]


def hard_values(dtype):
    """The ends of its range, and random bits, among which are NaNs of every kind."""
    if dtype.kind == "b":
        return np.resize([True, False], 400)
    random = np.frombuffer(np.random.default_rng(0).bytes(400 * dtype.itemsize), dtype).copy()
    if dtype.kind in "iu":
        random[:3] = np.iinfo(dtype).min, np.iinfo(dtype).max, 0
        return random
    limits = ml_dtypes.finfo(dtype)
    reals = random.view(limits.dtype)
    reals[:9] = np.inf, -np.inf, np.inf, np.nan, -np.nan, -0.0, 0, limits.smallest_subnormal, limits.max
    reals.view(f"u{reals.itemsize}")[:2] += np.array([1, 5], "u1")
    return random


def by_scipy(path):
    return scipy.sparse.load_npz(path) if path.suffix == ".npz" else scipy.io.mmread(path, spmatrix=False).tocsr()


@pytest.mark.parametrize("name", ["a.npz", "a.mtx", "a.mtx.gz"])
@pytest.mark.parametrize("dtype", FLOATING + EXACT, ids=str)
def test_every_bit_comes_back_and_scipy_finds_the_same_numbers(device, tmp_path, monkeypatch, name, dtype):
    monkeypatch.setattr(matrix_market, "_WRITTEN_AT_ONCE", 150)
    values, indices, indptr = hard_values(dtype), np.arange(400) % 100, [0, 100, 100, 200, 300, 400, 400]
    sg.save(tmp_path / name, sg.CSRArray((values, indices, indptr), (6, 101), device=device))
    loaded, theirs = sg.load(tmp_path / name, device=device), by_scipy(tmp_path / name)
    assert (loaded.shape, loaded.dtype, host(loaded.data).tobytes()) == ((6, 101), dtype, values.tobytes())
    for matrix in loaded, theirs:
        assert (host(matrix.indices).tolist(), host(matrix.indptr).tolist()) == (indices.tolist(), indptr)
    with np.errstate(invalid="ignore"):
        assert_same(
            theirs.data, precise(values).astype(theirs.dtype) if dtype in FLOATING else values.astype(theirs.dtype)
        )


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dense", [np.ones((3, 3)), np.zeros((0, 2), "int8"), np.zeros((2, 0)), np.zeros((2, 3), "c8")])
def test_symmetric_and_empty_matrices(tmp_path, name, dense):
    sg.save(tmp_path / name, sg.CSRArray(dense, device="cpu"))
    assert_holds(sg.load(tmp_path / name, device="cpu"), dense)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_view_a_tuned_matrix_and_scipys_are_saved_as_what_they_stand_for(device, tmp_path):
    dense = random_sparse(5, 7)
    matrix = sg.CSRArray(dense.T, device=device)
    for source in matrix.T, matrix.tuned().T, scipy.sparse.coo_matrix(dense):
        sg.save(tmp_path / "a.npz", source)
        assert_holds(sg.load(tmp_path / "a.npz", device=device), dense)


@pytest.mark.parametrize(("dtype", "word", "value"), [("float32", "0.1", 0.1), ("int8", "300", 300)])
def test_a_value_that_was_edited_in_is_not_rounded_to_the_saved_type(tmp_path, dtype, word, value):
    sg.save(path := tmp_path / "a.mtx", sg.CSRArray([[7]], dtype=dtype, device="cpu"))
    path.write_text(path.read_text().replace("7", word))
    assert sg.load(path, device="cpu").data.tolist() == [value]


@pytest.mark.parametrize(
    ("name", "source", "error", "words"),
    [
        ("a.h5ad", scipy.sparse.eye_array(2), ValueError, "a.h5ad: .*must end in .npz, .mtx or .mtx.gz"),
        ("none/a.npz", scipy.sparse.eye_array(2), ValueError, "a.npz: No such file"),
        ("a.npz", np.eye(2), TypeError, "A must be a CSRArray, or a sparse matrix .*not ndarray"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(tmp_path, name, source, error, words):
    with pytest.raises(error, match=words):
        sg.save(tmp_path / name, source)
    assert not list(tmp_path.iterdir())


def test_arguments_in_the_wrong_order_are_named():
    with pytest.raises(TypeError, match="path must be a string or a path, not CSRArray"):
        sg.save(sg.CSRArray(np.eye(2), device="cpu"), "a.npz")


@pytest.mark.parametrize("name", NAMES)
def test_a_write_that_is_cut_short_keeps_the_earlier_file(tmp_path, name):
    resource, matrix = pytest.importorskip("resource"), sg.CSRArray(random_sparse(50, 50), device="cpu")
    (tmp_path / name).write_text("earlier")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(ValueError, match=f"can't write .*{name}: File too large"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1024, limits[1]))
            sg.save(tmp_path / name, matrix)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "earlier"}
