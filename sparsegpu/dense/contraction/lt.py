"""cuBLASLt, for the one thing that cuBLAS lacks: adding a bias as the result is stored."""

import ctypes
import functools
import threading
import weakref
from typing import Any, NamedTuple

from sparsegpu.runtime import dtypes, nvidia
from sparsegpu.runtime.arrays import WIDEST_ACCESS
from sparsegpu.runtime.devices import Device
from sparsegpu.runtime.driver import Deferred
from sparsegpu.runtime.dtypes import DType, Scalar

lt = Deferred("nvmath.bindings.cublasLt")

_TRANS_A, _TRANS_B, _EPILOGUE, _BIAS_POINTER = 3, 4, 7, 8  # cublasLtMatmulDescAttributes_t
_MOST_WORKSPACE, _REDUCTIONS, _ALIGNMENTS = 1, 3, (5, 6, 7, 8)  # cublasLtMatmulPreferenceAttributes_t
_ADD_BIAS = 4  # CUBLASLT_EPILOGUE_BIAS
_IN_COMPUTE_TYPE = 2  # CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE: a split sum is never added in 16 bits
_HEURISTIC_WORDS = 12  # of a cublasLtMatmulHeuristicResult_t, which starts with the algorithm


class Extents(NamedTuple):
    """Of a product in cuBLAS's terms, with a column-major result."""

    trans_a: bool
    trans_b: bool
    m: int
    n: int
    k: int
    leads: tuple[int, int, int]


def _set(setter: Any, descriptor: int, attribute: int, value: Any) -> None:
    setter(descriptor, attribute, ctypes.addressof(value), ctypes.sizeof(value))


class BiasedProduct:
    """Descriptors and an algorithm, for arrays of one type that start on 16 bytes."""

    def __init__(self, device: Device, dtype: DType, compute_type: int, extents: Extents, workspace_bytes: int) -> None:
        self._device, self._wide, self._workspace_bytes = device, dtypes.widened(dtype), workspace_bytes
        self._has_bias = threading.Lock()  # the descriptor holds one call's bias at a time
        trans_a, trans_b, m, n, k, leads = extents
        self._operation = self._own(lt.matmul_desc_create(compute_type, nvidia.data_type(self._wide)), "matmul_desc")
        for attribute, number in (_TRANS_A, trans_a), (_TRANS_B, trans_b), (_EPILOGUE, _ADD_BIAS):
            _set(lt.matmul_desc_set_attribute, self._operation, attribute, ctypes.c_int32(number))
        self._set_bias(WIDEST_ACCESS)  # the choice may depend on its alignment
        shapes = (k, m) if trans_a else (m, k), (n, k) if trans_b else (k, n), (m, n)
        a, b, c = self._layouts = [
            self._own(lt.matrix_layout_create(nvidia.data_type(dtype), *shape, lead), "matrix_layout")
            for shape, lead in zip(shapes, leads, strict=True)
        ]
        wishes = self._own(lt.matmul_preference_create(), "matmul_preference")
        _set(lt.matmul_preference_set_attribute, wishes, _MOST_WORKSPACE, ctypes.c_uint64(workspace_bytes))
        for attribute, number in (_REDUCTIONS, _IN_COMPUTE_TYPE), *((it, WIDEST_ACCESS) for it in _ALIGNMENTS):
            _set(lt.matmul_preference_set_attribute, wishes, attribute, ctypes.c_uint32(number))
        self._algorithm, count = (ctypes.c_uint64 * _HEURISTIC_WORDS)(), ctypes.c_int32()
        with nvidia.handle(nvidia.cublas, device, 0) as handle:  # a cuBLAS handle serves as cuBLASLt's too
            answers = ctypes.addressof(self._algorithm), ctypes.addressof(count)
            lt.matmul_algo_get_heuristic(handle, self._operation, a, b, c, c, wishes, 1, *answers)
        self.has_algorithm = count.value > 0

    def _own(self, descriptor: int, kind: str) -> int:
        weakref.finalize(self, getattr(lt, f"{kind}_destroy"), descriptor)
        return descriptor

    def _set_bias(self, address: int) -> None:
        _set(lt.matmul_desc_set_attribute, self._operation, _BIAS_POINTER, ctypes.c_void_p(address))

    def run(self, stream: int, alpha: Scalar, a: int, b: int, c: int, bias: int, workspace: int) -> None:
        alpha_at, zero_at = nvidia.host_scalar(alpha, self._wide), nvidia.host_scalar(0, self._wide)
        inputs, out = (a, self._layouts[0], b, self._layouts[1]), (c, self._layouts[2])
        rest = ctypes.addressof(self._algorithm), workspace, self._workspace_bytes, stream
        with nvidia.handle(nvidia.cublas, self._device, stream) as handle, self._has_bias:
            self._set_bias(bias)
            try:
                lt.matmul(handle, self._operation, alpha_at, *inputs, zero_at, *out, *out, *rest)
            except lt.cuBLASLtError as error:
                raise nvidia.LibraryError(f"cuBLASLt failed: {error}") from error


@functools.lru_cache(maxsize=256)
def biased_product(
    device: Device, dtype: DType, compute_type: int, extents: Extents, workspace_bytes: int
) -> BiasedProduct | None:
    """None if cuBLASLt has no kernel for it."""
    try:
        product = BiasedProduct(device, dtype, compute_type, extents, workspace_bytes)
    except lt.cuBLASLtError:
        return None
    return product if product.has_algorithm else None
