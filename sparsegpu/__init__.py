"""Sparse x dense and dense x sparse products on NVIDIA GPUs."""

from sparsegpu.sparse.calls import csrmm2, csrmmB, explain, matmul
from sparsegpu.sparse.files import load
from sparsegpu.sparse.matrix import CSRArray

__all__ = ["CSRArray", "csrmm2", "csrmmB", "explain", "load", "matmul"]
__version__ = "0.1.0"
