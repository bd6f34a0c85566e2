"""`sparsegpu warm`: fills the kernel caches by making the common calls."""

import concurrent.futures
import itertools
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import scipy

import sparsegpu
from sparsegpu.matrix.csr import CSRArray
from sparsegpu.runtime import devices, dtypes
from sparsegpu.runtime.driver import cupy
from sparsegpu.runtime.jit import disk_cache, waiting

TYPES, WIDTHS = ["float32"], [1, 8, 16, 32, 64, 128, 256]
# Rows, columns and mean row length. With even rows and with skewed ones, they reach the gather's regimes.
_STAND_INS = [
    (20_000, 20_000, 3),
    (20_000, 20_000, 16),
    (8_000, 8_000, 64),
    (100_000, 100_000, 36),
    (1_024, 50_000, 40),
]
_MOST_THREADS = 8


def _stand_ins() -> Iterator[CSRArray]:
    rng = np.random.default_rng(0)
    for (rows, columns, mean), spread in itertools.product(_STAND_INS, (0, 1.2)):
        weights = rng.lognormal(0, spread, rows)
        at = np.repeat(np.arange(rows), (weights * (mean / weights.mean())).round().astype(int))
        entries = np.ones(len(at), "float32"), (at, rng.integers(columns, size=len(at)))
        yield CSRArray(scipy.sparse.coo_array(entries, shape=(rows, columns)), device="cuda")


def _calls(matrix: CSRArray, width: int, tuned: bool) -> None:
    def zeros(*shape: int) -> Any:
        return cupy.zeros(shape, matrix.dtype)

    (rows, columns), own = matrix.shape, matrix.tuned() if tuned else matrix
    b, g = zeros(columns, width), zeros(rows, width)
    for each in {matrix, own}:
        each @ b, each.T @ g, zeros(width, rows) @ each  # noqa: B018
    sparsegpu.sddmm(matrix, g, b.T)


def warm(paths: Sequence[str], types: Sequence[str], widths: Sequence[int], tuned: bool, key: str | None) -> str:
    kinds, start = [dtypes.supported(name, "--dtype") for name in types], time.perf_counter()
    if key is not None and not paths:
        raise ValueError("--key needs a MATRIX to look in")
    device = devices.resolve("cuda")
    matrices = [sparsegpu.load(path, device=device, key=key) for path in paths] or list(_stand_ins())
    cases = list(itertools.product([matrix.astype(kind) for matrix in matrices for kind in kinds], widths))
    with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as threads:
        runs = [threads.submit(_calls, matrix, width, tuned) for matrix, width in cases]
        try:
            waiting.wait(runs, "Warming")
        finally:
            threads.shutdown(cancel_futures=True)  # on Ctrl-C
    for run in runs:
        run.result()
    took = f"{len(cases)} cases in {time.perf_counter() - start:.0f} s"
    return f"Kernels for the {device.hardware.name} are in {disk_cache.directory()} ({took})."
