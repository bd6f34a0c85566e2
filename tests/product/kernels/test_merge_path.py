"""The product with one column, divided along the merge path."""

import hypothesis.strategies as st
import numpy as np
import pytest
from forcing import choosing
from hypothesis import example, given
from support import assert_product, assert_same, host, put, random_dense, with_row_lengths

import sparsegpu as sg
from sparsegpu.product.kernels.direct import merge_path
from sparsegpu.runtime.jit.kernels import BLOCK

pytestmark = pytest.mark.gpu

CHUNK = merge_path.ITEMS * BLOCK
SKEWED = with_row_lengths([1, 0, 3] * 400 + [5000] + [0] * 5000 + [2500, 7], 5000)


@pytest.fixture(scope="module", autouse=True)
def any_size():
    with choosing("plain merge path"):
        yield


@example([CHUNK - 1, CHUNK, 0, CHUNK - 3])  # a row's end is the last of a chunk, or the first
@given(st.lists(st.sampled_from([0, 1, 7, 8, 300, CHUNK - 2, CHUNK - 1, CHUNK, 3 * CHUNK]), max_size=12))
def test_rows_that_end_anywhere_in_a_chunk(lengths):
    s = with_row_lengths([*lengths, *[0] * 200, 4 * CHUNK], 4 * CHUNK)
    x, old = random_dense(s.shape[1]), random_dense(s.shape[0], seed=2)
    matrix = sg.CSRArray(s)
    assert_product(sg.matmul(matrix, put(x, "cuda"), put(old, "cuda"), alpha=-2, beta=0.5), s, x, -2, 0.5, old)
    assert "merge path" in sg.explain(matrix, x)


def test_a_first_product_has_the_bits_of_a_later_one_and_of_the_transpose():
    matrix, x = sg.CSRArray(SKEWED), put(random_dense((5000, 1)), "cuda")
    first = host(matrix @ x)
    assert_product(first, SKEWED, x)
    assert_same(matrix @ x, first)
    assert_same(sg.CSRArray(SKEWED.T.tocsr()).T @ x, first)


def test_an_infinity_reaches_only_its_own_rows():
    x = random_dense(5000)
    x[SKEWED.indices[0]] = np.inf
    result = sg.matmul(sg.CSRArray(SKEWED), put(x, "cuda"), put(np.full(SKEWED.shape[0], np.nan, "float32"), "cuda"))
    np.testing.assert_allclose(host(result), SKEWED @ x, atol=1e-3)
