"""Multiply a matrix from both sides, check the results against SciPy, and print the device and the times."""

import argparse
import importlib
import sys
import time

import numpy as np
import scipy.sparse

import sparsegpu

WIDTH = 64


def to_host(array):
    return array.get() if hasattr(array, "get") else array


def milliseconds(run, wait, calls=10):
    run()  # the first call compiles and plans
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    wait()
    return (time.perf_counter() - start) / calls * 1e3


def is_right(result, left, right):
    """Against SciPy in double precision, within float32's error in adding each element's terms."""
    left, right = (operand.astype(np.result_type(operand.dtype, "float64")) for operand in (left, right))
    exact, bound = left @ right, 1e-4 * (abs(left) @ abs(right))
    return bool(np.where(np.isfinite(exact), abs(result - exact) <= bound, ~np.isfinite(result)).all())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("matrix", nargs="?", help="a Matrix Market or SciPy .npz file; by default, a random matrix")
    path, rng = parser.parse_args().matrix, np.random.default_rng(0)
    if path:
        try:
            A = sparsegpu.load(path)
        except ValueError as error:
            sys.exit(str(error))
    else:
        A = sparsegpu.CSRArray(scipy.sparse.random_array((60_000, 40_000), density=5e-4, dtype="float32", rng=rng))
    S, xp, card, wait = A.get(), np, "the CPU, which is for running anywhere and not for speed", lambda: None
    if A.device != "cpu":
        xp = importlib.import_module("cupy")
        gpu = xp.cuda.Device(int(A.device.removeprefix("cuda:")))
        gpu.use()
        card, wait = xp.cuda.runtime.getDeviceProperties(gpu.id)["name"].decode(), gpu.synchronize
    print(f"{A}\nDevice: {card}. The dense side is {WIDTH} wide.")

    B, X = rng.random((A.shape[1], WIDTH), "float32"), rng.random((WIDTH, A.shape[0]), "float32")
    passed = True
    for name, (left, right), (a, b) in [("A @ B", (S, B), (A, xp.asarray(B))), ("X @ A", (X, S), (xp.asarray(X), A))]:
        right_result = is_right(to_host(a @ b), left, right)
        ours, scipys = milliseconds(lambda: a @ b, wait), milliseconds(lambda: left @ right, wait, calls=2)
        print(f"{name}: {'correct' if right_result else 'WRONG'}, {ours:.3f} ms (SciPy: {scipys:.3f} ms)")
        passed &= right_result
    sys.exit(not passed)


if __name__ == "__main__":
    main()
