"""cuBLAS on a matrix that is filled in for one product; and a bias, on every path."""

import contextlib
import dataclasses
import itertools
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
from forcing import forcing
from support import BFLOAT16, FLOATING, assert_product, assert_same, host, precise, put, random_dense, random_sparse

import sparsegpu as sg
from sparsegpu.product.biased import multiply_and_add
from sparsegpu.product.kernels.interface import Problem
from sparsegpu.product.kernels.nvidia import filling, transient
from sparsegpu.runtime.arrays import view_of
from sparsegpu.runtime.devices import Hardware

pytestmark = pytest.mark.gpu

ORDERS = ["CC", "CF", "FC", "FF"]  # of the operand and the result
H200 = Hardware("H200", 90, 132, 2048, 50 << 20, 227 << 10)


@contextlib.contextmanager
def choosing(is_transient, band_bytes=transient.BAND_BYTES):
    with mock.patch.multiple(transient, suits=lambda problem: is_transient, BAND_BYTES=band_bytes):
        yield


@pytest.fixture
def forced():
    with choosing(True):
        yield


def both_directions(a):
    matrix = sg.CSRArray(a, device="cuda")
    return (matrix, a), (matrix.T, a.T)


@pytest.mark.parametrize("orders", ORDERS)
@pytest.mark.parametrize("extents", [(72, 48, 40), (67, 45, 7), (72, 48, 5), (67, 45, 1), (1, 90, 3)], ids=str)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_any_extents_and_orders(forced, dtype, extents, orders):
    for matrix, a in both_directions(random_sparse(*extents[:2], dtype)):
        b = random_dense((a.shape[1], extents[2]), dtype, orders[0])
        old = random_dense((len(a), extents[2]), dtype, orders[1], seed=2)
        assert "cuBLAS" in sg.explain(matrix, put(b, "cuda"))
        assert_product(sg.matmul(matrix, put(b, "cuda"), put(old * np.nan, "cuda"), alpha=3), a, b, 3)
        assert_product(sg.matmul(matrix, put(b, "cuda"), put(old, "cuda"), alpha=-2, beta=0.5), a, b, -2, 0.5, old)


@pytest.mark.parametrize(
    ("sparse", "operand"),
    [*((it, it) for it in FLOATING), ("float32", BFLOAT16), ("int8", "float32"), ("float32", "complex64")],
    ids=str,
)
def test_every_type(forced, sparse, operand):
    for matrix, a in both_directions(random_sparse(37, 21, sparse)):
        b = random_dense((a.shape[1], 6), operand)
        assert_product(matrix @ put(b, "cuda"), a, b)


def test_stacks_and_scattered_layouts(forced):
    (matrix, a), _ = both_directions(random_sparse(20, 12))
    stack, big, frame = random_dense((3, 12, 5)), random_dense((12, 16)), random_dense((20, 16), seed=2)
    assert_product(matrix @ put(stack, "cuda"), a, stack)
    assert_product(put(stack, "cuda").transpose(0, 2, 1) @ matrix.T, stack.transpose(0, 2, 1), a.T)
    for where in np.s_[::-1, :8], np.s_[:, 1:7], np.s_[:, 4:12], np.s_[:, ::2]:
        written, expected = put(frame, "cuda"), frame.copy()
        assert_product(sg.matmul(matrix, put(big, "cuda")[where], written[where]), a, big[where])
        expected[where] = host(written[where])
        assert_same(written, expected)


def test_an_output_that_overlaps_an_input(forced):
    a, b = random_sparse(24, 24, density=0.9), random_dense((24, 4))
    matrix, memory = sg.CSRArray(a, device="cuda"), put(b, "cuda")
    b[3, 1] = memory[3, 1] = np.inf  # so that the inputs are read again after the product
    expected = scipy.sparse.csr_array(a) @ b
    np.testing.assert_allclose(host(sg.matmul(matrix, memory, memory)), expected, atol=1e-4)
    found = sg.matmul(matrix, put(b, "cuda"), matrix.data[:96].reshape(24, 4))
    np.testing.assert_allclose(host(found), expected, atol=1e-4)


