"""A matrix that is streamed from an AnnData file."""

import gc
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from files.layouts import import_anndata, untidy, write_h5ad
from streaming.checks import assert_all_products, assert_statistics
from support import assert_holds, assert_product, assert_svds, host, random_sparse

import sparsegpu as sg
from sparsegpu.files import backed

h5py = pytest.importorskip("h5py")
DENSE = random_sparse(13, 9)
FORMS = ["csr", "csc", "dense"]


@pytest.mark.parametrize("form", FORMS)
def test_every_product_and_statistic_of_a_path(device, tmp_path, form):
    path = write_h5ad(
        tmp_path / "a.h5ad", DENSE.astype(">f4"), form, "layers/counts", index="int64", compression="gzip"
    )
    matrix = sg.StreamedCSR(path, 900, device=device, key="layers/counts")
    assert (matrix.shape, matrix.dtype, matrix.T.nnz) == (DENSE.shape, "float32", np.count_nonzero(DENSE))
    assert_all_products(matrix, DENSE)
    assert_statistics(matrix, DENSE, device)


@pytest.mark.parametrize(("form", "chunks"), [("csr", (7,)), ("dense", (2, 4)), ("dense", (13, 1))])
def test_chunks_larger_than_a_piece(device, tmp_path, monkeypatch, form, chunks):
    monkeypatch.setattr(backed, "PIECE", 8)
    matrix = sg.StreamedCSR(write_h5ad(tmp_path / "a.h5ad", DENSE, form, chunks=chunks), 700, device=device)
    assert_all_products(matrix, DENSE, device)


def test_unsorted_rows_and_duplicates_in_a_file(device, tmp_path):
    matrix = sg.StreamedCSR(write_h5ad(tmp_path / "a.h5ad", untidy(6)), 1500, device=device)
    np.testing.assert_allclose(host(matrix.var(0)), untidy(6).toarray().var(0), 1e-6)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (3, 2)])
def test_a_file_with_no_entries(device, tmp_path, form, shape):
    matrix = sg.StreamedCSR(write_h5ad(tmp_path / "a.h5ad", zeros := np.zeros(shape, "float32"), form), device=device)
    assert_all_products(matrix, zeros)
    assert matrix.nnz == 0 == matrix.sum()


@pytest.mark.parametrize("form", FORMS)
def test_the_backed_matrices_of_anndata(device, tmp_path, form):
    anndata, zarr = import_anndata(), pytest.importorskip("zarr")
    with anndata.settings.override(allow_write_nullable_strings=True):
        cells = anndata.AnnData(DENSE if form == "dense" else scipy.sparse.coo_matrix(DENSE).asformat(form))
        cells.write_h5ad(tmp_path / "a.h5ad")
        cells.write_zarr(tmp_path / "a.zarr")
    node = zarr.open_group(tmp_path / "a.zarr", mode="r")["X"]
    sources = [anndata.read_h5ad(tmp_path / "a.h5ad", backed="r").X, tmp_path / "a.zarr"]
    for source in *sources, node if form == "dense" else anndata.io.sparse_dataset(node):
        matrix = sg.StreamedCSR(source, 900, device=device)
        gc.collect()
        assert_all_products(matrix, DENSE)


@pytest.fixture
def reads(monkeypatch):
    """The count of numbers in each read of a matrix's values."""
    counts, read = [], h5py.Dataset.__getitem__

    def counted(dataset, key):
        found = read(dataset, key)
        counts.extend([found.size] * (not dataset.name.endswith("indptr")))
        return found

    monkeypatch.setattr(h5py.Dataset, "__getitem__", counted)
    return counts


@pytest.mark.parametrize("form", ["csr", "dense"])
def test_opening_reads_no_entry_and_each_statistic_reads_them_once(device, tmp_path, reads, form):
    matrix = sg.StreamedCSR(write_h5ad(tmp_path / "a.h5ad", DENSE, form), 900, device=device)
    assert repr(matrix).startswith("<StreamedCSR 13 x 9") and not reads
    for call in matrix.sum, matrix.mean, matrix.var, matrix.getnnz, matrix.gram, matrix._moments:
        call()
        assert sum(reads) == (DENSE.size if form == "dense" else 2 * np.count_nonzero(DENSE)) and len(reads) > 2
        reads.clear()


@pytest.mark.parametrize("form", FORMS)
def test_components_of_a_file(device, tmp_path, form):
    matrix = sg.StreamedCSR(write_h5ad(tmp_path / "a.h5ad", DENSE, form), 1500, device=device)
    assert_svds(DENSE, 2, device, True, matrix)


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
def test_a_file_goes_to_the_gpu_in_small_reads(tmp_path, monkeypatch, reads, form):
    monkeypatch.setattr(backed, "BAND_BYTES", 4000)
    path = write_h5ad(tmp_path / "a.h5ad", dense := random_sparse(100, 60, "float64", 0.9), form)
    for matrix in sg.StreamedCSR(path, 16_000, device="cuda"), sg.load(path, device="cuda"):
        np.testing.assert_allclose(matrix.sum(0).get(), dense.sum(0), 1e-9)
    assert max(reads) <= 1000


