"""The `csrmm2` and `csr2dense` calls that CUDA removed, on raw device pointers, so that old programs change one import.

The products run `cusparseSpMM`. Only sizes and flags are checked, and nothing is cached.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from sparsegpu.cusparse.csr2dense import fill
from sparsegpu.dense.elementwise.copy import copy, scale
from sparsegpu.product.kernels.nvidia import spmm
from sparsegpu.runtime import devices, dtypes
from sparsegpu.runtime.arrays import Library, View
from sparsegpu.runtime.context import StandaloneContext
from sparsegpu.runtime.devices import Device
from sparsegpu.runtime.transfer.direct import receive

CUSPARSE_OPERATION_NON_TRANSPOSE = 0
CUSPARSE_OPERATION_TRANSPOSE = 1
CUSPARSE_OPERATION_CONJUGATE_TRANSPOSE = 2

CUSPARSE_MATRIX_TYPE_GENERAL = 0
CUSPARSE_MATRIX_TYPE_SYMMETRIC = 1
CUSPARSE_MATRIX_TYPE_HERMITIAN = 2
CUSPARSE_MATRIX_TYPE_TRIANGULAR = 3

CUSPARSE_INDEX_BASE_ZERO = 0
CUSPARSE_INDEX_BASE_ONE = 1


class _Handle(Library):
    """To a context, a handle is a library whose current stream is the one set on it."""

    argument, made_by = "handle", "cusparseCreate"

    def __init__(self) -> None:
        self.alive, self.stream_handle = True, 0

    def stream(self, device: Device) -> int:
        return self.stream_handle


class _MatDescr:
    argument, made_by = "descrA", "cusparseCreateMatDescr"

    def __init__(self) -> None:
        self.alive, self.base = True, CUSPARSE_INDEX_BASE_ZERO


def cusparseCreate() -> _Handle:
    return _Handle()


def cusparseDestroy(handle: _Handle) -> None:
    _check_alive(handle, _Handle)
    handle.alive = False


def cusparseSetStream(handle: _Handle, stream: Any) -> None:
    """`stream` is a stream's handle, a PyCUDA stream, or None for the default stream."""
    _check_alive(handle, _Handle)
    handle.stream_handle = _address(getattr(stream, "handle", stream), "stream")


def cusparseCreateMatDescr() -> _MatDescr:
    return _MatDescr()


def cusparseDestroyMatDescr(descrA: _MatDescr) -> None:
    _check_alive(descrA, _MatDescr)
    descrA.alive = False


def cusparseSetMatType(descrA: _MatDescr, type: int) -> None:
    _check_alive(descrA, _MatDescr)
    if type != CUSPARSE_MATRIX_TYPE_GENERAL:
        raise ValueError(f"type must be CUSPARSE_MATRIX_TYPE_GENERAL (0), not {type!r}")


def cusparseSetMatIndexBase(descrA: _MatDescr, base: int) -> None:
    _check_alive(descrA, _MatDescr)
    descrA.base = _integer(base, "base", 0, 1)


def _check_alive(given: Any, kind: Any) -> None:
    if not isinstance(given, kind):
        raise TypeError(f"{kind.argument} must come from {kind.made_by}, not be {given!r}")
    if not given.alive:
        raise ValueError(f"{kind.argument} has been destroyed")


def _integer(value: Any, name: str, least: int = 0, most: int = (1 << 31) - 1) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if not least <= number <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {number}")
    return number


def _address(pointer: Any, name: str) -> int:
    try:
        return 0 if pointer is None else int(pointer)  # an empty PyCUDA array has None
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a raw pointer that int() accepts, not {type(pointer).__name__}") from None


def _raw(pointer: Any, name: str, shape: tuple[int, ...], dtype: dtypes.DType, lead: int = 0) -> View:
    """A vector, or a column-major matrix."""
    address, strides = _address(pointer, name), (dtype.itemsize, lead * dtype.itemsize)[: len(shape)]
    if reason := devices.why_no_gpu():
        raise RuntimeError(f"sparsegpu.cusparse needs a GPU: {reason}")
    return View(address, shape, strides, dtype, devices.device_holding(address, name), None)


