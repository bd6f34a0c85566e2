"""The types, scalars and loads of one product, as kernels take them. See product_types.cuh."""

import functools
import math
from typing import NamedTuple

from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import WIDEST_ACCESS, Layout, View
from sparsegpu.runtime.dtypes import INT32, DType, Scalar
from sparsegpu.runtime.jit.kernels import template

SECTOR = 32  # bytes that the caches move as one
LINE = 8  # loads of 16 bytes in a cache line; a group with fewer lanes fetches lines in halves
FEWEST_STEPS = 8  # two batches of loads, which take about as long as a team needs to meet
WORKSPACE_SHARE = 1 / 7  # of the matrix and the result: the most that an untuned C-order product copies to go faster
FEW_RESULTS = 1 << 16  # scattering this many costs less than launching a transpose
_SCATTERED = 32  # half the bytes that memory fetches for one scattered element; a copy moves each element twice
_LOAD_SUMS = 32  # the most bytes that one load's sums may take, or registers run out


class ProductTypes(NamedTuple):
    value: DType
    operand: DType
    result: DType
    sum: DType
    out: DType
    blend: DType
    column: DType
    offset: DType
    extent: DType

    def __str__(self) -> str:
        return template("ProductTypes", *self)


@functools.cache
def product_types(
    value: DType, operand: DType, out: DType, column: DType = INT32, offset: DType = INT32, extent: DType = INT32
) -> ProductTypes:
    result = dtypes.product_type(value, operand)
    sums, blend = dtypes.sum_type(result), dtypes.blend_type(result, out)
    return ProductTypes(value, operand, result, sums, out, blend, column, offset, extent)


@functools.lru_cache(maxsize=256)
def scalars(alpha: Scalar, beta: Scalar, types: ProductTypes) -> tuple[bytes, bytes, bool, bool]:
    """`Scalars`."""
    return dtypes.scalar_bytes(alpha, types.sum), dtypes.scalar_bytes(beta, types.blend), alpha != 1, beta != 0


def touches_few_rows(array: View, nnz: int) -> bool:
    """Whether a copy of the array would cost more than to reach, element by element, a row of it for each entry."""
    return nnz * _SCATTERED < array.shape[0] * array.dtype.itemsize


def widest_load(width: int, operand_bytes: int, sum_bytes: int, *steps: int) -> int:
    """In columns. It must not run past the last one, and must be aligned after any of the `steps`, in bytes."""
    return min(math.gcd(WIDEST_ACCESS, width * operand_bytes, *steps) // operand_bytes, _LOAD_SUMS // sum_bytes)


def stores_whole_loads(out: Layout, vector: int) -> bool:
    """Whether the results of one load's columns can be written together."""
    size = out.dtype.itemsize
    return out.strides[1] == size and math.gcd(out.alignment, out.strides[0]) % min(WIDEST_ACCESS, vector * size) == 0
