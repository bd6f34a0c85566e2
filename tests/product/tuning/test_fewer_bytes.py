"""Tuned matrices that hold one value for all, or columns in 16 bits."""

import pickle

import numpy as np
import pytest
import scipy.sparse
from forcing import CANDIDATES, forcing
from support import assert_product, assert_same, host, put, random_dense, with_row_lengths

import sparsegpu as sg
from sparsegpu.product.kernels.gather import short
from sparsegpu.product.kernels.interface import Problem
from sparsegpu.runtime.dtypes import FLOAT32

pytestmark = pytest.mark.gpu

S = with_row_lengths([0, 1, 3, 330, 200, 701, 40] * 19, 701)


def filled_with(value, dtype="float32"):
    return scipy.sparse.csr_array((np.full(S.nnz, value, dtype), S.indices, S.indptr), S.shape)


@pytest.mark.parametrize("name", CANDIDATES)
def test_every_format_takes_equal_values_and_then_others(name):
    s, b, x = filled_with(1.5), random_dense((701, 8)), random_dense((8, 133))
    with forcing(name):
        equal = sg.CSRArray(s).tuned()
        for matrix, expected in (equal, s), (equal.with_data(S.data), S), (equal.with_data(2 * s.data), 2 * s):
            assert_product(matrix @ put(b, "cuda"), expected, b)
            assert_product(put(x, "cuda") @ matrix, x, expected)
        assert ("only one is read" in sg.explain(equal, b)) == (not name.startswith(("structured", "dense")))


@pytest.mark.parametrize("name", ["gather", "grouped by 3", "resident"])
def test_padding_never_takes_an_infinite_value(name):
    s, b = filled_with(np.inf), 1 + abs(random_dense((701, 8)))
    with forcing(name):
        assert_same(sg.CSRArray(s).tuned() @ put(b, "cuda"), s @ b)


@pytest.mark.parametrize(("value", "dtype"), [(True, "bool"), (3, "int16"), (2.5, "float32"), (1 - 2j, "complex128")])
def test_one_value_is_held_and_all_are_shown(value, dtype):
    s = filled_with(value, dtype)
    fast, b = sg.CSRArray(s).tuned(), np.arange(701 * 2, dtype="int32").reshape(701, 2)
    assert fast._storage.values.view.strides == (0,)
    for matrix in fast, pickle.loads(pickle.dumps(fast)), fast.copy(), fast.T.T:
        assert_same(matrix.data, s.data)
        assert_same(matrix.T.toarray(), s.T.toarray())
    assert_same(fast[3:9].toarray(), s[3:9].toarray())
    if dtype != "complex128":
        plain = sg.CSRArray(s)
        assert_same(sg.matmul(fast, b, reduce="max"), sg.matmul(plain, b, reduce="max"))
        assert_same(sg.matmul(fast.T, b[:133], reduce="max"), sg.matmul(plain.T, b[:133], reduce="max"))


@pytest.mark.parametrize("place", [0, 255, 256, 257, -1])
def test_one_other_bit_anywhere_keeps_all_the_values(place):
    s = filled_with(0)
    s.data[place] = -0.0
    assert host(sg.CSRArray(s).tuned().data).tobytes() == s.data.tobytes()


@pytest.mark.parametrize(("above", "fits"), [(65_000, True), (65_001, False)])
def test_the_columns_of_a_band_count_from_its_edge(above, fits):
    rows = np.repeat(np.arange(535, 900, 2), 3)
    columns = rows + np.tile([-535, 7, above], len(rows) // 3)
    s = scipy.sparse.csr_array((random_dense(len(rows)), (rows, columns)), (901, 70_000))
    matrix, b = sg.CSRArray(s), random_dense((70_000, 2))
    problem = Problem(matrix._pattern(), FLOAT32, FLOAT32, 2, matrix._storage.device.hardware)
    assert (short.Short(short.Variant()).build(problem) is not None) == fits
    with forcing("16-bit columns"):
        assert_product(matrix.tuned() @ put(b, "cuda"), s, b)
