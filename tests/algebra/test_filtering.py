"""Filters, merges and stacks of matrices whose entries fill many words, with rows of every length."""

import operator

import numpy as np
import pytest
import scipy.sparse
from support import assert_same, with_row_lengths

import sparsegpu as sg
from sparsegpu.algebra import stacking

A = with_row_lengths([0, 1, 31, 32, 33, 0, 0, 700, 2, 128] * 2, 800)
B = with_row_lengths([5, 0, 800, 1, 0, 0, 3, 90, 2, 0] + [0] * 10, 800, seed=1)
EMPTY = scipy.sparse.csr_array(A.shape, dtype="float32")


def assert_entries(matrix, expected):
    found, expected = matrix.get(), scipy.sparse.csr_array(expected).sorted_indices()
    assert found.shape == expected.shape and found.indptr.tolist() == expected.indptr.tolist()
    assert found.indices.tolist() == expected.indices.tolist()
    assert_same(found.data, expected.data)
    assert matrix._storage.pattern.lengths == sg.CSRArray(expected, device="cpu")._storage.pattern.lengths


@pytest.mark.parametrize("join", [operator.sub, operator.mul, operator.lt, lambda a, b: a.maximum(b)])
@pytest.mark.parametrize("pair", [(A, B), (B, A), (A, EMPTY), (EMPTY, B), (A, A[:, ::-1]), (A, A)])
def test_a_merge(device, join, pair):
    assert_entries(join(*(sg.CSRArray(it, device=device) for it in pair)), join(*pair))


@pytest.mark.parametrize("gap", [125, 126, 127, 128, 255, 256])
@pytest.mark.parametrize("join", [operator.sub, operator.mul])
def test_a_merge_of_entries_with_many_of_the_other_matrix_between_them(device, join, gap):
    few = np.zeros((3, 900), "float32")
    few[:, [0, gap, gap + 1, 2 * gap + 5]] = 7, 9, 11, 13
    pair = [scipy.sparse.csr_array(it) for it in (few, np.float32(1) + np.arange(2700, dtype="float32").reshape(3, -1))]
    for own in pair, pair[::-1]:
        assert_entries(join(*(sg.CSRArray(it, device=device) for it in own)), join(*own))


def test_filters(device):
    matrix = sg.CSRArray(A, device=device)
    assert_entries(matrix > 0.5, A > 0.5)
    for key in (
        np.s_[:, 33:700],
        np.s_[:, ::3],
        np.s_[:, [-1, 5, 5]],
        np.s_[:, []],
        np.s_[:, [0, 799]],
        np.s_[:, [-3, 7]],
    ):
        assert_entries(matrix[key], A[key])
    for k in -(10**30), -3, 0, 400, 10**30:
        assert_entries(sg.triu(matrix, k), scipy.sparse.triu(A, max(-99, min(k, 999))))
        assert_entries(sg.tril(matrix, k), scipy.sparse.tril(A, max(-99, min(k, 999))))


def test_a_result_that_keeps_the_pattern_shares_it_but_not_the_values(device):
    matrix = sg.CSRArray(A, device=device)
    for result in matrix.log1p(), matrix + matrix, matrix != 0, sg.triu(matrix, -99), matrix.multiply(np.ones(800)):
        assert result._storage.pattern is matrix._storage.pattern
        result.data[:] = 0
    assert_entries(matrix, A)


def test_stacks(device, monkeypatch):
    monkeypatch.setattr(stacking, "PIECE", 1000)
    a, b, empty = (sg.CSRArray(it, device=device) for it in (A, B, EMPTY))
    for name in "vstack", "hstack", "block_diag":
        assert_entries(getattr(sg, name)([a, empty, b, a]), getattr(scipy.sparse, name)([A, EMPTY, B, A]))
    assert_entries(sg.block_array([[a, None, b], [b, a, None]]), scipy.sparse.block_array([[A, None, B], [B, A, None]]))
    with_gaps = [[a[:0], None], [None, b], [empty, empty], [a, None]]
    assert_entries(sg.block_array(with_gaps), scipy.sparse.block_array([[None, B], [EMPTY, EMPTY], [A, None]]))
    assert_entries(sg.kron(a[:5], b[:, :9]), scipy.sparse.kron(A[:5], B[:, :9], "csr"))
    for order in "CF":
        assert_entries(a.reshape(125, -1, order=order), A.reshape((125, -1), order=order))
