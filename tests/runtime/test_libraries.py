"""Operands from NumPy, PyTorch and JAX. PyCUDA needs processes of its own: see test_pycuda.py."""

import os

import numpy as np
import pytest
import torch
from support import FLOATING, assert_product, assert_same, host, matrix_on, put, random_dense, run_script

import sparsegpu as sg

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture(params=["cpu", "beside the matrix"])
def site(request, device):
    return "cpu" if request.param == "cpu" else device


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


def tensor(array, site):
    if array.dtype.name == "bfloat16":
        return torch.tensor(array.astype("float32"), device=site).bfloat16()
    return torch.tensor(array, device=site)


@pytest.mark.parametrize("order", "CF")
def test_host_arrays_go_to_the_matrix_and_come_back(device, algorithm, order):
    matrix, a = matrix_on(device, 11, 7)
    b, frame = random_dense((7, 10), order=order)[::-1, ::2], random_dense((11, 10), order=order, seed=2)
    result = sg.matmul(matrix, b, order=order, algorithm=algorithm)
    assert type(result) is np.ndarray and np.isfortran(result) == (order == "F")
    assert_product(result, a, b)
    for beta in (0, 0.5):
        written = frame.copy(order="K")
        sg.matmul(matrix, b, written[:, ::2], beta=beta, algorithm=algorithm)
        assert_product(written[:, ::2], a, b, 1, beta, frame[:, ::2])
        assert_same(written[:, 1::2], frame[:, 1::2])


@pytest.mark.parametrize("dtype", FLOATING, ids=str)
def test_pytorch_tensors_give_tensors(device, site, algorithm, dtype):
    matrix, a = matrix_on(device, 11, 7, dtype)
    b, x = random_dense((7, 5), dtype), random_dense((11, 5), dtype)
    right = sg.matmul(matrix, tensor(b, site), order="F", algorithm=algorithm)
    left = tensor(x, site).T @ matrix
    assert right.T.is_contiguous() and left.is_contiguous()
    assert (right.device.type, left.device.type, host(right).dtype) == (site, site, dtype)
    assert_product(right, a, b)
    assert_product(left, x.T, a)


def test_the_output_may_come_from_another_library(device, site):
    (matrix, a), b = matrix_on(device, 11, 7), random_dense((7, 5))
    assert_product(sg.matmul(matrix, put(b, device), torch.empty(11, 5, device=site)), a, b)
    assert_product(sg.matmul(matrix, tensor(b, site), put(np.empty((11, 5), "float32"), device)), a, b)


def test_a_lazily_conjugated_tensor(device, site):
    (matrix, a), b = matrix_on(device, 7, 7, "complex64"), random_dense((7, 5), "complex64")
    lazy = tensor(b, site).conj()
    assert_product(matrix @ lazy, a, b.conj())
    assert_product(matrix @ lazy.imag, a, -b.imag)
    with pytest.raises(ValueError, match="lazily conjugated"):
        sg.matmul(matrix, tensor(b, site), lazy)


def test_a_tensor_that_needs_a_gradient_is_refused(device, site):
    matrix, a = matrix_on(device, 7, 7)
    plain, learned = torch.ones(7, device=site), torch.nn.Parameter(torch.ones(7, device=site))
    for call in [
        lambda: sg.matmul(matrix, learned),
        lambda: sg.sddmm(matrix, learned[:, None], plain[None]),
        lambda: matrix.multiply(learned),
        lambda: sg.matmul(matrix, plain, learned),
        lambda: matrix.with_data(torch.ones(matrix.nnz, requires_grad=True)),
        lambda: sg.matmul(matrix, plain, alpha=learned[0]),
    ]:
        with pytest.raises((ValueError, TypeError), match="requires a gradient"):
            call()
    with torch.no_grad():
        assert_product(matrix @ learned, a, np.ones(7))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_forward_mode_tangent_is_refused(device):
    with torch.autograd.forward_ad.dual_level(), pytest.raises(ValueError, match="requires a gradient"):
        sg.matmul(matrix_on(device, 7, 7)[0], torch.autograd.forward_ad.make_dual(torch.ones(7), torch.ones(7)))


