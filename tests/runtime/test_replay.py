"""A repeated call is replayed with no checks or choices, and every rule still holds."""

import concurrent.futures
import gc
import weakref

import numpy as np
import pytest
import torch
from forcing import CANDIDATES, forcing
from support import assert_product, assert_same, host, put, random_dense, skip_if_emulated, stall, with_row_lengths

import sparsegpu as sg
from sparsegpu.dense import call
from sparsegpu.runtime import replay

pytestmark = pytest.mark.gpu

S = with_row_lengths([0, 1, 3, 33, 200, 0, 2503, 40, 2, 650] * 4 + [0], 2503)
SQUARE = with_row_lengths([3, 0, 40, 7] * 10, 40)
ROWS, COLUMNS = S.shape


@pytest.fixture(params=["cupy", "torch"])
def make(request):
    def make(*shape, order="C", seed=1, dtype="float32"):
        array = random_dense(shape, dtype, order, seed)
        return put(array, "cuda") if request.param == "cupy" else torch.from_numpy(array).cuda()

    return make


@pytest.fixture
def whole_calls(monkeypatch):
    """Grows with each call that takes the whole path."""
    made, run = [], call.run
    monkeypatch.setattr(call, "run", lambda *given, **named: made.append(1) or run(*given, **named))
    return made


def recorded(run, *arrays):
    """After this, the like call is replayed. Each waits, so that what the first builds is complete."""
    for _ in range(3):
        host(run(*arrays))


