"""The functions that make a matrix, or put one together, against SciPy's."""

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.sparse
import torch
from everyday import assert_like
from support import BFLOAT16, assert_holds, matrix_on, put, random_sparse

import sparsegpu as sg

pytestmark = pytest.mark.filterwarnings("ignore:Input has data type:FutureWarning")


def both(name, device, *arguments, **keywords):
    ours = getattr(sg, name)(*arguments, **keywords, device=device)
    assert_like(ours, getattr(scipy.sparse, name)(*arguments, **keywords).tocsr(), device, 0)


@pytest.mark.parametrize("shape", [(3, 4), (0, 0), (0, 3), (np.int8(2), 1 << 40)])
def test_a_shape_gives_a_matrix_of_zeros(device, shape):
    for dtype, expected in (None, "float64"), (bool, bool), ("bfloat16", BFLOAT16):
        matrix = sg.CSRArray(shape, dtype=dtype, device=device)
        assert (matrix.shape, matrix.nnz, matrix.dtype, matrix.indptr.tolist()[-1]) == (shape, 0, expected, 0)


@pytest.mark.parametrize("shape", [(4,), (3, 5), (5, 3), (0,), (0, 2), (2, 0), (1, 1)])
def test_ones_on_any_diagonal(device, shape):
    for k in range(-6, 7):
        assert_holds(sg.eye_array(*shape, k=k, device=device), np.eye(*shape, k=k))
    assert_holds(sg.eye_array(*shape, dtype=bool, format="csr", device=device), np.eye(*shape, dtype=bool))


@pytest.mark.parametrize(
    ("diagonals", "options"),
    [
        ([1.5, 0, 3], {}),
        (np.arange(1, 4), {"offsets": -2}),
        (np.arange(1, 4), {"dtype": None}),
        (np.ones(2, "float32"), {"offsets": np.int64(1), "shape": (2, 9)}),
        ([[1, 2, 3], [4.0, 5], [6]], {"offsets": [0, -1, 2]}),
        ([1, -2, 1j], {"offsets": (1, 0, -1), "shape": (3, 5)}),
        (np.arange(8.0).reshape(2, 4), {"offsets": np.array([0, 1]), "shape": (4, 4), "dtype": "int8"}),
        ([2.0], {"shape": (3, 3)}),
        ([], {}),
    ],
)
def test_diagonals(device, diagonals, options):
    both("diags_array", device, diagonals, **options)


