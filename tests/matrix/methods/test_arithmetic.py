"""Statistics, scaling and sums of matrices, against dense NumPy."""

import hypothesis.strategies as st
import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from support import EXACT, FLOATING, assert_holds, assert_same, host, matrix_on, precise, put, random_dense
from tensors import assert_close

import sparsegpu as sg
from sparsegpu.runtime import dtypes

SHAPES_FOR_2_BY_3 = r"but must have \(3,\), \(1, 3\) or \(2, 1\), or another that can be broadcast with \(2, 3\)"


@pytest.mark.parametrize("dtype", [*FLOATING, *EXACT[:2], EXACT[5]], ids=str)
@pytest.mark.parametrize("axis", [None, 0, 1, -1])
def test_sum_mean_and_variance(device, axis, dtype):
    matrix, dense = matrix_on(device, 37, 70, dtype)
    for own, filled in (matrix, dense), (matrix.T, dense.T):
        wide = precise(filled)
        if dtype in EXACT:
            assert_same(own.sum(axis), filled.sum(axis))
        else:
            assert_close(own.sum(axis), wide.sum(axis), abs(wide).sum(axis), 1e-14)
        assert_close(own.mean(axis), wide.mean(axis), abs(wide).mean(axis), 1e-14)
        assert_close(own.var(axis), wide.var(axis), wide.var(axis), 1e-14)
    floating = np.dtype("float64") if dtype in EXACT else dtype
    assert (host(matrix.mean(axis)).dtype, host(matrix.var(axis)).dtype) == (floating, np.zeros(1, floating).real.dtype)
    assert axis is None or type(matrix.sum(axis)) is type(put(dense, device))


@pytest.mark.parametrize(("dtype", "offset"), [("float32", 1e6), ("float64", 1e9)])
def test_the_variance_survives_a_large_mean(device, dtype, offset):
    dense = (offset + random_dense((3000, 5), "float64")).astype(dtype)
    for axis in None, 0, 1:
        np.testing.assert_allclose(host(sg.CSRArray(dense, device=device).var(axis)), precise(dense).var(axis), 1e-5)


@pytest.mark.filterwarnings("ignore:.*(empty slice|invalid value|Degrees of freedom)")
@given(rows=st.integers(0, 6), columns=st.integers(0, 6), density=st.sampled_from([0, 0.5, 1]))
def test_any_small_shape(device, rows, columns, density):
    matrix, dense = matrix_on(device, rows, columns, "float64", density)
    other, second = matrix_on(device, columns, rows, "float64", 0.5, seed=5)
    for name in "sum", "mean", "var":
        for axis in None, 0, 1:
            np.testing.assert_allclose(host(getattr(matrix, name)(axis)), getattr(dense, name)(axis), atol=1e-14)
    assert_same(matrix.diagonal(), dense.diagonal())
    assert_holds(matrix + other.T, dense + second.T)
    assert_holds(matrix.T - other, dense.T - second)
    assert_holds(matrix.multiply(np.full((rows, 1), 2.0)) / 4, dense / 2)


@pytest.mark.parametrize("dtype", [*FLOATING, *EXACT[1:6]], ids=str)
def test_scaling_and_sums_keep_the_type(device, dtype):
    (matrix, dense), (other, second) = (matrix_on(device, 37, 70, dtype, seed=seed) for seed in (0, 5))
    rows, columns = (2 ** np.arange(count).reshape(shape) % 3 for count, shape in [(37, (37, 1)), (70, 70)])
    rows, columns, two = rows.astype(dtype), columns.astype(dtype), dtype.type(2)
    assert_holds(matrix * 2, dense * two)
    doubled = dense * (two if (dense * two / 2 == dense).all() else 2.0)  # a NumPy factor never wraps
    assert_holds(np.float64(2) * matrix.T, doubled.T)
    assert_holds(matrix.multiply(np.float64(2)), doubled)
    assert_holds(-matrix, -dense)
    assert_holds(matrix / 4, dense / 4 if dtype in EXACT else dense / dtype.type(4))
    assert_holds(matrix.multiply(put(rows, device)), dense * rows)
    assert_holds(matrix.multiply(columns), dense * columns)
    assert_holds(matrix.T.multiply(put(rows, device).T), dense.T * rows.T)
    assert_holds(matrix + other, dense + second)
    assert_holds(matrix - other, dense - second)
    assert_same(matrix.T.diagonal(), dense.diagonal())
    assert_holds(matrix, dense)


