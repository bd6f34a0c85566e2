"""Sparse x sparse, to a sparse result and to a dense one, with rows for each of the kernels."""

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    EXACT,
    FLOATING,
    assert_holds,
    assert_product,
    assert_same,
    host,
    matrix_on,
    precise,
    put,
    random_dense,
    skip_if_emulated,
    with_row_lengths,
)

import sparsegpu as sg
from sparsegpu.algebra.spgemm import to_dense, to_sparse
from sparsegpu.product.kernels.nvidia import gram as filled_gram

# Their rows have from no terms to thousands, from few left entries and from many.
LEFT = with_row_lengths([0, 1, 2, 4, 7, 9, 14, 30, 45, 70, 150, 3, 0, 1], 160)
RIGHT_LENGTHS = [0, 1, 2, 3, 5, 1, 2, 40, 0, 75] * 16


def ours(source, device, dtype=None):
    return sg.CSRArray(source, dtype=dtype, device=device)


def assert_sparse_product(result, a, b):
    """The entries are exactly those that have a term, since random terms never cancel."""
    found, places = result.get(), (a != 0) @ (b != 0)
    places.sort_indices()
    assert_same(found.indptr.astype(int), places.indptr.astype(int))
    assert_same(found.indices.astype(int), places.indices.astype(int))
    a, b = precise(a), precise(b)
    expected, magnitude = ((x @ y).sorted_indices().data for x, y in ((a, b), (abs(a), abs(b))))
    assert (abs(found.data - expected) <= (1e-14 if result.dtype.char in "dD" else 4e-6) * magnitude).all()


@pytest.mark.parametrize("columns", [80, 5000, 250_000, 1 << 40])
def test_rows_of_every_size_give_a_canonical_result(device, columns):
    narrow = with_row_lengths(RIGHT_LENGTHS, min(columns, 250_000))
    stretch = columns // narrow.shape[1]
    b = scipy.sparse.csr_array((narrow.data, narrow.indices.astype(int) * stretch, narrow.indptr), (160, columns))
    found = (ours(LEFT, device) @ ours(b, device)).get()
    assert found.shape == (14, columns) and not (found.indices % stretch).any()
    arrays = found.data, found.indices // stretch, found.indptr
    assert_sparse_product(ours(scipy.sparse.csr_array(arrays, (14, narrow.shape[1])), "cpu"), LEFT, narrow)


def test_a_result_wider_than_the_bitmap(device):
    """The last right row makes most columns used, and no left entry meets it."""
    b = with_row_lengths([*RIGHT_LENGTHS, 2500, 2500, 600_000], 600_000)
    a = scipy.sparse.block_array([[LEFT, None], [LEFT[[6, 7, 8]], np.tril(np.full((3, 3), 2, "f4"), 0) * [1, 1, 0]]])
    a = scipy.sparse.csr_array(a, dtype="float32")
    assert_sparse_product(ours(a, device) @ ours(b, device), a, b)


@pytest.mark.parametrize("dtype", [*FLOATING, *EXACT[:2], EXACT[8]], ids=str)
def test_every_type(device, dtype):
    patterns = LEFT, with_row_lengths(RIGHT_LENGTHS, 3000)
    a, b = (random_dense(it.shape, dtype, seed=it.nnz) * (it.toarray() != 0) for it in patterns)
    left, right = ours(a, device), ours(b, device)
    for result in (left @ right).toarray(), sg.matmul(left, right, dense=True):
        assert result.dtype == dtype
        assert_same(result, a @ b) if dtype in EXACT else assert_product(result, a, b)
    assert (left @ right).nnz == (left @ right).count_nonzero()


def test_an_exact_factor_takes_a_floating_ones_type(device):
    (counts, a), (weights, b) = matrix_on(device, 7, 9, "int8"), matrix_on(device, 9, 5)
    for result in (counts.astype("int64") @ weights).toarray(), sg.matmul(counts, weights, dense=True):
        assert result.dtype == "float32"
        assert_product(result, a, b)


