"""cuBLAS's products, by NumPy in double precision, so that the plans around them run."""

import numpy as np

from emulator import memory
from sparsegpu.runtime import dtypes

_TYPES = {0: "float32", 1: "float64", 2: "float16", 4: "complex64", 5: "complex128", 14: "bfloat16"}
_INVALID_VALUE = 7


class cuBLASError(Exception):
    def __init__(self, status):
        super().__init__({_INVALID_VALUE: "INVALID_VALUE", 15: "NOT_SUPPORTED"}[status])


def create():
    return 1


set_math_mode = set_stream = set_workspace = lambda handle, *_: None


def _matrices(pointer, kind, lead, step, count, rows, columns, is_transposed=False):
    if is_transposed:
        return _matrices(pointer, kind, lead, step, count, columns, rows).mT
    dtype = dtypes.named(_TYPES[kind])
    if lead < max(rows, 1) or pointer % dtype.itemsize:
        raise cuBLASError(_INVALID_VALUE)
    return memory.at(pointer, (count, rows, columns), dtype, [dtype.itemsize * it for it in (step, 1, lead)])


def gemm_strided_batched_ex_64(handle, trans_a, trans_b, m, n, k, alpha_at, *rest):
    a, b, beta_at, c, count = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13]
    a, b, c = _matrices(*a, count, m, k, trans_a), _matrices(*b, count, k, n, trans_b), _matrices(*c, count, m, n)
    alpha, beta = (memory.at(pointer, (), dtypes.widened(a.dtype)).item() for pointer in (alpha_at, beta_at))
    wide = dtypes.precise(a.dtype)
    with np.errstate(all="ignore"):
        product = a.astype(wide) @ b.astype(wide)
        c[...] = (product if alpha == 1 else alpha * product) + (beta * c.astype(wide) if beta else 0)


def gemm_ex_64(*given):
    gemm_strided_batched_ex_64(*given[:10], 0, *given[10:13], 0, *given[13:17], 0, 1)


def dsyrk(handle, is_upper, is_transposed, n, k, alpha_at, a, lda, beta_at, c, ldc):
    (a,), (c,) = _matrices(a, 1, lda, 0, 1, n, k, is_transposed), _matrices(c, 1, ldc, 0, 1, n, n)
    alpha, beta = (memory.at(pointer, (), "float64").item() for pointer in (alpha_at, beta_at))
    triangle = (np.triu_indices if is_upper else np.tril_indices)(n)
    with np.errstate(all="ignore"):
        c[triangle] = alpha * (a @ a.T)[triangle] + (beta * c[triangle] if beta else 0)
