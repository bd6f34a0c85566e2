"""`A[rows]` and `A[:, columns]` against dense NumPy indexing."""

import hypothesis.strategies as st
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from hypothesis import given
from support import (
    BFLOAT16,
    EXACT,
    FLOATING,
    assert_holds,
    assert_product,
    assert_same,
    matrix_on,
    precise,
    put,
    random_dense,
    with_row_lengths,
)
from tensors import Placed

import sparsegpu as sg


def keys(extent):
    listed = st.lists(st.integers(-extent, extent - 1), max_size=12) if extent else st.just([])
    masks = st.lists(st.booleans(), min_size=extent, max_size=extent).map(lambda it: np.array(it, bool))
    return st.slices(extent + 2) | listed | masks


@given(rows=st.integers(0, 9), columns=st.integers(0, 9), transposed=st.booleans(), data=st.data())
def test_any_slice_list_or_mask(device, rows, columns, transposed, data):
    matrix, dense = matrix_on(device, rows, columns)
    matrix, dense = (matrix.T, dense.T) if transposed else (matrix, dense)
    down, across, band = data.draw(st.tuples(keys(dense.shape[0]), keys(dense.shape[1]), st.slices(6)))
    for key in down, np.s_[:, across], np.s_[down, band], np.s_[band, across], np.s_[..., across]:
        assert_holds(matrix[key], dense[key])


def test_two_ellipses_take_everything_as_in_version_0_1(device):
    matrix, dense = matrix_on(device, 11, 7)
    assert_holds(matrix[..., ...], dense)
    assert_holds(matrix.T[..., ...], dense.T)


@pytest.mark.parametrize("dtype", ["bool", "int8", BFLOAT16, "float64", "complex128"], ids=str)
def test_every_size_of_value(device, dtype):
    matrix, dense = matrix_on(device, 11, 7, dtype)
    for key in [4, 2, 4], np.s_[:, [5, 0, 0]], np.s_[:, 1::2]:
        assert_holds(matrix[key], dense[key])


@pytest.mark.parametrize("count", [300, 9001, 20_000])
def test_many_rows_of_every_length_then_both_products(device, count):
    source = with_row_lengths([0, 0, 1, 7, 40, 300, 0, 9000] * 10, 10_000)
    rows = np.random.default_rng(0).choice(80, count, p=np.tile([1, 1, 1, 1, 1, 0.98, 1, 0.02], 10) / 70)
    batch, expected = sg.CSRArray(source, device=device)[put(rows, device)], source[rows]
    assert (batch.get() != expected).nnz == 0
    assert ("needs no plan" in sg.explain(batch.T, np.ones(count))) == (device == "cuda" and count == 300)
    for width in 1, 6, 128:
        weights, gradient = random_dense((10_000, width)), random_dense((count, width))
        assert_product(batch @ weights, expected, weights)
        assert_product(result := batch.T @ gradient, expected.T, gradient)
        assert_same(batch.T @ gradient, result)


@pytest.mark.parametrize("dtype", FLOATING + EXACT[:2] + EXACT[4:5], ids=str)
def test_a_minibatch_keeps_the_rules_of_the_product(device, dtype):
    (matrix, dense), rng = matrix_on(device, 260, 2100, dtype, 0.02), np.random.default_rng(dtype.itemsize)
    batch, dense = matrix[::-1], dense[::-1]
    assert ("needs no plan" in sg.explain(batch, np.ones(2100, dtype))) == (device == "cuda")
    for own, filled in (batch, dense), (batch.T, dense.T):
        b, old = (random_dense((rows, 12), dtype, seed=rows) for rows in filled.shape[::-1])
        if dtype in EXACT:
            assert_same(own @ b, filled @ b)
            continue
        assert_product(put(b.T, device) @ own.T, b.T, filled.T)
        out = Placed(old, device, rng, 0.4)
        sg.matmul(own, Placed(b, device, rng, 0.4).array, out.array, alpha=-2, beta=0.5)
        assert_product(out.values(), filled, b, -2, 0.5, old)
        b[3] = np.nan
        assert_same(np.isnan(precise(own @ b))[:, 0], filled[:, 3] != 0)


@pytest.mark.parametrize("columns", [900, 30_000], ids=["planned", "unplanned"])
def test_a_selection_gives_the_bits_of_an_equal_matrix_that_was_built_directly(device, columns):
    source, rows = with_row_lengths([0, 3, 70, 800] * 200, columns), np.random.default_rng(0).permutation(800)[:400]
    selected, built = sg.CSRArray(source, device=device)[rows], sg.CSRArray(source[rows], device=device)
    b, x = random_dense((columns, 8)), random_dense((8, 400))
    assert_same(selected @ b, built @ b)
    assert_same(x @ selected, x @ built)


def test_indices_of_any_library_type_and_stride(device):
    matrix, dense = matrix_on(device, 11, 7)
    rows = np.array([9, 0, 3, 0, 1, 5])
    for key in put(rows.astype("uint8"), device), torch.tensor(rows, device=device), put(rows.repeat(2), device)[::2]:
        assert_holds(matrix[key], dense[rows])
    assert_holds(matrix[torch.arange(11, device=device) > 6], dense[7:])
    assert_holds(matrix[range(2, 5)], dense[2:5])
    assert_holds(matrix[-1], dense[-1:])
    assert_holds(matrix[matrix.sum(1).argmax()], dense[[dense.sum(1).argmax()]])
    assert_holds(matrix.tuned()[:, np.int32(3)], dense[:, 3:4])