@pytest.mark.parametrize("form", FORMS)
def test_the_host_holds_only_a_few_blocks(tmp_path, form):
    dense, block_bytes = random_sparse(3000, 400, "float64", 0.9), 1 << 18
    path, b, g = write_h5ad(tmp_path / "a.h5ad", dense, form), np.ones(400), np.ones(3000)
    sg.StreamedCSR(DENSE, device="cpu").var()  # imports what it needs
    tracemalloc.start()
    try:
        matrix = sg.StreamedCSR(path, block_bytes, device="cpu")
        results = matrix @ b, matrix.T @ g, matrix.var(0), matrix.var(1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 6 * block_bytes < path.stat().st_size / 5
    for result, expected in zip(results, (dense @ b, g @ dense, dense.var(0), dense.var(1)), strict=True):
        np.testing.assert_allclose(result, expected, 1e-9)


def test_a_bad_index_is_found_by_the_first_pass_and_names_the_file(device, tmp_path):
    with h5py.File(write_h5ad(tmp_path / "a.h5ad", DENSE), "r+") as file:
        file["X/indices"][-1] = 9
        matrix = sg.StreamedCSR(file["X"], 900, device=device)
        for call in matrix.sum, lambda: matrix @ np.ones(9):
            with pytest.raises(ValueError, match="can't read .*a.h5ad: indices holds 9"):
                call()
        file["X/indices"][-1] = DENSE[-1].nonzero()[0][-1]
        assert_product(matrix @ np.ones(9), DENSE, np.ones(9))
        group = file["X"]
    for call in matrix.sum, lambda: sg.StreamedCSR(group, device=device):
        with pytest.raises(ValueError, match="the file of the backed matrix has been closed"):
            call()


def test_the_file_is_closed_with_the_matrix(device, tmp_path):
    for dense in DENSE, 2 * DENSE:
        assert_product(
            sg.StreamedCSR(write_h5ad(tmp_path / "a.h5ad", dense), device=device) @ np.ones(9), dense, np.ones(9)
        )


def test_bad_arguments_are_named(tmp_path):
    path = write_h5ad(tmp_path / "a.h5ad", DENSE, "csc")
    for source, options, words in [
        (path, {"key": "raw/X"}, "a.h5ad: it has no matrix with the key 'raw/X'; its keys are 'X'"),
        (path, {"shape": (9, 13)}, r"shape is \(9, 13\), but source has the shape \(13, 9\)"),
        (tmp_path / "none.h5ad", {}, "can't read .*none.h5ad: No such file"),
        (DENSE, {"key": "X"}, "key is 'X', but is only for the path of an .h5ad or .zarr"),
    ]:
        with pytest.raises(ValueError, match=words):
            sg.StreamedCSR(source, device="cpu", **options)


@pytest.mark.parametrize("form", ["csr", "csc", "dense", "in memory"])
def test_counts_that_would_wrap_can_be_read_as_floats(device, form, tmp_path):
    counts = random_sparse(300, 7, "uint16")
    source = counts if form == "in memory" else write_h5ad(tmp_path / "a.h5ad", counts, form)
    matrix = sg.StreamedCSR(source, 20_000, device=device, dtype="float64")
    assert matrix.dtype == "float64"
    assert_all_products(matrix, counts.astype(float), device)
    assert_statistics(matrix, counts.astype(float), device)
    with pytest.raises(TypeError, match="dtype is uint8, which can't hold the source's uint16"):
        sg.StreamedCSR(source, device=device, dtype="uint8")


def test_what_only_a_matrix_in_memory_has_is_refused_with_advice():
    matrix = sg.StreamedCSR(np.eye(3), device="cpu")
    with pytest.raises(AttributeError, match="'log1p'; only a CSRArray has it"):
        matrix.log1p()
    with pytest.raises(TypeError, match="a streamed or distributed matrix takes @"):
        sg.matmul(np.eye(3), matrix)


@pytest.mark.parametrize("form", ["csr", "csc", "dense", "in memory"])
def test_a_band_of_rows_is_a_matrix_of_its_own(device, form, tmp_path):
    dense = random_sparse(60, 37)
    source = scipy.sparse.csr_array(dense) if form == "in memory" else write_h5ad(tmp_path / "a.h5ad", dense, form)
    matrix = sg.StreamedCSR(source, 20_000, device=device)
    for rows in slice(3, 20), slice(-7, 999), slice(9, 2), slice(None):
        for own, expected in (matrix, dense), (matrix.T, dense.T):
            assert_holds(band := own[rows], expected[rows])
            assert band.device == matrix.device
            band.data[...] = 0
    for key in 0, slice(None, None, 2), [1, 2]:
        with pytest.raises(TypeError, match="only a band of rows"):
            matrix[key]
