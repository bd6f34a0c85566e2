"""Measure what a product costs besides its steady time: extra GPU memory, and a cold start.

python benchmarks/footprint.py
"""

import os
import subprocess
import sys
import tempfile
import warnings

import cupy
import matrices
import torch

import sparsegpu

FIRST_PRODUCT = """
import time
start = time.perf_counter()
import numpy, scipy.sparse, sparsegpu
rows = numpy.r_[numpy.zeros(20_000, int), 1:20_000]  # one long row, so that every kernel is needed
s = scipy.sparse.coo_array((numpy.ones(len(rows), "f4"), (rows, numpy.r_[:20_000, :19_999])))
A, dense = sparsegpu.CSRArray(s, device="cuda"), numpy.ones({shape}, "f4")
{product}
print(time.perf_counter() - start)
"""


def extra_share(a: torch.Tensor, width: int) -> float:
    """All that planning and one product allocate, over the bytes of the matrix and the result."""
    parts = tuple(map(cupy.from_dlpack, (a.values(), a.col_indices(), a.crow_indices())))
    matrix = sparsegpu.CSRArray(parts, tuple(a.shape), copy=False)
    b, c = cupy.ones((a.shape[1], width), "float32"), cupy.empty((a.shape[0], width), "float32")
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        sparsegpu.matmul(matrix, b, c)
    cupy.cuda.Device().synchronize()
    return pool.total_bytes() / sum(array.nbytes for array in (*parts, c))


def first_product_seconds(shape: tuple[int, int], product: str) -> float:
    """From before the first import to the result, in a new process with every kernel cache empty."""
    with tempfile.TemporaryDirectory() as folder:
        caches = {name: f"{folder}/{name}" for name in ("SPARSEGPU_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH")}
        command = [sys.executable, "-c", FIRST_PRODUCT.format(shape=shape, product=product)]
        return float(subprocess.check_output(command, env=os.environ | caches))


def main() -> None:
    warnings.filterwarnings("ignore", module="matrices")
    print(f"On {torch.cuda.get_device_name()}")
    for shape, product in [((20_000, 32), "A @ dense"), ((32, 20_000), "dense @ A")]:
        print(f"first {product}: {first_product_seconds(shape, product):.2f} s")
    widths = (1, 8, 32, 128, 1024)
    print("plan and workspace, as a share of matrix and result, at widths", *widths)
    for name, make in matrices.SYNTHETIC.items():
        torch.manual_seed(0)
        a = make()
        print(f"{name:14}", *(f"{extra_share(a, width):6.1%}" for width in widths))
        torch.cuda.empty_cache()
        cupy.get_default_memory_pool().free_all_blocks()


if __name__ == "__main__":
    main()
