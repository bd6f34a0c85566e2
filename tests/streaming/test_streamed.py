"""A matrix that stays on the host, in blocks so small that every product has many."""

import pickle
import threading

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from streaming.checks import assert_all_products
from support import (
    EXACT,
    FLOATING,
    assert_product,
    assert_same,
    host,
    put,
    random_dense,
    random_sparse,
    run_python,
    run_script,
    skip_if_emulated,
    stall,
    with_row_lengths,
)

import sparsegpu as sg
from sparsegpu.runtime.transfer import page_locks, staged_copy


@given(
    st.sampled_from([0, 1, 7, 40]),
    st.sampled_from([0, 1, 23]),
    st.sampled_from([0, 1, 4]),
    st.sampled_from([0, 0.3, 1]),
    st.sampled_from([1, 700, 3000, None]),
    st.sampled_from("CF"),
    st.booleans(),
)
def test_every_product_matches_numpy(device, rows, columns, width, density, block_bytes, order, on_host):
    dense = random_sparse(rows, columns, density=density)
    matrix = sg.StreamedCSR(scipy.sparse.csr_array(dense), block_bytes, device=device)
    assert_all_products(matrix, dense, "cpu" if on_host else device, width, order)


@pytest.mark.parametrize("dtype", FLOATING, ids=str)
def test_each_floating_type_is_rounded_once(device, dtype):
    dense = random_sparse(90, 20, dtype)
    assert_all_products(sg.StreamedCSR(dense, 2000, device=device), dense)


@pytest.mark.parametrize("dtype", [EXACT[0], EXACT[1], EXACT[-1]], ids=str)
def test_exact_types_wrap_as_in_numpy(device, dtype):
    dense, g = random_sparse(60, 20, dtype), random_dense((60, 2), dtype)
    matrix = sg.StreamedCSR(dense, 1000, device=device)
    assert_same(matrix.T @ put(g, device), dense.T @ g)
    assert_same(matrix @ g[:20], dense @ g[:20])
    assert (matrix @ np.ones(20, "float16")).dtype == "float16"


def test_many_blocks_keep_single_precision_accurate(device):
    skip_if_emulated("great sizes", device)
    dense, g = np.full((1500, 2), 0.1, "float32"), np.ones(1500, "float32")
    assert_product(sg.StreamedCSR(dense, 1, device=device).T @ g, dense.T, g)


@pytest.mark.parametrize("on_host", [False, True])
def test_vectors_stacks_and_odd_strides(device, on_host):
    dense = random_sparse(30, 20)
    matrix, place = sg.StreamedCSR(dense, 1500, device=device), "cpu" if on_host else device
    for shape in [(20,), (2, 20, 3)]:
        assert_product(matrix @ put(b := random_dense(shape), place)[..., ::-1], dense, b[..., ::-1])
    for shape in [(30,), (2, 3, 30)]:
        assert_product(put(x := random_dense(shape), place)[..., ::-1] @ matrix, x[..., ::-1], dense)
    assert_product(matrix.T @ put(g := random_dense((2, 30, 4)), place), dense.T, g)


@pytest.mark.parametrize("library", ["torch", "jax"])
def test_the_result_is_of_the_operands_kind(device, library):
    module, dense, b = pytest.importorskip(library), random_sparse(30, 30), random_dense((30, 30))
    if library == "torch":
        skip_if_emulated("PyTorch's CUDA tensors", device)
        operand = module.asarray(b, device=device)
    else:
        operand = module.device_put(b, module.devices(device)[0])
    matrix = sg.StreamedCSR(dense, 3000, device=device)
    for result, factors in (matrix @ operand, (dense, b)), (operand @ matrix, (b, dense)):
        assert type(result) is type(operand)
        assert_product(result, *factors)


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "lil", "ours"])
def test_each_kind_of_source(device, form):
    dense = random_sparse(40, 25)
    source = sg.CSRArray(dense, device="cpu") if form == "ours" else scipy.sparse.csr_matrix(dense).asformat(form)
    matrix = sg.StreamedCSR(source, 1500, device=device)
    assert (matrix.shape, matrix.T.shape, matrix.ndim, matrix.dtype) == ((40, 25), (25, 40), 2, "float32")
    assert matrix.nnz == source.nnz and matrix.T.T is matrix and matrix.device.startswith(device)
    assert repr(matrix).startswith(f"<StreamedCSR 40 x 25, {source.nnz} stored entries of float32")
    assert_all_products(matrix, dense)


