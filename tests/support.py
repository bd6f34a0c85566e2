"""Makes operands, and compares results with dense NumPy products in higher precision."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import ml_dtypes
import numpy as np
import scipy.sparse

import sparsegpu as sg

ROOT = Path(__file__).parents[1]
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOATING = [np.dtype(name) for name in ("float16", BFLOAT16, "float32", "float64", "complex64", "complex128")]
EXACT = [np.dtype(name) for name in ("bool", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")]


def put(array, device):
    """A copy on the device, in the same memory order."""
    if device == "cpu":
        return np.array(array, order="K")
    import cupy

    return cupy.asarray(array, order="F" if np.isfortran(array) else "C")


def host(array):
    if type(array).__module__.startswith("torch"):
        import torch

        is_bfloat16 = array.dtype == torch.bfloat16
        return array.float().cpu().numpy().astype(BFLOAT16) if is_bfloat16 else array.cpu().numpy()
    return array.get() if hasattr(array, "get") else np.asarray(array)


def random_dense(shape, dtype="float32", order="C", seed=1):
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        values = rng.random(shape) < 0.5
    elif dtype.kind in "iu":
        values = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    else:
        values = rng.standard_normal(shape) + (1j * rng.standard_normal(shape) if dtype.kind == "c" else 0)
    return np.array(values, dtype, order=order)


def with_row_lengths(lengths, columns, dtype="float32", seed=0):
    rng = np.random.default_rng(seed)
    indices = np.concatenate([np.sort(rng.choice(columns, length, replace=False)) for length in lengths])
    arrays = random_dense(len(indices), dtype, seed=seed), indices, np.concatenate([[0], np.cumsum(lengths)])
    return scipy.sparse.csr_array(arrays, shape=(len(lengths), columns))


def random_sparse(rows, columns, dtype="float32", density=0.3, seed=0):
    """As a dense array with zeros, which can have any type. One row is empty."""
    dense = random_dense((rows, columns), dtype, seed=seed)
    dense[np.random.default_rng(seed + 1).random(dense.shape) > density] = 0
    dense[2:3] = 0
    return dense


def matrix_on(device, *arguments, **keywords):
    """A random CSRArray, and its dense equal."""
    dense = random_sparse(*arguments, **keywords)
    return sg.CSRArray(dense, device=device), dense


def precise(array):
    array = array if scipy.sparse.issparse(array) else host(array)
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def assert_product(result, left, right, alpha=1, beta=0, old=0):
    """Each element may be off by a rounding to its type, and a small share of its terms' magnitudes."""
    result, left, right, old = host(result), precise(left), precise(right), precise(np.asarray(old))
    expected = alpha * (left @ right) + (beta * old if beta else 0)
    magnitude = abs(alpha) * (abs(left) @ abs(right)) + (abs(beta * old) if beta else 0)
    limits = ml_dtypes.finfo(result.dtype)
    share = 1e-14 if limits.eps < 1e-10 else 4e-6
    bound = share * magnitude + float(limits.eps) * (abs(expected) + float(limits.tiny))
    assert result.shape == expected.shape
    wrong = ~(abs(precise(result) - expected) <= bound)
    assert not wrong.any(), f"{wrong.sum()} of {wrong.size} are wrong, the first at {np.argwhere(wrong)[0]}"


def assert_same(actual, expected):
    actual, expected = host(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    widen = (lambda array: array.astype("float32")) if actual.dtype == BFLOAT16 else np.asarray
    np.testing.assert_array_equal(widen(actual), widen(expected))


def assert_holds(matrix, dense):
    """A CSRArray is canonical, and has these elements."""
    assert matrix.get().has_canonical_format
    assert_same(matrix.toarray(), dense)


def assert_svds(dense, k, device, center=False, matrix=None):
    u, s, vt = found = sg.linalg.svds(matrix or sg.CSRArray(dense, device=device), k, center=center, seed=0)
    assert all(type(array) is type(put(np.ones(1), device)) for array in found)
    dense = precise(dense.toarray() if scipy.sparse.issparse(dense) else dense)
    norm, tolerance = np.linalg.norm(dense, 2), 1e-4 if s.dtype == "float32" else 1e-9
    dense, (u, s, vt) = dense - center * dense.mean(0), map(precise, found)
    bound = tolerance * s + 1e-12 * norm
    assert (abs(s - np.linalg.svd(dense, compute_uv=False)[:k]) <= bound).all() and (np.diff(s) <= 0).all()
    for misses in dense @ vt.conj().T - u * s, dense.conj().T @ u - vt.conj().T * s:
        assert (np.linalg.norm(misses, axis=0) <= bound + 10 * np.finfo(found[1].dtype).eps * norm).all()
    for vectors in u, vt.T:
        np.testing.assert_allclose(vectors.conj().T @ vectors, np.eye(k), atol=tolerance / 10)
    return s


def assert_eigsh(dense, k, device, which="LM", tol=0, matrix=None):
    values, vectors = map(
        host, sg.linalg.eigsh(matrix or sg.CSRArray(dense, device=device), k, which=which, tol=tol, seed=0)
    )
    assert (values.dtype, vectors.dtype, vectors.shape) == (dense.real.dtype, dense.dtype, (len(dense), k))
    floor, scale = 3e-7 if values.dtype == "float32" else 2e-12, abs(dense).max() or 1
    dense, values, vectors = precise(dense) / scale, precise(values) / scale, precise(vectors)
    spectrum, reach = np.linalg.eigvalsh(dense), {"LM": abs, "LA": np.positive, "SA": np.negative}[which]
    floor *= max(abs(spectrum).max(), 1)
    assert (np.diff(values) >= 0).all()
    np.testing.assert_allclose(np.sort(reach(values)), np.sort(reach(spectrum))[-k:], tol, floor)
    assert (np.linalg.norm(dense @ vectors - vectors * values, axis=0) <= tol * abs(values) + floor).all()
    np.testing.assert_allclose(vectors.conj().T @ vectors, np.eye(k), atol=floor)


def skip_if_emulated(what, device="cuda"):
    if device == "cuda" and (emulator := sys.modules.get("emulator")):
        emulator.limits.needs_a_gpu(what)


def stall(stream):
    """Keep a CuPy or PyTorch stream busy for a fraction of a second."""
    import torch

    with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr) if hasattr(stream, "ptr") else stream):
        torch.cuda._sleep(600_000_000)


def run_python(*arguments, cwd=ROOT, **variables):
    path = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path} | variables
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300)


def run_script(code, *arguments, **variables):
    """Run in a new process, which must exit cleanly and quietly. Returns what it printed."""
    done = run_python("-c", textwrap.dedent(code), *arguments, **variables)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout
