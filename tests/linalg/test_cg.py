"""Conjugate gradients: `info` is 0 just if the true residual meets the tolerance."""

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
import torch
from support import assert_same, host, precise, put, random_dense

import sparsegpu as sg
from sparsegpu.linalg import cg
from sparsegpu.linalg.systems import slices


def mesh(side=13, dtype="float64", shift=0.05):
    """A definite matrix, which is Hermitian but not symmetric if it is complex."""
    link = -np.exp(0.3j) if np.dtype(dtype).kind == "c" else -1.0
    line = scipy.sparse.diags_array([link, 2 + shift, np.conj(link)], offsets=[-1, 0, 1], shape=(side, side))
    return scipy.sparse.csr_array(scipy.sparse.kronsum(line, line)).astype(dtype)


def misses(source, x, b):
    return np.linalg.norm(precise(source.toarray()) @ precise(host(x)) - b, axis=0) / np.linalg.norm(b, axis=0)


@pytest.mark.parametrize("M", [None, "jacobi", "matrix"])
@pytest.mark.parametrize("columns", [(), (1,), (3,), (37,)], ids=str)
@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 1e-5), ("float64", 1e-11), ("complex128", 1e-9)])
def test_each_column_meets_the_tolerance(device, dtype, rtol, columns, M):
    scales = scipy.sparse.diags_array(np.linspace(1, 3, 169))
    source, b = (scales @ mesh(dtype=dtype) @ scales).astype(dtype), random_dense((169, *columns), dtype)
    b *= 10.0 ** np.arange(*columns or [1]).clip(max=9).astype(dtype)
    M = sg.CSRArray(1.5 * scipy.sparse.eye_array(169) - mesh(dtype=dtype) / 8, device=device) if M == "matrix" else M
    x, info = cg(sg.CSRArray(source, device=device), given := put(b, device), rtol=rtol, M=M)
    assert (info, x.shape, x.dtype, type(x)) == (0, b.shape, b.dtype, type(given))
    assert (misses(source, x, b) <= rtol).all()
    assert_same(given, b)


@pytest.mark.parametrize("short_row", [0, 8], ids=["by the gather", "fused"])
@pytest.mark.parametrize("M", [None, "jacobi"])
@pytest.mark.parametrize("maxiter", [1, 2, 7, 29])
def test_it_takes_the_steps_that_scipy_does(device, maxiter, M, short_row, monkeypatch):
    monkeypatch.setattr(slices, "SHORT_ROW", short_row)
    source, b, x0 = mesh() + scipy.sparse.diags_array(np.arange(169) / 50), *random_dense((2, 169), "float64")
    inverse = M and scipy.sparse.diags_array(1 / source.diagonal())
    expected = scipy.sparse.linalg.cg(source, b, x0, rtol=1e-14, maxiter=maxiter, M=inverse)
    x, info = cg(sg.CSRArray(source, device=device), b, start := put(x0, device), rtol=1e-14, maxiter=maxiter, M=M)
    assert info == expected[1] == maxiter and isinstance(x, np.ndarray)
    np.testing.assert_allclose(x, expected[0], 1e-9, 1e-12)
    assert_same(start, x0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("link", "reach", "dtype", "stored"),
    [
        (1, 32_767, "float64", ("float32", "int16")),
        (0.1, 40, "float64", ("float64", "int16")),
        (1, 32_768, "float64", ("float32", "int32")),
        (1e-50, 32_769, "float64", ("float64", "int32")),
        (0.5j, 40, "complex128", ("complex64", "int16")),
        (0.1j, 40, "complex128", ("complex128", "int16")),
        (2**24 + 1, 40, "int64", ("int64", "int16")),
        (3, 40, "int16", ("int16", "int16")),
    ],
    ids=str,
)
def test_the_solves_own_copy_is_narrow_only_where_that_changes_no_number(link, reach, dtype, stored, monkeypatch):
    side, rng, made, make = reach + 61, np.random.default_rng(0), [], slices.sliced
    links = [(rng.random(side - offset) < 0.7) * link for offset in (1, 2, 3, 7, reach)]
    upper = scipy.sparse.diags_array(links, offsets=[1, 2, 3, 7, reach], dtype=dtype)
    diagonal = scipy.sparse.diags_array(abs(link) * (11 + rng.random(side)))
    source, b = (upper + upper.conj().T + diagonal).astype(dtype).tocsr(), random_dense(side, "float64")
    monkeypatch.setattr(slices, "sliced", lambda *given: made.append(make(*given)) or made[0])
    x, info = cg(sg.CSRArray(source), b, rtol=1e-15, maxiter=3)
    assert info == 3 and made[0].types[1:3] == stored
    expected = scipy.sparse.linalg.cg(source, b.astype(x.dtype), rtol=1e-15, maxiter=3)[0]
    np.testing.assert_allclose(x, expected, 0, 1e-13 * abs(expected).max())


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_badly_conditioned_system_takes_no_longer_than_in_scipy(device, dtype):
    source = scipy.sparse.diags_array(np.geomspace(1, 1e3 if dtype == "float32" else 1e6, 150).astype(dtype)).tocsr()
    b, steps, rtol = random_dense(150, dtype), [], 1e-4 if dtype == "float32" else 1e-8
    assert scipy.sparse.linalg.cg(source, b, rtol=rtol, maxiter=9999, callback=steps.append)[1] == 0
    assert cg(sg.CSRArray(source, device=device), b, rtol=rtol, maxiter=int(1.1 * len(steps)))[1] == 0


