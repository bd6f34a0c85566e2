"""The operator in each library's solvers, and `svds` against a dense decomposition."""

import importlib

import numpy as np
import pytest
import scipy.sparse.linalg
from support import (
    assert_product,
    assert_same,
    assert_svds,
    host,
    matrix_on,
    precise,
    put,
    random_dense,
    random_sparse,
    skip_if_emulated,
)

import sparsegpu as sg
from sparsegpu.linalg import aslinearoperator, svds
from sparsegpu.linalg.spectra import svd


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "complex128"])
def test_the_operator_and_its_adjoint(device, dtype, center):
    matrix, dense = matrix_on(device, 11, 7, dtype)
    operator, dense = aslinearoperator(matrix, center=center), precise(dense)
    assert operator.dtype == {"int8": "float64", "float16": "float32"}.get(dtype, dtype)
    matrix.data[0] = dense[dense.nonzero()[0][0], dense.nonzero()[1][0]] = 3
    dense -= center * dense.mean(0)
    for own, expected in (operator, dense), (operator.H, dense.conj().T), (operator.T, dense.T):
        for x in (random_dense(shape, dtype) for shape in [own.shape[1], (own.shape[1], 3)]):
            np.testing.assert_allclose(host(own @ put(x, device)), expected @ precise(x), 1e-5, 1e-5)


@pytest.mark.parametrize("wrap", [aslinearoperator, lambda matrix: matrix], ids=["operator", "matrix"])
@pytest.mark.parametrize("solver", ["cg", "gmres", "eigsh", "lobpcg"])
def test_each_librarys_solvers(device, solver, wrap):
    solve = getattr(importlib.import_module(f"{'scipy' if device == 'cpu' else 'cupyx.scipy'}.sparse.linalg"), solver)
    dense = np.diag(np.linspace(2, 4, 80) ** 3) + (part := random_sparse(80, 80, "float64", 0.05) / 4) + part.T
    operator, b = wrap(sg.CSRArray(dense, device=device)), random_dense((80, 3), "float64")
    if solver in ("cg", "gmres"):
        x, status = solve(operator, put(b[:, 0], device))
        assert status == 0
        np.testing.assert_allclose(dense @ host(x), b[:, 0], atol=1e-3)
    else:
        values = solve(operator, k=3)[0] if solver == "eigsh" else solve(operator, put(b, device), maxiter=200)[0]
        np.testing.assert_allclose(np.sort(host(values)), np.linalg.eigvalsh(dense)[-3:], 1e-6)


@pytest.mark.gpu
def test_scipys_solvers_take_a_matrix_on_the_gpu():
    dense = np.diag(np.arange(1.0, 81)) + (part := random_sparse(80, 80, "float64", 0.05) / 9) + part.T
    matrix, b = sg.CSRArray(dense), random_dense(80, "float64")
    for solve in scipy.sparse.linalg.cg, scipy.sparse.linalg.bicg, scipy.sparse.linalg.lsqr:
        np.testing.assert_allclose(dense @ solve(matrix, b)[0], b, atol=1e-3)
    np.testing.assert_allclose(scipy.sparse.linalg.eigsh(matrix, 3)[0], np.linalg.eigvalsh(dense)[-3:])


@pytest.fixture(params=["Gram", "Lanczos"])
def either_method(request, monkeypatch):
    if request.param == "Lanczos":
        monkeypatch.setattr(svd, "GRAM_SIDE", 0)
        monkeypatch.setattr(svd, "GRAM_SHARE", 0)


@pytest.mark.parametrize("density", [0.03, 0.3])
@pytest.mark.parametrize("shape", [(900, 300), (300, 900)], ids=str)
def test_a_short_side_needs_no_product_with_the_other_direction(device, shape, density, monkeypatch):
    monkeypatch.setattr(svd, "_checked", None)
    assert_svds(random_sparse(*shape, density=density), 5, device, center=True)


@pytest.mark.usefixtures("either_method")
@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
@pytest.mark.parametrize(("shape", "k"), [((700, 500), 20), ((450, 600), 1), ((40, 23), 23), ((1, 5), 1)], ids=str)
def test_the_largest_triplets(device, shape, k, dtype, center):
    assert_svds(random_sparse(*shape, dtype, 0.1), k, device, center)


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("shape", [(700, 450), (30, 90)], ids=str)
@pytest.mark.usefixtures("either_method")
def test_a_streamed_matrix(device, shape, center):
    dense, y = random_sparse(*shape, density=0.1), random_dense((shape[0], 2))
    matrix = sg.StreamedCSR(dense, dense.size, device=device)
    assert_svds(dense, 6, device, center, matrix)
    result = aslinearoperator(matrix, center=center).H @ put(y, device)
    np.testing.assert_allclose(host(result), (dense - center * dense.mean(0)).T @ y, atol=1e-4)


def test_values_are_far_more_accurate_than_residuals(device):
    dense = random_sparse(600, 500, "float64", 0.1)
    np.testing.assert_allclose(assert_svds(dense, 5, device), np.linalg.svd(dense, compute_uv=False)[:5], 1e-12)


def hard_matrices():
    rng, noise = np.random.default_rng(0), random_sparse(500, 450, "float64", 0.05)
    yield "zero", 0 * noise
    yield "identity", np.eye(450)
    yield "forty equal values", np.diag([3.0] * 40 + list(np.linspace(2.9, 0, 460)))
    yield "rank three", rng.integers(3, size=(500, 3)) @ rng.integers(3, size=(3, 450))
    yield "graded", noise * 0.7 ** np.arange(450)
    yield "one dominant column", noise * np.where(np.arange(450), 1, 1e4)
    yield "large means", noise + 1000
    yield "constant columns", np.ones((500, 1)) * rng.random(450)
    yield "large means, in one constant column", np.where(np.arange(450), noise, 2e7)
    yield "large means, in timestamps", np.where(np.arange(450), noise, 1.7e9 + 1000 * rng.random((500, 1)))
    yield "timestamps", np.where(np.arange(450), noise, 1.7e9)
    yield "one value far above", np.diag([3e5, *rng.random(500)])
    yield "tiny", noise * 1e-30
    yield "huge", noise * 1e30


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("name", "dense"), list(hard_matrices()), ids=lambda it: it if isinstance(it, str) else "")
@pytest.mark.usefixtures("either_method")
def test_hard_spectra(device, name, dense, dtype):
    skip_if_emulated("great sizes", device)
    assert_svds(dense.astype(dtype), 45, device, center=name.startswith(("large means", "constant")))


def test_a_seed_repeats_the_bits_and_counts_become_floats(device):
    matrix, dense = matrix_on(device, 500, 450, "uint8", 0.05)
    first, second = svds(matrix, 4, seed=7), svds(matrix, 4, seed=7)
    for one, other in zip(first, second, strict=True):
        assert_same(one, host(other))
    assert_product(host(first[0] * first[1]).astype("float32"), dense, first[2].T)
    assert svds(matrix.astype("float16").tuned().T, 2)[0].dtype == "float32"


@pytest.mark.parametrize(
    ("values", "k", "error", "words"),
    [
        (1, 0, ValueError, r"k must be from 1 to 3 for a matrix of the shape \(3, 3\), not 0"),
        (1, 4, ValueError, "k must be from 1 to 3"),
        (1, 2.0, TypeError, "k must be an integer"),
        (np.nan, 2, ValueError, "A holds an infinity or NaN"),
    ],
)
def test_bad_input_is_named(device, values, k, error, words):
    with pytest.raises(error, match=words):
        svds(sg.CSRArray(np.full((3, 3), values), device=device), k)
