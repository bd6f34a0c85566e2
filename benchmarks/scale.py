"""Measure matrices past 2³¹ entries, past the GPU's memory, and on a Dask cluster.

python benchmarks/scale.py huge streamed distributed
"""

import argparse
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import cupy
import matrices
import numpy as np
import scipy.sparse
import torch
from timing import milliseconds

import sparsegpu

WIDTH = 32
BANDS = 20  # a large matrix is one band of rows, stacked this many times with other values
# Each gives one band of a matrix that has `scale` times 2.2 billion entries.
STRUCTURES: dict[str, Callable[[float], torch.Tensor]] = {
    "atlas": lambda scale: matrices.counts(int(71_000 * scale), 20_000, int(146e6 * scale), 0.4, 0.8),
    "web": lambda scale: matrices.counts(int(2.2e6 * scale), int(44e6 * scale), int(111e6 * scale), 1.0, 0.7),
}


def release() -> None:
    torch.cuda.empty_cache()
    cupy.get_default_memory_pool().free_all_blocks()


def stacked(name: str, scale: float) -> sparsegpu.CSRArray:
    torch.manual_seed(0)
    band = STRUCTURES[name](scale)
    (rows, columns), nnz = band.shape, band.values().numel()
    data, indices = torch.randn(BANDS * nnz, device="cuda"), band.col_indices().repeat(BANDS)
    starts = band.crow_indices()[:-1] + nnz * torch.arange(BANDS, device="cuda")[:, None]
    indptr = torch.cat([starts.flatten(), starts.new_tensor([BANDS * nnz])])
    matrix = sparsegpu.CSRArray((data, indices, indptr), (BANDS * rows, columns))
    del data, indices, band
    release()
    return matrix


def check_adjoint(matrix: sparsegpu.CSRArray) -> None:
    """`g·(A b)` and `b·(Aᵀ g)` come from different copies of the matrix, and must agree."""
    g, b = (cupy.random.default_rng(0).standard_normal(extent) for extent in matrix.shape)
    np.testing.assert_allclose(float(g @ (matrix @ b)), float(b @ (matrix.T @ g)), 1e-9)


def huge() -> Iterator[str]:
    yield "structure, product, width: ps an entry at a tenth of the size, at the full size, and their ratio"
    for name in STRUCTURES:
        times: dict[tuple[str, int], list[float]] = {}
        for scale in 0.1, 1:
            matrix = stacked(name, scale)
            yield f"  {matrix}"
            check_adjoint(matrix)
            for product, own in ("A @ B", matrix), ("A.T @ G", matrix.T):
                for width in 1, WIDTH:
                    dense = cupy.ones((own.shape[1], width), "float32")
                    time = milliseconds(lambda: own @ dense)  # noqa: F821
                    times.setdefault((product, width), []).append(time / matrix.nnz * 1e9)
                    del dense
            del matrix, own
            release()
        for (product, width), (small, full) in times.items():
            yield f"{name:6} {product:8} {width:3} {small:6.1f} {full:6.1f} {full / small:5.2f}"


def pinned_copy_rate() -> float:
    """In GB/s. The best of several, since a busy moment on the host would flatter every share of it."""
    size = 1 << 30
    source, target = torch.ones(size, dtype=torch.uint8).pin_memory(), torch.empty(size, dtype=torch.uint8).cuda()
    return size / 1e6 / min(milliseconds(lambda: target.copy_(source, non_blocking=True)) for _ in range(10))


def _close(result: object, expected: object) -> None:
    if not cupy.abs(cupy.asarray(result) - expected).max() <= 1e-5 * cupy.abs(expected).max():
        raise SystemExit("a result is wrong")


