"""cuBLAS on a batch of strided matrices, always in full precision."""

import functools

from sparsegpu.runtime import dtypes, nvidia
from sparsegpu.runtime.dtypes import Scalar
from sparsegpu.runtime.nvidia import cublas, data_type, host_scalar
from sparsegpu.runtime.queues import Queue
from sparsegpu.runtime.views import Shape, View

_WORKSPACE_BYTES = 32 << 20  # a workspace for each call keeps cuBLAS's bits the same across streams
_COMPUTE_TYPES = {4: 68, 8: 70}  # CUBLAS_COMPUTE_32F and 64F, by the size of a real number; never TF32
_DEFAULT_ALGORITHM = -1
_MOST_ELEMENTS = (1 << 31) - 1  # along one axis, and between two rows


@functools.lru_cache(maxsize=1024)
def leading_dimension(shape: Shape, strides: Shape, itemsize: int) -> tuple[bool, int] | None:
    """Whether a matrix is row-major, and the elements between its rows or columns; None if cuBLAS can't take it."""
    for is_row_major in (False, True):
        (near_extent, far_extent), (near, far) = (shape[::-1], strides[::-1]) if is_row_major else (shape, strides)
        lead = far // itemsize if far_extent > 1 else near_extent
        if (near == itemsize or near_extent == 1) and near_extent <= lead <= _MOST_ELEMENTS:
            return is_row_major, lead
    return None


def _operand(view: View, swapped: bool) -> tuple[bool, tuple[int, int, int, int]]:
    size = view.dtype.itemsize
    found = leading_dimension(view.shape[-2:], view.strides[-2:], size)
    if found is None:
        raise RuntimeError(f"cuBLAS can't take a matrix with the strides {view.strides}")
    step = view.strides[0] // size if len(view.shape) > 2 else 0
    return found[0] != swapped, (view.pointer, data_type(view.dtype), found[1], step)


def gemm(queue: Queue, left: View, right: View, target: View, alpha: Scalar = 1, beta: Scalar = 0) -> None:
    """`target = alpha * left @ right + beta * target`, for aligned matrices or batches of them."""
    # cuBLAS writes column-major results, so it sees a row-major one as the transposed product.
    swapped, result = _operand(target, False)
    first_flag, first = _operand(right if swapped else left, swapped)
    second_flag, second = _operand(left if swapped else right, swapped)
    *batch, rows, columns = target.shape
    sizes = *((columns, rows) if swapped else (rows, columns)), left.shape[-1]
    wide = dtypes.widened(left.dtype)
    compute = _COMPUTE_TYPES[dtypes.real(wide).itemsize], _DEFAULT_ALGORITHM
    alpha_at, beta_at = host_scalar(alpha, wide), host_scalar(beta, wide)
    with nvidia.handle(cublas, queue) as handle:
        cublas.set_workspace(handle, queue.allocate(_WORKSPACE_BYTES), _WORKSPACE_BYTES)
        problem = handle, int(first_flag), int(second_flag), *sizes, alpha_at
        if batch in ([], [1]):
            cublas.gemm_ex_64(*problem, *first[:3], *second[:3], beta_at, *result[:3], *compute)
        else:
            cublas.gemm_strided_batched_ex_64(*problem, *first, *second, beta_at, *result, *batch, *compute)
