"""The 2:4 tiles: float32 accuracy from float16 pieces, and which part of a matrix they take."""

import dataclasses
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
from forcing import CANDIDATES, forcing
from support import assert_product, assert_same, put, random_dense, random_sparse

import sparsegpu as sg
from sparsegpu.product.kernels.interface import Problem
from sparsegpu.product.kernels.structured import layout, structured
from sparsegpu.runtime.devices import Hardware
from sparsegpu.runtime.dtypes import FLOAT32, FLOAT64

HOPPER = Hardware("card", 90, 132, 2048, 50 << 20, 227 << 10)


@pytest.fixture
def multiply(cupy):
    """With every column in tiles. Unless it `repairs`, a result is the tensor cores' own."""
    if cupy.cuda.runtime.getDeviceProperties(0)["major"] != 9:
        pytest.skip("needs a Hopper GPU")

    def candidate(problem):
        part = layout.Part(0, problem.pattern.shape[1] + -problem.pattern.shape[1] % layout.STAGE_DEPTH)
        shape = structured.shape_for(problem.result_type, problem.width)
        return structured.StructuredTiles(part, shape, structured.parts_of_depth(problem, shape, 10**6, part.depth))

    def run(a, b, repairs=True):
        repair = structured.repair if repairs else lambda *_: None
        with (
            mock.patch.dict(CANDIDATES, whole=candidate),
            forcing("whole"),
            mock.patch.object(structured, "repair", repair),
        ):
            return sg.CSRArray(a).tuned() @ put(b, "cuda")

    return run


def spread(shape, decades, seed):
    return (10 ** np.random.default_rng(seed).uniform(-decades, decades, shape)).astype("float32")


@pytest.mark.gpu
@pytest.mark.parametrize("width", [16, 32, 64, 130])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_ordinary_numbers_need_no_repair(multiply, dtype, width):
    a, b = random_sparse(203, 900, dtype, 0.2), random_dense((900, width), dtype)
    assert_product(multiply(a, b, repairs=False), a, b)


@pytest.mark.gpu
@pytest.mark.parametrize("is_constant", [False, True])
def test_a_long_sum_of_positive_terms(multiply, is_constant):
    a, b = abs(random_sparse(5, 40_000, density=0.4)), 0.5 + abs(random_dense((40_000, 16)))
    a, b = (np.float32(0.1) * (a != 0), np.full_like(b, 0.7)) if is_constant else (a, b)
    assert_product(multiply(a, b, repairs=False), a, b)


@pytest.mark.gpu
def test_single_terms_keep_their_precision_over_the_whole_window(multiply):
    """Each row has one term that counts, far below the largest value of its row and of its tile."""
    rng, a, b = np.random.default_rng(0), np.zeros((127, 128), "float32"), spread((128, 32), 4.2, 1)
    a[np.arange(127), rng.permutation(127)], a[:, -1], b[-1] = spread(127, 4.2, 2), 10**4.2, 0
    assert_product(multiply(a, b, repairs=False), a, b)


@pytest.mark.gpu
def test_rows_of_any_magnitude_need_no_repair(multiply):
    a, b = random_sparse(70, 300) * spread((70, 1), 25, 0), 1e-8 * random_dense((300, 16))
    assert_product(multiply(a, b, repairs=False), a, b)


@pytest.mark.gpu
@pytest.mark.parametrize(("of_values", "of_operand"), [(30, 0), (0, 30), (6, 6), (15, 15)])
@pytest.mark.parametrize("density", [0.004, 0.2])
def test_magnitudes_that_no_scale_spans(multiply, density, of_values, of_operand):
    a = random_sparse(70, 300, density=density) * spread((70, 300), of_values, 0)
    b = random_dense((300, 16)) * spread((300, 16), of_operand, 1)
    assert_product(multiply(a, b), a, b)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("value", "factor"), [(2.0**-140, 1), (1, 2.0**-140), (2.0**-80, 2.0**-60), (2.0**-140, 2.0**120)]
)
def test_denormals_stay(multiply, value, factor):
    a, b = (random_sparse(70, 300) != 0) * np.float32(value), np.full((300, 16), factor, "float32")
    assert_same(multiply(a, b), (a.astype(float) @ b.astype(float)).astype("float32"))


def problem_for(s, width=128, dtype=FLOAT32, hardware=HOPPER):
    return Problem(sg.CSRArray(s, device="cpu")._pattern(), dtype, dtype, width, hardware)


@pytest.fixture(scope="module")
def counts():
    """Its columns' popularity follows Zipf's law, in no order."""
    rng = np.random.default_rng(0)
    return scipy.sparse.csr_array(rng.random((3000, 8000), "float32") < 20 / rng.permutation(np.arange(1, 8001)))


def test_the_popular_columns_are_taken_and_few_of_their_entries_are_left(counts):
    problem = problem_for(counts)
    part, rows = layout.best_part(problem, 0.02)
    built, uses = layout.lay_out(problem, part), counts.sum(axis=0)
    assert rows > 2900 and 800 < part.depth < 1300
    assert uses[built.dense_order].min() >= np.delete(uses, built.dense_order).max()
    assert built.rest.nnz - np.delete(uses, built.dense_order).sum() < 0.01 * counts.nnz


def test_of_the_transpose_only_the_long_rows_are_taken(counts):
    part, rows = layout.best_part(problem_for(counts.T.tocsr()), 0.02)
    assert part.shortest_row > 0 and part.depth >= 3000 and 900 < rows < 1100


def test_it_is_raced_only_where_it_can_win(counts):
    def is_raced(*arguments, **keywords):
        return bool(list(structured.candidates(problem_for(*arguments, **keywords))))

    assert is_raced(counts)
    assert not is_raced(counts, width=4) and not is_raced(counts, dtype=FLOAT64)
    assert not is_raced(counts, hardware=dataclasses.replace(HOPPER, architecture=120))
    assert not is_raced(scipy.sparse.random_array((30_000, 30_000), density=0.0005, format="csr", rng=0))
