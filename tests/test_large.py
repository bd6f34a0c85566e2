"""Sizes at which 32-bit offsets overflow. One process runs them, one after another."""

import numpy as np
import pytest
from support import assert_product, assert_same, random_dense, with_row_lengths

import sparsegpu as sg
from sparsegpu.sparse import transposition

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("large")]


@pytest.fixture
def room(cupy):
    def require(gigabytes):
        cupy.get_default_memory_pool().free_all_blocks()
        if cupy.cuda.Device().mem_info[0] < gigabytes << 30:
            pytest.skip(f"needs {gigabytes} GiB of free GPU memory")

    yield require
    cupy.get_default_memory_pool().free_all_blocks()


def test_a_transpose_built_in_several_chunks(monkeypatch):
    monkeypatch.setattr(transposition, "CHUNK", 1000)
    s = with_row_lengths([0, 5, 290, 17] * 40, 300)
    turned, expected = sg.CSRArray(s).T.get(), s.T.tocsr()
    for name in ("data", "indices", "indptr"):
        np.testing.assert_array_equal(getattr(turned, name), getattr(expected, name))


@pytest.mark.slow
@pytest.mark.parametrize("order", "CF")
def test_a_result_of_more_than_2_to_the_31_elements(cupy, room, algorithm, order):
    room(20)
    rows, b = 2_200_000, random_dense((3, 1000))
    matrix = sg.CSRArray(([2.0], ([rows - 1], [1])), (rows, 3), "float32")
    out = cupy.full((rows, 1000), np.nan, "float32", order)
    sg.matmul(matrix, cupy.asarray(b), out, algorithm=algorithm)
    assert_same(out[-1], 2 * b[1])
    out[-1] = 0
    assert not any(part.any() for part in cupy.split(out.ravel("K"), 4))
    out[-1] = cupy.asarray(b[0])
    assert_product(sg.matmul(matrix.T, out, algorithm=algorithm), np.array([[0], [2], [0]]), b[:1])


@pytest.mark.slow
def test_more_than_2_to_the_31_entries(cupy, room):
    room(56)
    rows, columns = 32_800, 65_536
    indices, values = cupy.empty((rows, columns), "int32"), cupy.empty((rows, columns), "int8")
    weights = np.arange(rows) % 7 + 1
    indices[...], values[...] = cupy.arange(columns, dtype="int32"), cupy.asarray(weights, "int8")[:, None]
    indptr = cupy.arange(rows + 1) * columns
    matrix = sg.CSRArray((values.ravel(), indices.ravel(), indptr), (rows, columns), copy=False)
    assert matrix.nnz == rows * columns > 1 << 31 and matrix.indices.dtype == np.int32
    assert_same(matrix @ cupy.ones(columns, "int64"), weights * columns)
    assert_same(cupy.arange(rows) @ matrix, np.full(columns, np.arange(rows) @ weights))
    assert_same(matrix.T.indices[-rows:], np.arange(rows, dtype="int32"))