def test_diagonals_stay_on_their_device_and_keep_denormals(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setenv("SPARSEGPU_DEVICE", device)
    values = np.array([1e-42, 5, 0, 7, -1e-45, 9], "float32")
    matrix = sg.diags_array(put(values, device)[::2])
    assert (matrix.device[:4], matrix.nnz) == (device, 2)
    assert_holds(matrix, np.diag(values[::2]))
    assert_holds(sg.diags_array(torch.ones(2, dtype=torch.bfloat16), device=device), np.eye(2, dtype=BFLOAT16))


@pytest.mark.parametrize("dtype", [None, "float32", "int16", "complex128"])
def test_a_seed_gives_scipys_random_matrix(device, dtype):
    both("random_array", device, (9, 6), density=0.4, dtype=dtype, rng=5)
    both("random_array", device, (9, 6), density=0.4, dtype=dtype, rng=5, data_sampler=lambda size: np.arange(size))


def test_a_random_matrix_of_a_type_that_scipy_lacks(device):
    expected = scipy.sparse.random_array((9, 6), density=0.4, dtype="float32", rng=5).toarray()
    assert_holds(sg.random_array((9, 6), density=0.4, dtype="float16", rng=5, device=device), expected.astype("f2"))


def test_blocks_of_any_library_join_the_matrix_on_its_device(device):
    (matrix, a), b = matrix_on(device, 3, 4, "float64", 0.6), random_sparse(3, 4, "float64", 0.6, seed=4)
    for other in (
        b,
        b.tolist(),
        pd.DataFrame(b),
        put(b, device),
        scipy.sparse.coo_matrix(b),
        torch.tensor(b).to_sparse(),
    ):
        assert_holds(stacked := sg.vstack([other, matrix]), np.vstack([b, a]))
        assert stacked.device == matrix.device
        assert_holds(sg.hstack(iter([matrix, other])), np.hstack([a, b]))
        assert_holds(sg.kron(other, matrix.T), np.kron(b, a.T))
    assert_holds(sg.vstack([matrix, b[0]]), np.vstack([a, b[0]]))
    assert_holds(sg.block_diag([2.0, matrix, [[1.0, 3]]]), scipy.linalg.block_diag(2.0, a, [[1, 3]]))
    assert_holds(sg.block_array([[matrix, None], [None, None], [None, b]]), scipy.linalg.block_diag(a, b))
    assert_holds(sg.hstack([matrix, b], "csr", "float32"), np.hstack([a, b]).astype("float32"))


def test_without_a_matrix_of_ours_the_default_device_holds_it(dense_device):
    dense = random_sparse(4, 5, "float64", 0.8)
    for name in "triu", "tril":
        assert_like(getattr(sg, name)(dense, 1), getattr(scipy.sparse, name)(dense, 1), dense_device, 0)
    assert_like(sg.vstack([dense, dense]), scipy.sparse.csr_array(np.vstack([dense, dense])), dense_device, 0)


def test_a_number_from_a_reduction_serves_as_an_integer(device):
    matrix, dense = matrix_on(device, 5, 4, "float64", 1)
    four = matrix.count_nonzero(axis=1).max()
    assert_holds(sg.eye_array(four, k=four - 3, device=device), np.eye(4, k=1))
    assert_holds(sg.tril(matrix[:four], -four + 3).reshape(four - 2, -1), np.tril(dense[:4], -1).reshape(2, -1))
    assert sg.CSRArray(([1], ([0], [0])), (four, four + 1), device=device).shape == (4, 5)


def test_columns_past_32_bits(device):
    half = sg.CSRArray(([2.0, 3], [0, (1 << 31) - 2], [0, 2]), (1, (1 << 31) - 1), device=device)
    assert sg.hstack([half, half]).indices.tolist() == [0, (1 << 31) - 2, (1 << 31) - 1, (1 << 32) - 3]
    assert sg.kron(half, [[0, 1.0]]).indices.tolist() == [1, (1 << 32) - 3]
    assert sg.triu(half, 2**70).nnz == 0 and sg.triu(half, 1).data.tolist() == [3]
    assert sg.eye_array(2, 1 << 40, k=1 << 39, device=device).indices.tolist() == [1 << 39, (1 << 39) + 1]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda A: sg.vstack([A, A.T]), ValueError, r"the block at \(1, 0\) has 2 columns, but .* has 3"),
        (lambda A: sg.hstack([A, A.T]), ValueError, r"the block at \(0, 1\) has 3 rows, but .* has 2"),
        (lambda A: sg.vstack([]), ValueError, "blocks must hold at least one matrix"),
        (lambda A: sg.block_array([A, A]), ValueError, "blocks must be a list of rows"),
        (lambda A: sg.block_array([[A, A], [A]]), ValueError, "all of one length"),
        (lambda A: sg.vstack([A, "text"]), TypeError, "a block must be"),
        (lambda A: sg.vstack([A, A], format="csc"), ValueError, "format must be 'csr'"),
        (lambda A: sg.vstack([A * 1j], dtype=float), TypeError, "imaginary"),
        (lambda A: sg.kron(A, A, "bsr"), ValueError, "format must be 'csr'"),
        (lambda A: sg.triu(A, 0.5), TypeError, "k must be an integer, not 0.5"),
        (lambda A: sg.eye_array(-1, device=A.device), ValueError, "shape must be two extents"),
        (lambda A: sg.diags_array([[1], [2]], offsets=[0], device=A.device), ValueError, "for each of 1 offsets"),
        (lambda A: sg.diags_array([1, 2], offsets=[0, 0], shape=(2, 2)), ValueError, "offsets must be distinct"),
        (lambda A: sg.diags_array([1, 2], shape=(3, 3)), ValueError, "has 2 elements .* but it takes 3"),
        (lambda A: sg.diags_array([1], offsets=4, shape=(3, 3)), ValueError, "offsets holds 4, which is outside"),
        (lambda A: sg.random_array((2, 2), density=2), ValueError, "density"),
        (lambda A: sg.CSRArray((2, 3.5)), TypeError, "shape must be two integers"),
    ],
)
def test_bad_input_is_named(device, call, error, words):
    with pytest.raises(error, match=words):
        call(sg.CSRArray(np.ones((2, 3)), device=device))


@pytest.mark.gpu
def test_matrices_on_two_devices_do_not_mix():
    near, far = (sg.eye_array(2, device=device) for device in ("cuda", "cpu"))
    for call in sg.kron, sg.matmul, sg.CSRArray.multiply, lambda *both: sg.vstack(both):
        with pytest.raises(ValueError, match="is on cpu, but the matrix is on cuda:0"):
            call(near, far)
