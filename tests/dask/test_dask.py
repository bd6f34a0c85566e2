"""A matrix on a real cluster of worker processes, which share the GPU if there is one."""

import gc
import os
import pickle
import signal
import time
import types

import dask
import dask.array as da
import distributed
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from files.layouts import import_anndata, untidy, write_h5ad
from streaming.checks import assert_statistics
from support import (
    BFLOAT16,
    assert_product,
    assert_same,
    assert_svds,
    precise,
    put,
    random_dense,
    random_sparse,
    skip_if_emulated,
    with_row_lengths,
)

import sparsegpu as sg
from sparsegpu.dask import DistributedCSR
from sparsegpu.linalg import aslinearoperator

pytestmark = pytest.mark.xdist_group("dask")
WORKERS = 2


@pytest.fixture(scope="module")
def cluster(device):
    skip_if_emulated("other processes", device)
    settings = {"dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}, "memory_limit": 0}
    settings |= {"n_workers": WORKERS, "threads_per_worker": 1, "env": {"SPARSEGPU_DEVICE": device}}
    patience = {"distributed.deploy.lost-worker-timeout": "1 hour"}  # or it gives up on a worker that we keep killing
    with dask.config.set(patience), distributed.LocalCluster(host="127.0.0.1", **settings) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with distributed.Client(cluster) as client:
        client.wait_for_workers(WORKERS, timeout=60)
        yield client


def saved(folder, s, cuts):
    paths = [folder / f"part {number}.npz" for number in range(len(cuts) - 1)]
    for path, first, end in zip(paths, cuts, cuts[1:], strict=False):
        scipy.sparse.save_npz(path, s[first:end])
    return paths


def held(client):
    """For each worker, the identity, device and size of each of its matrices."""

    def look(dask_worker):
        values = [value for value in dask_worker.data.values() if isinstance(value, sg.CSRArray)]
        return sorted((id(value), value.device, value.nnz) for value in values)

    return client.run(look)


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def assert_all_products(matrix, dense, width=3):
    b, g = (random_dense((extent, width), dense.dtype) for extent in dense.shape[::-1])
    lazy = matrix @ b, matrix.T @ g, g.T @ matrix, b.T @ matrix.T
    factors = (dense, b), (dense.T, g), (g.T, dense), (b.T, dense.T)
    for array, result, own in zip(lazy, dask.compute(*lazy), factors, strict=True):
        assert isinstance(array, da.Array) and (array.shape, array.dtype) == (result.shape, result.dtype)
        assert_product(result, *own)


@pytest.mark.parametrize(
    ("shape", "dtype", "partitions", "width"),
    [
        ((50, 30), "float32", 1, 3),
        ((50, 30), "complex128", 5, 3),
        ((90, 30), BFLOAT16, 7, 3),
        ((3, 30), "float32", 9, 3),
        ((0, 4), "float32", 2, 3),
        ((6, 0), "float32", 2, 3),
        ((6, 4), "float32", 2, 0),
    ],
    ids=str,
)
def test_every_product_matches_numpy(client, shape, dtype, partitions, width):
    dense = random_sparse(*shape, dtype)
    matrix = DistributedCSR.from_scipy(dense, partitions)
    assert (matrix.shape, matrix.T.shape, matrix.ndim, matrix.dtype) == (shape, shape[::-1], 2, dtype)
    assert matrix.nnz == np.count_nonzero(dense) and matrix.T.T is matrix and "DistributedCSR" in repr(matrix)
    assert_all_products(matrix, dense, width)


def test_one_of_our_own_matrices_is_only_read(client, device):
    source = sg.CSRArray(dense := random_sparse(20, 10), device=device)
    assert_all_products(DistributedCSR.from_scipy(source, 2), dense)
    assert_all_products(DistributedCSR.from_scipy(source.tuned().T, 2), dense.T)
    assert not source._storage.writers


def test_dask_operands_in_any_chunks_and_of_any_rank(client, device):
    dense = random_sparse(40, 30, "int8")
    matrix = DistributedCSR.from_scipy(scipy.sparse.coo_matrix(dense), 3)
    for shape in [(30,), (30, 5), (2, 30, 5)]:
        b = random_dense(shape, "int8")
        assert_same((matrix @ da.from_array(b, 4)).compute(), dense @ b)
    x = random_dense((2, 5, 40))
    result = ((da.from_array(put(x, device), 7) @ matrix) @ matrix.T).compute()
    assert type(result) is type(put(x, device))
    np.testing.assert_allclose(result.get() if device == "cuda" else result, x @ dense @ dense.T, 1e-4, 1)


def test_a_product_is_lazy_and_keeps_its_operand_and_its_blocks(client):
    dense, b = random_sparse(20, 10), random_dense((10, 2))
    lazy, expected = DistributedCSR.from_scipy(dense, 2) @ b, b.copy()
    b[:] = 0
    gc.collect()
    assert_product(lazy.compute(), dense, expected)
    del lazy
    assert eventually(lambda: not any(held(client).values()))


def test_blocks_are_balanced_by_entries_and_never_move(client, device):
    s = with_row_lengths([200] * 20 + [5] * 800, 300)
    matrix = DistributedCSR.from_scipy(s, 8)
    before = held(client)
    blocks = [block for own in before.values() for block in own]
    assert [len(own) for own in before.values()] == [4, 4]
    assert all(place.startswith(device) and abs(nnz - 1000) <= 200 for _, place, nnz in blocks)
    # One worker is busy and the other idle, which is when Dask would steal tasks and fetch their data.
    busy = client.map(time.sleep, [0.4] * 4, workers=[min(before)], pure=False)
    for _ in range(3):
        assert_all_products(matrix, s.toarray())
    client.gather(busy)
    moved = client.run(lambda dask_worker: [key for it in dask_worker.transfer_incoming_log for key in it["keys"]])
    assert held(client) == before
    assert not {future.key for future in matrix._storage.futures} & {key for own in moved.values() for key in own}


def test_a_transposed_product_has_the_same_bits_however_its_parts_arrive(client):
    dense, g = random_sparse(70, 30), random_dense((70, 4))
    matrix = DistributedCSR.from_scipy(dense, 7)
    first = (matrix.T @ g).compute()
    for worker in client.nthreads():
        busy = client.submit(time.sleep, 0.2, workers=[worker], pure=False)
        assert_same((matrix.T @ g).compute(), first)
        busy.result()


def test_files_are_read_by_the_workers_and_dealt_out_by_entries(client, tmp_path, monkeypatch):
    s = with_row_lengths([20] * 40, 50)
    paths = saved(tmp_path, s, [0, 20, 25, 25, 30, 35])
    scipy.io.mmwrite(tmp_path / "last.mtx", s[35:].astype("float64"), precision=17)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(scipy.sparse, "load_npz")
    matrix = DistributedCSR.from_files([*paths, "last.mtx"])
    assert matrix.dtype == "float64" and (matrix @ np.ones(50)).chunks == ((20, 5, 5, 5, 5),)
    assert eventually(lambda: [sum(it[2] for it in own) for own in held(client).values()] == [400, 400])
    assert_all_products(matrix, s.toarray().astype("float64"))
    assert DistributedCSR.from_files(paths[0]).shape == (20, 50)


def test_a_missing_or_mismatched_file_is_named(client, tmp_path):
    paths = saved(tmp_path, with_row_lengths([3] * 6, 9), [0, 2, 4, 6])
    with pytest.raises(ValueError, match="absent.npz: No such file"):
        DistributedCSR.from_files([*paths, tmp_path / "absent.npz"])
    scipy.sparse.save_npz(paths[1], with_row_lengths([3], 8))
    with pytest.raises(ValueError, match="part 1.npz has 8 columns, but .*part 0.npz has 9") as caught:
        DistributedCSR.from_files(paths)
    assert eventually(lambda: not any(client.has_what().values())), caught


@pytest.mark.parametrize(("dtype", "partitions"), [("float32", 6), ("complex128", 1)])
def test_each_statistic_matches_numpy(client, dtype, partitions):
    dense = random_sparse(13, 9, dtype)
    matrix = DistributedCSR.from_scipy(dense, partitions)
    before, (gram, sums), wide = held(client), matrix._moments(), precise(dense)
    assert_statistics(matrix, dense, "cpu")
    np.testing.assert_allclose(np.vstack([gram, sums]), np.vstack([wide.T @ wide, wide.sum(0)]), 1e-13)
    assert matrix.T._moments() is None and held(client) == before


@pytest.mark.parametrize("form", ["csr", "csc", "dense"])
def test_each_worker_reads_its_own_part_of_an_anndata_file(client, tmp_path, monkeypatch, form):
    dense = random_sparse(40, 30)
    path = write_h5ad(tmp_path / "a.h5ad", dense, form, "layers/counts")
    monkeypatch.delattr("h5py.File")  # the client opens nothing
    matrix = DistributedCSR.from_files(path, key="layers/counts")
    sizes = [[nnz for *_, nnz in own] for own in held(client).values()]
    assert [len(own) for own in sizes] == [1, 1] and np.sum(sizes) == matrix.nnz == np.count_nonzero(dense)
    assert_all_products(matrix, dense)
    stacked = DistributedCSR.from_files([path, path], key="layers/counts", partitions=3)
    assert len((stacked @ np.ones(30)).chunks[0]) == (2 if form == "csc" else 6)
    np.testing.assert_allclose(stacked.var(0), dense.var(0), 1e-5)
    with pytest.raises(ValueError, match="a.h5ad: it has no matrix with the key 'X'; its keys are 'layers/counts'"):
        DistributedCSR.from_files(path)


def test_a_backed_matrix_with_duplicates_is_opened_again_by_the_workers(client, tmp_path):
    with pytest.importorskip("h5py").File(write_h5ad(tmp_path / "a.data", untidy())) as file:
        matrices = DistributedCSR.from_files(file["X"]), DistributedCSR.from_scipy(file["X"], 3)
    for matrix in matrices:
        assert_same(matrix.getnnz(0), np.count_nonzero(untidy().toarray(), 0))


def test_anndatas_own_backed_matrix_in_a_zarr_store(client, tmp_path):
    anndata, zarr, s = import_anndata(), pytest.importorskip("zarr"), with_row_lengths([3] * 8, 9)
    for root in zarr.open_group(tmp_path / "a.zarr"), (in_memory := zarr.group()):
        anndata.io.write_elem(root, "X", s)
    source = anndata.io.sparse_dataset(zarr.open_group(tmp_path / "a.zarr")["X"])
    assert_all_products(DistributedCSR.from_files([source, tmp_path / "a.zarr"]), np.vstack([s.toarray()] * 2))
    with pytest.raises(ValueError, match="must be in a file that the workers can open"):
        DistributedCSR.from_files(in_memory["X"])


def chunked(s, device, height=16):
    if device == "cuda":
        from cupyx.scipy.sparse import csr_matrix
    else:
        csr_matrix = scipy.sparse.csr_matrix
    array = da.from_array(s.toarray(), (height, -1))
    return array.map_blocks(lambda it: csr_matrix(scipy.sparse.csr_matrix(it)), meta=csr_matrix((0, 0), dtype=s.dtype))


@pytest.mark.parametrize("is_persisted", [False, True])
def test_from_an_array_of_sparse_chunks(client, device, is_persisted):
    s = with_row_lengths([4, 0, 9] * 20, 25)
    array = chunked(s, device)
    matrix = DistributedCSR.from_dask(array.persist() if is_persisted else array)
    assert (matrix @ np.ones(25)).chunks[0] == array.chunks[0]
    assert_all_products(matrix, s.toarray())


def test_a_host_operand_may_come_by_dlpack(client):
    a, b = random_sparse(4, 3), random_dense((3, 2))
    exported = types.SimpleNamespace(__dlpack__=b.__dlpack__, __dlpack_device__=b.__dlpack_device__)
    assert_product((DistributedCSR.from_scipy(a, 2) @ exported).compute(), a, b)


def test_bad_input_is_named(client):
    matrix, ones = DistributedCSR.from_scipy(np.ones((4, 3)), 2), da.ones((4, 3), chunks=2)
    short = da.ones(3).map_blocks(lambda it: it[1:], dtype=float)
    cases = [
        (lambda: matrix @ np.ones(4), ValueError, "the right operand has 4 rows, but the left operand has 3 columns"),
        (lambda: ones @ matrix, ValueError, "the left operand has 3 columns, but the right operand has 4 rows"),
        (lambda: matrix @ matrix, TypeError, "must be a NumPy or Dask array, not DistributedCSR"),
        (lambda: matrix != 0, TypeError, "a DistributedCSR can't be compared element by element"),
        (lambda: matrix @ np.array(["a"] * 3), TypeError, "the right operand has the type"),
        (lambda: matrix @ ones[0][ones[0] > 0], ValueError, "chunks of unknown size"),
        (lambda: (matrix @ short).compute(), ValueError, r"a chunk of the dense operand is \(2,\)"),
        (lambda: DistributedCSR.from_scipy(np.eye(2), 0), ValueError, "partitions must be at least 1"),
        (lambda: DistributedCSR.from_files([]), ValueError, "at least one file"),
        (lambda: DistributedCSR.from_files([3]), TypeError, "paths must hold paths or backed AnnData matrices"),
        (lambda: DistributedCSR.from_files("a.h5ad", partitions=0), ValueError, "partitions must be at least 1"),
        (lambda: DistributedCSR.from_dask(np.eye(2)), TypeError, "array must be a Dask array"),
        (lambda: DistributedCSR.from_dask(ones), ValueError, "chunked by rows alone"),
        (lambda: DistributedCSR.from_dask(ones[:, :2].astype(str)), TypeError, "chunk . of array: source has the"),
        (lambda: DistributedCSR.from_dask(ones[:, :2].map_blocks(lambda it: it[1:])), ValueError, "chunk 0 of array"),
        (lambda: DistributedCSR(np.eye(2)), TypeError, "from_scipy, from_files or from_dask"),
        (lambda: pickle.dumps(matrix), TypeError, "can't be pickled"),
    ]
    for call, error, words in cases:
        with pytest.raises(error, match=words):
            call()


def test_without_a_client_the_error_says_so():
    with pytest.raises(RuntimeError, match="needs a dask.distributed.Client"):
        DistributedCSR.from_scipy(np.eye(2), 1)


@pytest.mark.parametrize(("shape", "center"), [((500, 420), True), ((30, 70), True), ((70, 30), False)], ids=str)
def test_components_and_the_operator(client, shape, center):
    dense, x = random_sparse(*shape, density=0.1) + np.float32(center), random_dense(shape[1])
    matrix = DistributedCSR.from_scipy(dense, 3)
    assert_svds(dense, 4, "cpu", center, matrix)
    operator, dense = aslinearoperator(matrix, center=center), dense - center * dense.mean(0, "float64")
    np.testing.assert_allclose(operator.H @ (operator @ x), dense.T @ dense @ x, atol=5e-3)


def doom(client):
    """The first worker dies inside its second product from now. Its nanny then starts another."""

    def plant():
        from sparsegpu.product.plan import Plan

        run, calls = Plan.run, []
        Plan.run = lambda *arguments: os._exit(1) if calls else calls.append(run(*arguments))

    client.run(plant, workers=[victim := min(client.nthreads())])
    return victim


@pytest.mark.parametrize("source", ["files", "dask"])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_worker_that_dies_during_a_product_changes_no_bit(client, tmp_path, source, transposed):
    s, b = with_row_lengths([30] * 60, 60), random_dense((60, 4))
    if source == "files":
        matrix = DistributedCSR.from_files(saved(tmp_path, s, range(0, 61, 10)))
    else:
        matrix = DistributedCSR.from_dask(chunked(s, "cpu", 10))
    matrix = matrix.T if transposed else matrix
    expected, victim = (matrix @ b).compute(), doom(client)
    assert_same((matrix @ b).compute(), expected)
    assert victim not in client.nthreads()
    assert_same((matrix @ b).compute(), expected)


def test_blocks_are_rebuilt_after_every_worker_has_died(client, tmp_path):
    s, workers = with_row_lengths([3] * 8, 9), set(client.nthreads())
    matrix = DistributedCSR.from_files(saved(tmp_path, s, range(0, 9, 2)))
    for process in client.run(os.getpid).values():
        os.kill(process, signal.SIGKILL)
    assert eventually(lambda: not workers & set(client.nthreads()))
    assert_product(client.compute(matrix @ np.ones(9)).result(timeout=60), s, np.ones(9))


@pytest.mark.parametrize("source", ["scipy", "changed files", "deleted files"])
def test_a_block_that_cannot_be_rebuilt_is_an_error_that_says_so(client, tmp_path, source):
    s = with_row_lengths([3] * 8, 9)
    paths = saved(tmp_path, s, range(0, 9, 2))
    matrix = DistributedCSR.from_scipy(s, 4) if source == "scipy" else DistributedCSR.from_files(paths)
    assert eventually(lambda: sum(map(len, client.has_what().values())) == 4)
    saved(tmp_path, 2 * s, range(0, 9, 2))
    for path in paths * (source == "deleted files"):
        path.unlink()
    cause = {"scipy": "from_scipy keeps no copy", "changed files": "npz has changed", "deleted files": "No such file"}
    doom(client)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"was lost with its worker and can't be rebuilt.*{cause[source]}"):
            (matrix @ np.ones(9)).compute()
    if source != "scipy":
        saved(tmp_path, s, range(0, 9, 2))
        assert eventually(lambda: all(future.done() for future in matrix._storage.futures))
        assert_all_products(matrix, s.toarray())


def test_cancelled_blocks_are_an_error_that_says_so(client):
    matrix = DistributedCSR.from_scipy(np.eye(4), 2)
    client.cancel(matrix._storage.futures)
    with pytest.raises(RuntimeError, match="lost and can't be rebuilt"):
        matrix @ np.ones(4)


def test_a_worker_that_is_out_of_memory_points_to_streaming_and_goes_on(client, device):
    if device == "cpu":
        pytest.skip("the CPU device has no memory limit to set")

    def limit(size):
        import cupy

        cupy.get_default_memory_pool().set_limit(size)

    dense = random_sparse(40, 30)
    matrix = DistributedCSR.from_scipy(dense, 2)
    client.run(limit, 1)
    try:
        with pytest.raises(MemoryError, match="StreamedCSR"):
            (matrix @ np.ones((30, 1 << 15), "float32")).compute()
    finally:
        client.run(limit, 0)
    assert_all_products(matrix, dense)
