"""Reductions and norms, where they go beyond SciPy's or follow NumPy instead."""

import numpy as np
import pytest
import scipy.sparse.linalg
import torch
from everyday import assert_near
from support import assert_same, host, matrix_on, put

import sparsegpu as sg
from sparsegpu.linalg import norm

AXES = None, 0, 1


def test_the_variance_with_degrees_of_freedom(device):
    matrix, dense = matrix_on(device, 9, 6, "float64", 0.6)
    for axis in *AXES, -2, (0, 1):
        assert_near(matrix.var(axis, 1), dense.var(axis, ddof=1), 32)
        assert_near(matrix.T.var(axis, ddof=0.5, dtype="float32"), dense.T.var(axis, ddof=0.5).astype("float32"))


def test_sums_in_another_type_and_into_an_array(device):
    matrix = sg.CSRArray(dense := np.array([[100.75, 0, 100.5], [0, -1.5, 100]]), device=device)
    for axis in AXES:
        for dtype in "int8", bool, "complex64":
            assert_same(matrix.sum(axis, dtype), dense.sum(axis, dtype))
        assert_near(matrix.mean(axis, "float32"), dense.mean(axis).astype("float32"))
    for out in np.full(3, np.nan), put(np.full(6, np.nan), device)[::2], torch.ones(3, dtype=torch.float64):
        assert matrix.sum(0, out=out) is out
        assert_same(out, dense.sum(0))


def test_extremes_of_nans_ties_and_explicit_zeros_are_numpys(device):
    dense = np.array([[-1, 0, -2, 0], [3, np.nan, 3, np.nan], [-np.inf, -1, -1, -5], [0, 0, 0, 0], [2, 0, 7, 7]])
    stored = (dense != 0) | (np.arange(4) == 3)
    matrix = sg.CSRArray((dense[stored], stored.nonzero()), dense.shape, device=device)
    for own, filled in (matrix, dense), (matrix.T, dense.T), (matrix[[0, 2, 3]], dense[[0, 2, 3]]):
        for axis in AXES:
            for name in "max", "min", "argmax", "argmin", "nanmax", "nanmin":
                assert_same(getattr(own, name)(axis), getattr(np, name)(filled, axis))
    assert_same(matrix.max(1, explicit=True), [0, np.nan, -1, 0, 7])
    assert_same(matrix.argmax(1, explicit=True), [3, 1, 1, 3, 2])
    for axis in AXES:
        assert_same(matrix.getnnz(axis), stored.sum(axis))
        assert_same(matrix.T.count_nonzero(axis), np.count_nonzero(dense.T, axis))


def test_extremes_along_an_axis_are_dense_and_have_toarray(device):
    matrix, dense = matrix_on(device, 9, 6, "float64")
    found, kind = matrix.max(axis=0), type(put(dense, device))
    assert isinstance(found, kind) and type(found.toarray()) is type(found.todense()) is kind
    assert_same(found.toarray(), dense.max(0))
    assert_same(found + 1, dense.max(0) + 1)
    assert_same(matrix @ (found > 100), np.zeros(9))


@pytest.mark.parametrize("dtype", ["float64", "complex64", "int8"])
def test_norms_are_scipys(device, dtype):
    matrix, dense = matrix_on(device, 9, 6, dtype, 0.7)
    wide = scipy.sparse.csr_array(dense.astype("complex128"))
    cases = [(order, None) for order in (None, "fro", 1, -1, np.inf, -np.inf)] + [(1, (1, 0)), (np.inf, (-1, -2))]
    for order, axis in cases + [
        (order, axis) for order in (None, 0, 1, 3, 0.5, -1, np.inf, -np.inf) for axis in (0, -1)
    ]:
        with np.errstate(all="ignore"):
            expected = scipy.sparse.linalg.norm(wide, order, axis)
        np.testing.assert_allclose(host(norm(matrix, order, axis)), expected, 1e-6 if dtype == "complex64" else 1e-14)
    assert norm(matrix).dtype == norm(matrix.T, axis=0).dtype == ("float32" if dtype == "complex64" else "float64")


@pytest.mark.parametrize("shape", [(9, 6), (1, 6), (6, 1), (3, 3)])
def test_the_spectral_norm(device, shape):
    matrix, dense = matrix_on(device, *shape, "float64", 0.7 * (shape != (3, 3)))
    np.testing.assert_allclose(host(norm(matrix, 2)), np.linalg.norm(dense, 2), 1e-9)


def test_single_precision_norms_neither_overflow_nor_vanish(device):
    matrix = sg.CSRArray(np.array([[3e30, 4e30], [3e-42, 4e-42]], "float32"), device=device)
    assert_near(norm(matrix, axis=1), np.array([5e30, 5e-42], "float32"))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda A: A.max(2), ValueError, "axis must be None, or from -2 to 1, not 2"),
        (lambda A: A.sum((0, -2)), ValueError, "none twice"),
        (lambda A: A[:0].argmin(0), ValueError, "no elements to compare"),
        (lambda A: A.min(out=np.zeros(())), ValueError, "out is not taken"),
        (lambda A: A.sum(0, out=np.zeros(2)), ValueError, r"out has the shape \(2,\)"),
        (lambda A: A.var(ddof="1"), TypeError, "ddof must be a real number"),
        (lambda A: (A * 1j).sum(dtype=float), TypeError, "imaginary"),
        (lambda A: norm(A.get()), TypeError, "x must be a CSRArray"),
        (lambda A: norm(A, "nuc"), ValueError, "ord must be 'fro'"),
        (lambda A: norm(A, -2), NotImplementedError, "ord must be 'fro'"),
        (lambda A: norm(A, "fro", 0), ValueError, "ord must be a number"),
        (lambda A: norm(A, axis=2), ValueError, "axis must be"),
    ],
)
def test_bad_input_is_named(device, call, error, words):
    with pytest.raises(error, match=words):
        call(sg.CSRArray(np.ones((2, 3)), device=device))
