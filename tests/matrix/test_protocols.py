"""NumPy's functions, and other libraries' operators, when they meet a matrix."""

import operator

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
import torch
from everyday import assert_like, assert_near
from support import assert_holds, assert_same, matrix_on, put, random_dense, random_sparse

import sparsegpu as sg

pytestmark = pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")


@pytest.fixture
def pair(device):
    return matrix_on(device, 5, 4, "float64", 0.6)


@pytest.mark.parametrize("function", [np.sum, np.mean, np.var, np.max, np.min, np.argmax, np.argmin])
def test_numpys_reductions(pair, function):
    matrix, dense = pair
    for axis in None, 0, -1:
        assert_near(function(matrix, axis=axis), function(dense, axis=axis), 32)


@pytest.mark.parametrize(
    "function",
    [np.abs, np.negative, np.positive, np.square, np.conj, np.real, np.imag, np.transpose, np.round, np.sign]
    + [lambda x: np.reshape(x, (2, 10)), lambda x: np.power(x, 2), lambda x: np.maximum(0, x)]
    + [lambda x: np.multiply(np.float64(3), x), lambda x: np.divide(x, 4), lambda x: np.less(0.5, x)]
    + [lambda x: np.add(x, x), lambda x: np.subtract(0, x), lambda x: np.minimum(x, -x)],
)
def test_numpys_functions_give_a_matrix(pair, function):
    assert_holds(function(pair[0]), function(pair[1]))


def test_a_dense_array_takes_a_result_in_place(pair):
    (matrix, dense), before = pair, random_dense((5, 4), "float64")
    for join in operator.iadd, operator.isub, operator.imul:
        assert join(target := before.copy(), matrix) is target
        assert_same(target, join(before.copy(), dense))
    for rows in np.eye(3, 4), np.eye(4)[1]:
        expected = rows @ dense[:4]
        assert_same(operator.imatmul(rows, matrix[:4]), expected)


@pytest.mark.parametrize("call", [np.asarray, np.array, lambda A: np.dot(A, np.ones(4)), lambda A: np.vstack([A, A])])
def test_a_matrix_is_never_made_dense_by_itself(pair, call):
    with pytest.raises(TypeError, match=r"call its toarray\(\)"):
        call(pair[0])


@pytest.mark.parametrize(
    "call", [np.exp, np.isnan, np.add.reduce, lambda A: np.sqrt(A, where=True), lambda A: np.power(2, A)]
)
def test_a_function_that_would_fill_the_matrix_is_refused(pair, call):
    with pytest.raises(TypeError, match="apply it to the matrix's data, or to its toarray"):
        call(pair[0])


def test_a_matrix_is_no_out(pair):
    with pytest.raises(TypeError, match="out must be a dense"):
        np.sqrt(pair[0], out=pair[0])


def test_a_tensor_that_needs_a_gradient_is_refused(pair):
    for shape in (), (4,), (5, 4):
        for join in operator.add, operator.mul, operator.truediv, operator.lt:
            with pytest.raises(ValueError, match="requires a gradient"):
                join(pair[0], torch.ones(shape, requires_grad=True))


def test_a_dense_array_is_not_divided_by_a_matrix(pair):
    for dividend in 1, pair[1], put(pair[1], pair[0].device):
        with pytest.raises(TypeError):
            dividend / pair[0]


@pytest.mark.parametrize("form", ["csr_array", "coo_array", "dia_array", "lil_array", "csc_matrix"])
def test_scipys_matrix_on_the_left(device, form):
    (matrix, dense), other = matrix_on(device, 4, 4, "float64", 0.6), getattr(scipy.sparse, form)
    left = other(np.round(random_sparse(4, 4, "float64", 0.6, seed=7) * 2))
    for join in operator.add, operator.sub, operator.mul, operator.matmul, operator.truediv, operator.lt, operator.eq:
        assert_like(join(left, matrix), join(left, scipy.sparse.csr_array(dense)), device)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_numpys_matrix_multiplies_element_by_element_as_in_scipy(pair):
    matrix, dense = pair
    assert_holds(np.matrix(dense) * matrix, dense * dense)
    assert_holds(matrix.multiply(np.matrix(dense[:, :1])), dense * dense[:, :1])


def test_scipys_solvers_take_it_as_an_operator(device):
    dense = random_sparse(6, 4, "complex128", 0.8)
    matrix, b = sg.CSRArray(dense, device=device), random_dense(6, "complex128")
    np.testing.assert_allclose(matrix.rmatvec(b), dense.conj().T @ b)
    np.testing.assert_allclose(matrix.matvec(b[:4]), dense @ b[:4])
    found = scipy.sparse.linalg.lsqr(matrix, b, atol=1e-14, btol=1e-14)[0]
    np.testing.assert_allclose(found, np.linalg.lstsq(dense, b)[0])
