"""AnnData's files: those that anndata writes, and the same layouts from other programs."""

import shutil
import sys

import numpy as np
import pytest
import scipy.sparse
from files.layouts import import_anndata, put_matrix, untidy, write_h5ad
from support import assert_holds, assert_same, random_sparse, run_python

import sparsegpu as sg
from sparsegpu.files import backed

h5py = pytest.importorskip("h5py")
pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")
DENSE = random_sparse(23, 9)
FORMS = {"csr": scipy.sparse.csr_matrix, "csc": scipy.sparse.csc_array, "dense": np.array}


@pytest.fixture(params=["h5ad", "zarr 2", "zarr 3"])
def write(request, tmp_path):
    """Has anndata write an object of these members, and gives its path."""
    anndata = import_anndata()
    suffix, _, version = request.param.partition(" ")

    def write(**members):
        path = tmp_path / f"cells.{suffix}"
        with anndata.settings.override(zarr_write_format=int(version or 2), allow_write_nullable_strings=True):
            getattr(anndata.AnnData(**members), f"write_{suffix}")(path)
        return path

    return write


@pytest.fixture
def small_bands(monkeypatch):
    monkeypatch.setattr(backed, "BAND_BYTES", 80)


@pytest.mark.parametrize("form", FORMS)
def test_each_key_of_a_file_that_anndata_wrote(device, write, form):
    make, square, raw = FORMS[form], random_sparse(23, 23, "float64"), random_sparse(23, 12, "int64")
    members = {"layers": {"counts": make(DENSE > 0)}, "obsp": {"connectivities": make(square)}}
    path = write(X=make(DENSE), raw={"X": make(raw)}, obsm={"X_pca": DENSE[:, :2]}, **members)
    expected = {None: DENSE, "layers/counts": DENSE > 0, "raw/X": raw, "/obsp/connectivities": square}
    for key, dense in expected.items():
        assert_holds(sg.load(path, device=device, key=key), dense)
    keys = "'X', 'layers/counts', 'obsm/X_pca', 'obsp/connectivities', 'raw/X'"
    for key in "counts", "layers", "obs", "X/data", "obs/_index", "":
        with pytest.raises(ValueError, match=f"can't read .*cells.*no matrix with the key '{key}'.* are {keys}$"):
            sg.load(path, device=device, key=key)


def test_a_file_with_no_x_lists_its_layers(write):
    path = write(shape=DENSE.shape, layers={"spliced": scipy.sparse.csr_matrix(DENSE)})
    with pytest.raises(ValueError, match="no matrix with the key 'X'; its keys are 'layers/spliced'"):
        sg.load(path, device="cpu")


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", [(0, 4), (4, 0), (4, 3)])
def test_a_matrix_with_no_entries(device, write, form, shape):
    assert_holds(sg.load(write(X=FORMS[form](zeros := np.zeros(shape, "float32"))), device=device), zeros)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("dtype", "index", "options"),
    [
        ("float32", "int32", {}),
        (">f8", ">i8", {"compression": "gzip", "shuffle": True}),
        ("float16", "uint16", {"compression": "lzf"}),
        ("bool", "uint64", {"fletcher32": True}),
        ("complex64", "float64", {}),
    ],
)
def test_any_type_and_compression_is_read_in_bands(device, tmp_path, small_bands, form, dtype, index, options):
    dense = random_sparse(23, 9, dtype)
    path = write_h5ad(tmp_path / "a.h5ad", dense, form, index=index, **options)
    assert_holds(sg.load(path, device=device), dense.astype(dense.dtype.name))


@pytest.mark.parametrize(("form", "chunks"), [("csr", (7,)), ("dense", (5, 2)), ("dense", (23, 1))])
def test_chunks_larger_than_a_piece_are_read_whole(device, tmp_path, small_bands, monkeypatch, form, chunks):
    monkeypatch.setattr(backed, "PIECE", 8)
    assert_holds(sg.load(write_h5ad(tmp_path / "a.h5ad", DENSE, form, chunks=chunks), device=device), DENSE)


@pytest.mark.parametrize("form", ["csr", "csc"])
def test_unsorted_rows_and_duplicates_become_canonical(device, tmp_path, form):
    source = untidy() if form == "csr" else untidy().T
    matrix = sg.load(write_h5ad(tmp_path / "a.h5ad", source, form), dtype="float64", device=device)
    assert_holds(matrix, source.toarray().astype("float64"))


@pytest.mark.parametrize("name", ["a.h5ad", "a.npz"])
def test_a_loaded_matrix_owns_its_arrays(device, tmp_path, name):
    """Or it would keep no transposed values, and copy its pattern for every result."""
    write_h5ad(tmp_path / "a.h5ad", DENSE)
    scipy.sparse.save_npz(tmp_path / "a.npz", scipy.sparse.csr_array(DENSE))
    storage = sg.load(tmp_path / name, device=device)._storage
    assert not (storage.writers or storage.values.borrowed or storage.pattern.is_shared)