@pytest.mark.parametrize(
    ("values", "factor", "dtype"),
    [
        ([-64, 63], np.float64(2), "int8"),
        ([-64, 64], np.float64(2), "float64"),
        ([-64, 63], np.int64(-2), "int64"),
        ([0, 0], np.int16(300), "int16"),
        ([1, 2], np.float32(0.5), "float32"),
        ([1, 2], np.float32("inf"), "float32"),
        ([1, 2], np.complex64(1j), "complex64"),
        ([1, 2], 2.0, "float64"),
    ],
    ids=str,
)
def test_a_numpy_factor_keeps_an_integer_type_only_if_nothing_is_lost(device, values, factor, dtype):
    dense = np.array([values], "int8")
    assert_holds(sg.CSRArray(dense, device=device) * factor, (dense * factor).astype(dtype))


def test_types_promote_between_arrays(device):
    (counts, dense), (mask, flags) = matrix_on(device, 9, 9, "int16"), matrix_on(device, 9, 9, "bool", seed=3)
    weights = random_dense(9)
    assert_holds(counts.multiply(torch.tensor(weights, device=device)), dense * weights)
    assert_holds(counts.multiply(np.array(0.5)), dense * 0.5)
    assert_holds(counts + mask, dense + flags)
    assert_holds(mask + mask.T, flags | flags.T)


def test_a_sum_takes_other_libraries_matrices_and_drops_zeros_but_not_denormals(device):
    matrix, dense = matrix_on(device, 11, 7)
    assert_holds(matrix + scipy.sparse.coo_array(dense), 2 * dense)
    assert_holds(scipy.sparse.csr_array(3 * dense) - matrix, 3 * dense - dense)
    assert (matrix - matrix).nnz == (matrix - torch.tensor(dense).to_sparse()).nnz == 0
    tiny = np.eye(3, dtype="float32") * np.float32(1e-42)
    small = sg.CSRArray(tiny, device=device)
    assert_holds((small + small.T).multiply(np.full(3, 2, "float32")) * 2, 8 * tiny)
    assert_same(small.sum(0), tiny.diagonal())


def test_non_finite_numbers_reach_only_stored_entries(device):
    matrix = sg.CSRArray(np.array([[np.inf, 0], [0, 2]]), device=device)
    assert_same((matrix * 0).toarray(), [[np.nan, 0], [0, 0]])
    assert_same(matrix.multiply([1, np.inf]).toarray(), [[np.inf, 0], [0, np.inf]])
    assert_same(matrix.var(0), [np.nan, 1])


def test_results_follow_writes_and_shared_strided_values(device):
    matrix, dense = matrix_on(device, 11, 7)
    matrix.sum(0)
    buffer = put(host(matrix.data).repeat(2), device)
    shared = matrix.with_data(buffer[::2])
    buffer *= 2
    matrix.data *= 2
    for own in matrix, shared, matrix.tuned():
        assert_close(own.sum(0), 2 * precise(dense).sum(0), 1)
        assert_holds(-own[1:], -2 * dense[1:])


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda A: A.sum(2), IndexError, "axis must be None, or from -2 to 1, not 2"),
        (lambda A: A.var(0.5), TypeError, "axis must be None or an integer"),
        (lambda A: A * 2**70, TypeError, f"the factor is {2**70}, which .* int64, can't hold"),
        (lambda A: A * A.T, ValueError, rf"has the shape \(3, 2\), {SHAPES_FOR_2_BY_3}"),
        (lambda A: A / 0, ValueError, "the divisor is 0"),
        (lambda A: A + 1, TypeError, "is 1, which would fill the matrix"),
        (lambda A: A + A.T, ValueError, r"has the shape \(3, 2\), but the matrix has \(2, 3\)"),
        (lambda A: A.multiply(np.ones(2)), ValueError, rf"has the shape \(2,\), {SHAPES_FOR_2_BY_3}"),
        (lambda A: -A.astype(bool), TypeError, "bool can't be negated"),
        (lambda A: A.astype(bool) - np.ones(3, bool), TypeError, "bool can't be subtracted"),
    ],
)
def test_bad_input_is_named(device, call, error, words):
    with pytest.raises(error, match=words):
        call(sg.CSRArray(np.ones((2, 3), "int64"), device=device))


@pytest.mark.parametrize("dtype", ["float64", "complex64"])
def test_a_negative_zero_does_not_reach_later_calls(device, dtype):
    matrix = sg.CSRArray(np.array([[1, 0, 2], [0, 3, 0]], dtype), device=device)
    dtypes.scalar_bytes.cache_clear()
    matrix * -0.0
    assert not np.signbit(host((matrix * 0.0).data).real).any()
    assert not any(host(sg.transpose(put(np.ones((2, 3), dtype), device), alpha=0)).tobytes())
