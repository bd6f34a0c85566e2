"""A short version of fuzz.py, and the damage that takes more than a look at the arrays to name."""

import json
import sys
import zipfile
import zlib

import numpy as np
import pytest
import scipy.sparse
from files.layouts import put_counts, put_matrix, write_folder
from support import assert_holds, run_python

import sparsegpu as sg
from sparsegpu.files import opening

h5py, zarr = pytest.importorskip("h5py"), pytest.importorskip("zarr")
COUNTS = np.array([[1, 0, 2], [0, 3, 0]], "int32")
GENES = [b"Gene Expression"] * 3


def assert_refused(path, cause, read=sg.load):
    with pytest.raises(ValueError, match=f"^can't read [^:]*{path.name}: .*{cause}"):
        read(path, device="cpu")


@pytest.mark.skipif(sys.platform != "linux", reason="it caps a forked process")
def test_damaged_files_of_each_kind_are_read_rightly_or_refused():
    pytest.importorskip("sklearn")
    done = run_python("tests/fuzz.py", 110)
    assert done.returncode == 0 and "110 cases, 0 faults" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize("lines", [f"1 1 1\n1 1 1e{10**20}", f"1e{10**20} 1 0"])
def test_a_whole_number_with_an_endless_exponent_is_given_its_line(tmp_path, lines):
    (path := tmp_path / "a.mtx").write_text(f"%%MatrixMarket matrix coordinate integer general\n{lines}\n")
    assert_refused(path, "Line [23]: ")


def test_an_array_with_no_rows_may_have_any_count_of_columns(tmp_path):
    (path := tmp_path / "a.mtx").write_text(f"%%MatrixMarket matrix array integer general\n0 {2**62}\n")
    assert ((matrix := sg.load(path, device="cpu")).shape, matrix.dtype) == ((0, 2**62), "int64")


def test_entries_in_a_matrix_with_no_columns_are_refused_before_any_pass(tmp_path):
    with h5py.File(path := tmp_path / "a.h5ad", "w") as file:
        put_matrix(file, "X", COUNTS).attrs["shape"] = 2, 0
    assert_refused(path, r"data has 3 elements, but the shape \(2, 0\) has room for none", sg.StreamedCSR)


def test_a_count_of_columns_beyond_64_bits_is_named(tmp_path):
    (path := tmp_path / "a.mtx").write_text(f"%%MatrixMarket matrix coordinate real general\n1 {2**63} 0\n")
    assert_refused(path, "shape must be two extents from 0 to")


@pytest.mark.parametrize(
    ("old", "new"),
    [(b"<f8", b"<f4"), (b"(3, 2000)", b"(3, 1000)"), (b"(3, 2000), }" + b" " * 9, b"(3, 2000000000000), }")],
)
def test_an_archives_member_must_hold_what_its_header_claims(tmp_path, old, new):
    matrix = scipy.sparse.dia_array((np.ones((3, 2000)), [-1, 0, 1]), (2000, 2000))
    scipy.sparse.save_npz(path := tmp_path / "a.npz", matrix, compressed=False)
    path.write_bytes(path.read_bytes().replace(old, new))
    assert_refused(path, "data.npy claims the shape .*, but holds 48000 bytes")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format": ["csr", "csc"]}, "its format is 'csr csc'"),
        ({"format": "coo", "coords": 0}, r"coords must have 2 rows, but its shape is \(\)"),
        ({"format": "coo", "coords": [[0]] * 3}, r"coords must have 2 rows, but its shape is \(3, 1\)"),
        ({"format": "dia", "data": [[b"a"]], "offsets": [0]}, "data has the type"),
        ({"format": "dia", "data": 1, "offsets": 1}, "data must hold diagonals"),
        ({"format": "csr", "data": [b"a"], "sparsegpu_dtype": "float16"}, "data has the type"),
        ({"data": 1.0}, "data must be a stack of blocks"),
        ({"data": np.ones((1, 0, 1))}, "data must be a stack of blocks"),
        ({"indptr": [[0, 1]]}, r"indptr a vector, but their shapes are \(1, 1, 1\) and \(1, 2\)"),
    ],
)
def test_an_archives_member_of_the_wrong_rank_or_type_is_named(tmp_path, changes, cause):
    good = {"format": "bsr", "shape": (1, 1), "data": [[[1.0]]], "indices": [0], "indptr": [0, 1]}
    np.savez(path := tmp_path / "a.npz", **good | changes)
    assert_refused(path, cause)


def test_an_archives_member_that_is_no_array_is_refused(tmp_path):
    np.savez(path := tmp_path / "a.npz", format="csr", data=[1.0], indices=[0], indptr=[0, 1])
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("shape.npy", "one by one")
    assert_refused(path, "magic string is not correct")