@given(st.tuples(*[st.integers(0, 12)] * 3), st.sampled_from([0, 0.2, 1]), st.booleans(), st.booleans())
def test_any_small_shapes_and_transposes_have_scipys_entries(device, extents, density, turns_left, turns_right):
    rng = np.random.default_rng(extents)
    a, b = (rng.integers(-2, 3, shape) * (rng.random(shape) < density) for shape in (extents[:2], extents[1:]))
    a, b = (scipy.sparse.csr_array(it.astype("float32")) for it in (a, b))
    left, right = (
        ours(it.T, device).T if turns else ours(it, device) for it, turns in ((a, turns_left), (b, turns_right))
    )
    assert_holds(left @ right, (a @ b).toarray())
    assert (left @ right).nnz == (a @ b).nnz
    assert_same(sg.matmul(left, right, dense=True), (a @ b).toarray())


@pytest.mark.parametrize("length", [2, 100, 900])
def test_terms_that_cancel_leave_no_entry(device, length):
    row = random_dense(length)
    assert (ours([[0.1, -0.1]], device, "float32") @ ours(np.stack([row, row]), device)).nnz == 0


def test_non_finite_and_denormal_numbers_reach_only_where_entries_meet(device):
    a = np.array([[np.inf, 0, 0], [0, 1e-42, 0], [0, 0, np.nan]], "float32")
    b = np.array([[2, 0, 0], [0, 2, 0], [0, 0, 0]], "float32")
    expected = np.diag([np.inf, 2 * a[1, 1], 0]).astype("float32")
    assert_holds(ours(a, device) @ ours(b, device), expected)
    assert_same(sg.matmul(ours(a, device), ours(b, device), dense=True), expected)


@pytest.mark.parametrize("dtype", ["float32", "complex128", "int32"])
@pytest.mark.parametrize("shape", [(1500, 37), (40, 300)])
def test_a_gram_matrix_is_exactly_symmetric(device, dtype, shape, monkeypatch):
    monkeypatch.setattr(to_dense, "SLAB_BYTES", 512)
    matrix, x = matrix_on(device, *shape, dtype, 0.5)
    for gram in sg.matmul(matrix.T, matrix, dense=True), (matrix.T @ matrix).toarray():
        assert_same(gram, x.T @ x) if dtype == "int32" else assert_product(gram, x.T, x)
        assert_same(gram, host(gram).T)
    assert_same(sg.matmul(matrix[:9], matrix[:9].T, dense=True).shape, (9, 9))


@pytest.mark.parametrize("chunk_bytes", [256 << 20, 64])
def test_a_long_sum_keeps_its_accuracy_and_repeats_its_bits(device, chunk_bytes, monkeypatch):
    monkeypatch.setattr(to_dense, "CHUNK_BYTES", chunk_bytes)
    a = with_row_lengths([5, 30_000, 700, 0, 2000], 30_000)
    b = with_row_lengths([2] * 30_000, 3)
    a.data[:], b.data[:] = 0.1, 0.3
    left, right = ours(a, device), ours(b, device)
    assert_same(result := sg.matmul(left, right, dense=True), host(sg.matmul(left, right, dense=True)))
    np.testing.assert_allclose(host(result), (precise(a) @ precise(b)).toarray(), 1e-5)
    monkeypatch.setattr(to_sparse, "DENSE_BYTES", 0)
    np.testing.assert_allclose(host((left @ right).toarray()), (precise(a) @ precise(b)).toarray(), 1e-6)


def test_other_libraries_matrices_on_either_side(device):
    (left, a), (right, b) = matrix_on(device, 7, 9), matrix_on(device, 9, 5, seed=4)
    kinds = (
        scipy.sparse.csr_array,
        scipy.sparse.coo_array,
        scipy.sparse.csc_matrix,
        lambda it: torch.tensor(it).to_sparse(),
    )
    for kind in kinds:
        for result in left @ kind(b), kind(a) @ right, sg.matmul(kind(a), right), left.dot(kind(b)):
            assert (type(result), result.device) == (sg.CSRArray, left.device)
            assert_product(result.toarray(), a, b)


