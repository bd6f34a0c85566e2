"""Shapes, casts, explicit zeros, what has nothing to do, and what is left out."""

import operator
import pickle

import numpy as np
import pytest
import torch
from support import assert_holds, assert_same, host, matrix_on, put

import sparsegpu as sg


def test_transpose_is_the_view_unless_it_copies(device):
    matrix, dense = matrix_on(device, 5, 4)
    view, copied = matrix.transpose((1, 0)), matrix.transpose(copy=True)
    matrix.data *= 2
    assert_holds(view, 2 * dense.T)
    assert_holds(copied, dense.T)


@pytest.mark.parametrize("order", "CF")
def test_reshape(device, order):
    matrix, dense = matrix_on(device, 6, 4, "float64", 0.5)
    for shape in (3, 8), (24, 1), (1, -1), (-1, 6):
        assert_holds(matrix.reshape(shape, order=order), dense.reshape(shape, order=order))
        assert_holds(matrix.T.reshape(*shape, order=order), dense.T.reshape(shape, order=order))
    assert matrix[:0].reshape(7, 0, order=order).shape == (7, 0)


def test_reshape_numbers_elements_in_64_bits(device):
    matrix = sg.CSRArray(([1.0, 2], ([0, 3], [5, 1 << 40])), (4, 1 << 41), device=device)
    assert matrix.reshape(2, -1).indices.tolist() == [5, 3 << 40]


def test_toarray_into_an_array_of_any_kind_and_strides(device):
    matrix, dense = matrix_on(device, 5, 4)
    around = put(np.full((5, 8), np.nan, "float32"), device)
    for out in around[:, ::2], np.full((5, 4), np.nan, order="F"), torch.ones(5, 4):
        assert matrix.toarray(out=out) is out
        assert_same(out, dense.astype(host(out).dtype))
    assert np.isnan(host(around)[:, 1::2]).all()
    assert_same(matrix.T.todense(), dense.T)


def test_a_matrix_gives_itself_only_where_no_copy_is_asked_for(device):
    matrix, dense = matrix_on(device, 5, 4)
    for call in (
        matrix.tocsr,
        matrix.conjugate,
        lambda copy: matrix.astype("float32", copy=copy),
        lambda copy: matrix.asformat("csr", copy),
        lambda copy: matrix.reshape(5, 4, copy=copy),
    ):
        assert call(copy=False) is matrix and call(copy=True) is not matrix
        assert_holds(call(copy=True), dense)
    (turned := matrix.T.tocsr()).data[:] *= 2
    assert_holds(turned, 2 * dense.T)


def test_eliminate_zeros_changes_the_matrix_and_its_views_alone(device):
    dense = np.array([[1, 2, 0], [0, 3, 4], [5, 0, 6]], "float32")
    matrix, b = sg.CSRArray(dense, device=device), put(np.ones(3, "float32"), device)
    view, copied = matrix.T, matrix.copy()
    for _ in range(3):
        assert_same(matrix @ b + view @ b, dense.sum(1) + dense.sum(0))
    matrix.data = np.array([0, 1e-45, -0.0, np.nan, 0, 6], "float32")
    assert view.eliminate_zeros() is None
    assert (matrix.nnz, view.size, matrix.indices.tolist(), matrix.indptr.tolist()) == (3, 3, [1, 2, 2], [0, 1, 2, 3])
    assert_same(matrix @ b, np.array([1e-45, np.nan, 6], "float32"))
    assert_same(view @ b, np.array([0, 1e-45, np.nan], "float32"))
    assert_holds(copied, dense)
    assert pickle.loads(pickle.dumps(view)).nnz == 3
    values = matrix.data
    matrix.eliminate_zeros()
    assert matrix.data is values


def test_a_backward_pass_sees_the_matrix_as_it_was_before_its_zeros_went(device):
    matrix, x = sg.CSRArray(([0.0, 2, 3], [0, 1, 1], [0, 2, 3]), device=device), torch.ones(2, requires_grad=True)
    total = (matrix @ x).sum()
    matrix.eliminate_zeros()
    matrix.data *= 10
    (total + (matrix @ x).sum()).backward()
    assert x.grad.tolist() == [0, 55]


def test_a_matrix_is_always_canonical(device):
    matrix = sg.CSRArray(([1.0, 2, 0], [2, 2, 0], [0, 3]), device=device)
    matrix.has_sorted_indices = matrix.has_canonical_format = False
    assert matrix.sort_indices() is matrix.sum_duplicates() is None
    assert matrix.has_sorted_indices is matrix.T.has_canonical_format is True
    assert (matrix.format, matrix.size, matrix.data.tolist()) == ("csr", 2, [0, 3])


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda A: operator.setitem(A, (0, 0), 1), "write to its data"),
        (lambda A: A.setdiag(0), "diags_array"),
        (lambda A: A.resize(3, 3), "slice it"),
        (lambda A: A.tocoo(), "nonzero"),
        *[(operator.methodcaller(f"to{name}"), r"get\(\)") for name in ("csc", "bsr", "dia", "dok", "lil")],
        (lambda A: A + 1, "toarray"),
        (lambda A: A**0, "fill the matrix"),
    ],
)
def test_what_is_left_out_says_what_to_use(device, call, advice):
    with pytest.raises(NotImplementedError, match=advice) as caught:
        call(sg.eye_array(2, device=device))
    assert isinstance(caught.value, TypeError)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda A: A.asformat("csc"), ValueError, r"format must be 'csr'.*get\(\)"),
        (lambda A: A.reshape(-1), ValueError, "shape must have 2 extents.*toarray"),
        (lambda A: A.reshape(1, 2, 3), ValueError, "shape must have 2 extents.*toarray"),
        (lambda A: A.reshape(4, -1), ValueError, "but the matrix has 6 elements"),
        (lambda A: A.reshape(3, 2, order="K"), ValueError, "order must be 'C' or 'F'"),
        (lambda A: A.transpose((0, 1)), ValueError, r"axes must be None or \(1, 0\)"),
        (lambda A: A.toarray(out=np.ones((3, 2))), ValueError, r"out has the shape \(3, 2\)"),
        (lambda A: A.toarray(out=np.ones((2, 3), int)), TypeError, "out has the type int64"),
        (lambda A: A.astype("float32", "safe"), TypeError, "by the rule 'safe'"),
        (lambda A: A.tuned().eliminate_zeros(), ValueError, "tuned matrix, which is frozen"),
        (len, TypeError, "has no len"),
    ],
)
def test_bad_input_is_named(device, call, error, words):
    with pytest.raises(error, match=words):
        call(sg.CSRArray(np.ones((2, 3)), device=device))