def mapped(folder, s, index="int64"):
    for name, dtype in ("data", ">f4"), ("indices", index), ("indptr", index):
        np.save(folder / name, getattr(s, name).astype(dtype))
    return tuple(np.load(folder / f"{name}.npy", "r") for name in ("data", "indices", "indptr"))


@pytest.mark.parametrize("index", ["uint16", "int32", "int64", ">u8"])
def test_memory_mapped_arrays_are_read_where_they_are(device, tmp_path, index, monkeypatch):
    monkeypatch.setattr(staged_copy, "pieces", lambda *given, cut=staged_copy.pieces: cut(*given[:3], 256))
    s = with_row_lengths([0, 3, 290, 17] * 10, 300)
    matrix = sg.StreamedCSR(mapped(tmp_path, s, index), 8000, shape=(40, 310), device=device)
    np.load(tmp_path / "data.npy", "r+")[:] *= 2
    assert_all_products(matrix, np.pad(2 * s.toarray(), ((0, 0), (0, 10))), width=80)
    assert sg.StreamedCSR(mapped(tmp_path, s, index), device=device).shape == (40, 300)


def test_unsorted_rows_and_duplicates_count_as_in_scipy(device):
    s = scipy.sparse.csr_array((random_dense(600), np.arange(600) * 7 % 11, np.arange(0, 601, 20)), (30, 11))
    matrix, b, g = sg.StreamedCSR(s, 2000, device=device), random_dense((11, 2)), random_dense((30, 2))
    np.testing.assert_allclose(matrix @ b, s @ b, atol=1e-5)
    np.testing.assert_allclose(matrix.T @ g, s.T @ g, atol=1e-5)
    assert not s.has_canonical_format


def test_a_source_that_scipy_compacts_in_place_is_followed(device):
    s = with_row_lengths([9] * 30, 20)
    matrix = sg.StreamedCSR(s, 600, device=device)
    s.data[::4] = 0
    s.eliminate_zeros()
    assert matrix.nnz == s.nnz
    assert_all_products(matrix, s.toarray())
    s.indptr[-1] = 1000
    with pytest.raises(ValueError, match="indptr has been overwritten"):
        matrix @ np.ones(20)


def test_non_finite_numbers_reach_only_their_own_results(device):
    s, g = scipy.sparse.csr_array(random_sparse(40, 40, density=0.1)), random_dense((40, 2))
    g[5, 0], g[30, 1] = np.inf, np.nan
    matrix = sg.StreamedCSR(s, 500, device=device)
    np.testing.assert_allclose(matrix @ g, s @ g, atol=1e-5)
    np.testing.assert_allclose(matrix.T @ g, s.T @ g, atol=1e-5)


