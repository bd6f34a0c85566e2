"""Writes AnnData's and 10x Genomics' documented layouts with h5py alone."""

import gzip
import sys

import numpy as np
import pytest
import scipy.io
import scipy.sparse


def import_anndata():
    """It would take the emulator's CuPy for the real one."""
    with pytest.MonkeyPatch.context() as patch:
        if "emulator" in sys.modules:
            patch.setitem(sys.modules, "cupy", None)
        return pytest.importorskip("anndata")


def put_matrix(group, key, matrix, form="csr", index="int32", **options):
    """`matrix` is dense, or SciPy's in that form. `options` are those of h5py's datasets."""
    if form == "dense":
        return group.create_dataset(key, data=matrix, **options if matrix.size else {})
    if not scipy.sparse.issparse(matrix):  # SciPy has neither float16 nor the other byte order
        lines = matrix.T if form == "csc" else matrix
        rows, columns = lines.nonzero()
        arrays = lines[rows, columns], columns, np.searchsorted(rows, np.arange(len(lines) + 1))
    else:
        arrays = matrix.data, matrix.indices, matrix.indptr
    own = group.create_group(key)
    own.attrs.update({"encoding-type": f"{form}_matrix", "encoding-version": "0.1.0", "shape": matrix.shape})
    for name, array, dtype in zip(("data", "indices", "indptr"), arrays, (None, index, index), strict=True):
        own.create_dataset(name, data=array, dtype=dtype, **options if len(array) else {})
    return own


def write_h5ad(path, matrix, form="csr", key="X", **options):
    with pytest.importorskip("h5py").File(path, "w") as file:
        put_matrix(file, key, matrix, form, **options)
    return path


def untidy(rows=30, columns=11, length=20):
    """Its rows are unsorted, and hold duplicates."""
    data = np.random.default_rng(0).integers(1, 9, rows * length).astype("float32")
    return scipy.sparse.csr_array((data, np.arange(len(data)) * 7 % columns, np.arange(rows + 1) * length))


def put_counts(file, key, counts, **features):
    """`counts` is cells by genes. Cell Ranger lists each cell's genes from the last to the first."""
    own, matrix = file.create_group(key), scipy.sparse.csr_array(counts[:, ::-1])
    own["data"], own["indptr"] = matrix.data, matrix.indptr.astype("uint32")
    own["indices"], own["shape"] = counts.shape[1] - 1 - matrix.indices.astype("int64"), np.uint64(counts.shape[::-1])
    own["barcodes"] = np.array([f"AAAC-{cell}" for cell in range(len(counts))], "S")
    for name, words in features.items():
        own[f"features/{name}"] = np.array(words, "S")


def write_folder(folder, counts, types=None, packing=".gz"):
    folder.mkdir()
    with (gzip.open if packing else open)(folder / f"matrix.mtx{packing}", "wb") as file:
        scipy.io.mmwrite(file, scipy.sparse.coo_array(counts).T, 'metadata_json: {"format_version": 2}')
    lines = (f"ID{at}\tname" + (f"\t{types[at]}" if types else "") for at in range(len(types or counts.T)))
    with (gzip.open if packing else open)(folder / f"{'features' if types else 'genes'}.tsv{packing}", "wt") as file:
        file.writelines(f"{line}\n" for line in lines)
    return folder