def test_a_tolerance_that_the_type_cannot_meet_is_reported(device):
    source, b = mesh(dtype="float32", shift=0), random_dense(169)
    x, info = cg(sg.CSRArray(source, device=device), b, rtol=1e-10)
    assert 0 < info < 500 and 1e-10 < misses(source, x, b) < 1e-6


@pytest.mark.parametrize("fault", ["indefinite", "singular", "NaN in A", "Inf in b", "NaN in x0", "indefinite M"])
def test_a_breakdown_is_never_a_solution(device, fault):
    source, b, options = mesh(shift=-1.01 if fault == "indefinite" else 0.05), random_dense(169, "float64"), {}
    source.data[5] = np.nan if fault == "NaN in A" else source.data[5]
    b[3] = np.inf if fault == "Inf in b" else b[3]
    if fault == "NaN in x0":
        options["x0"] = b * np.nan
    elif fault == "indefinite M":
        options["M"] = sg.diags_array((-1.0) ** np.arange(169), device=device)
    assert cg(sg.CSRArray(source * (fault != "singular"), device=device), b, **options)[1] == -1


def test_a_bad_column_leaves_the_others_solved(device):
    b = random_dense((169, 3), "float64") * [1, np.nan, 0]
    x, info = cg(sg.CSRArray(mesh(), device=device), b, np.ones((169, 3)))
    assert info == -1 and misses(mesh(), x[:, 0], b[:, 0]) <= 1e-5 and not x[:, 2].any()


@pytest.mark.parametrize(("of_a", "of_b"), [(-1, 1), (1e200, 1e250), (1e-150, 1e-250), (1, 1e-310)], ids=str)
def test_any_sign_and_size(device, of_a, of_b):
    b = random_dense(169, "float64")
    for M in None, "jacobi":
        x, info = cg(sg.CSRArray(mesh() * of_a, device=device), b * of_b, M=M)
        assert info == 0 and misses(mesh(), x / (of_b / of_a), b) < 1.1e-5


def test_what_needs_no_iteration(device):
    matrix, x0 = sg.CSRArray(mesh(), device=device), random_dense(169, "float64")
    for b, start, options, expected in [
        (0 * x0, x0, {}, 0 * x0),
        (mesh() @ x0, x0, {}, x0),
        (x0, None, {"atol": 1e3}, 0 * x0),
    ]:
        x, info = cg(matrix, b, start, **options)
        assert info == 0
        assert_same(x, expected)
    assert cg(matrix, np.ones((169, 0)))[0].shape == (169, 0)
    assert cg(sg.CSRArray((0, 0), device=device), np.ones(0), M="jacobi")[1] == 0


def test_other_types_and_kinds_of_matrix(device):
    source, b = mesh(shift=1), random_dense((2, 169), "float64").T
    whole = sg.CSRArray(source, dtype="int8", device=device)
    expected = cg(whole, b)[0]
    for matrix in whole, whole.T, whole.astype("float16").tuned(), sg.StreamedCSR(source, 4000, device=device):
        x, info = cg(matrix, torch.from_numpy(b))
        assert info == 0 and x.dtype == torch.float64
        np.testing.assert_allclose(x.numpy(), expected, atol=1e-9)
    assert_same(cg(whole, b)[0], expected)
    assert cg(whole, [1] * 169)[0].dtype == "float64" and cg(whole, b.astype("float16"))[0].dtype == "float32"


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"A": np.eye(3)}, TypeError, "A must be a CSRArray"),
        ({"A": (3, 4)}, ValueError, r"A must be square, but its shape is \(3, 4\)"),
        ({"b": np.ones(4)}, ValueError, r"b must be a vector or a matrix of 3 rows, as A is, but its shape is \(4,\)"),
        ({"x0": np.ones((3, 2))}, ValueError, r"x0 has the shape \(3, 2\), but b has \(3,\)"),
        ({"x0": np.ones(3, complex)}, TypeError, "x0 has the type complex128, but A and b are real"),
        ({"rtol": -1}, ValueError, "rtol must be a real number that is not negative"),
        ({"atol": np.nan}, ValueError, "atol must be"),
        ({"maxiter": 0}, ValueError, "maxiter"),
        ({"M": "ilu"}, ValueError, "M must be None, 'jacobi' or a CSRArray, not 'ilu'"),
        ({"M": np.eye(3)}, TypeError, "M must be None, 'jacobi' or a CSRArray, not ndarray"),
        ({"M": (2, 2)}, ValueError, r"M has the shape \(2, 2\), but A has \(3, 3\)"),
        ({"M": "jacobi"}, ValueError, "diagonal, which is 0 in row 1"),
    ],
)
def test_bad_input_is_named(device, change, error, words):
    change = {name: sg.CSRArray(it, device=device) if isinstance(it, tuple) else it for name, it in change.items()}
    with pytest.raises(error, match=words):
        cg(**{"A": sg.CSRArray(np.diag([1.0, 0, 2]), device=device), "b": np.ones(3)} | change)


@pytest.mark.gpu
def test_a_long_solve_on_another_stream_repeats_its_bits():
    import cupy

    source, b = mesh(300, shift=1e-3), random_dense(90_000, "float64")
    with cupy.cuda.Stream(non_blocking=True):
        x, info = cg(matrix := sg.CSRArray(source), put(b, "cuda"), rtol=1e-10)
    assert info == 0 and np.linalg.norm(source @ host(x) - b) <= 1e-10 * np.linalg.norm(b)
    assert_same(cg(matrix, torch.from_numpy(b).cuda(), rtol=1e-10)[0].cpu().numpy(), host(x))