def test_autograd_notices_that_an_output_was_overwritten(device, site):
    saved, weight = torch.ones(7, device=site), torch.ones(7, device=site, requires_grad=True)
    loss = (saved * weight).sum()
    sg.matmul(matrix_on(device, 7, 7)[0], torch.ones(7, device=site), saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_mode(device, site):
    matrix, a = matrix_on(device, 7, 7)
    with torch.inference_mode():
        assert_product(matrix @ torch.ones(7, device=site), a, np.ones(7))


@pytest.mark.parametrize("dtype", FLOATING[:4], ids=str)
def test_jax_arrays_give_jax_arrays(device, site, jax, dtype):
    matrix, a = matrix_on(device, 11, 7, dtype)
    place, narrow = jax.devices(site)[0], "float32" if dtype == "float64" else dtype
    b, x = random_dense((7, 5), narrow), random_dense((2, 5, 11), narrow)
    right, left = matrix @ jax.device_put(b, place), jax.device_put(x, place) @ matrix
    assert isinstance(right, jax.Array) and (right.dtype, right.device, left.device) == (dtype, place, place)
    assert_product(right, a, b)
    assert_product(left, x, a)


def test_jax_arrays_are_never_written(device, site, jax):
    matrix = sg.CSRArray(np.eye(3, dtype="float32"), device=device)
    ones = jax.device_put(np.ones(3, "float32"), jax.devices(site)[0])
    with pytest.raises(ValueError, match="JAX array, which is immutable"):
        sg.matmul(matrix, ones, ones)
    other = matrix.with_data(ones)
    other.data *= 2
    first, second = matrix @ ones, other @ ones
    assert [host(array).tolist() for array in (ones, first, second)] == [[1] * 3, [1] * 3, [2] * 3]


def test_calls_that_jax_cant_follow_refuse_its_tracers(device, jax):
    matrix, streamed = sg.CSRArray(np.eye(3), device=device), sg.StreamedCSR(np.eye(3), device=device)
    for call in lambda x: sg.matmul(matrix, x), matrix.with_data, sg.transpose, lambda x: streamed @ x:
        with pytest.raises(TypeError, match="being traced by JAX; .* sparsegpu.jax"):
            jax.make_jaxpr(call)(np.ones(3, "float32"))


def test_a_tensor_that_only_wraps_others_is_refused(device):
    class Wrapper(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    with pytest.raises(TypeError, match="b is a Wrapper, which has no memory of its own"):
        sg.matmul(sg.CSRArray(np.eye(2), device=device), Wrapper._make_wrapper_subclass(Wrapper, (2,), device=device))


@pytest.mark.parametrize(
    ("module", "version", "use", "need"),
    [
        ("torch", "2.7.1+cu126", "import sparsegpu.torch", "PyTorch 2.8"),
        ("torch", "1.13.1", "A @ torch.ones(2)", "PyTorch 2.8"),
        ("torch", "2.7.0a0", "sparsegpu.transpose(torch.ones(2))", "PyTorch 2.8"),
        ("jax", "0.7.2", "A @ jax.numpy.ones(2)", "JAX 0.8"),
        ("jax", "0.6.0", "import sparsegpu.jax", "JAX 0.8"),
    ],
)
def test_a_library_that_is_too_old_is_refused_by_name(module, version, use, need):
    pytest.importorskip(module)
    script = f"""
        import numpy, sparsegpu, {module}
        {module}.__version__, A = "{version}", sparsegpu.CSRArray(numpy.eye(2), device="cpu")
        try:
            {use}
        except ImportError as error:
            print(error)
    """
    assert run_script(script, JAX_PLATFORMS="cpu") == f"sparsegpu needs {need} or later, but {version} is installed\n"


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_pytorch_geometrics_indices(device, site):
    if not hasattr(torch.jit, "script"):
        pytest.skip("PyTorch Geometric needs torch.jit.script, which this PyTorch lacks")
    geometric = pytest.importorskip("torch_geometric")
    edges = geometric.EdgeIndex([[0, 0, 2], [1, 2, 0]], sparse_size=(3, 3), sort_order="row", device=site)
    values, dense = torch.tensor([1.0, 2, 3], device=site), np.array([[0, 1, 2], [0, 0, 0], [3, 0, 0]], "float32")
    for source in (values, edges), (values, (edges[0], edges[1])), (values, *edges.get_csr()[0][::-1]):
        assert_same(sg.CSRArray(source, (3, 3), device=device, copy=False).toarray(), dense)
    matrix = sg.CSRArray((values, edges), device=device)
    assert_same(matrix[edges[1]].toarray(), dense[[1, 2, 0]])
    assert_same(matrix[:, geometric.Index([2, 0], device=site)].toarray(), dense[:, [2, 0]])


def test_pandas_columns_are_masks_indices_and_triplets(device):
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame({"i": [2, 0, 1], "j": [0, 0, 2], "w": [1.0, 2, 3], "kind": [*"uvu"]}, index=[7, 5, 6])
    matrix = sg.CSRArray((table.w, (table.i, table.j)), device=device)
    dense = np.array([[2.0, 0, 0], [0, 0, 3], [1, 0, 0]])
    assert_same(matrix[table.kind == "u"].toarray(), dense[[0, 2]])
    assert_same(matrix[:, (table.w > 1).astype("boolean")].toarray(), dense[:, 1:])
    assert_same(matrix[table.i].toarray(), dense[[2, 0, 1]])
    assert_same(matrix[pandas.Index([1, 1])].toarray(), dense[[1, 1]])
    with pytest.raises(TypeError, match="the row index has the type object"):
        matrix[pandas.Series([True, None, False], dtype="boolean")]


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["csr", "csc", "coo"])
def test_cupys_sparse_arrays(form):
    matrix, dense = matrix_on("cuda", 6, 5)
    source = getattr(pytest.importorskip("cupyx.scipy.sparse"), f"{form}_array")(matrix.to_cupy())
    assert_same(sg.CSRArray(source).toarray(), dense)
    assert_same((matrix + source).toarray(), 2 * dense)


@pytest.mark.gpu
def test_cupy_gets_64_bit_indices_where_32_would_not_do():
    wide = sg.CSRArray(([1.0, 2.0], [5, 2**40 - 1], [0, 2]), (1, 2**40)).to_cupy()
    assert (wide.shape, wide.indices.tolist(), wide.data.tolist()) == ((1, 2**40), [5, 2**40 - 1], [1, 2])


def test_a_pandas_frame_is_an_operand_of_every_product(device):
    members = pytest.importorskip("pandas").get_dummies([*"uvuvv"], dtype="boolean")
    matrix, dense = matrix_on(device, 5, 3)
    for sums in matrix.T @ members, sg.matmul(members.T, matrix).T, sg.StreamedCSR(dense, device=device).T @ members:
        assert_product(sums, dense.T, members.to_numpy(bool))
