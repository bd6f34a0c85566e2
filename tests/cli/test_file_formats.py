"""The commands take every format that `load` reads, and write those of `save`."""

import sys

import numpy as np
import pytest
import scipy.sparse
from files.layouts import put_matrix, write_folder
from support import assert_holds, assert_product, random_dense, random_sparse

import sparsegpu as sg
from sparsegpu.cli import main

DENSE, GRAPH = random_sparse(6, 8), random_sparse(6, 6)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, _no_device_setting):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SPARSEGPU_DEVICE", "cpu")
    with pytest.importorskip("h5py").File("a.h5ad", "w") as file:
        for key, dense in {"X": DENSE, "layers/twice": 2 * DENSE, "obsp/graph": GRAPH}.items():
            put_matrix(file, key, dense)
    write_folder(tmp_path / "counts", DENSE)
    np.save("b.npy", random_dense((8, 3)))
    return tmp_path


def test_a_product_with_a_dense_file(dense_device):
    assert main(["multiply", "a.h5ad", "b.npy", "--key", "layers/twice", "-o", "c.npy"]) == 0
    assert_product(np.load("c.npy"), 2 * DENSE, np.load("b.npy"))


def test_a_product_of_two_sparse_files_is_sparse(dense_device):
    assert main(["multiply", "a.h5ad", "a.h5ad", "--key", "obsp/graph", "--key", "layers/twice", "-o", "c.npz"]) == 0
    assert_product(scipy.sparse.load_npz("c.npz").toarray(), GRAPH, 2 * DENSE)


def test_a_dense_product_stays_a_npy_file_under_any_name(capsys):
    assert main(["multiply", "a.h5ad", "b.npy", "-o", "c.npz"]) == 0
    assert "c.npz is a .npy file despite its name" in capsys.readouterr().err
    assert_product(np.load("c.npz"), DENSE, np.load("b.npy"))


def test_converting(capsys):
    assert main(["convert", "a.h5ad", "--key", "obsp/graph", "--dtype", "float64", "-o", "graph.mtx.gz"]) == 0
    assert_holds(sg.load("graph.mtx.gz"), GRAPH.astype("float64"))
    assert main(["convert", "counts/", "--dtype", "float32", "-o", "counts.npz"]) == 0
    assert_holds(sg.load("counts.npz"), DENSE)
    assert "counts.npz: shape (6, 8)" in capsys.readouterr().out


@pytest.mark.gpu
def test_warming_takes_a_key(capsys, monkeypatch):
    monkeypatch.delenv("SPARSEGPU_DEVICE")
    assert main(["warm", "a.h5ad", "--key", "none"]) == 1 and "'layers/twice'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bench a.h5ad --key twice", "its keys are 'X', 'layers/twice', 'obsp/graph'"),
        ("warm --key X", "--key needs a MATRIX"),
        ("convert counts/matrix.mtx.gz --key X -o c.npz", "it holds one matrix, so key must be left out"),
        ("convert a.h5ad -o c.csv", "must end in .npz, .mtx or .mtx.gz"),
        ("convert a.h5ad --dtype text -o c.npz", "--dtype has the type"),
        ("convert a.h5ad --dtype int8 -o c.npz", "--dtype is int8, which can't hold every value of a.h5ad"),
        ("convert counts -o counts/matrix.mtx.gz", "it is in the input counts"),
        ("multiply a.h5ad b.npy --key X --key X -o c.npy", "--key is given 2 times"),
        ("multiply a.h5ad counts -o c.npz", "counts has 6 rows, but a.h5ad has 8 columns"),
    ],
)
def test_bad_input_gets_one_line(capsys, line, message):
    assert main(line.split()) == 1
    (said,) = capsys.readouterr().err.splitlines()
    assert message in said


def test_a_missing_reader_gets_one_line(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    assert main(["convert", "a.h5ad", "-o", "c.npz"]) == 1 and "install sparsegpu[io]" in capsys.readouterr().err