def test_pandas_indices_and_masks_count_by_position(device):
    matrix, dense = matrix_on(device, 6, 7)
    kinds, rows = pd.Series(list("uvuuvu"), index=range(9, 3, -1)), pd.Series([5, 0, -2], index=[2, 1, 0])
    for mask in kinds == "u", kinds.astype("string") == "u", kinds.astype("string").array == "u":
        assert_holds(matrix[mask], dense[[0, 2, 3, 5]])
    for listed in rows, pd.Index(rows), rows.astype("Int64"), rows.array:
        assert_holds(matrix[:, listed], dense[:, [5, 0, -2]])
        assert_same(matrix[listed, listed], dense[[5, 0, -2], [5, 0, -2]])
    with pytest.raises(IndexError, match="the row index has the type object"):
        matrix[kinds]


@pytest.mark.parametrize("dtype", ["bool", BFLOAT16, "float64"], ids=str)
def test_elements_pairs_and_blocks(device, dtype):
    matrix, dense = matrix_on(device, 11, 7, dtype, 0.6)
    rows, columns, mask = np.array([4, -1, 0, 4]), np.array([6, 0, -3, 6]), random_dense((11, 7), bool)
    for own, filled, turn in (matrix, dense, np.asarray), (matrix.T, dense.T, np.transpose):
        for key in (5, -2), (np.int8(3), np.array(1)), (rows, columns), (rows[:0], columns[:0]), turn(mask):
            assert_same(own[key], filled[key])
        assert_same(own[put(rows, device), put(columns, device)], filled[rows, columns])
        for key in np.ix_(rows, columns), (rows[:, None], columns), (rows.reshape(2, 2), columns[:2]), ((1, 0),):
            assert_holds(own[key], filled[key])
        assert_holds(own[3, columns], filled[[3]][:, columns])
        assert_holds(own[rows, 3], filled[rows][:, [3]])
    for key in sg.CSRArray(mask, device=device), scipy.sparse.coo_array(mask), put(mask, device), mask.tolist():
        assert_same(matrix[key], dense[mask])
        assert_same(matrix[..., key], dense[mask])


def test_iteration_and_nonzero_go_row_by_row(device):
    matrix, dense = matrix_on(device, 5, 4, density=0.6)
    matrix.data[0] = dense[tuple(np.argwhere(dense)[0])] = 0
    for own, filled in (matrix, dense), (matrix.T, dense.T):
        assert [row.toarray().tolist() for row in own] == filled[:, None].tolist()
        for found, expected in zip(np.nonzero(own), filled.nonzero(), strict=True):
            assert_same(found, expected.astype("int32"))


def test_a_selection_is_a_copy_of_the_present_values(device):
    matrix, dense = matrix_on(device, 11, 7)
    earlier = matrix[:], matrix[2:], matrix.T[1:], matrix[:, ::-1]
    matrix.data *= 2
    assert_holds(matrix.T[1:], 2 * dense.T[1:])
    for selected, expected in zip(earlier, (dense, dense[2:], dense.T[1:], dense[:, ::-1]), strict=True):
        selected.data *= 4
        assert_holds(selected, 4 * expected)
    assert_holds(matrix, 2 * dense)


def test_explicit_zeros_stay_and_a_wide_matrix_needs_no_table_of_columns(device):
    matrix = sg.CSRArray((np.array([0.0, 2, 3]), [5, 1 << 40, 7], [0, 2, 3]), (2, 1 << 41), device=device)
    assert matrix[[0]].nnz == 2
    assert matrix[:, [1 << 40, 5]].get().toarray().tolist() == [[2, 0], [0, 0]]
    assert matrix[:, 6:].indices.tolist() == [(1 << 40) - 6, 1] and matrix[:, 9:3].shape == (2, 0)
    assert matrix.sum(axis=1).tolist() == [2, 3] and matrix.mean() == 5 / (1 << 42)


@pytest.mark.parametrize(
    ("key", "error", "words"),
    [
        ([0, 11], IndexError, "the row index holds 11, but the matrix has 11 rows"),
        ([-12], IndexError, "the row index holds -12"),
        (2**70, IndexError, f"the row index holds {2**70}"),
        (11, IndexError, "the row index holds 11"),
        (np.array([2**64 - 1], "uint64"), IndexError, "the row index holds 18446744073709551615"),
        (np.s_[:, [7]], IndexError, "the column index holds 7, but the matrix has 7 columns"),
        (np.ones(10, bool), IndexError, "the row mask has 10 elements, but the matrix has 11 rows"),
        ([0.5], IndexError, "must hold integers or booleans, not float64"),
        ([[0, 1]], IndexError, "must have 1 dimension"),
        (([0, 1], [1, 2, 3]), IndexError, "which can't be broadcast"),
        (([0, 11], [1, 2]), IndexError, "the row index holds 11"),
        ((0, -8), IndexError, "the column index holds -8"),
        (np.ones((7, 11), bool), IndexError, r"a mask must be of bool and have the shape \(11, 7\)"),
        ((scipy.sparse.eye_array(11, 7, dtype=bool), 0), IndexError, "the row index is sparse"),
        (np.s_[:, :, :], IndexError, "at most 2 indices"),
        (np.s_[..., 1, ...], IndexError, "only one ellipsis"),
        (None, TypeError, "the row index must be"),
        (np.s_[:, "name"], IndexError, "the column index must be"),
    ],
)
def test_a_bad_index_is_named_and_the_matrix_still_works(device, key, error, words):
    matrix, dense = matrix_on(device, 11, 7)
    with pytest.raises(error, match=words):
        matrix[key]
    assert_holds(matrix[[1]], dense[[1]])