def _csrmm2_for(letter: str, type_name: str) -> Callable[..., None]:
    dtype = np.dtype(type_name)

    def csrmm2(
        handle: _Handle,
        transA: int,
        transB: int,
        m: int,
        n: int,
        k: int,
        nnz: int,
        alpha: Any,
        descrA: _MatDescr,
        values: Any,
        indptr: Any,
        indices: Any,
        B: Any,
        ldb: int,
        beta: Any,
        C: Any,
        ldc: int,
    ) -> None:
        """`C = alpha * op(A) @ op(B) + beta * C`. A is m by k with int32 indices; B and C are column-major."""
        _check_alive(handle, _Handle)
        _check_alive(descrA, _MatDescr)
        transA, transB = _integer(transA, "transA", 0, 2), _integer(transB, "transB", 0, 2)
        m, n, k, nnz = _integer(m, "m"), _integer(n, "n"), _integer(k, "k"), _integer(nnz, "nnz")
        if nnz and not m * k:
            raise ValueError(f"nnz is {nnz}, but A is {m} by {k}")
        alpha, beta = dtypes.scalar(alpha, dtype, "alpha"), dtypes.scalar(beta, dtype, "beta")
        rows, inner = (k, m) if transA else (m, k)
        b_shape = (n, inner) if transB else (inner, n)
        ldb, ldc = _integer(ldb, "ldb", b_shape[0]), _integer(ldc, "ldc", rows)

        if not rows * n:
            return
        c = _raw(C, "C", (rows, n), dtype, ldc)
        if not (alpha and nnz):
            with StandaloneContext(c.device, handle) as context:
                scale(context, c, beta)
            return
        b, data = _raw(B, "B", b_shape, dtype, ldb), _raw(values, "values", (nnz,), dtype)
        columns = _raw(indices, "indices", (nnz,), dtypes.INT32)
        offsets = _raw(indptr, "indptr", (m + 1,), dtypes.INT32)
        if any(view.device != c.device for view in (b, data, columns, offsets)):
            raise ValueError(f"A and B must be on the same GPU as C, which is on {c.device}")

        conjugates = dtype.kind == "c"
        structure = spmm.Structure((m, k), columns, offsets, descrA.base, transA if conjugates else min(transA, 1))
        with StandaloneContext(c.device, handle) as context:
            b = b.T if transB else b
            if conjugates and transB == CUSPARSE_OPERATION_CONJUGATE_TRANSPOSE:
                b, stored = context.scratch(b.shape, dtype), b
                copy(context, stored, b, conjugate=True)
            spmm.multiply(context, structure, data, b, c, alpha, beta)

    csrmm2.__name__ = csrmm2.__qualname__ = f"cusparse{letter}csrmm2"
    return csrmm2


def _csr2dense_for(letter: str, type_name: str) -> Callable[..., None]:
    dtype = np.dtype(type_name)

    def csr2dense(
        handle: _Handle, m: int, n: int, descrA: _MatDescr, values: Any, indptr: Any, indices: Any, A: Any, lda: int
    ) -> None:
        """Write an m by n matrix with int32 indices into the column-major A. Duplicates are added."""
        _check_alive(handle, _Handle)
        _check_alive(descrA, _MatDescr)
        m, n = _integer(m, "m"), _integer(n, "n")
        lda = _integer(lda, "lda", m)
        if not m * n:
            return
        dense, offsets = _raw(A, "A", (m, n), dtype, lda), _raw(indptr, "indptr", (m + 1,), dtypes.INT32)
        addresses = {"values": _address(values, "values"), "indices": _address(indices, "indices")}
        held_on = {devices.device_holding(address, name) for name, address in addresses.items() if address}
        if held_on | {offsets.device} != {dense.device}:
            raise ValueError(f"the sparse matrix must be on the same GPU as A, which is on {dense.device}")
        with StandaloneContext(dense.device, handle) as context:
            if not all(addresses.values()):  # as those of empty arrays are
                receive(context, offsets.pointer, ends := np.empty(m + 1, dtypes.INT32))
                if (ends != descrA.base).any():
                    raise ValueError("values and indices must point to GPU memory, since indptr counts some entries")
            fill(context, addresses["values"], offsets.pointer, addresses["indices"], descrA.base, dense)

    csr2dense.__name__ = csr2dense.__qualname__ = f"cusparse{letter}csr2dense"
    return csr2dense


cusparseScsrmm2 = _csrmm2_for("S", "float32")
cusparseDcsrmm2 = _csrmm2_for("D", "float64")
cusparseCcsrmm2 = _csrmm2_for("C", "complex64")
cusparseZcsrmm2 = _csrmm2_for("Z", "complex128")
cusparseScsr2dense = _csr2dense_for("S", "float32")
cusparseDcsr2dense = _csr2dense_for("D", "float64")
cusparseCcsr2dense = _csr2dense_for("C", "complex64")
cusparseZcsr2dense = _csr2dense_for("Z", "complex128")

__all__ = [name for name in list(globals()) if name.lower().startswith("cusparse")]