def test_an_archives_progress_counts_its_values(tmp_path, monkeypatch):
    sg.save(path := tmp_path / "a.npz", scipy.sparse.csr_array(np.ones((1000, 1000), "complex128")))
    counts = []
    monkeypatch.setattr("tqdm.tqdm.update", lambda _, count: counts.append(count))
    monkeypatch.setattr(opening, "_BUFFER", 4096)
    sg.load(path, device="cpu")
    assert sum(counts) == pytest.approx(path.stat().st_size, rel=0.01)


@pytest.mark.parametrize(
    ("member", "content", "cause"),
    [
        ("shape", {"data": 3}, "/matrix lacks the vector shape"),
        ("shape", {"shape": (10**12,), "dtype": "i8", "chunks": (2,)}, "two extents, but has 1000000000000 elements"),
        ("data", {"data": h5py.Empty("f4")}, "/matrix lacks the vector data"),
        ("features/genome", {"data": [[b"mm10"]] * 3}, "lacks the vector features/genome"),
        ("features/feature_type", {"data": [GENES[:1]] * 3}, "lacks the vector features/feature_type"),
        ("features/genome", {"shape": (10**12,), "dtype": "S6", "chunks": (3,)}, "describes 1000000000000 features"),
    ],
)
def test_the_sizes_of_10x_members_are_checked_before_they_are_read(tmp_path, member, content, cause):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        put_counts(file, "matrix", COUNTS, feature_type=GENES, genome=["mm10"] * 3)
        del file["matrix"][member]
        file["matrix"].create_dataset(member, **content)
    assert_refused(path, cause)


def test_a_gzip_chunk_whose_filter_mask_has_changed_is_not_taken_for_numbers(tmp_path):
    for name, mask in ("a.h5ad", 2), ("b.h5ad", 1):
        with h5py.File(tmp_path / name, "w") as file:
            data = put_matrix(file, "X", COUNTS, compression="gzip")["data"]
            data.id.write_direct_chunk((0,), zlib.compress(np.int32([1, 2, 3]).tobytes(), 0), filter_mask=mask)
    assert_holds(sg.load(tmp_path / "a.h5ad", device="cpu"), COUNTS)
    assert_refused(tmp_path / "b.h5ad", "its chunk at element 0 has 23 bytes, but must have 12")


def test_features_that_are_not_listed_take_no_memory(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        put_counts(file, "matrix", COUNTS)
        file["matrix/shape"][0] = 10**12
    matrix = sg.load(path, device="cpu", key="Gene Expression")
    assert (matrix.shape, matrix.indices.tolist(), matrix.data.tolist()) == ((2, 10**12), [0, 2, 1], [1, 2, 3])
    assert_holds(sg.load(write_folder(tmp_path / "b", COUNTS), device="cpu", key="Gene Expression"), np.float32(COUNTS))


@pytest.mark.parametrize("words", [[], ["csr_matrix", "csr_matrix"]])
def test_a_group_whose_encoding_is_not_one_word_is_no_matrix(tmp_path, words):
    with h5py.File(path := tmp_path / "a.h5ad", "w") as file:
        put_matrix(file, "X", COUNTS).attrs["encoding-type"] = np.array(words, "S")
        put_matrix(file, "raw/X", COUNTS)
    assert_refused(path, "no matrix with the key 'X'; its keys are 'raw/X'")


@pytest.mark.parametrize("columns", [0, 3])
def test_a_dense_array_that_claims_more_rows_than_memory_holds_is_refused_at_once(tmp_path, columns):
    with h5py.File(tmp_path / "a.h5ad", "w") as file:
        file.create_dataset("X", (10**12, columns), "f4", chunks=(2, 3), maxshape=(None, None))
    store = zarr.open_group(tmp_path / "a.zarr", mode="w", zarr_format=2)
    store.create_array("X", shape=(10**12, columns), dtype="f4", chunks=(2, 3))
    for name in "a.h5ad", "a.zarr":
        assert_refused(tmp_path / name, "it claims the shape")


@pytest.mark.parametrize("read", [sg.load, sg.StreamedCSR])
@pytest.mark.parametrize(
    ("member", "shape", "cause"),
    [
        ("data", [2**62], f"data has {2**62} elements, but indices has 3"),
        ("indptr", [10**30], f"indptr has {10**30} elements"),
        ("data", [], "/X lacks the vector data"),
    ],
)
def test_a_stores_sizes_are_checked_before_its_chunks_are_looked_for(tmp_path, read, member, shape, cause):
    group = zarr.open_group(path := tmp_path / "a.zarr", mode="w", zarr_format=2).create_group("X")
    group.attrs.update({"encoding-type": "csr_matrix", "shape": COUNTS.shape})
    for name in "data", "indices", "indptr":
        group.create_array(name, data=getattr(scipy.sparse.csr_array(COUNTS), name))
    metadata = path / "X" / member / ".zarray"
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | {"shape": shape, "chunks": [3] * len(shape)}))
    assert_refused(path, cause, read)
