"""Sparse x dense and dense x sparse products on NVIDIA GPUs, and the dense tensor work around them."""

import importlib
from types import ModuleType

from sparsegpu.dense.transpose import transpose
from sparsegpu.files.loading import load
from sparsegpu.files.saving import save
from sparsegpu.matrix.calls import csrmm2, csrmmB, explain, matmul, sddmm
from sparsegpu.matrix.csr import CSRArray
from sparsegpu.matrix.einsum import einsum, tensordot
from sparsegpu.matrix.making import (
    block_array,
    block_diag,
    diags_array,
    eye_array,
    hstack,
    kron,
    random_array,
    tril,
    triu,
    vstack,
)
from sparsegpu.streaming.streamed import StreamedCSR

__all__ = [
    "CSRArray",
    "StreamedCSR",
    "block_array",
    "block_diag",
    "csrmm2",
    "csrmmB",
    "diags_array",
    "einsum",
    "explain",
    "eye_array",
    "hstack",
    "kron",
    "load",
    "matmul",
    "random_array",
    "save",
    "sddmm",
    "tensordot",
    "transpose",
    "tril",
    "triu",
    "vstack",
]
__version__ = "0.2.0"

_MODULES = "cusparse", "cutensor", "dask", "graph", "jax", "linalg", "pyg", "torch"


def __getattr__(name: str) -> ModuleType:
    """A public module is imported at its first use, since most need a library that is optional."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