def test_threads_share_a_matrix_and_get_the_same_bits(device):
    matrix = sg.StreamedCSR(with_row_lengths([50] * 200, 300), 20_000, device=device)
    g, results = random_dense((200, 4)), []
    threads = [threading.Thread(target=lambda: results.append(matrix @ (matrix.T @ g))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_same(np.array(results), np.array([matrix @ (matrix.T @ g)] * 4))


@pytest.mark.parametrize(
    ("source", "keywords", "error", "words"),
    [
        (([1.0], [3], [0, 1]), {"shape": (1, 3)}, ValueError, "indices holds 3"),
        (([1.0], [-1], [0, 1]), {"shape": (1, 3)}, ValueError, "indices holds -1"),
        (([1.0], [1 << 32], [0, 1]), {"shape": (1, 3)}, ValueError, "indices holds 4294967296"),
        (([1.0], [0], [0, 2, 1]), {}, ValueError, "indptr must not fall"),
        (np.eye(2), {"block_bytes": 0}, ValueError, "block_bytes must be at least 1, not 0"),
        (np.eye(2), {"block_bytes": "1 GB"}, TypeError, "block_bytes must be an integer"),
        ("a.npz", {}, TypeError, "source must be a sparse matrix"),
    ],
)
def test_a_bad_source_is_named(source, keywords, error, words):
    with pytest.raises(error, match=words):
        sg.StreamedCSR(source, device="cpu", **keywords)


def test_bad_operands_are_named(device):
    torch, matrix = pytest.importorskip("torch"), sg.StreamedCSR(np.ones((3, 2)), device=device)
    with pytest.raises(ValueError, match="the right operand has 3 rows, but the left operand has 2 columns"):
        matrix @ np.ones(3)
    with pytest.raises(ValueError, match="the left operand has 2 columns, but the right operand has 3 rows"):
        np.ones(2) @ matrix
    with pytest.raises(ValueError, match="requires a gradient"):
        matrix @ torch.ones(2, requires_grad=True)
    with pytest.raises(TypeError, match="can't be pickled"):
        pickle.dumps(matrix)


@pytest.mark.parametrize(("name", "by"), [("indices", 1000), ("indices", 1 << 32), ("indptr", 1 << 32)])
def test_a_structure_that_goes_bad_later_is_an_error_that_leaves_the_matrix_usable(device, name, by):
    s = with_row_lengths([9] * 60, 20)
    s.indices, s.indptr = s.indices.astype("int64"), s.indptr.astype("int64")
    matrix = sg.StreamedCSR(s, 3000, device=device)
    getattr(s, name)[1] += by
    with pytest.raises(ValueError, match=f"{name} (holds|must not fall)"):
        matrix @ np.ones(20)
    getattr(s, name)[1] -= by
    assert_all_products(matrix, s.toarray())


def test_a_thread_may_outlive_the_main_one(device):
    script = f"""
        import threading, numpy as np, sparsegpu as sg
        matrix = sg.StreamedCSR(np.eye(2), 1, device="{device}")
        matrix @ np.ones(2)

        def late():
            threading.main_thread().join()
            print(matrix @ np.ones(2))

        threading.Thread(target=late).start()
    """
    assert run_script(script) == "[1. 1.]\n"


@pytest.mark.parametrize("is_long", [False, True])
def test_only_a_long_run_shows_progress(is_long):
    code = (
        f"import numpy, sparsegpu; sparsegpu.files.opening.PATIENCE = {1e-6 if is_long else 60};"
        "sparsegpu.StreamedCSR(numpy.eye(9), 1, device='cpu') @ numpy.ones(9)"
    )
    done = run_python("-c", code, TQDM_DISABLE="", TQDM_MININTERVAL="0")
    assert (done.returncode, "Multiplying" in done.stderr, done.stdout) == (0, is_long, "")


@pytest.mark.gpu
@pytest.mark.parametrize("index", ["int32", "int64"])
@pytest.mark.parametrize(("length", "width"), [(1, 1), (3, 32), (400, 32), (400, 1), (20_000, 200)])
def test_gpu_memory_stays_within_the_budget(cupy, length, width, index):
    if length * width > 400:
        skip_if_emulated("great sizes")
    columns, block_bytes, rows = 20_000, 2 << 20, min(4_400_000 // length, 200_000)
    indices = (np.arange(length) * (columns // length) + np.arange(rows)[:, None] % (columns // length)).ravel()
    s = scipy.sparse.csr_array((random_dense(len(indices)), indices, np.arange(rows + 1) * length), (rows, columns))
    s.indices, s.indptr = s.indices.astype(index), s.indptr.astype(index)
    matrix, pool = sg.StreamedCSR(s, block_bytes), cupy.cuda.MemoryPool()
    b, g = random_dense((columns, width)), random_dense((rows, width))
    pool.set_limit(4 * block_bytes + 3 * b.nbytes + 40 * columns)
    with cupy.cuda.using_allocator(pool.malloc):
        assert_product(matrix @ b, s, b)
        assert_product(matrix.T @ g, s.T, g)
    assert pool.used_bytes() == 0 < pool.total_bytes()


def test_only_most_of_a_large_allocation_of_numpys_is_locked(tmp_path, monkeypatch):
    monkeypatch.setattr(page_locks, "LEAST_BYTES", 100)
    np.save(tmp_path / "a.npy", array := np.zeros(100))
    assert page_locks.page_lock_of(array[10:]) is page_locks.page_lock_of(array) is not None
    for other in array[:40], array[::2], np.zeros(9), np.asarray(np.load(tmp_path / "a.npy", "r")):
        assert page_locks.page_lock_of(other) is None


def test_a_fork_while_another_thread_locks_pages_does_not_hang_the_child():
    script = """
        import os, signal, threading, warnings, numpy as np
        from sparsegpu.runtime.transfer import page_locks

        page_locks._changing.acquire()
        threading.Timer(0.2, page_locks._changing.release).start()
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
        signal.alarm(20)
        lock = page_locks.page_lock_of(np.empty(page_locks.LEAST_BYTES, "uint8"))
        if not child:
            os._exit(lock is None)
        print(os.wait()[1])
    """
    assert run_script(script) == "0\n"


@pytest.mark.gpu
@pytest.mark.parametrize("index", ["int32", "int64"])
def test_a_source_is_locked_while_a_matrix_uses_it_but_not_across_a_fork(index):
    script = f"""
        import os, warnings, numpy as np, scipy.sparse, sparsegpu as sg
        from cuda.bindings import driver
        from support import assert_product, random_dense

        def is_locked():
            return [not driver.cuMemHostGetFlags(array.ctypes.data)[0] for array in (s.data, s.indices)]

        indices, indptr = np.tile(np.arange(3000, dtype="{index}"), 3000), np.arange(3001, dtype="{index}") * 3000
        s, b = scipy.sparse.csr_array((random_dense(9_000_000), indices, indptr)), random_dense((3000, 3))
        first, second = sg.StreamedCSR(s), sg.StreamedCSR(s, 15 << 20)
        assert_product(first @ b, s, b)
        del first
        assert is_locked() == [True, True]
        s.data *= 2
        assert_product(second.T @ b, s.T, b)
        assert_product(sg.CSRArray(s) @ b, s, b)
        warnings.simplefilter("ignore", DeprecationWarning)
        if not os.fork():
            del second
            os._exit(int(s.indices[-1] != 2999))
        assert os.wait()[1] == 0 and is_locked() == [False, False]
        assert_product(second @ b, s, b)
        assert is_locked() == [True, True]
        del second
        print(is_locked())
    """
    assert run_script(script) == "[False, False]\n"


@pytest.mark.gpu
def test_it_follows_a_slow_producer_on_another_stream(cupy):
    skip_if_emulated("streams and graphs")
    torch, dense, g = pytest.importorskip("torch"), random_sparse(50, 30), random_dense((50, 4))
    matrix, source = sg.StreamedCSR(dense, 2000), torch.asarray(g, device="cuda")
    matrix.T @ source
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        operand = torch.zeros_like(source)
        stall(stream)
        result = host(matrix.T @ operand.copy_(source))
    assert_product(result, dense.T, g)


@pytest.mark.gpu
def test_a_source_on_the_gpu_and_a_capture_are_refused(cupy):
    with pytest.raises(ValueError, match="source must be in host memory, but it is on cuda"):
        sg.StreamedCSR(sg.CSRArray(np.eye(2)))
    matrix, x = sg.StreamedCSR(np.eye(2)), cupy.ones(2)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        with pytest.raises(RuntimeError, match="can't be captured"):
            matrix @ x
        stream.end_capture()


@pytest.mark.gpu
@pytest.mark.parametrize("step", ["build", "product", "transposed", "selection", "streamed"])
def test_running_out_of_memory_points_to_streaming_and_leaves_the_matrix_usable(cupy, step):
    s = with_row_lengths([300] * 400, 400)
    matrix, b, pool = sg.CSRArray(s), random_dense((400, 500)), cupy.cuda.MemoryPool()
    steps = {
        "build": lambda: sg.CSRArray(s) @ b,
        "product": lambda: matrix @ b,
        "transposed": lambda: matrix.T.get().T @ b,
        "selection": lambda: matrix[np.arange(400)] @ b,
        "streamed": lambda: sg.StreamedCSR(s) @ b,
    }
    pool.set_limit(200_000)
    with cupy.cuda.using_allocator(pool.malloc), pytest.raises(MemoryError) as caught:
        steps[step]()
    assert str(caught.value).count("sparsegpu.StreamedCSR") == 1
    assert_product(steps[step](), s, b)
    assert_product(matrix.T @ b, s.T, b)


@pytest.mark.parametrize("width", [1, 3, 32])
def test_blocks_that_reach_few_of_very_many_columns(device, width):
    source = with_row_lengths([0, 1, 900, 40, 3] * 6, 150_001)
    source.indices[source.indptr[2:-1:5]] = 77  # one that many rows have
    g = random_dense((30, width))
    assert_product(sg.StreamedCSR(source, 30_000, device=device).T @ put(g, device), source.T, g)