def test_the_layout_before_anndata_0_7(tmp_path):
    with h5py.File(tmp_path / "old.h5ad", "w") as file:
        for key, form in ("X", "csr"), ("raw.X", "csc"):
            (attributes := put_matrix(file, key, DENSE, form).attrs).clear()
            attributes.update(h5sparse_format=np.bytes_(form), h5sparse_shape=DENSE.shape)
    for key in None, "raw/X", "raw.X":
        assert_holds(sg.load(tmp_path / "old.h5ad", device="cpu", key=key), DENSE)


def test_attributes_as_r_writes_them(tmp_path):
    with h5py.File(tmp_path / "r.h5ad", "w") as file:
        put_matrix(file, "X", DENSE).attrs.update({"encoding-type": ["csr_matrix"], "shape": [23.0, 9.0]})
    assert_holds(sg.load(tmp_path / "r.h5ad", device="cpu"), DENSE)


@pytest.mark.parametrize("name", ["CELLS.H5AD", "cells.h5", "Größe 1.h5ad"])
def test_any_name_and_the_file_is_closed_afterwards(tmp_path, name):
    assert_holds(sg.load(write_h5ad(tmp_path / name, DENSE), device="cpu"), DENSE)
    assert_holds(sg.load(write_h5ad(tmp_path / name, 2 * DENSE), device="cpu"), 2 * DENSE)


@pytest.mark.parametrize(
    ("member", "value", "cause"),
    [
        ("indices", [0, 3], "indices holds 3"),
        ("indices", [0, 1 << 32], "indices holds (4294967296|2147483647)"),
        ("indices", [0, 0.5], "indices must hold integers"),
        ("indices", [0], "data has 2 elements, but indices has 1"),
        ("indices", None, "/X lacks the vector indices"),
        ("indptr", [0, 2], r"indptr has 2 elements, but the shape \(2, 3\) needs 3"),
        ("indptr", [0, 1, 1], "indptr ends at 1"),
        ("data", np.array([b"a", b"b"]), "/X/data has the type"),
    ],
)
def test_a_bad_structure_is_refused(device, tmp_path, member, value, cause):
    with h5py.File(write_h5ad(tmp_path / "bad.h5ad", np.eye(2, 3)), "r+") as file:
        del file["X"][member]
        if value is not None:
            file["X"][member] = value
    with pytest.raises(ValueError, match=f"^can't read [^:]*bad.h5ad: {cause}"):
        sg.load(tmp_path / "bad.h5ad", device=device)


def test_a_cut_foreign_or_absent_file_is_named(tmp_path):
    whole = write_h5ad(path := tmp_path / "a.h5ad", DENSE).read_bytes()
    for content in *(whole[:size] for size in range(0, len(whole), 499)), whole[:-1], b"<html>Not found</html>":
        path.write_bytes(content)
        with pytest.raises(ValueError, match="can't read .*a.h5ad: .*(truncated|signature|bad)"):
            sg.load(path, device="cpu")
    (tmp_path / "a.h5ad.gz").touch()
    for name, cause in ("none.h5ad", "No such file"), ("none.zarr", "No such file"), ("a.h5ad.gz", ".*unpack it"):
        with pytest.raises(ValueError, match=f"can't read .*{name}: {cause}"):
            sg.load(tmp_path / name, device="cpu")


def test_a_damaged_chunk_is_named(device, tmp_path):
    with h5py.File(write_h5ad(tmp_path / "a.h5ad", DENSE, compression="gzip"), "r+") as file:
        file["X/data"].id.write_direct_chunk((0,), b"not gzip")
    with pytest.raises(ValueError, match="^can't read [^:]*a.h5ad: [^/]*$"):
        sg.load(tmp_path / "a.h5ad", device=device)


def test_a_compression_that_is_a_plugin_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "hdf5plugin", None)
    with h5py.File(tmp_path / "a.h5ad", "w") as file:
        file.create_dataset("X", (2, 3), "f4", compression=32999, allow_unknown_filter=True)
    with pytest.raises(ImportError, match="install hdf5plugin"):
        sg.load(tmp_path / "a.h5ad", device="cpu")


def write_zarr(path, matrix, version=3, **options):
    group = pytest.importorskip("zarr").open_group(path, mode="w", zarr_format=version).create_group("X")
    group.attrs.update({"encoding-type": "csr_matrix", "shape": matrix.shape})
    for name in "data", "indices", "indptr":
        group.create_array(name, data=getattr(matrix, name), **options)
    return path


@pytest.mark.parametrize("name", ["a.zarr/", "A.ZARR", "store"])
def test_a_store_with_shards_and_any_name(device, tmp_path, name):
    write_zarr(tmp_path / name, scipy.sparse.csr_array(DENSE), chunks=(4,), shards=(16,))
    assert_holds(sg.load(f"{tmp_path}/{name}", device=device), DENSE)


