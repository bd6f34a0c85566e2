"""The product by `cusparseSpMM`, kept clear of that routine's known faults.

It is given only contiguous, 16-byte aligned operands of one type (with a leading dimension beyond the width,
it misaligns its own loads), 64-bit indices when a count nears 2³¹, and a limited number of dense columns at
a time. Its fastest algorithm pads rows with zeros, so that one's non-finite results are recomputed.
"""

import threading
import weakref
from dataclasses import dataclass

from sparsegpu.dense.contraction.geam import change_layout
from sparsegpu.dense.elementwise.copy import packed, ready
from sparsegpu.product.kernels.interface import Operands
from sparsegpu.product.kernels.nvidia.repair import repair
from sparsegpu.runtime import dtypes, nvidia
from sparsegpu.runtime.arrays import View
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.dtypes import INT32, INT64, DType, Scalar
from sparsegpu.runtime.lifetimes import stream_key
from sparsegpu.runtime.nvidia import cusparse, data_type, host_scalar
from sparsegpu.structure.pattern import Cache, Pattern

_NEAR_OVERFLOW = (1 << 31) - (1 << 24)
_MOST_COLUMNS = 65535 * 16  # past this, the grid overflows and results are silently zero
_TAKES_ANY_WIDTH = 12703  # as cusparseGetVersion gives CUDA 13.1 Update 1, from NVIDIA's release notes

_INDEX_TYPES = {INT32: 2, INT64: 3}  # cusparseIndexType_t
_ROW_MAJOR = 2
_CSR_ALG2, _CSR_ALG3 = 6, 12


@dataclass(frozen=True)
class Structure:
    shape: tuple[int, int]
    indices: View
    indptr: View
    base: int = 0  # the number of the first column and entry
    operation: int = 0  # cusparseOperation_t
    prefers_alg3: bool = False
    pattern: Pattern | None = None  # of the same arrays, which ALG3 needs for its repair

    def suits_alg3(self, dtype: DType) -> bool:
        """ALG3 alone is accurate in 16 bits. It needs preprocessing, and no transpose."""
        return self.pattern is not None and (self.prefers_alg3 or dtypes.is_16_bit_float(dtype))


class _Descriptors:
    """The descriptors and workspace for one stream and one size of operands."""

    def __init__(
        self, context: LaunchContext, structure: Structure, types: tuple[DType, DType], columns: int, kept: bool
    ) -> None:
        dtype, out_type = types
        (nnz,), kind = structure.indices.shape, data_type(dtype)
        wide = INT64 in (structure.indices.dtype, structure.indptr.dtype)
        index = INT64 if wide or max(nnz, *structure.shape) >= _NEAR_OVERFLOW else INT32
        indptr, indices = self._arrays = [ready(context, it, index) for it in (structure.indptr, structure.indices)]
        self._operation, self._compute_type = structure.operation, dtypes.widened(dtype)
        self._algorithm = _CSR_ALG3 if structure.suits_alg3(dtype) else _CSR_ALG2
        self._preprocesses = kept
        self._workspace: View | None = None
        self._running = threading.Lock()

        kinds = _INDEX_TYPES[index], _INDEX_TYPES[index], structure.base, kind
        pending = indices.pointer  # stands in for the arrays that each call sets
        self._a = cusparse.create_csr(*structure.shape, nnz, indptr.pointer, indices.pointer, pending, *kinds)
        weakref.finalize(self, cusparse.destroy_sp_mat, self._a).atexit = False
        rows, inner = structure.shape[::-1] if structure.operation else structure.shape
        self._b = cusparse.create_dn_mat(inner, columns, columns, pending, kind, _ROW_MAJOR)
        self._c = cusparse.create_dn_mat(rows, columns, columns, pending, data_type(out_type), _ROW_MAJOR)
        for descriptor in (self._b, self._c):
            weakref.finalize(self, cusparse.destroy_dn_mat, descriptor).atexit = False

    def run(
        self, context: LaunchContext, handle: int, values: int, dense: int, out: int, alpha: Scalar, beta: Scalar
    ) -> None:
        alpha_at, beta_at = host_scalar(alpha, self._compute_type), host_scalar(beta, self._compute_type)
        kinds = data_type(self._compute_type), self._algorithm
        arguments = handle, self._operation, 0, alpha_at, self._a, self._b, beta_at, self._c, *kinds
        with self._running:
            cusparse.sp_mat_set_values(self._a, values)
            cusparse.dn_mat_set_values(self._b, dense)
            cusparse.dn_mat_set_values(self._c, out)
            if self._workspace is None:
                workspace = context.scratch((cusparse.sp_mm_buffer_size(*arguments) // 8 + 2,), INT64)
                if self._preprocesses:
                    cusparse.sp_mm_preprocess(*arguments, workspace.pointer)
                self._workspace = workspace
            cusparse.sp_mm(*arguments, self._workspace.pointer)


def multiply(
    context: LaunchContext,
    structure: Structure,
    values: View,
    dense: View,
    out: View,
    alpha: Scalar,
    beta: Scalar,
    kept: Cache | None = None,
) -> None:
    """`out = alpha * op(S) @ dense + beta * out`, where nothing is empty."""
    dtype, width = dtypes.product_type(values.dtype, dense.dtype), out.size // out.shape[0]
    values, pads = ready(context, values, dtype), structure.suits_alg3(dtype)
    overlaps = out.may_overlap(dense) or out.may_overlap(values)
    is_final = out.dtype == dtype and not beta
    out_type = dtype if is_final else dtypes.widened(dtype)  # so that it is rounded once
    with nvidia.handle(cusparse, context.device, context.stream) as handle:
        if width > _MOST_COLUMNS and cusparse.get_version(handle) < _TAKES_ANY_WIDTH:
            source, target = packed(context, dense), context.scratch(out.shape, out_type)
            for first in range(0, width, _MOST_COLUMNS):
                multiply(context, structure, values, _band(source, first), _band(target, first), alpha, 0, kept)
            change_layout(context, target, out, beta)
            return

        def build() -> _Descriptors:
            return _Descriptors(context, structure, (dtype, out_type), width, kept is not None)

        descriptors = kept.get((stream_key(context.stream), dtype, out_type, width, pads), build) if kept else build()
        if not dense.is_ready(dtype):
            dense, original = context.scratch(dense.shape, dtype), dense
            change_layout(context, original, dense)
        # A temporary holds the product alone. The old values of `out` join it in the copy back.
        staged = overlaps or not out.is_ready(out_type) or (pads and beta != 0)
        target = context.scratch(out.shape, out_type) if staged else out
        descriptors.run(context, handle, values.pointer, dense.pointer, target.pointer, alpha, 0 if staged else beta)
    if pads and structure.pattern:
        repair(context, Operands(structure.pattern, values, dense, target, alpha))
    if staged:
        change_layout(context, target, out, beta)


def _band(array: View, first: int) -> View:
    """As many columns as one call may take, of a C-order array seen as a matrix."""
    return (array.as_matrix() or array).columns(first, _MOST_COLUMNS)
