"""XLA's own stream and GPU buffers, which the emulator does not have."""

import concurrent.futures
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax_support import assert_close, jax_gpu
from support import matrix_on, random_dense, run_script, skip_if_emulated, stall

from sparsegpu.jax import sddmm, spmm

pytestmark = pytest.mark.gpu


@pytest.fixture
def b():
    return jax.device_put(random_dense((300, 32)), jax_gpu())


def warmed(function, *arrays):
    compiled = jax.jit(function)
    for _ in range(6):
        jax.block_until_ready(compiled(*arrays))
    return compiled


def test_a_stream_that_cupy_was_told_to_use_stays_current(b, cupy):
    skip_if_emulated("streams and graphs")
    (matrix, a), stream = matrix_on("cuda", 300, 300), cupy.cuda.Stream(non_blocking=True)
    stream.use()
    try:
        assert_close(matrix @ b, a @ np.asarray(b))
        assert cupy.cuda.get_current_stream().ptr == stream.ptr
    finally:
        cupy.cuda.Stream.null.use()


@pytest.mark.parametrize("kind", ["plain", "writable", "tuned"])
def test_a_compiled_step_does_not_wait_for_the_gpu(b, kind):
    matrix, a = matrix_on("cuda", 300, 300)
    if kind == "writable":
        matrix.data *= 1
    matrix = matrix.tuned() if kind == "tuned" else matrix

    def loss(b):
        return spmm(matrix, matrix @ b, values=sddmm(matrix, b, b.T)).sum()

    def after_long_work(b, weights):
        for _ in range(40):
            weights = jnp.tanh(jnp.matmul(weights, weights, precision="highest"))
        late = b * (weights[0, 0] > 0)
        return matrix @ late, jax.grad(loss)(late)

    weights = jnp.ones((6144, 6144), device=b.device)
    product, gradient = warmed(after_long_work, b, weights)(b, weights)
    assert not product.is_ready()
    assert_close((product, gradient), (a @ np.asarray(b), jax.grad(loss)(b)))


def test_a_write_that_is_still_queued_is_seen(b, cupy):
    matrix, a = matrix_on("cuda", 300, 300)
    values = matrix.data
    both = warmed(lambda b: (matrix @ b, matrix.T @ b), b)
    values *= 1  # loads CuPy's kernel, which may wait
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stall(stream)
        values *= 2
        found = both(b)
        assert not stream.done
        values *= 2  # too late for that call
    assert_close(found, (2 * a @ np.asarray(b), 2 * a.T @ np.asarray(b)))
    stream.synchronize()


def test_cupys_current_stream_is_left_as_it_was(b, cupy):
    (matrix, a), stream = matrix_on("cuda", 300, 300), cupy.cuda.Stream()
    stream.use()
    try:
        assert_close(jax.jit(lambda b: matrix @ b)(b), a @ np.asarray(b))
        assert cupy.cuda.get_current_stream() is stream
    finally:
        cupy.cuda.Stream.null.use()


def test_threads_share_a_compiled_function(b):
    matrix, a = matrix_on("cuda", 300, 300)
    turned = jax.jit(lambda b: matrix.T @ (matrix @ b))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda scale: turned(scale * b), range(1, 41)))
    assert_close(results, [scale * (a.T @ (a @ np.asarray(b))) for scale in range(1, 41)])


def test_a_matrix_that_is_dropped_outlasts_its_queued_product(b, cupy):
    def start(matrix):
        def late(b, weights):
            for _ in range(40):
                weights = jnp.tanh(weights @ weights)
            return matrix @ (b * (weights[0, 0] > 0))

        return warmed(late, b, weights)(b, weights)

    weights, (matrix, a) = jnp.ones((6144, 6144), device=b.device), matrix_on("cuda", 300, 300)
    result, nnz = start(matrix), matrix.nnz
    del matrix
    jax.clear_caches()
    gc.collect()
    reused = [cupy.zeros(nnz, "float32") for _ in range(8)]
    assert_close(result, a @ np.asarray(b))
    assert not any(it.any() for it in reused)


def test_a_matrix_on_the_cpu_takes_gpu_arrays_through_the_host(b):
    matrix, a = matrix_on("cpu", 300, 300)
    step = jax.value_and_grad(lambda b: (spmm(matrix, b) ** 2).sum())
    for _, gradient in step(b), jax.jit(step)(b):
        assert gradient.device == b.device
        assert_close(gradient, 2 * a.T @ (a @ np.asarray(b)))


@pytest.mark.parametrize(
    "setting", [{"XLA_FLAGS": "--xla_gpu_graph_min_graph_size=1"}, {"PJRT_GPU_ENABLE_ASYNC_DISPATCH": "1"}], ids=str
)
def test_among_xlas_cuda_graphs_and_on_its_own_thread(setting):
    skip_if_emulated("JAX's GPU arrays")
    jax_gpu()
    script = """
        import jax, numpy, sparsegpu
        A = sparsegpu.CSRArray(numpy.tri(50, dtype="float32"), device="cuda")
        step, x = jax.jit(lambda x: (A.T @ (A @ (x + 1) + 1)).max()), jax.numpy.zeros((50, 4))
        for turn in range(6):
            print(int(step(x)))
            if turn > 2:
                A.data += 1
    """
    expected = [scale * (scale * 1275 + 50) for scale in (1, 1, 1, 1, 2, 3)]
    assert list(map(int, run_script(script, TF_CPP_MIN_LOG_LEVEL="3", **setting).split())) == expected