CALLS = {
    "A @ B": (lambda a, b: a @ b, [(COLUMNS, 8)]),
    "A @ v": (lambda a, b: a @ b, [(COLUMNS,)]),
    "A @ stack": (lambda a, b: a @ b, [(2, COLUMNS, 3)]),
    "A.T @ G": (lambda a, g: a.T @ g, [(ROWS, 40)]),
    "X @ A": (lambda a, x: x @ a, [(40, ROWS)]),
    "mean": (lambda a, b: sg.matmul(a, b, reduce="mean", alpha=3), [(COLUMNS, 8)]),
    "max": (lambda a, b: sg.matmul(a, b, reduce="max", order="F"), [(COLUMNS, 8)]),
    "csrmm2": (lambda a, b, c: sg.csrmm2(a, b, c, transB=True, alpha=2, beta=0.5), [(8, COLUMNS), (ROWS, 8)]),
    "csrmmB": (lambda a, x, c: sg.csrmmB(x, a, c, transB=True), [(8, COLUMNS), (8, ROWS)]),
    "sddmm": (lambda a, x, y: sg.sddmm(a, x, y).data, [(ROWS, 12), (12, COLUMNS)]),
    "transpose": (lambda _, x: sg.transpose(x, [2, 0, 1]), [(5, 7, 9)]),
    "a plain copy": (lambda _, x, out: sg.transpose(x, (0, 1), out), [(5, 7), (5, 7)]),
    "einsum by cuBLAS": (lambda _, x, y: sg.einsum("ij,kj->ik", x, y), [(130, 40), (150, 40)]),
    "einsum of three": (lambda _, *them: sg.einsum("ij,jk,k->i", *them), [(30, 40), (40, 50), (50,)]),
    "einsum with a matrix": (lambda a, b: sg.einsum("ij,kj->ki", a, b), [(6, COLUMNS)]),
    "tensordot": (lambda _, x, y: sg.tensordot(x, y, 1), [(9, 4), (4, 3)]),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_replay_on_other_arrays_gives_the_bits_of_the_whole_path(make, whole_calls, monkeypatch, name):
    (run, shapes), matrix = CALLS[name], sg.CSRArray(S)

    def arrays(seed):
        return [make(*shape, seed=seed + number) for number, shape in enumerate(shapes)]

    recorded(run, matrix, *(first := arrays(0)))
    before, result = len(whole_calls), run(matrix, *arrays(5))
    assert len(whole_calls) == before
    for library in {replay.by_type[type(first[0])]}:
        monkeypatch.setattr(library, "signature", lambda array: None)
    expected = run(matrix, *arrays(5))
    assert len(whole_calls) == before + 1 and type(result) is type(expected)
    assert_same(result, host(expected))
    assert host(result).strides == host(expected).strides


@pytest.mark.parametrize("name", CANDIDATES)
def test_every_format_is_replayed(whole_calls, name):
    with forcing(name):
        recorded((matrix := sg.CSRArray(S).tuned()).__matmul__, put(random_dense((COLUMNS, 32)), "cuda"))
    before, b = len(whole_calls), put(random_dense((COLUMNS, 32), seed=2), "cuda")
    assert_product(matrix @ b, S, b)
    assert len(whole_calls) == before


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
@pytest.mark.parametrize("s", [S, SQUARE, with_row_lengths([5] * 70, 30)], ids=["hubs", "small", "even"])
def test_a_first_product_makes_no_plan_and_gives_the_bits_of_later_ones(make, whole_calls, s, dtype):
    b = make(s.shape[1], 24, dtype=dtype)
    sg.CSRArray(s) @ b  # after which the library is known
    matrix, before = sg.CSRArray(s), len(whole_calls)
    assert_product(first := matrix @ b, s, b)
    assert len(whole_calls) == before
    for _ in range(4):
        assert_same(matrix @ b, host(first))


def test_first_products_with_equal_statistics_read_their_own_arrays(make):
    for seed in range(3):
        s, b = (
            with_row_lengths(np.random.default_rng(seed).permutation(np.diff(S.indptr)), COLUMNS, seed=seed),
            make(COLUMNS, 8),
        )
        assert_product((matrix := sg.CSRArray(s)) @ b, s, b)
        assert_product(matrix.with_data(put(np.repeat(s.data, 2), "cuda")[::2]) @ b, s, b)
        assert_product(matrix.with_data(put(2 * s.data, "cuda")) @ b, 2 * s, b)
        with pytest.raises(ValueError, match="has 2502 rows"):
            sg.CSRArray(s) @ b[1:]


def test_a_minibatch_is_sorted_once_and_its_new_values_are_seen(cupy, monkeypatch):
    s = with_row_lengths([2, 0, 90] * 100, 4000)
    matrix, g = sg.CSRArray(s), put(random_dense((300, 8)), "cuda")
    first = host(matrix.T @ g)
    monkeypatch.delattr("sparsegpu.structure.transposition.transposition.sorted_by_column")
    for scale in 2, 4, 8, 16:
        matrix.data *= 2
        assert_same(matrix.T @ g, scale * first)
    assert_product(first, s.T, g)


def test_another_layout_type_or_option_is_another_call(make):
    matrix, wide = sg.CSRArray(S), make(COLUMNS, 12)
    recorded(sg.matmul, matrix, wide[:, :8])
    for b in wide[:, 1:9], wide[:, 4:], make(COLUMNS, 8), make(COLUMNS, 8, dtype="float64"):
        assert_product(sg.matmul(matrix, b), S, b)
    assert_product(sg.matmul(matrix, wide[:, :8], alpha=2), S, wide[:, :8], 2)
    with pytest.raises(ValueError, match="has 2502 rows"):
        sg.matmul(matrix, wide[1:, :8])


def test_a_scalar_in_an_array_is_read_at_each_call(make):
    matrix, b, alpha = sg.CSRArray(S), make(COLUMNS, 4), torch.ones(())
    for _ in range(5):
        alpha += 1
        assert_product(sg.matmul(matrix, b, alpha=alpha), S, b, float(alpha))


@pytest.mark.parametrize("shift", [0, 8, -39])
def test_an_out_that_comes_to_overlap_gives_the_out_of_place_result(make, shift):
    matrix, memory = sg.CSRArray(SQUARE), make(200, 4)
    recorded(sg.matmul, matrix, memory[:40], memory[40:80])
    recorded(sg.transpose, memory[:40], (0, 1), memory[40:80])
    b, out = memory[100:140], memory[100 + shift : 140 + shift]
    old = host(b).copy()
    assert_product(sg.matmul(matrix, b, out), SQUARE, old)
    old = host(b).copy()
    assert_same(sg.transpose(b, (0, 1), out), old)


def test_an_out_that_comes_to_overlap_the_values(cupy):
    matrix, b = sg.CSRArray(SQUARE), put(random_dense((40, 4)), "cuda")
    values = matrix.data
    recorded(sg.matmul, matrix, b, cupy.zeros((40, 4), "float32"))
    assert_product(sg.matmul(matrix, b, values[:160].reshape(40, 4)), SQUARE, b)


def test_operands_that_were_one_array_may_part(make, whole_calls):
    x, y = make(30, 7), make(30, 7, seed=2)
    recorded(sg.einsum, "ij,ij->j", x, x)
    before = len(whole_calls)
    np.testing.assert_allclose(host(sg.einsum("ij,ij->j", y, y)), (host(y) ** 2).sum(0), 1e-5)
    assert len(whole_calls) == before
    for first, second in (x, y), (y, x), (x, x):
        expected = (host(first) * host(second)).sum(0)
        np.testing.assert_allclose(host(sg.einsum("ij,ij->j", first, second)), expected, atol=1e-5)


def test_an_operand_that_was_the_matrixs_own_values(cupy):
    matrix, b = sg.CSRArray(SQUARE), put(random_dense((40,)), "cuda")
    recorded(matrix.__matmul__, matrix.data[:40])
    assert_product(matrix @ b, SQUARE, b)


def test_a_write_to_the_values_is_seen_in_both_directions(make):
    matrix, b, g = sg.CSRArray(S), make(COLUMNS, 4), make(ROWS, 4)
    for scale in 1, 2, 4:
        recorded(matrix.__matmul__, b), recorded(matrix.T.__matmul__, g)
        matrix.data *= 2
        assert_product(matrix @ b, 2 * scale * S, b)
        assert_product(matrix.T @ g, 2 * scale * S.T, g)


def test_replays_keep_no_operand_and_die_with_their_matrix_or_its_cache(cupy):
    matrix, g = sg.CSRArray(S), put(random_dense((ROWS, 4)), "cuda")
    twin = matrix.copy()
    recorded(matrix.T.__matmul__, g), recorded(twin.T.__matmul__, g)
    gc.disable()
    try:
        operand, transposed, pattern = map(weakref.ref, (g, matrix.T._pattern(), matrix._pattern()))
        del g
        matrix.clear_cache()
        assert operand() is None and transposed() is None
        recorded(matrix.__matmul__, put(random_dense((COLUMNS, 4)), "cuda"))
        del matrix, twin
        assert pattern() is None
    finally:
        gc.enable()


def test_the_table_is_bounded(cupy, monkeypatch):
    monkeypatch.setattr(replay, "MOST_REPLAYS", 4)
    matrix, b = sg.CSRArray(SQUARE), put(random_dense((40,)), "cuda")
    for alpha in range(1, 12):
        assert_product(sg.matmul(matrix, b, alpha=alpha), SQUARE, b, alpha)
        assert len(matrix._storage.replays) <= 4


def test_threads_replay_one_call_on_their_own_arrays(make):
    matrix, operands = sg.CSRArray(S), [make(COLUMNS, 4, seed=seed) for seed in range(24)]
    recorded(matrix.__matmul__, operands[0])
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        for b, result in zip(operands, threads.map(matrix.__matmul__, operands), strict=True):
            assert_product(result, S, b)


def test_running_out_of_memory_in_a_replay_gives_the_advice(cupy):
    def refuse(size):
        raise cupy.cuda.memory.OutOfMemoryError(size, 0)

    matrix, b = sg.CSRArray(S), put(random_dense((COLUMNS, 4)), "cuda")
    recorded(matrix.__matmul__, b)
    with cupy.cuda.using_allocator(refuse), pytest.raises(MemoryError, match="StreamedCSR"):
        matrix @ b


def test_a_replay_goes_on_the_current_stream_and_keeps_its_matrix_alive(cupy, whole_calls):
    matrix, b = sg.CSRArray(S), put(random_dense((COLUMNS, 4)), "cuda")
    recorded(matrix.__matmul__, b)
    before = len(whole_calls)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        late = b + b
        stall(stream)
        late += b
        result = matrix @ late
        assert not stream.done and len(whole_calls) == before
    del matrix
    squatters = [cupy.zeros(size, "int32") for size in (S.nnz, ROWS + 1) for _ in range(8)]
    stream.synchronize()
    assert_product(result, S, late)
    assert not any(host(array).any() for array in squatters)


def test_a_first_product_waits_for_nothing_and_another_stream_waits_for_its_plan(cupy):
    b = put(random_dense((COLUMNS, 4)), "cuda")
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        expected, matrix = host(sg.CSRArray(S) @ b), sg.CSRArray(S)
        stall(stream)
        first = matrix @ b
        assert not stream.done
    with cupy.cuda.Stream(non_blocking=True):
        assert_same(matrix @ b, expected)
    stream.synchronize()
    assert_same(first, expected)


def test_a_graph_captures_a_call_that_has_been_replayed(cupy):
    matrix, b = sg.CSRArray(S), put(random_dense((COLUMNS, 40), order="F"), "cuda")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        recorded(sg.matmul, matrix, b, out := matrix @ b)
        stream.begin_capture()
        sg.matmul(matrix, b, out)
        graph = stream.end_capture()
        squatters = [cupy.zeros(b.size, "float32") for _ in range(4)]
        b *= 2
        graph.launch()
        assert_product(out, S, b)
        assert not any(host(array).any() for array in squatters)


def test_a_tensor_is_still_checked_and_its_version_counted():
    skip_if_emulated("PyTorch's CUDA tensors")
    x, out = torch.randn(5, 7, device="cuda", dtype=torch.complex64), torch.empty(7, 5, device="cuda").cfloat()
    recorded(sg.transpose, x, None, out)
    version = out._version
    assert torch.equal(sg.transpose(x.conj(), None, out), x.T.conj()) and sg.transpose(x, None, out) is out
    assert out._version == version + 2
    with pytest.raises(ValueError, match="requires a gradient"):
        sg.transpose(x.clone().requires_grad_(), None, out)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(ValueError, match="requires a gradient"):
        sg.transpose(torch.autograd.forward_ad.make_dual(x, x), None, out)


def test_a_replay_notices_that_a_shared_tensor_was_resized():
    skip_if_emulated("PyTorch's CUDA tensors")
    arrays = tuple(torch.from_numpy(it).cuda() for it in (SQUARE.data, SQUARE.indices, SQUARE.indptr))
    matrix, b = sg.CSRArray(arrays, SQUARE.shape, copy=False), torch.ones(40, device="cuda")
    recorded(matrix.__matmul__, b)
    arrays[0].resize_(1 << 22)
    with pytest.raises(ValueError, match="has been resized"):
        matrix @ b


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_a_training_step_is_replayed_with_new_values(whole_calls, reduce):
    from sparsegpu.torch import spmm

    def step(device, seed):
        values, b = (torch.tensor(random_dense(it, seed=seed), device=device) for it in ((S.nnz,), (COLUMNS, 4)))
        result = spmm(matrices[device], b.requires_grad_(), values=values.requires_grad_(), reduce=reduce)
        return [it.cpu() for it in (result, *torch.autograd.grad(result, (values, b), result.detach()))]

    matrices = {device: sg.CSRArray(S, device=device) for device in ("cpu", "cuda")}
    for seed in range(4):
        step("cuda", seed)
    before, found = len(whole_calls), step("cuda", 9)
    assert len(whole_calls) - before == (reduce == "mean")  # which looks up its rows' shares
    torch.testing.assert_close(found, step("cpu", 9), rtol=1e-4, atol=1e-3)
