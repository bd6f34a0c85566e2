"""The public ways to multiply two sparse matrices. tests/algebra has the kernels' tiers."""

import importlib

import numpy as np
import pytest
import scipy.sparse
import torch
from support import BFLOAT16, assert_holds, assert_product, assert_same, host, put, random_dense, random_sparse

import sparsegpu as sg

FOREIGN = {
    "scipy csr_array": lambda dense, device: scipy.sparse.csr_array(dense),
    "scipy csc_matrix": lambda dense, device: scipy.sparse.csc_matrix(dense),
    "scipy dok_array": lambda dense, device: scipy.sparse.dok_array(dense),
    "torch coo": lambda dense, device: torch.tensor(dense).to_sparse(),
    "torch csr": lambda dense, device: torch.tensor(dense, device=device).to_sparse_csr(),
    "cupy csr_matrix": lambda dense, device: from_cupy("csr_matrix", dense),
    "cupy coo_array": lambda dense, device: from_cupy("coo_array", dense),
}


def from_cupy(form, dense):
    return getattr(importlib.import_module("cupyx.scipy.sparse"), form)(put(dense, "cuda"))


def whole(rows, columns, seed, dtype="float64"):
    return np.round(random_sparse(rows, columns, "float64", 0.5, seed) * 2).astype(dtype)


@pytest.mark.parametrize("kind", FOREIGN)
def test_another_librarys_matrix_on_either_side(device, kind):
    a, b = whole(5, 7, 0), whole(7, 5, 2)
    matrix, other = sg.CSRArray(a, device=device), FOREIGN[kind](b, device)
    for result in matrix @ other, matrix.dot(other), sg.matmul(matrix, other):
        assert_holds(result, a @ b)
    for result in other @ matrix, sg.matmul(other, matrix):
        assert_holds(result, b @ a)
        assert result.device == matrix.device
    assert_same(sg.matmul(other, matrix, dense=True), b @ a)


@pytest.mark.parametrize("order", "CF")
def test_a_dense_result_is_the_devices_own_kind(device, order):
    a, b = whole(5, 7, 0), whole(7, 4, 2)
    left, right = sg.CSRArray(a, device=device), sg.CSRArray(b.T, device=device).T
    result = sg.matmul(left, right, alpha=-2, order=order, dense=True)
    assert type(result) is type(put(a, device)) and getattr(result.flags, f"{order.lower()}_contiguous")
    assert_same(result, -2 * a @ b)
    assert_same(sg.matmul(left.T, left, dense=True), a.T @ a)
    assert_same(sg.matmul(left, b, dense=True), a @ b)
    assert_holds(sg.matmul(left, right, alpha=-2), -2 * a @ b)


def test_a_dense_out_of_any_kind_is_scaled_and_added_to(device):
    a, b, old = whole(5, 7, 0), whole(7, 4, 2), random_dense((5, 4), "float64")
    left, right = sg.CSRArray(a, device=device), sg.CSRArray(b, device=device)
    for out in old.copy("F"), put(old, device), put(old.repeat(2, 1), device)[:, ::2], torch.tensor(old):
        assert sg.matmul(left, right, out, alpha=0.5, beta=-3) is out
        assert_product(out, a, b, 0.5, -3, old)
        out[...] = np.nan
        assert_same(sg.matmul(left, right, out), a @ b)


@pytest.mark.parametrize("extents", [(0, 3, 4), (3, 0, 4), (3, 4, 0)])
def test_empty_extents(device, extents):
    m, k, n = extents
    left, right = sg.CSRArray(np.ones((m, k)), device=device), sg.CSRArray(np.ones((k, n)), device=device)
    assert_holds(left @ right, np.zeros((m, n)))
    assert_same(sg.matmul(left, right, put(np.ones((m, n)), device), beta=0.5), np.full((m, n), 0.5))


@pytest.mark.parametrize(
    ("left", "right", "expected"), [("int64", "float32", "float32"), ("float16", BFLOAT16, "float32"), ("?", "?", "?")]
)
def test_the_type_is_that_of_any_product(device, left, right, expected):
    a, b = whole(5, 7, 0, left), whole(7, 4, 2, right)
    product = sg.CSRArray(a, device=device) @ sg.CSRArray(b, device=device)
    assert_holds(product, a.astype(expected) @ b.astype(expected))


def test_a_product_drops_zeros_and_follows_writes(device):
    matrix = sg.CSRArray([[1.0, 1], [1, -1]], device=device)
    assert (matrix @ matrix.T).data.tolist() == [2, 2]
    matrix.data[1] = np.inf
    assert host(sg.matmul(matrix.T, matrix, dense=True)).tolist() == [[2, np.inf], [np.inf, np.inf]]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda A: A @ A, ValueError, "the right operand has 2 rows, but the left operand has 3 columns"),
        (lambda A: A.get() @ A, ValueError, "the right operand has 2 rows, but the left operand has 3 columns"),
        (lambda A: sg.matmul(A, A, dense=True), ValueError, "b has 2 rows, but a has 3 columns"),
        (lambda A: sg.matmul(A, A.T, beta=1), ValueError, "there is no out"),
        (lambda A: sg.matmul(A, A.T, np.ones((3, 3))), ValueError, r"out has the shape \(3, 3\)"),
        (lambda A: sg.matmul(A, A.T, A @ A.T), TypeError, "out must be a dense"),
        (lambda A: sg.matmul(A, A.T, alpha=1j), TypeError, "alpha is 1j"),
        (lambda A: sg.matmul(A, A.T, reduce="max"), ValueError, "take no reduce or algorithm"),
        (lambda A: A @ 2, ValueError, "use \\* to scale"),
        (lambda A: A @ torch.eye(3, requires_grad=True).to_sparse(), ValueError, "requires a gradient"),
    ],
)
def test_bad_input_is_named(device, call, error, words):
    with pytest.raises(error, match=words):
        call(sg.CSRArray(np.ones((2, 3)), device=device))
