"""Files, matrices in blocks, and solvers."""

import logging
import tempfile
from pathlib import Path

import dask.array
import distributed as dask_distributed
import numpy as np
import scipy.sparse
from files.layouts import write_h5ad
from streaming.checks import assert_all_products, assert_statistics
from support import assert_eigsh, assert_product, assert_same, assert_svds, host, precise

import sparsegpu as sg
from sparsegpu import linalg
from sparsegpu.dask import DistributedCSR
from stress_cases.case import pick


def _dense(case, most=120, least=2):
    shape = case.rng.integers(least, most, 2)
    return case.numbers(shape, case.family.values) * (case.rng.random(shape) < pick(case.rng, [0.05, 0.3]))


def saved(case):
    case.in_type(case.family.values)
    matrix, _ = case.oriented()
    with tempfile.TemporaryDirectory() as folder:
        sg.save(path := Path(folder, "a" + pick(case.rng, [".npz", ".npz", ".mtx", ".mtx.gz"])), matrix)
        back = sg.load(path, device=case.device)
    assert (back.shape, back.dtype) == (matrix.shape, matrix.dtype)
    for name in "data", "indices", "indptr":
        assert_same(getattr(back, name), host(getattr(matrix, name)))


def backed(case):
    dense, form, packing = _dense(case), pick(case.rng, ["csr", "csc", "dense"]), pick(case.rng, [None, "gzip"])
    with tempfile.TemporaryDirectory() as folder:
        path = write_h5ad(Path(folder, "a.h5ad"), dense, form, compression=packing)
        assert_same(sg.load(path, device=case.device).toarray(), dense + 0)
        matrix = sg.StreamedCSR(path, pick(case.rng, [dense.nbytes + 9000, 1 << 20]), device=case.device)
        assert (matrix.shape, matrix.ndim, matrix.dtype, matrix.nnz) == (
            dense.shape,
            2,
            dense.dtype,
            np.count_nonzero(dense),
        )
        assert matrix.device.startswith(case.device) and matrix != None  # noqa: E711
        assert_same(matrix[1:-1].toarray(), dense[1:-1] + 0)
        (assert_statistics if case.rng.random() < 0.3 else assert_all_products)(matrix, dense, case.device)


def distributed(case):
    dense, blocks, where = _dense(case, least=4), int(case.rng.integers(1, 4)), {"device": case.device}
    s, b = scipy.sparse.csr_array(dense), case.numbers((dense.shape[1], case.family.width), dense.dtype)
    with tempfile.TemporaryDirectory() as folder:
        matrix = pick(
            case.rng,
            [
                lambda: DistributedCSR.from_scipy(s, blocks, **where),
                lambda: DistributedCSR.from_files(write_h5ad(Path(folder, "a.h5ad"), s), partitions=blocks, **where),
                lambda: DistributedCSR.from_dask(dask.array.from_array(s, (50, -1), asarray=False), **where),
            ],
        )()
        assert (matrix.shape, matrix.ndim, matrix.dtype, matrix.nnz) == (s.shape, 2, s.dtype, s.nnz) and matrix != None  # noqa: E711
        assert_product((matrix @ b).compute(), dense, b)
        assert_product((b.T @ matrix.T).compute(), b.T, dense.T)
        assert_product(matrix.gram(), dense.T, dense)
        assert_same(matrix.getnnz(1), np.count_nonzero(dense, 1))
        name = pick(case.rng, ["sum", "mean", "var"])
        np.testing.assert_allclose(getattr(matrix, name)(0), getattr(precise(dense), name)(0), 2e-7, 1e-13)


def cluster():
    """Of threads in this process."""
    settings = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": 0, "silence_logs": logging.ERROR}
    settings |= {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    return dask_distributed.Client(processes=False, **settings)


def _hermitian(case, most):
    part = _dense(case, most)
    part = part[: min(part.shape), : min(part.shape)]
    return part + part.conj().T


def solved(case):
    dense, rng = _hermitian(case, 500), case.rng
    dense += np.diag(1 + abs(dense).sum(1))
    matrix, rtol = case.built(lambda: sg.CSRArray(dense, device=case.device)), 100 * np.finfo(dense.dtype).eps
    b = case.numbers((len(dense), case.family.width % 11 + 1) if case.family.width > 1 else len(dense), dense.dtype)
    M = pick(rng, [None, "jacobi", sg.CSRArray(np.diag(1 / dense.diagonal()), device=case.device)])
    x, info = linalg.cg(matrix, case.given(b), rtol=rtol, M=M)
    misses = np.linalg.norm(precise(dense) @ precise(x) - b, axis=0)
    assert info == 0 and (misses <= 1.1 * rtol * np.linalg.norm(b, axis=0)).all()


def decomposed(case):
    if case.rng.random() < 0.5:
        dense = _hermitian(case, 500)
        k, which = int(case.rng.integers(1, min(len(dense), 6) + 1)), pick(case.rng, ["LM", "LA", "SA"])
        assert_eigsh(dense, k, case.device, which, matrix=case.built(lambda: sg.CSRArray(dense, device=case.device)))
        return
    dense = _dense(case, 200, 8)
    matrix = case.built(lambda: sg.CSRArray(dense, device=case.device))
    assert_svds(dense, int(case.rng.integers(1, 6)), case.device, bool(case.rng.integers(2)), matrix)
    if case.device == "cpu" or case.tensor_device == "cuda":
        assert_product(linalg.aslinearoperator(matrix).matmat(matrix.toarray().T), dense, dense.T)
