"""The everyday methods on more entries than 32 bits can count."""

import numpy as np
import pytest
from support import assert_same

import sparsegpu as sg

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("large")]


def check_a_band_of_ones(cupy, rows, length):
    """Row `r` has `length` ones, from column `r % 7` on."""
    shifts, width = np.arange(rows) % 7, length + 6
    indices = cupy.empty((rows, length), "int32")
    for shift in range(7):
        indices[shift::7] = cupy.arange(shift, shift + length, dtype="int32")
    arrays = cupy.ones(rows * length, "int8"), indices.ravel(), cupy.arange(rows + 1) * length
    matrix = sg.CSRArray(arrays, (rows, width))
    del indices, arrays
    across, down = np.full(rows, length), np.convolve(np.bincount(shifts), np.ones(length, int))

    def assert_sums(result, nnz, of_rows, of_columns):
        assert result.nnz == nnz
        assert_same(result.sum(axis=1), of_rows)
        assert_same(result.sum(axis=0), of_columns)

    assert int(matrix.sum()) == matrix.count_nonzero() == rows * length
    assert_sums(matrix * 3, rows * length, 3 * across, 3 * down)
    assert_sums(matrix > 0, rows * length, across, down)
    assert (matrix > 1).nnz == 0
    assert_sums(matrix[:, 1:], rows * length - down[0], across - (shifts == 0), down[1:])
    few = np.convolve(np.ones(7, int), np.ones(length, int))
    assert_sums(sg.vstack([matrix, matrix[:7]]), (rows + 7) * length, np.full(rows + 7, length), down + few)

    backwards = matrix[::-1]
    assert_sums(matrix + backwards, rows * length + abs(shifts - shifts[::-1]).sum(), 2 * across, 2 * down)
    assert (sg.eye_array(rows, dtype="int8")[::-1] @ matrix != backwards).nnz == 0
    del backwards
    ends = sg.CSRArray((np.ones(2, "int8"), ([0, width - 1], [0, 1])), (width, 2))
    assert_same((matrix @ ends).toarray(), np.stack([shifts == 0, shifts == 6], 1).astype("int8"))

    matrix.data[-1], last = 5, shifts[-1] + length - 1
    assert_same(matrix.max(axis=1), np.where(np.arange(rows) == rows - 1, 5, 1).astype("int8"))
    assert_same(matrix.max(axis=0), np.where(np.arange(width) == last, 5, 1).astype("int8"))
    assert int(matrix[-1, int(last)]) == 5 and matrix.argmax() == (rows - 1) * width + last


def test_a_small_band(cupy):
    check_a_band_of_ones(cupy, 20, 51)


@pytest.mark.slow
def test_a_band_past_2_to_the_31_entries(cupy):
    cupy.get_default_memory_pool().free_all_blocks()
    if cupy.cuda.Device().mem_info[0] < 64 << 30:
        pytest.skip("needs 64 GiB of free GPU memory")
    check_a_band_of_ones(cupy, 44_000, 50_001)
    cupy.get_default_memory_pool().free_all_blocks()
