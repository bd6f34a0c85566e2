"""Row windows on tensor cores."""

import contextlib
import dataclasses
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
from forcing import CANDIDATES, forcing
from support import BFLOAT16, assert_product, assert_same, host, put, random_dense, with_row_lengths

import sparsegpu as sg
from sparsegpu.product.kernels.interface import Problem
from sparsegpu.product.kernels.windows import windows
from sparsegpu.product.kernels.windows.layout import MOST_COLUMNS
from sparsegpu.runtime.devices import gpu

pytestmark = pytest.mark.gpu

HALF = np.dtype("float16")
TYPES = pytest.mark.parametrize("dtype", [HALF, BFLOAT16], ids=str)
# Windows that are empty, of one step and of several, and a last one that is not full.
S = with_row_lengths([0, 1, 3, 30, 20, 0, 70, 4] + [0] * 16 + [1] * 8 + [9, 2, 40] * 15, 101)
SMALL_BLOCKS = windows.Tiling(8, 2, 64, 1)


@pytest.fixture(autouse=True)
def _needs_tensor_cores(cupy):
    if gpu(0).hardware.architecture < windows.FIRST_ARCHITECTURE:
        pytest.skip("needs a newer GPU")


def rounded(s, dtype):
    """In float32, since SciPy lacks the type."""
    return scipy.sparse.csr_array((s.data.astype(dtype).astype("float32"), s.indices, s.indptr), s.shape)


@contextlib.contextmanager
def windowed(s, dtype, tiling=SMALL_BLOCKS):
    with mock.patch.dict(CANDIDATES, windows=lambda problem: windows.Windows(tiling)), forcing("windows"):
        yield (matrix := sg.CSRArray(s, dtype=dtype).tuned())
    assert {race.winner for race in matrix._storage.choices.races.values()} == {windows.Windows(tiling)}


def check(matrix, s, width, out_type=None):
    b = random_dense((s.shape[1], width), matrix.dtype)
    old = random_dense((s.shape[0], width), out_type or matrix.dtype, seed=2)
    assert_product(sg.matmul(matrix, put(b, "cuda"), put(np.full_like(old, np.nan), "cuda")), s, b)
    assert_product(sg.matmul(matrix, put(b, "cuda"), put(old, "cuda"), alpha=-2, beta=0.5), s, b, -2, 0.5, old)


@TYPES
@pytest.mark.parametrize("width", [1, 2, 7, 16, 18, 20, 32, 35, 64, 136])
def test_any_width_in_both_directions(dtype, width):
    with windowed(s := rounded(S, dtype), dtype) as matrix:
        check(matrix, s, width)
        check(matrix.T, s.T, width)


@pytest.mark.parametrize("tiling", [it for some in windows.TILINGS.values() for it in some], ids=str)
def test_every_tiling_that_is_raced(tiling):
    with windowed(s := rounded(S, HALF), HALF, tiling) as matrix:
        check(matrix, s, 8 * tiling.vector)


@pytest.mark.parametrize("width", [16, 136])
def test_blocks_take_several_runs(monkeypatch, width):
    monkeypatch.setattr(gpu(0), "hardware", dataclasses.replace(gpu(0).hardware, multiprocessors=6))
    with windowed(s := rounded(with_row_lengths([2, 0, 5] * 251, 60), HALF), HALF) as matrix:
        check(matrix, s, width)


@pytest.mark.parametrize("out_type", [BFLOAT16, "float32", "float64", "complex128"], ids=str)
@pytest.mark.parametrize("width", [12, 72])
def test_other_types_of_result(out_type, width):
    with windowed(s := rounded(S, BFLOAT16), BFLOAT16) as matrix:
        b, old = random_dense((101, width), BFLOAT16), random_dense((77, width), out_type, seed=2)
        result = host(sg.matmul(matrix, put(b, "cuda"), put(old, "cuda"), alpha=3, beta=0.5))
        assert_product(result if out_type is BFLOAT16 else result.astype("complex64"), s, b, 3, 0.5, old)


