"""Times `load` beside the usual reader and CuPy's upload, and then the passes over a backed file.

Usage: python benchmarks/loading.py [MILLIONS OF ENTRIES]. It needs a GPU and h5py. The files are in the page cache.
"""

import sys
import tempfile
import time
from pathlib import Path

import cupy
import cupyx.scipy.sparse
import h5py
import numpy as np
import scipy.sparse

import sparsegpu as sg
from sparsegpu.linalg import svds

GENES, CELLS_IN_A_BAND, KINDS_OF_CELL = 2000, 5000, 30
CHUNK = 1 << 17  # entries, about what h5py picks at this size


def counts(entries):
    """Cells of several kinds, as one band that is stacked again and again."""
    rng = np.random.default_rng(0)
    rates = rng.gamma(0.5, 0.25, (KINDS_OF_CELL, GENES))[rng.integers(KINDS_OF_CELL, size=CELLS_IN_A_BAND)]
    band = scipy.sparse.csr_array(rng.poisson(rates).astype("float32"))
    return scipy.sparse.vstack([band] * max(round(entries / band.nnz), 1), format="csr")


def write_h5ad(path, matrix, **options):
    with h5py.File(path, "w") as file:
        group = file.create_group("X")
        group.attrs.update({"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": matrix.shape})
        for name in "data", "indices", "indptr":
            array = getattr(matrix, name)
            group.create_dataset(name, data=array, chunks=(min(CHUNK, len(array)),), **options)


def usual(path):
    if path.suffix == ".npz":
        return cupyx.scipy.sparse.csr_matrix(scipy.sparse.load_npz(path))
    with h5py.File(path) as file:  # what anndata does for X
        arrays = tuple(file["X"][name][...] for name in ("data", "indices", "indptr"))
        return cupyx.scipy.sparse.csr_matrix(scipy.sparse.csr_matrix(arrays, shape=tuple(file["X"].attrs["shape"])))


def seconds(call, repeats):
    """The least, so that the first call's compiling does not count."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        cupy.cuda.Device().synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def main(folder, entries):
    matrix, plain, packed, archive = counts(entries), folder / "plain.h5ad", folder / "gzip.h5ad", folder / "plain.npz"
    write_h5ad(plain, matrix)
    write_h5ad(packed, matrix, compression="gzip", compression_opts=1)
    scipy.sparse.save_npz(archive, matrix, compressed=False)
    print(f"{matrix.shape[0]:,} x {GENES:,}, {matrix.nnz:,} entries\n{'file':12}{'usual':>9}{'load':>9}{'ratio':>7}")
    for path, repeats in (plain, 3), (archive, 3), (packed, 1):
        theirs, ours = seconds(lambda: usual(path), repeats), seconds(lambda: sg.load(path, device="cuda"), repeats)
        print(f"{path.name:12}{theirs:7.3f} s{ours:7.3f} s{theirs / ours:7.2f}", flush=True)

    backed = sg.StreamedCSR(plain, device="cuda")
    passes = {
        "sum(0)": lambda: backed.sum(0),
        "var(0)": lambda: backed.var(0),
        "gram()": backed.gram,
        "svds(20, center=True)": lambda: svds(backed, 20, center=True, seed=0),
    }
    print(f"Streamed from {plain.name}:")
    for name, call in passes.items():
        print(f"{name:22}{seconds(call, 2):7.3f} s", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name), 1e6 * float(sys.argv[1]) if sys.argv[1:] else 1e8)