@pytest.mark.parametrize(("version", "chunk"), [(2, "1"), (3, "c/1")])
def test_a_store_that_was_copied_in_part_is_not_misread(tmp_path, version, chunk):
    path = write_zarr(tmp_path / "a.zarr", scipy.sparse.csr_array(DENSE), version, chunks=(16,))
    (path / "X/data" / chunk).write_bytes((path / "X/data" / chunk).read_bytes()[:-9])
    with pytest.raises(ValueError, match="can't read .*a.zarr: ."):
        sg.load(path, device="cpu")
    (path / "X/data" / chunk).unlink()
    with pytest.warns(UserWarning, match=f"a.zarr has no chunk X/data/{chunk}, so 16 stored values are read as zeros"):
        sg.load(path, device="cpu")
    (path / "X/indices" / chunk).unlink()
    with pytest.raises(ValueError, match=f"a.zarr: its chunk X/indices/{chunk} is missing"):
        sg.load(path, device="cpu")
    shutil.rmtree(path)
    path.mkdir()
    with pytest.raises(ValueError, match="can't read .*a.zarr: .*[Nn]o group"):
        sg.load(path, device="cpu")


def test_a_chunk_of_indices_that_are_all_zero_may_be_left_out(tmp_path):
    dense = np.outer(np.arange(20) % 3, [1.0, 0])
    path = write_zarr(tmp_path / "a.zarr", scipy.sparse.csr_array(dense), chunks=(4,))
    with pytest.warns(UserWarning, match="has no chunk X/indices/c/0"):  # it can't be told from one that was lost
        assert_holds(sg.load(path, device="cpu"), dense)


@pytest.mark.parametrize(("name", "module"), [("a.h5ad", "h5py"), ("a.zarr", "zarr"), ("a.svm", "sklearn.datasets")])
def test_a_missing_reader_says_what_to_install(tmp_path, monkeypatch, name, module):
    (tmp_path / name).mkdir() if module == "zarr" else (tmp_path / name).touch()
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"{name} needs {module} .*install sparsegpu\[io\]"):
        sg.load(tmp_path / name, device="cpu")


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [({"device": "tpu"}, ValueError, "^device must be"), ({"key": 3}, TypeError, "^key must be a string")],
)
def test_a_bad_argument_is_not_blamed_on_the_file(tmp_path, options, error, words):
    with pytest.raises(error, match=words):
        sg.load(write_h5ad(tmp_path / "a.h5ad", DENSE), **options)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["a.h5ad", "dense.h5ad", "a.npz"])
def test_a_full_gpu_is_not_blamed_on_the_file(cupy, tmp_path, name):
    write_h5ad(tmp_path / "a.h5ad", ones := np.ones((200, 200)))
    write_h5ad(tmp_path / "dense.h5ad", ones, "dense")
    scipy.sparse.save_npz(tmp_path / "a.npz", scipy.sparse.csr_array(ones))
    (pool := cupy.cuda.MemoryPool()).set_limit(100_000)
    with cupy.cuda.using_allocator(pool.malloc), pytest.raises(MemoryError, match="StreamedCSR"):
        sg.load(tmp_path / name, device="cuda")


def test_only_a_long_read_shows_progress(tmp_path):
    write_h5ad(tmp_path / "a.h5ad", DENSE)
    sg.save(tmp_path / "a.mtx", sg.CSRArray(DENSE, device="cpu"))
    code = """if True:
        import sys, sparsegpu
        for sparsegpu.files.opening.PATIENCE in 60, 1e-9:
            for name in "a.h5ad", "a.mtx":
                sparsegpu.load(name, device="cpu")
                print("|next|", file=sys.stderr)
    """
    done = run_python("-c", code, cwd=tmp_path, TQDM_DISABLE="", TQDM_MININTERVAL="0", TQDM_MINITERS="0")
    assert ["Reading" in part for part in done.stderr.split("|next|")] == [False, False, True, True, False]


@pytest.mark.parametrize("dtype", ["bool", ">i2", "<f8"])
@pytest.mark.parametrize("chunk", ["packed", "raw", "unwritten", "damaged"])
def test_each_kind_of_gzip_chunk(device, dtype, chunk, tmp_path):
    source = scipy.sparse.csr_array(random_sparse(23, 31, np.dtype(dtype).name))
    source.data[7:14] *= chunk != "unwritten"
    with h5py.File(path := tmp_path / "a.h5ad", "w") as file:
        group = file.create_group("X")
        group.attrs.update({"encoding-type": "csr_matrix", "shape": source.shape})
        group.create_dataset("indices", data=source.indices, chunks=(11,), compression="gzip")
        group["indptr"] = source.indptr
        data = group.create_dataset("data", source.nnz, dtype, chunks=(7,), compression="gzip")
        data[:7], data[14:] = source.data[:7], source.data[14:]
        if chunk == "packed":
            data[7:14] = source.data[7:14]
        elif chunk != "unwritten":
            data.id.write_direct_chunk((7,), source.data[7:14].astype(dtype).tobytes(), filter_mask=chunk == "raw")
    if chunk == "damaged":
        with pytest.raises(ValueError, match=r"can't read .*a\.h5ad"):
            sg.load(path, device=device)
    else:
        assert_same(sg.load(path, device=device).toarray(), source.toarray())
        assert_same(sg.StreamedCSR(path, 2000, device=device).getnnz(0), np.bincount(source.indices, minlength=31))