@pytest.mark.parametrize("where", [np.s_[::-1, :64], np.s_[:, 1:65], np.s_[:, 2:66], np.s_[:, 4:68], np.s_[:, :80:2]])
def test_other_layouts_than_the_one_raced(where):
    big, frame = random_dense((101, 80), HALF), random_dense((77, 80), HALF, seed=2)
    with windowed(s := rounded(S, HALF), HALF) as matrix:
        sg.matmul(matrix, put(big, "cuda")[where], (written := put(frame, "cuda"))[where], beta=2)
    assert_product(written[where], s, big[where], 1, 2, frame[where])
    frame[where] = host(written[where])
    assert_same(written, frame)


@TYPES
@pytest.mark.parametrize("width", [3, 72])
def test_non_finite_values_reach_only_connected_results(dtype, width):
    s, b = rounded(S, dtype), random_dense((101, width), dtype)
    s.data[0], s.data[-1] = 0, np.inf
    b[s.indices[0], 0], b[50], b[-1, -1] = -np.inf, np.inf, np.nan
    with windowed(s, dtype, SMALL_BLOCKS) as matrix:
        result = sg.matmul(matrix, put(b, "cuda"), put(np.ones((77, width), "float32"), "cuda"), beta=1)
    np.testing.assert_allclose(host(result), s @ b.astype("float32") + 1, atol=1e-4)


@TYPES
def test_every_finite_number_passes_unchanged_among_far_larger_ones(dtype):
    numbers = np.arange(1 << 16, dtype="uint16").view(dtype)
    numbers = numbers[np.isfinite(numbers.astype("float32"))]
    is_large = abs(numbers.astype("float32")) >= 2.0**121  # these may be redone, and the others with them
    for part in numbers[~is_large], numbers[is_large]:
        if len(part):
            b = np.resize(np.random.default_rng(0).permutation(part), (-(-len(part) // 64), 64))
            with windowed(scipy.sparse.eye_array(len(b), format="csr"), dtype) as matrix:
                assert_same(matrix @ put(b, "cuda"), b)


def test_a_long_positive_sum_is_not_truncated():
    s = rounded(abs(with_row_lengths([MOST_COLUMNS, 3, 5000], MOST_COLUMNS)), HALF)
    b = abs(random_dense((MOST_COLUMNS, 8), HALF))
    with windowed(s, HALF) as matrix:
        assert_product(sg.matmul(matrix, put(b, "cuda"), put(np.zeros((3, 8), "float32"), "cuda")), s, b)


def test_new_values_are_repacked_and_a_rebuild_keeps_the_bits():
    s, b = rounded(S, HALF), put(random_dense((101, 32), HALF), "cuda")
    with windowed(s, HALF) as matrix:
        first = host(matrix @ b)
        matrix.clear_cache()
        assert_same(matrix @ b, first)
        assert_product(matrix.with_data(-s.data.astype(HALF)) @ b, -s, b)


def problem_of(s, value_type=HALF, operand_type=HALF):
    return Problem(sg.CSRArray(s)._pattern(), np.dtype(value_type), np.dtype(operand_type), 32, gpu(0).hardware)


def test_a_window_with_too_many_columns_does_not_suit():
    assert windows.Windows(SMALL_BLOCKS).build(problem_of(with_row_lengths([5000] * 8, 20_000))) is None


def test_only_meshes_of_one_16_bit_type_are_raced():
    band = scipy.sparse.diags_array(np.ones(9), offsets=range(9), shape=(200, 208)).tocsr()
    assert list(windows.candidates(problem_of(band)))
    assert not list(windows.candidates(problem_of(with_row_lengths([9] * 200, 5000))))
    for types in ("float32", "float32"), (HALF, BFLOAT16), ("int16", "int16"), ("int8", HALF):
        assert not list(windows.candidates(problem_of(band, *types)))
