"""cuBLAS on a dense matrix that is filled in workspace for one product, and the estimate of when that pays."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from sparsegpu.dense.contraction.blas import SMALLEST_TILE, is_fast_in
from sparsegpu.product.kernels.interface import Direct, Operands, Problem
from sparsegpu.product.kernels.nvidia.dense import Gemm, lead_for, suits_cublas
from sparsegpu.product.kernels.nvidia.filling import fill
from sparsegpu.product.kernels.product_types import WORKSPACE_SHARE
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import Shape, View, c_strides
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.dtypes import DType

BAND_BYTES = 256 << 20  # of the filled matrix, at a time
_LEAST_DENSITY = 0.001  # below this it never pays, so most matrices need no estimate

# Costs are in picoseconds on a GPU like the H200, with this many multiprocessors.
_MULTIPROCESSORS = 132
GATHERED_TERM = {2: 0.18, 4: 0.25, 8: 0.55, 16: 1.2}  # by the size of an element
CUBLAS_TERM = {2: 0.0025, 4: 0.042, 8: 0.04}  # by the size of a real number; a complex term is four of them
BYTE = 0.29  # to or from memory
EXTRA_LAUNCHES = 10e6  # and their host time, which a small gain would not repay


class _Slowness(NamedTuple):
    """Of one multiprocessor, over the H200's. These are rough, from peak rates, and are not measured."""

    tensor_cores: float
    float32: float
    memory: float


_SLOWNESS = {75: _Slowness(5, 2, 4), 80: _Slowness(2, 2, 2), 90: _Slowness(1, 1, 1), 100: _Slowness(1, 1, 1)}
_OTHER_SLOWNESS = _Slowness(6, 1.3, 3)


def _band_rows(depth: int, dtype: DType) -> int:
    return BAND_BYTES // (lead_for(depth) * dtype.itemsize) // SMALLEST_TILE * SMALLEST_TILE


def costs(problem: Problem) -> tuple[float, float]:
    """Of the gather with its copies, and of the transient matrix."""
    pattern, dtype, width, hardware = problem.pattern, problem.result_type, problem.width, problem.hardware
    rows, depth = problem.shape
    slowness, size = _SLOWNESS.get(hardware.architecture, _OTHER_SLOWNESS), dtype.itemsize
    byte, csr_bytes = BYTE * slowness.memory, pattern.nnz * (problem.value_type.itemsize + pattern.indices.itemsize)
    operand_bytes, result_bytes = depth * width * size, rows * width * size

    gathering = pattern.nnz * width * GATHERED_TERM[size]
    transposes = 2 * (problem.reads_columns * operand_bytes + problem.writes_columns * result_bytes)
    sparse = max(gathering, (csr_bytes + operand_bytes + result_bytes) * byte) + transposes * byte

    tall, deep, wide = (extent + -extent % SMALLEST_TILE for extent in (rows, depth, width))
    real = dtypes.real(dtype).itemsize
    term = CUBLAS_TERM[real] * (size // real) ** 2 * (slowness.float32 if real == 4 else slowness.tensor_cores)
    filled_bytes, bands = rows * lead_for(depth) * size, -(-rows // _band_rows(depth, dtype))
    casts = 2 * (operand_bytes + result_bytes) * (problem.operand_type != dtype)
    multiplying = max(tall * deep * wide * term, (filled_bytes + bands * operand_bytes + result_bytes) * byte)
    dense = (csr_bytes + filled_bytes + casts) * byte + multiplying

    scale = _MULTIPROCESSORS / hardware.multiprocessors
    return sparse * scale, dense * scale + bands * EXTRA_LAUNCHES


def is_possible(problem: Problem) -> bool:
    dtype, shape, hardware = problem.result_type, problem.shape, problem.hardware
    has_type = is_fast_in(dtype, hardware)
    return has_type and _band_rows(shape[1], dtype) > 0 and suits_cublas(shape, problem.width, dtype)


def suits(problem: Problem) -> bool:
    """A caller whose workspace has a budget declines it with the algorithm "sparse"."""
    rows, columns = problem.shape
    if problem.pattern.nnz < _LEAST_DENSITY * rows * columns or problem.algorithm != "auto" or not is_possible(problem):
        return False
    # Column-major arrays would be copied whole anyway. Other products keep to a small share of their own bytes.
    own = problem.pattern.nnz + rows * problem.width
    if not (problem.reads_columns or problem.writes_columns or rows * columns <= WORKSPACE_SHARE * own):
        return False
    sparse, dense = costs(problem)
    return dense < sparse


@dataclass(frozen=True)
class Transient(Direct, Gemm):
    transposed: bool
    transposes = takes_any_layout = True

    def describe(self) -> Iterator[str]:
        yield "Copy: the matrix is written out with its zeros at each call, since it is dense enough for this width."
        yield "Kernel: cuBLAS."

    def bands(self, context: LaunchContext, operands: Operands, shape: Shape, dtype: DType) -> Iterator[View]:
        """A band of the transpose is some columns of every stored row, so no sum is split."""
        rows, depth = shape
        height = rows
        if (count := -(-rows // _band_rows(depth, dtype))) > 1:
            height = -(-rows // (count * SMALLEST_TILE)) * SMALLEST_TILE
        memory = context.scratch((lead_for(height) if self.transposed else height, lead_for(depth)), dtype)
        for first in range(0, rows, height):
            own = min(height, rows - first)
            stored = (depth, lead_for(own)) if self.transposed else (own, lead_for(depth))
            filled = memory.restrided(stored, c_strides(stored, dtype.itemsize))
            fill(context, operands.pattern, operands.values, filled, (0, first) if self.transposed else (first, 0))
            yield filled.restrided((own, depth), filled.strides[::-1] if self.transposed else filled.strides)