def _host_sources(s: scipy.sparse.csr_array) -> Iterator[tuple[str, tuple[np.ndarray, ...]]]:
    for index in "int32", "int64":
        arrays = s.data, s.indices.astype(index, copy=False), s.indptr.astype(index, copy=False)
        yield f"{index} in memory", arrays
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, f"{name}.npy") for name in ("data", "indices", "indptr")]
            for path, array in zip(paths, arrays, strict=True):
                np.save(path, array)
            yield f"{index} mapped", tuple(np.load(path, "r") for path in paths)


def streamed() -> Iterator[str]:
    rate = pinned_copy_rate()
    yield f"a pinned copy to the GPU runs at {rate:.1f} GB/s"
    yield "structure, source, product: GB/s of the source's arrays, and its share of that rate"
    for name in STRUCTURES:
        resident = stacked(name, 0.45)
        yield f"  {resident}"
        for kind, arrays in _host_sources(resident.get()):
            matrix = sparsegpu.StreamedCSR(arrays, shape=resident.shape)
            for product, own, reference in ("A @ B", matrix, resident), ("A.T @ G", matrix.T, resident.T):
                dense = cupy.random.default_rng(0).standard_normal((own.shape[1], WIDTH), "float32")
                _close(own @ dense, reference @ dense)
                found = sum(array.nbytes for array in arrays) / 1e6 / milliseconds(lambda: own @ dense, 3)
                yield f"{name:6} {kind:16} {product:8} {found:5.1f} {found / rate:5.0%}"
        del resident, reference
        release()


def _transfers(dask_worker: object) -> list[object]:
    return [key for transfer in dask_worker.transfer_incoming_log for key in transfer["keys"]]


def distributed() -> Iterator[str]:
    import dask.array
    from distributed import Client, LocalCluster, wait

    from sparsegpu.dask import DistributedCSR

    resident = stacked("atlas", 0.02)
    s = resident.get()
    yield f"  {resident}"
    yield "blocks, product, operand: ms in all, ms for the same blocks with no Dask, ms added for each, blocks moved"
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster,
        Client(cluster) as client,
    ):
        for count in 8, 32:
            matrix = DistributedCSR.from_scipy(s, count, device="cuda")
            cuts = np.cumsum([0, *(matrix @ np.ones(s.shape[1])).chunks[0]])
            rows = [slice(first, end) for first, end in zip(cuts, cuts[1:], strict=False)]
            blocks = [sparsegpu.CSRArray(scipy.sparse.csr_array(s[own])) for own in rows]
            b, g = (np.random.default_rng(0).standard_normal((extent, WIDTH), "float32") for extent in s.shape[::-1])
            cases = [
                ("A @ B", matrix, resident, b, -1, lambda: [block @ b for block in blocks]),
                ("A.T @ G", matrix.T, resident.T, g, tuple(np.diff(cuts)), lambda: _summed(blocks, rows, g)),
            ]
            for product, own, reference, dense, chunks, alone in cases:
                held = dask.array.from_array(dense, (chunks, -1)).persist()
                wait(held)
                for kind, operand in ("NumPy", dense), ("Dask", held):
                    _close((own @ operand).compute(), reference @ cupy.asarray(dense))
                    whole, work = milliseconds(lambda: (own @ operand).compute(), 9), milliseconds(alone)
                    moved = sum("block" in str(key) for keys in client.run(_transfers).values() for key in keys)
                    added = (whole - work / 2) / count  # two workers might halve the work
                    yield f"{count:3} {product:8} {kind:6} {whole:6.1f} {work:6.1f} {added:5.1f} {moved}"


def _summed(blocks: list[sparsegpu.CSRArray], rows: list[slice], g: np.ndarray) -> object:
    return sum(block.T @ g[own] for block, own in zip(blocks, rows, strict=True))


def main() -> None:
    suites = {suite.__name__: suite for suite in (huge, streamed, distributed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="+", choices=suites)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", module="matrices")
    print(f"On {torch.cuda.get_device_name()}")
    for name in options.suites:
        for line in suites[name]():
            print(line, flush=True)


if __name__ == "__main__":
    main()
