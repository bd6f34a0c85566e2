"""cuBLASLt's product with a bias, by NumPy in double precision."""

import ctypes
import itertools

import numpy as np

from emulator import cublas, memory
from sparsegpu.runtime import dtypes

_TRANS_A, _TRANS_B, _BIAS_POINTER = 3, 4, 8
_descriptors, _numbers = {}, itertools.count(1)


class cuBLASLtError(Exception):
    pass


def _create(*given):
    _descriptors[number := next(_numbers)] = {"given": given}
    return number


def _set_attribute(descriptor, attribute, address, size):
    _descriptors[descriptor][attribute] = int.from_bytes(ctypes.string_at(address, size), "little")


matmul_desc_create = matrix_layout_create = matmul_preference_create = _create
matmul_desc_destroy = matrix_layout_destroy = matmul_preference_destroy = _descriptors.pop
matmul_desc_set_attribute = matmul_preference_set_attribute = _set_attribute


def matmul_algo_get_heuristic(handle, operation, a, b, c, d, preference, wanted, results, count):
    ctypes.c_int32.from_address(count).value = 1


def _matrix(pointer, layout, is_transposed=False):
    kind, rows, columns, lead = _descriptors[layout]["given"]
    if pointer % 16:
        raise cuBLASLtError("NOT_SUPPORTED")
    matrix = cublas._matrices(pointer, kind, lead, 0, 1, rows, columns)[0]
    return matrix.T if is_transposed else matrix


def matmul(handle, operation, alpha_at, a, a_layout, b, b_layout, beta_at, c, c_layout, d, d_layout, *_):
    settings = _descriptors[operation]
    a, b, d = _matrix(a, a_layout, settings[_TRANS_A]), _matrix(b, b_layout, settings[_TRANS_B]), _matrix(d, d_layout)
    alpha, bias = (
        memory.at(alpha_at, (), dtypes.widened(a.dtype)),
        memory.at(settings[_BIAS_POINTER], (len(d), 1), d.dtype),
    )
    with np.errstate(all="ignore"):
        d[...] = alpha.item() * (a.astype(float) @ b.astype(float)) + bias.astype(float)
