"""Sums and extremes along both axes, with lines of every length."""

import math

import numpy as np
import pytest
from support import BFLOAT16, EXACT, assert_same, host, matrix_on, precise, put, random_dense, with_row_lengths

import sparsegpu as sg
from sparsegpu.algebra.reducing import bands

AXES = None, 0, 1


def both_ways(dense, device):
    """One matrix, stored by its rows and by its columns."""
    return sg.CSRArray(dense, device=device), sg.CSRArray(dense.T, device=device).T


@pytest.mark.parametrize("lengths", [[0, 1, 3, 2] * 90 + [2900, 5], [300, 9000, 0, 8193, 4096]], ids=["hub", "long"])
def test_rows_that_are_cut_into_chunks(device, lengths):
    source = with_row_lengths(lengths, max(lengths), "float64")
    matrix, dense = sg.CSRArray(source, device=device), source.toarray()
    for axis in AXES:
        np.testing.assert_allclose(host(matrix.sum(axis)), dense.sum(axis), atol=1e-11)
        assert_same(matrix.min(axis), dense.min(axis))
        assert_same(matrix.argmax(axis), dense.argmax(axis))
        assert_same(matrix.count_nonzero(axis), np.count_nonzero(dense, axis))


@pytest.fixture(params=["atomics", "bands"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(bands, "LEAST_LENGTH", 1e9 if request.param == "atomics" else 1e-9)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("dtype", ["int8", "float32", "complex128"])
@pytest.mark.parametrize("width", [5000, 31_000], ids=["one slab", "three"])
def test_column_statistics_of_rows_that_end_anywhere(device, width, dtype):
    lengths = [0, 0, 1024, 1024, 0, 2047, 1, 4096, 5000, *[0] * 70, *[3, 700, 0, 90] * 12, 1025, 0]
    source = with_row_lengths(lengths, width, dtype)
    matrix, dense = sg.CSRArray(source, device=device), precise(source.toarray())
    assert_same(matrix.getnnz(0), np.bincount(source.indices, minlength=width))
    for name in "sum", "var":
        np.testing.assert_allclose(host(getattr(matrix, name)(0)), getattr(dense, name)(0), 1e-7, 1e-12)


@pytest.mark.gpu
@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("scale", [1e-320, 1e-300, 1, 1e300])
def test_a_sum_is_the_exact_one_rounded_however_it_is_stored(scale):
    dense = random_dense((700, 9), "float64") * scale * 10.0 ** np.arange(-4, 5)
    for matrix in both_ways(dense, "cuda"):
        assert_same(matrix.sum(0), [math.fsum(column) for column in dense.T])


def test_a_column_keeps_its_accuracy_beside_a_huge_one(device):
    dense = random_dense((50, 3)) * np.float32([1e30, 1e-30, 1e-43])
    for matrix in both_ways(dense, device):
        assert_same(matrix.sum(0), precise(dense).sum(0).astype("float32"))


@pytest.mark.usefixtures("either_way")
def test_infinities_and_nans_stay_in_their_lines(device):
    dense = np.array([[np.inf, -np.inf, np.inf, np.nan, 1, 0], [1, 2, -np.inf, np.inf, 2, 0], [np.inf, 0, 0, 0, 3, 0]])
    for matrix in both_ways(dense, device):
        assert_same(matrix.sum(0), [np.inf, -np.inf, np.nan, np.nan, 6, 0])
        for name in "max", "min", "argmax", "argmin", "nanmax", "nanmin":
            for axis in AXES:
                assert_same(getattr(matrix, name)(axis), getattr(np, name)(dense, axis))


@pytest.mark.parametrize("dtype", [BFLOAT16, np.dtype("complex64"), *EXACT[:2], EXACT[4], EXACT[8]], ids=str)
def test_extremes_of_every_kind_of_type(device, dtype):
    dense = matrix_on("cpu", 11, 13, dtype, 0.7)[1]
    dense[:, 4], dense[:, 5], dense[:, 6] = dense[:, 4] + (dense[:, 4] == 0), 0, 1
    if dtype.kind in "iu":
        dense[:, 7], dense[:, 8] = np.iinfo(dtype).min, np.iinfo(dtype).max
    matrix = sg.CSRArray(dense, device=device)
    for axis in AXES:
        for name in "max", "min", "argmin":
            assert_same(getattr(matrix, name)(axis), getattr(dense, name)(axis))


def test_zeros_count_unless_the_extreme_is_explicit(device):
    arrays = [-3.0, -1, -2, 0, -5, -1, -1, -1], [0, 2, 0, 2, 1, 0, 1, 2], [0, 2, 4, 4, 5, 8]
    matrix = sg.CSRArray(arrays, device=device)
    for own, axis in (matrix, 1), (matrix.T, 0), (matrix.T.copy(), 0):
        assert own.max(axis).tolist() == [0, 0, 0, 0, -1] and own.argmax(axis).tolist() == [1, 1, 0, 0, 0]
        assert own.max(axis, explicit=True).tolist() == [-1, 0, 0, -5, -1]
        assert own.argmax(axis, explicit=True).tolist() == [2, 2, 0, 1, 0]
        assert own.getnnz(axis).tolist() == [2, 2, 0, 1, 3] and own.count_nonzero(axis).tolist() == [2, 1, 0, 1, 3]
    assert (matrix.argmax(), matrix.argmin(), matrix.argmax(explicit=True)) == (1, 10, 3)
    assert (matrix[:1].max(), matrix[:1].max(explicit=True)) == (0, -1)


def test_extremes_along_an_axis_are_dense_but_have_toarray(device):
    matrix, dense = matrix_on(device, 11, 7)
    maxima = matrix.max(axis=1)
    assert isinstance(maxima, kind := type(put(dense, device))) and type(maxima.toarray()) is kind
    assert_same(maxima.toarray(), dense.max(1))
    assert_same((matrix * maxima[:, None]).toarray(), dense * dense.max(1)[:, None])
    assert_same(maxima.max(), dense.max())


def test_column_statistics_build_no_transpose(device):
    matrix = matrix_on(device, 11, 7)[0]
    for name in "sum", "mean", "var", "max", "min", "getnnz", "count_nonzero":
        getattr(matrix, name)(0)
    assert not matrix._storage.pattern.structures._entries


def test_the_error_of_a_sum_does_not_grow_with_its_length(device):
    for matrix in both_ways(np.full((200_000, 1), 0.1), device):
        np.testing.assert_allclose(host(matrix.sum(0)), 20_000, 2e-15)
