"""The error of a float32 sum does not grow with its length. All terms are positive, so none cancels."""

import numpy as np
import pytest
import scipy.sparse
import torch
from forcing import CANDIDATES, forcing
from support import host, precise, put, skip_if_emulated

import sparsegpu as sg
from sparsegpu.torch import spmm

BOUND = 4e-6  # of a result: the share that `assert_product` allows


def positive(shape, dtype="float32", seed=0):
    return (0.5 + np.random.default_rng(seed).random(shape, "float32")).astype(dtype)


def assert_near(result, expected, bound=BOUND):
    assert (abs(precise(result) - expected) / abs(expected)).max() <= bound


@pytest.mark.parametrize(("dtype", "depth"), [("float32", 1 << 22), ("float32", (1 << 20) + 1), ("complex64", 1 << 20)])
@pytest.mark.parametrize("is_constant", [False, True])
def test_a_deep_sampled_product(device, dtype, depth, is_constant):
    x, y = (np.full((2, depth), 0.1, dtype) if is_constant else positive((2, depth), dtype, seed) for seed in (0, 1))
    result = sg.sddmm(sg.CSRArray(np.ones((2, 2)), device=device), put(x, device), put(y, device).T)
    assert_near(result.toarray(), precise(x) @ precise(y).T)


@pytest.mark.parametrize("width", [1, 32])
def test_the_gradient_of_a_maximum_at_a_hub_column(device, width):
    rows = (1 << 23) // (1 + width // 4)
    matrix = sg.CSRArray(scipy.sparse.csr_array(np.ones((rows, 1), "float32")), device=device)
    x = torch.ones(1, width, device=device, requires_grad=True)
    spmm(matrix, x, reduce="max").backward(torch.full((rows, width), 0.1, device=device))
    assert_near(x.grad, np.full((1, width), rows * float(np.float32(0.1))))


@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_the_gradient_of_values_over_a_huge_batch(device, reduce):
    width, values = 1 << (20 if device == "cuda" else 14), torch.ones(2, device=device, requires_grad=True)
    x = torch.full((2, width), 0.1, device=device)
    spmm(sg.CSRArray(np.eye(2), device=device), x, values=values, reduce=reduce).sum().backward()
    assert_near(values.grad, np.full(2, width * float(np.float32(0.1))))


@pytest.mark.parametrize("site", ["cpu", "beside the matrix"])
def test_many_duplicates_of_one_entry(device, site):
    count, site = 1 << 20, "cpu" if site == "cpu" else device
    values, places = put(np.full(count, 0.1, "float32"), site), put(np.zeros(count, "int32"), site)
    for source in (values, (places, places)), (values, places, [0, count]):
        assert_near(sg.CSRArray(source, (1, 1), device=device).data, count * float(np.float32(0.1)))


def test_a_row_of_some_thousand_equal_entries(device):
    matrix = sg.CSRArray(np.full((1, 16_000), 0.1, "float32"), device=device)
    assert_near(matrix @ np.ones(16_000, "float32"), 16_000 * float(np.float32(0.1)))


@pytest.mark.gpu
@pytest.mark.parametrize("width", [1, 8, 32])
@pytest.mark.parametrize("length", [100_000, 30_000_000])
def test_a_long_row_in_every_format(cupy, length, width):
    if length > 100_000:
        skip_if_emulated("great sizes")
    matrix = sg.CSRArray((cupy.full(length, 0.1, "float32"), cupy.arange(length), [0, length]))
    operand, expected = cupy.ones((length, width), "float32"), length * float(np.float32(0.1))
    assert_near(matrix.tuned() @ operand, expected)
    for name in CANDIDATES:
        with forcing(name):
            assert_near(matrix.tuned() @ operand, expected)


@pytest.mark.parametrize(
    ("batch", "rows", "columns", "depth"),
    [(1, 16, 12, 3_000_001), (3, 20, 9, 300_001), (30, 9, 20, 9001), (1, 2200, 2100, 9001)],
)
@pytest.mark.parametrize("order", "CF")
def test_a_deep_contraction(dense_device, batch, rows, columns, depth, order):
    if dense_device == "cpu" and rows > 99:
        pytest.skip("is for cuBLAS")
    a, b = positive((batch, rows, depth)), positive((batch, depth, columns), seed=1)
    operands = (put(np.asarray(it, order=order), dense_device) for it in (a, b))
    assert_near(sg.einsum("bik,bkj->bij", *operands, order=order), precise(a) @ precise(b))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "float32", "complex64"])
@pytest.mark.parametrize("batch", [1, 20])
def test_a_deep_contraction_with_both_scalars(dtype, batch):
    from sparsegpu import cutensor

    depth = 40_003 if dtype == "float16" else 9001
    arrays = positive((batch, 20, depth), dtype), positive((batch, depth, 9), dtype, 1), positive((batch, 20, 9), dtype)
    a, b, c = ((it, cutensor.create_tensor_descriptor(it)) for it in (put(array, "cuda") for array in arrays))
    cutensor.contraction(2**-10, *a, "bik", *b, "bkj", 3, *c, "bij")
    expected = 2**-10 * precise(arrays[0]) @ precise(arrays[1]) + 3 * precise(arrays[2])
    assert_near(host(c[0]), expected, max(BOUND, np.finfo(dtype).eps))