@pytest.mark.gpu
def test_cupys_and_pytorchs_gpu_matrices_on_either_side():
    skip_if_emulated("CuPy's sparse matrices")
    (left, a), (right, b) = matrix_on("cuda", 7, 9), matrix_on("cuda", 9, 5, seed=4)
    for export in sg.CSRArray.to_cupy, sg.CSRArray.to_torch:
        for result in left @ export(right), export(left) @ right:
            assert_product(result.toarray(), a, b)


def test_a_dense_out_with_alpha_and_beta(device):
    (left, a), (right, b) = matrix_on(device, 7, 9), matrix_on(device, 9, 5, seed=4)
    old = random_dense((7, 5))
    for out in put(old, device), put(np.asfortranarray(old), device), old.astype("float64"), torch.tensor(old):
        assert sg.matmul(left, right, out, alpha=-2, beta=0.5) is out
        np.testing.assert_allclose(host(out), -2 * a @ b + 0.5 * old, atol=1e-5)
    assert_product(sg.matmul(left, right, put(np.full_like(old, np.nan), device)), a, b)
    assert_same(sg.matmul(left, right, put(old, device), alpha=0, beta=2), 2 * old)
    assert_product(sg.matmul(left, right, alpha=3).toarray(), a, b, 3)
    assert sg.matmul(left, right, dense=True, order="F").flags.f_contiguous
    small = ours(np.array([[100]], "int8"), device)
    assert_same(sg.matmul(small, small, put(np.ones((1, 1), "int32"), device), alpha=9, beta=2), np.int32([[-110]]))


def test_an_out_that_holds_a_factors_values(device):
    a = random_dense((40, 40))
    matrix = ours(a, device)
    assert_product(sg.matmul(matrix, matrix, matrix.data.reshape(40, 40)), a, a)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("many_terms", "words"), [(0, "at least 1,000,000 entries"), (1 << 30, "has 1,000,000 entries")]
)
def test_a_result_that_is_too_large_says_its_size(cupy, monkeypatch, many_terms, words):
    monkeypatch.setattr(to_sparse, "MANY_TERMS", many_terms)
    column, row = ours(np.ones((20, 1)), "cuda"), ours(np.ones((1, 50_000)), "cuda")
    (pool := cupy.cuda.MemoryPool()).set_limit(size=4 << 20)
    with cupy.cuda.using_allocator(pool.malloc), pytest.raises(MemoryError, match=f"{words}, in 0.012 GB.*dense=True"):
        column @ row
    assert (column[:2] @ row).nnz == 100_000


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda A: A @ A, ValueError, "the right operand has 2 rows, but the left operand has 3 columns"),
        (lambda A: sg.matmul(A, A), ValueError, "b has 2 rows, but a has 3 columns"),
        (lambda A: sg.matmul(A, A.T, np.ones((3, 3))), ValueError, r"out has the shape \(3, 3\)"),
        (lambda A: sg.matmul(A, A.T, beta=1), ValueError, "there is no out"),
        (lambda A: sg.matmul(A, A.T, reduce="max"), ValueError, "take no reduce"),
        (lambda A: A @ 2, ValueError, "not a scalar"),
    ],
)
def test_bad_input_is_named(device, call, error, words):
    with pytest.raises(error, match=words):
        call(ours(np.ones((2, 3)), device))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_gram_matrix_of_a_full_one_needs_no_transpose(dtype, monkeypatch):
    monkeypatch.setattr(filled_gram, "BAND_BYTES", 9000)
    monkeypatch.setattr(filled_gram, "LEAST_TERMS", 0)
    matrix, dense = matrix_on("cuda", 101, 37, dtype, 0.4)
    assert_product(square := sg.matmul(matrix.T, matrix, dense=True), dense.T, dense)
    assert_same(square.T, host(square))
    assert "transposition" not in str(matrix._storage.pattern.structures._entries).lower()
    matrix.data[0] = np.inf
    is_reached = (dense[0] != 0)[:, None] & (np.arange(37) == dense[0].nonzero()[0][0])
    assert_same(~np.isfinite(host(sg.matmul(matrix.T, matrix, dense=True))), is_reached | is_reached.T)
