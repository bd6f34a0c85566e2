"""Changes of layout by cuBLAS `geam`, for the cuSPARSE path."""

from sparsegpu.dense.contraction.blas import MOST_LEAD_BYTES
from sparsegpu.dense.elementwise.copy import copy
from sparsegpu.runtime import nvidia
from sparsegpu.runtime.arrays import View
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.dtypes import Scalar

# Complex types are left out: geam multiplies by 1 + 0i, which turns an infinity into NaN.
_ROUTINES = {"float32": "sgeam", "float64": "dgeam"}
_AS_IS, _TRANSPOSED = 0, 1


def _suits_geam(source: View, target: View) -> bool:
    """Whether a C-order `source` is to become an F-order `target`, in sizes and a type that geam has."""
    return (
        source.dtype == target.dtype
        and len(source.shape) == 2
        and min(source.shape) > 1
        and source.size < 1 << 31
        and max(source.shape) * source.dtype.itemsize <= MOST_LEAD_BYTES
        and source.is_c_contiguous()
        and target.T.is_c_contiguous()
        and source.is_aligned()
        and target.is_aligned()
        and source.dtype.name in _ROUTINES
    )


def change_layout(context: LaunchContext, source: View, target: View, beta: Scalar = 0) -> None:
    """`target = source + beta * target`. What geam can't do, our own copy does."""
    if not _suits_geam(source, target):
        source, target = source.T, target.T
    if not _suits_geam(source, target):
        copy(context, source, target, beta)
        return
    rows, columns = target.shape
    one, weight = nvidia.host_scalar(1, target.dtype), nvidia.host_scalar(beta, target.dtype)
    routine = getattr(nvidia.cublas, _ROUTINES[target.dtype.name])
    with nvidia.handle(nvidia.cublas, context.device, context.stream) as handle:
        in_place = target.pointer, rows
        routine(handle, _TRANSPOSED, _AS_IS, rows, columns, one, source.pointer, columns, weight, *in_place, *in_place)
