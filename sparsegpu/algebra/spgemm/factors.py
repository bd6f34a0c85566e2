"""The two factors of a sparse product, as its kernels take them. See factors.cuh."""

from typing import Any, NamedTuple

import scipy

from sparsegpu.runtime import dtypes
from sparsegpu.runtime.dtypes import BOOL, DType
from sparsegpu.runtime.jit.compiler import Instance
from sparsegpu.runtime.jit.kernels import WARP, Launch, grid_for, template
from sparsegpu.structure.pattern import Entries

MOST_TERMS = 2048  # of a running sum in float32
_BLOCK_BYTES = 32 << 10  # of shared memory, so that a multiprocessor's is shared out with little left over


class Factors(NamedTuple):
    """Both have values of the product's type."""

    left: Entries
    right: Entries
    is_gram: bool = False  # whether one is the other's transpose

    @property
    def shape(self) -> tuple[int, int]:
        return self.left[0].shape[0], self.right[0].shape[1]

    @property
    def dtype(self) -> DType:
        dtype: DType = self.left[1].dtype
        return dtype

    def sum_type(self, terms: int) -> DType:
        """For a running sum of this many."""
        is_long = terms > MOST_TERMS and not dtypes.is_exact(self.dtype)
        return dtypes.precise(self.dtype) if is_long else dtypes.sum_type(self.dtype)

    def types(self, sums: DType | None = None) -> str:
        """`FactorTypes`. Without `sums` it is for a kernel that reads no values, which then serves every type."""
        own = (BOOL, BOOL) if sums is None else (self.dtype, sums)
        return template("FactorTypes", *own, *self.left[0].index_types, *self.right[0].index_types)

    def fields(self) -> dict[str, Any]:
        (left, left_values), (right, values), (rows, columns) = self.left, self.right, self.shape
        fields = {"left_values": left_values, "left_indices": left.indices, "left_indptr": left.indptr, "rows": rows}
        return fields | {"values": values, "indices": right.indices, "indptr": right.indptr, "columns": columns}

    def by_scipy(self) -> Any:
        """The product, on the CPU. It is not canonical, and has the type that it was added in."""
        dtype = self.sum_type(MOST_TERMS + 1)
        left, right = (
            scipy.sparse.csr_array((values.astype(dtype), pattern.indices, pattern.indptr), pattern.shape)
            for pattern, values in (self.left, self.right)
        )
        return left @ right


def by_warps(instance: Instance, count: int, own_bytes: int, **fields: Any) -> Launch:
    """With a warp for each of `count` items, and `own_bytes` of shared memory for each warp."""
    warps = max(1, min(4, _BLOCK_BYTES // own_bytes))
    return Launch(instance, grid_for(count, warps), warps * WARP, warps * own_bytes, count=count, **fields)
