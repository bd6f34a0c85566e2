"""Sparse x dense and dense x sparse products on NVIDIA GPUs, and the dense tensor work around them."""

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
__version__ = "0.1.0"