@pytest.mark.parametrize("orders", ["CC", "FF"])
@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_several_bands_and_rows_longer_than_a_tile(dtype, orders):
    columns = filling.TILE_BYTES // np.dtype(dtype).itemsize + 37
    for matrix, a in both_directions(random_sparse(150, columns, dtype, density=0.05)):
        b = random_dense((a.shape[1], 8), dtype, orders[0])
        with choosing(True, band_bytes=a.nbytes // 2):
            assert_product(sg.matmul(matrix, put(b, "cuda"), order=orders[1]), a, b)


@pytest.mark.parametrize("orders", ["CC", "FF"])
@pytest.mark.parametrize("dtype", ["float16", "float32", "complex64"])
def test_non_finite_values_reach_only_connected_results(forced, dtype, orders):
    for matrix, a in both_directions(random_sparse(136, 72, dtype)):
        b = random_dense((a.shape[1], 40), dtype, orders[0])
        b[0, :3], b[5, 2], b[-1, -1] = np.inf, -np.inf, np.nan
        found = precise(sg.matmul(matrix, put(b, "cuda"), alpha=2, order=orders[1]))
        with np.errstate(invalid="ignore"):
            expected = 2 * (scipy.sparse.csr_array(precise(a)) @ precise(b))
        if dtype == "complex64":  # which parts are NaN depends on how a product is worked out
            found, expected = (np.where(np.isfinite(it), it, np.nan) for it in (found, expected))
        np.testing.assert_allclose(found, expected, atol=0.05 if dtype == "float16" else 1e-4)


def test_a_repeated_call_has_the_same_bits_and_sees_new_values(forced):
    matrix, x = sg.CSRArray(random_sparse(40, 24), device="cuda"), put(random_dense((9, 40)), "cuda")
    values, first = matrix.data, host(x @ matrix)
    for _ in range(3):
        assert_same(x @ matrix, first)
    values *= 2
    assert_same(x @ matrix, 2 * first)
    assert not matrix._storage.pattern.structures._entries  # there is no second CSR


@pytest.mark.parametrize("path", ["gather", "transient", "in bands", "tuned"])
@pytest.mark.parametrize("dtype", ["float16", "float32", "complex64"])
def test_a_bias(path, dtype):
    for (rows, width), order in itertools.product([(136, 500), (131, 3)], "CF"):
        a, bias = random_sparse(rows, 24, dtype), random_dense(2 * rows, dtype, seed=2)
        b, matrix = random_dense((24, width), dtype, order), sg.CSRArray(a, device="cuda")
        b[7, 1] = np.inf
        matrix, out = matrix.tuned() if path == "tuned" else matrix, put(np.zeros((rows, width), dtype, order), "cuda")
        bands = 64 * 32 * a.itemsize if path == "in bands" else transient.BAND_BYTES
        with choosing(path != "gather", bands), forcing("dense"), matrix._storage.context() as context:
            views = view_of(put(b, "cuda")), view_of(out), view_of(put(bias, "cuda")[::2])
            multiply_and_add(context, matrix._oriented, *views)
        expected = scipy.sparse.csr_array(precise(a)) @ precise(b) + precise(bias[::2, None])
        found, expected = (np.where(np.isfinite(it), it, np.nan) for it in (precise(out), expected))
        np.testing.assert_allclose(found, expected, atol=0.02 if dtype == "float16" else 1e-4)


def test_a_streamed_matrix_keeps_to_its_budget():
    a, b = random_sparse(128, 128, "float32", density=0.9), random_dense((128, 128), order="F")
    with mock.patch.object(transient, "costs", lambda problem: (1, 0)):
        assert "cuBLAS" in sg.explain(sg.CSRArray(a, device="cuda"), b)
        with mock.patch.object(transient, "fill", side_effect=AssertionError):
            streamed = sg.StreamedCSR(scipy.sparse.csr_array(a), device="cuda")
            assert_product(streamed @ b, a, b)
            assert_product(streamed.T @ b, a.T, b)


def test_the_choice_follows_density_width_type_and_hardware():
    pattern = sg.CSRArray(np.eye(2), device="cuda")._pattern()

    def suits(density, width, dtype="float16", side=4096, hardware=H200, is_column_major=True):
        with mock.patch.multiple(pattern, shape=(side, side), nnz=int(density * side * side)):
            layout = {"reads_columns": is_column_major, "writes_columns": is_column_major}
            return transient.suits(Problem(pattern, np.dtype(dtype), np.dtype(dtype), width, hardware, **layout))

    assert suits(0.2, 512) and suits(0.3, 512, "float32") and suits(0.3, 512, "float64")
    assert not (suits(0.002, 512) or suits(0.2, 1) or suits(0.03, 512, "float32") or suits(0.2, 512, "int32"))
    assert suits(0.2, 1 << 16, is_column_major=False) and not suits(0.2, 512, is_column_major=False)
    assert not suits(0.5, 64, side=64)
    assert not suits(0.3, 512, "float64", hardware=dataclasses.replace(H200, architecture=89))
    assert not suits(0.3, 512, BFLOAT16, hardware=dataclasses.replace(H200, architecture=75))
