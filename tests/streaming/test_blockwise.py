"""Statistics and the Gram matrix of a streamed matrix, which are to be those of a CSRArray."""

import numpy as np
import pytest
import scipy.sparse
from files.layouts import untidy
from streaming.checks import assert_statistics
from support import BFLOAT16, assert_same, host, precise, put, random_sparse, with_row_lengths

import sparsegpu as sg


@pytest.mark.parametrize(
    ("dtype", "form"), [("float32", "csr"), ("float64", "csc"), ("complex64", "csr"), (BFLOAT16, None)], ids=str
)
def test_each_statistic_matches_numpy(device, dtype, form):
    dense = random_sparse(13, 9, dtype)
    source = scipy.sparse.coo_array(dense).asformat(form) if form else dense
    assert_statistics(sg.StreamedCSR(source, 700, device=device), dense, device)


def test_unsorted_rows_and_duplicates_count_as_their_sums(device):
    source = untidy(6)
    assert_statistics(matrix := sg.StreamedCSR(source, 1500, device=device), source.toarray(), device)
    assert matrix.nnz == 120 and not source.has_canonical_format


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64"])
def test_exact_types_stay_exact_and_wrap(device, dtype):
    dense = random_sparse(13, 9, dtype)
    matrix = sg.StreamedCSR(dense, 700, device=device)
    for axis in None, 0, 1:
        assert_same(matrix.sum(axis), dense.sum(axis))
        assert_same(matrix.sum(axis, dtype), dense.sum(axis, dtype))
        np.testing.assert_allclose(host(matrix.var(axis)), dense.var(axis), 1e-13)
    assert_same(matrix.gram(), dense.T @ dense)
    assert_same(matrix.T.gram(), dense @ dense.T)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (3, 2)])
def test_a_matrix_with_no_entries(device, shape):
    matrix, model = sg.StreamedCSR(np.zeros(shape), 1, device=device), sg.CSRArray(shape, device="cpu")
    for name in "sum", "mean", "var", "getnnz":
        for axis in None, 0, 1:
            assert_same(getattr(matrix, name)(axis), getattr(model, name)(axis))
    assert_same(matrix.gram(), np.zeros((shape[1],) * 2))
    assert_same(matrix.T.gram(), np.zeros((shape[0],) * 2))


def test_a_mean_that_dwarfs_the_spread_and_terms_that_float32_would_lose(device):
    dense = 1e9 + np.arange(24.0).reshape(12, 2) % 7
    np.testing.assert_allclose(host(sg.StreamedCSR(dense, 300, device=device).var(0)), dense.var(0), 1e-7)
    matrix = sg.StreamedCSR(np.float32([[2**24, 1e-45]] + [[1, 1e-45]] * 8), 1, device=device)
    assert_same(matrix.sum(0), np.float32([2**24 + 8, 9 * np.float32(1e-45)]))


def test_a_nan_stays_in_its_own_line(device):
    dense = random_sparse(13, 9, "float64")
    dense[4, 1], dense[11, 5] = np.nan, np.inf
    matrix = sg.StreamedCSR(dense, 700, device=device)
    with np.errstate(invalid="ignore"):
        expected = dense.mean(0), dense.var(0)
    np.testing.assert_allclose([host(matrix.mean(0)), host(matrix.var(0))], expected)


def test_out_and_numpys_functions(device):
    dense = random_sparse(13, 9)
    matrix, out = sg.StreamedCSR(dense, 700, device=device), put(np.full(9, np.nan), device)
    assert matrix.var(axis=0, dtype="float64", out=out) is out
    np.testing.assert_allclose(host(out), precise(dense).var(0), 1e-13)
    assert_same(np.sum(matrix, axis=(0, 1), dtype="int16"), dense.sum(dtype="int16"))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sum", {"axis": 2}),
        ("getnnz", {"axis": "rows"}),
        ("mean", {"dtype": "float32"}),
        ("var", {"ddof": None}),
        ("sum", {"axis": 0, "out": np.zeros(2, complex)}),
        ("mean", {"axis": 0, "out": np.zeros(3)}),
    ],
)
def test_bad_arguments_get_a_csrarrays_error_before_any_pass(name, options):
    dense, errors = np.ones((2, 3), complex), []
    streamed = sg.StreamedCSR(source := scipy.sparse.csr_array(dense), device="cpu")
    source.indices[0] = 99
    for matrix in sg.CSRArray(dense, device="cpu"), streamed:
        with pytest.raises((TypeError, ValueError)) as caught:
            getattr(matrix, name)(**options)
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]


def test_the_moments_are_in_double_precision_and_need_blocks_of_rows(device):
    dense = random_sparse(13, 9, "int8")
    rows, columns = (
        sg.StreamedCSR(scipy.sparse.coo_array(dense).asformat(it), 700, device=device) for it in ("csr", "csc")
    )
    for matrix, wide in (rows, precise(dense)), (columns.T, precise(dense.T)):
        gram, sums = matrix._moments()
        assert_same(gram, wide.T @ wide)
        assert_same(sums, wide.sum(0))
        assert matrix.T._moments() is None


@pytest.mark.gpu
@pytest.mark.parametrize("is_sorted", [True, False])
def test_gpu_memory_stays_within_the_budget(cupy, is_sorted):
    source, block_bytes, pool = with_row_lengths([20] * 3000, 40), 1 << 18, cupy.cuda.MemoryPool()
    dense, source.indices = precise(source.toarray()), source.indices if is_sorted else 39 - source.indices
    dense = dense if is_sorted else dense[:, ::-1]
    pool.set_limit(4 * block_bytes + (1 << 18))
    with cupy.cuda.using_allocator(pool.malloc):
        matrix = sg.StreamedCSR(source, block_bytes)
        np.testing.assert_allclose(matrix.var(0).get(), dense.var(0), 1e-6)
    assert pool.used_bytes() == 0 < pool.total_bytes()
