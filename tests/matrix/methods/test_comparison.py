import operator
import pickle
import warnings

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import SparseEfficiencyWarning
from support import BFLOAT16, assert_holds, assert_same, matrix_on, put

import sparsegpu as sg

pytestmark = pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")

COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
each_comparison = pytest.mark.parametrize("compare", COMPARISONS)


def few_values(shape, dtype, seed):
    rng = np.random.default_rng(seed)
    values = rng.integers(-1, 3, shape) + (1j * rng.integers(0, 2, shape) if dtype == "complex64" else 0)
    return (values * (rng.random(shape) < 0.6)).astype(dtype)


def outcome(compare, left, right):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return compare(left, right), [it.filename for it in caught if it.category is SparseEfficiencyWarning]


@given(
    st.sampled_from(COMPARISONS),
    st.tuples(st.integers(0, 6), st.integers(0, 6)),
    st.sampled_from([("float32", "float32"), ("int8", "float32"), ("bool", "int8"), ("complex64", "complex64")]),
    st.sampled_from(["ours", "turned", "scipy", "same", 0, 1, -1, 0.5, True]),
    st.integers(0, 99),
)
def test_a_sparse_result_is_scipys(device, compare, shape, types, kind, seed):
    a, b = (scipy.sparse.csr_array(few_values(shape, dtype, seed + at)) for at, dtype in enumerate(types))
    a.data[:1] = 0  # an explicit zero
    matrix = sg.CSRArray(a, device=device)
    others = {"ours": sg.CSRArray(b, device=device), "turned": sg.CSRArray(b.T, device=device).T, "scipy": b}
    other, theirs = (matrix * 1, a) if kind == "same" else (others[kind], b) if kind in others else (kind, kind)
    (result, warned), (expected, scipy_warned) = outcome(compare, matrix, other), outcome(compare, a, theirs)
    assert_holds(result, expected.toarray())
    assert (result.nnz, result.device) == (expected.count_nonzero(), matrix.device)
    assert warned == [__file__] * bool(scipy_warned)


@each_comparison
@pytest.mark.parametrize("shape", [(4, 5), (5,), (4, 1), (2, 1, 5)])
def test_a_dense_operand_broadcasts_and_gives_its_own_kind(device, compare, shape):
    a, b = few_values((4, 5), "float32", 0), few_values(shape, "float32", 1)
    matrix = sg.CSRArray(a, device=device)
    for operand in b, put(b, device), torch.tensor(b, device=device):
        for result, expected in (compare(matrix, operand), compare(a, b)), (compare(operand, matrix), compare(b, a)):
            assert type(result) is type(operand)
            assert_same(result, expected)
    assert_same(compare(matrix, b.tolist()), compare(a, b))


@each_comparison
@pytest.mark.parametrize(
    ("dtype", "values", "others"),
    [
        ("float32", [1e-45, -1e-45, np.nan, np.inf, 0.1], [0, 1e-45, 0.1, np.float64(0.1), np.nan, 1e300, 0.1 + 0j]),
        ("float16", [0.1, 6e-8, 2048], [0.1, 2049, np.float32(0.1)]),
        ("complex128", [1j, 1 - 1j, complex(0, np.nan), complex(np.nan, 0)], [1, 1j, np.complex64(1 - 1j)]),
        ("int64", [2**53 + 1, -1, 2**63 - 1], [2**53, 2**63, -(2**70), np.uint64(2**63), np.array(-1)]),
        ("uint64", [2**64 - 1, 2**63 + 1, 1], [-1, 2**64 - 2, np.int8(-1), 0.5]),
    ],
)
def test_awkward_numbers_compare_as_in_numpy(device, compare, dtype, values, others):
    a = np.array([[*values, 0]], dtype)
    matrix = sg.CSRArray(a, device=device)
    with np.errstate(all="ignore"):
        for other in others:
            assert_holds(compare(matrix, other), compare(a, other))
            assert_holds(compare(other, matrix), compare(other, a))
        assert_holds(compare(matrix, matrix[:, ::-1]), compare(a, a[:, ::-1]))


@each_comparison
def test_signed_and_unsigned_64_bit_integers_compare_exactly(device, compare):
    a, b = np.array([[-1, 2**62 + 1, 2**62, -5, 7]]), np.array([[2**64 - 1, 2**62, 2**62, 0, 8]], "uint64")
    assert_holds(compare(sg.CSRArray(a, device=device), sg.CSRArray(b, device=device)), compare(a, b))
    assert_same(compare(sg.CSRArray(b, device=device), a), compare(b, a))


def test_bfloat16_takes_a_python_number_in_its_own_type(device):
    assert (sg.CSRArray(np.array([[0.1, 0.2]], BFLOAT16), device=device) == 0.1).get().indices.tolist() == [0]


def test_a_matrix_equals_its_copy(device):
    matrix = matrix_on(device, 6, 5)[0]
    assert (matrix.T != matrix.copy().T).nnz == 0 and (matrix == matrix.tuned()).nnz == 30
    assert (matrix != 0).T.T.nnz == pickle.loads(pickle.dumps(matrix != 0)).nnz == matrix.nnz


def test_shapes_that_differ(device):
    matrix = matrix_on(device, 6, 5)[0]
    assert (matrix == matrix.T) is False and (matrix != matrix.T) is True
    with pytest.raises(ValueError, match=r"has the shape \(5, 6\), but the matrix has \(6, 5\)"):
        operator.lt(matrix, matrix.T)
    shapes = r"\(5,\), \(1, 5\) or \(6, 1\), or another that can be broadcast with \(6, 5\)"
    with pytest.raises(ValueError, match=rf"has the shape \(6,\), but must have {shapes}"):
        operator.eq(matrix, np.ones(6))


def test_identity_still_serves_for_other_things(device):
    matrix = matrix_on(device, 6, 5)[0]
    assert operator.eq(matrix, None) is False and operator.ne(matrix, "text") is True
    assert {matrix: 1}[matrix] == 1 and matrix.copy() not in {matrix}
    with pytest.raises(TypeError, match="'<' not supported"):
        operator.lt(matrix, None)


def test_compiled_code_can_ask_whether_a_matrix_is_none():
    compiled = torch.compile(lambda matrix, x: x + (matrix != None), fullgraph=True, backend="eager")  # noqa: E711
    assert compiled(matrix_on("cpu", 6, 5)[0], torch.zeros(1)).item() == 1


def test_only_a_boolean_matrix_has_scipys_truth(device):
    zero = sg.CSRArray(np.zeros((1, 1)), device=device)
    assert zero and zero == 0 and not operator.ne(zero, 0)
    matrix = matrix_on(device, 6, 5)[0]
    with pytest.raises(ValueError, match="truth value of a boolean matrix .* is ambiguous"):
        bool(matrix == matrix)


def test_a_streamed_matrix_refuses_to_compare_elements():
    matrix = sg.CSRArray(np.eye(2), device="cpu")
    streamed = sg.StreamedCSR(matrix, device="cpu")
    for other in 0, np.eye(2), matrix, sg.StreamedCSR(matrix, device="cpu"):
        with pytest.raises(TypeError, match="a StreamedCSR can't be compared element by element"):
            operator.ne(streamed, other)
    with pytest.raises(TypeError, match="not StreamedCSR"):
        operator.eq(matrix, streamed)
    assert streamed in {streamed} and operator.ne(streamed, None)
