"""`eigsh` against a dense decomposition."""

import numpy as np
import pytest
import scipy.sparse
from support import assert_eigsh, assert_same, host, random_sparse, skip_if_emulated

import sparsegpu as sg
from sparsegpu.linalg import eigsh
from sparsegpu.linalg.spectra import subspace


def hermitian(side, dtype="float64"):
    part = random_sparse(side, side, dtype, 0.02)
    return part + part.conj().T


@pytest.mark.parametrize("which", ["LM", "LA", "SA"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
@pytest.mark.parametrize(("side", "k"), [(301, 5), (40, 39), (1, 1)])
def test_each_end(device, side, k, dtype, which):
    assert_eigsh(hermitian(side, dtype), k, device, which)


def hard_matrices():
    rng, noise = np.random.default_rng(0), hermitian(600)
    path = scipy.sparse.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(24, 24))
    links, factor = random_sparse(300, 280, "float64", 0.03), random_sparse(600, 3, "float64", 0.2)
    yield "zero", 0 * noise, "LM"
    yield "identity", np.eye(600), "SA"
    yield "a square mesh, with pairs of values", scipy.sparse.kronsum(path, path).toarray(), "SA"
    yield "eight equal components", np.kron(np.eye(8), hermitian(70)), "LA"
    yield "more copies than a block holds", np.diag([3.0] * 60 + [*np.linspace(2.9, 0, 540)]), "LA"
    yield "a wide cluster", np.diag([*(3 + 1e-7 * rng.random(30)), *np.linspace(2.9, 0, 570)]), "LA"
    yield "bipartite", np.block([[np.zeros((300, 300)), links], [links.T, np.zeros((280, 280))]]), "LM"
    yield "many of each sign", np.diag([1, -1] * 50 + [*np.linspace(-0.9, 0.9, 500)]), "LM"
    yield "the other end just wins", np.diag([-1.001, *np.linspace(-0.9, 1, 600)]), "LM"
    yield "both ends nearly alike", np.diag(np.random.default_rng(5).random(283) ** 3 - 0.5), "LM"
    yield "rank three", factor @ factor.T, "LM"
    yield "graded", np.diag(0.1 ** np.arange(600.0)), "LM"
    yield "one value far above", np.diag([1e6, *rng.random(600)]), "LA"
    yield "one value far below", np.diag([-1e3, *rng.random(600)]), "LA"
    yield "shifted", noise + 1e4 * np.eye(600), "LM"
    yield "negative", noise - 20 * np.eye(600), "LA"
    yield "huge", noise * 1e200, "LM"
    yield "tiny", noise * 1e-200, "SA"


@pytest.mark.parametrize(("name", "dense", "which"), list(hard_matrices()), ids=[it[0] for it in hard_matrices()])
def test_hard_spectra(device, name, dense, which):
    skip_if_emulated("great sizes", device)
    assert_eigsh(dense, 9, device, which)


@pytest.mark.parametrize("lower", [-1, -0.9, -0.5])
def test_bounds_that_are_too_tight_hide_no_value(monkeypatch, lower):
    monkeypatch.setattr(subspace, "_bounds", lambda *_: (lower, 1))
    for seed in range(4):
        others = np.random.default_rng(seed).uniform(-1, 1, 30)
        assert_eigsh(np.diag([-1.1, 1e-4, *others, *[0] * 360]), 3 + (others > 0).sum(), "cpu", "LA")


def test_a_loose_tolerance_still_finds_a_lone_value(device):
    matrix = sg.diags_array([1.0] * 5000 + [1.2], device=device)
    assert host(eigsh(matrix, 1, tol=0.01, seed=0)[0]) == pytest.approx(1.2, 0.01)


def test_other_types_and_kinds_of_matrix(device):
    dense = np.round(4 * hermitian(300))
    whole = sg.CSRArray(dense, dtype="int8", device=device)
    for matrix in whole.T, sg.StreamedCSR(dense, device=device):
        assert_eigsh(dense, 2, device, "LA", 1e-3, matrix)
    for one, other in zip(*(eigsh(whole, 2, tol=1e-3, seed=7) for _ in range(2)), strict=True):
        assert_same(one, host(other))


def test_the_asymmetry_of_rounding_is_allowed():
    links = abs(hermitian(400, "float32")) + np.eye(400, dtype="float32")
    scales = 1 / np.sqrt(links.sum(1))
    dense = scales[:, None] * links * scales
    assert (dense != dense.T).any()
    assert_eigsh(dense, 4, "cpu", "LA")


def test_no_convergence_is_an_error(monkeypatch):
    monkeypatch.setattr(subspace, "MOST_CYCLES", 2)
    with pytest.raises(RuntimeError, match="did not converge in 2 cycles"):
        eigsh(sg.CSRArray(hermitian(300), device="cpu"))


@pytest.mark.parametrize("side", [9, 300])
@pytest.mark.parametrize(
    ("change", "options", "error", "words"),
    [
        (np.triu, {}, ValueError, "A must be Hermitian"),
        (lambda a: a * 1j, {}, ValueError, "A must be Hermitian"),
        (lambda a: a + np.diag([np.inf] + [0] * (len(a) - 1)), {}, ValueError, "A holds an infinity or NaN"),
        (lambda a: a[1:], {}, ValueError, "A must be square"),
        (abs, {"k": 0}, ValueError, "k must be from 1 to"),
        (abs, {"k": 2.0}, TypeError, "k must be an integer"),
        (abs, {"which": "SM"}, ValueError, "which must be 'LM', 'LA' or 'SA', not 'SM'"),
        (abs, {"tol": -1}, ValueError, "tol must be a real number from 0 up to 1"),
    ],
)
def test_bad_input_is_named(device, side, change, options, error, words):
    with pytest.raises(error, match=words):
        eigsh(sg.CSRArray(change(hermitian(side) + np.eye(side, k=1) + np.eye(side, k=-1)), device=device), **options)
