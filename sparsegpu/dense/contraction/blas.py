"""cuBLAS on a batch of strided matrices, always in full precision."""

import dataclasses
import functools
import math
from collections.abc import Sequence

from sparsegpu.dense.contraction import lt
from sparsegpu.dense.elementwise.elementwise import combine
from sparsegpu.dense.reduction.reduction import reduce
from sparsegpu.dense.tiles import Binary, Epilogue, Factor, Term
from sparsegpu.runtime import dtypes, nvidia
from sparsegpu.runtime.arrays import WIDEST_ACCESS, Shape, View
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.devices import Hardware
from sparsegpu.runtime.dtypes import DType, Scalar
from sparsegpu.runtime.nvidia import cublas, data_type, host_scalar

# Between two rows or columns. Past this, cuBLAS from CUDA 12.6 until 13.2 may give wrong results or fault.
MOST_LEAD_BYTES = (1 << 31) - 1
SMALLEST_TILE = 64  # about what cuBLAS pads each extent of one product to

_WORKSPACE_BYTES = 32 << 20  # a workspace for each call keeps cuBLAS's bits the same across streams
_COMPUTE_TYPES = {4: 68, 8: 70}  # CUBLAS_COMPUTE_32F and 64F, by the size of a real number; never TF32
_DEFAULT_ALGORITHM = -1
_LOWER = 0  # CUBLAS_FILL_MODE_LOWER, which is the upper triangle in C order
# cuBLAS may add all of a sum's terms one by one. By the size of a real number: the longest sum that is left to it,
# and the terms in each stage of a longer one.
_STAGES = {2: (1 << 15, 1 << 13), 4: (1 << 13, 1 << 10), 8: (math.inf, 0)}
_PARTIAL_BYTES = 32 << 20  # for stages that run side by side
_FILLS_A_GPU = 1 << 21  # results, with which they need not
_THIN = 64
_ALIGNMENT = 64  # terms, for cuBLAS's fastest kernels


@functools.lru_cache(maxsize=1024)
def is_fast_in(dtype: DType, hardware: Hardware) -> bool:
    """Whether a dense product in this type could stand in for a sparse one."""
    if dtypes.name_of(dtype) == "bfloat16":
        return hardware.architecture >= 80  # before which cuBLAS lacks the type
    return not dtypes.is_exact(dtype) and (dtypes.real(dtype).itemsize < 8 or hardware.has_fast_doubles)


def leading_dimension(shape: Shape, strides: Shape, itemsize: int) -> tuple[bool, int] | None:
    """Whether a matrix is row-major, and the elements between its rows or columns; None if cuBLAS can't take it."""
    for is_row_major in (False, True):
        (near_extent, far_extent), (near, far) = (shape[::-1], strides[::-1]) if is_row_major else (shape, strides)
        lead = far // itemsize if far_extent > 1 else near_extent
        if (near == itemsize or near_extent == 1) and near_extent <= lead <= MOST_LEAD_BYTES // itemsize:
            return is_row_major, lead
    return None


def gemm(
    context: LaunchContext,
    left: View,
    right: View,
    target: View,
    alpha: Scalar = 1,
    beta: Scalar = 0,
    most_terms: int = 0,
) -> None:
    """`target = alpha * left @ right + beta * target`, for aligned matrices or batches of them.

    `most_terms` bounds a running sum more tightly than usual.
    """
    operands = left, right, target
    longest, stage = (most_terms, most_terms) if most_terms else _STAGES[dtypes.real(left.dtype).itemsize]
    workspace = context.library_workspace(_WORKSPACE_BYTES)
    if left.shape[-1] <= longest:
        _multiply(context, workspace, *operands, alpha, beta)
    else:
        batches = (it if len(it.shape) > 2 else it.restrided((1, *it.shape), (0, *it.strides)) for it in operands)
        _in_stages(context, workspace, stage, Epilogue(alpha, beta), *batches)


def add_gram(context: LaunchContext, rows: View, target: View, beta: Scalar) -> None:
    """The upper triangle of `target = rows.T @ rows + beta * target`, for float64 matrices with adjacent columns."""
    (depth, side), dtype, device = rows.shape, rows.dtype, context.device
    leads = rows.strides[0] // dtype.itemsize, side

    def step(stream: int, at: Sequence[int]) -> None:
        one, beta_at = host_scalar(1, dtype), host_scalar(beta, dtype)
        with nvidia.handle(cublas, device, stream) as handle:
            cublas.set_workspace(handle, at[2], _WORKSPACE_BYTES)
            cublas.dsyrk(handle, _LOWER, 0, side, depth, one, at[0], leads[0], beta_at, at[1], leads[1])

    context.submit(step, rows.pointer, target.pointer, context.library_workspace(_WORKSPACE_BYTES))


def gemm_with_bias(
    context: LaunchContext, left: View, right: View, target: View, bias: View, alpha: Scalar, most_terms: int = 0
) -> None:
    """`target = alpha * left @ right + bias[:, None]`. The bias is contiguous, and need not cover padding rows."""
    if not most_terms and (product := _biased_product(context, left, right, target, bias)):
        addresses = *(it.pointer for it in (left, right, target, bias)), context.library_workspace(_WORKSPACE_BYTES)
        context.submit(lambda stream, at: product.run(stream, alpha, *at), *addresses)
        return
    gemm(context, left, right, target, alpha, 0, most_terms)
    target = target.sliced(slice(0, bias.size))
    terms = [Term(target), Term(bias.restrided(target.shape, (bias.dtype.itemsize, 0)))]
    combine(context, terms, (Binary.ADD,), target, dtypes.widened(target.dtype))


def _biased_product(
    context: LaunchContext, left: View, right: View, target: View, bias: View
) -> lt.BiasedProduct | None:
    """cuBLASLt adds a bias along the columns of a column-major result, and knows nothing of stages."""
    dtype, views, (rows, depth) = left.dtype, (left, right, target, bias), left.shape
    if dtype.kind == "c" or bias.size != rows or depth > _STAGES[dtype.itemsize][0]:
        return None
    if any(it.dtype != dtype or it.pointer % WIDEST_ACCESS for it in views):
        return None
    (trans_a, a), (trans_b, b), (is_row_major, c) = (_operand(it, False) for it in views[:3])
    if is_row_major:
        return None
    extents = lt.Extents(trans_a, trans_b, rows, right.shape[1], depth, (a[1], b[1], c[1]))
    compute_type = _COMPUTE_TYPES[dtypes.widened(dtype).itemsize]
    return lt.biased_product(context.device, dtype, compute_type, extents, _WORKSPACE_BYTES)


def _in_stages(
    context: LaunchContext, workspace: int, stage: int, epilogue: Epilogue, left: View, right: View, target: View
) -> None:
    """A few products go one by one, each as a batch of its stages. Many go together, stage by stage."""
    (count, rows, columns), depth, wide = target.shape, left.shape[2], dtypes.widened(left.dtype)
    if min(rows, columns) <= _THIN:  # its partial sums cost little, so it can be as accurate as our own kernels
        stage //= 4
    stage = depth // -(-depth // stage) // _ALIGNMENT * _ALIGNMENT  # so that little is left over
    together = count if count > depth // stage else 1
    is_busy = together > 1 or rows * columns >= _FILLS_A_GPU
    abreast = 1 if is_busy else max(1, min(depth // stage, _PARTIAL_BYTES // (rows * columns * wide.itemsize)))
    is_direct = abreast == 1 and target.dtype == wide  # if so, the stages add up in the target itself
    partials = target if is_direct else context.scratch((together * abreast, rows, columns), wide)
    for item in range(0, count, together):
        a, b, c = (view.sliced(slice(item, item + together)) for view in (left, right, target))
        first = 0
        while first < depth:
            length = min(stage, depth - first)
            stages = min(abreast, (depth - first) // length)
            parts = _stretches(a, 2, first, length, stages), _stretches(b, 1, first, length, stages)
            if is_direct:
                _multiply(context, workspace, *parts, c, epilogue.alpha, 1 if first else epilogue.beta)
            else:
                _multiply(context, workspace, *parts, partials.sliced(slice(0, together * stages)), 1, int(first > 0))
            first += stages * length
        if abreast > 1:
            sums = partials.restrided((*c.shape, abreast), (0, *partials.strides[1:], partials.strides[0]))
            reduce(context, [Factor(sums)], Binary.ADD, c, wide, epilogue)
        elif not is_direct:
            combine(context, [Term(partials, epilogue.alpha), Term(c, epilogue.beta)], (Binary.ADD,), c, wide)


def _stretches(batch: View, axis: int, first: int, length: int, count: int) -> View:
    """One stretch along `axis` of each matrix; or, as a batch, several adjacent ones of a single matrix."""
    shape, step = list(batch.shape), batch.strides[axis]
    shape[0], shape[axis] = count * shape[0], length
    strides = length * step if count > 1 else batch.strides[0], *batch.strides[1:]
    return dataclasses.replace(batch, pointer=batch.pointer + first * step, shape=tuple(shape), strides=strides)


def _operand(view: View, swapped: bool) -> tuple[bool, tuple[int, int, int]]:
    size = view.dtype.itemsize
    found = leading_dimension(view.shape[-2:], view.strides[-2:], size)
    if found is None:
        raise RuntimeError(f"cuBLAS can't take a matrix with the strides {view.strides}")
    step = view.strides[0] // size if len(view.shape) > 2 else 0
    return found[0] != swapped, (data_type(view.dtype), found[1], step)


def _multiply(
    context: LaunchContext, workspace: int, left: View, right: View, target: View, alpha: Scalar, beta: Scalar
) -> None:
    # cuBLAS writes column-major results, so it sees a row-major one as the transposed product.
    swapped, c = _operand(target, False)
    first, second = (right, left) if swapped else (left, right)
    (first_flag, a), (second_flag, b) = _operand(first, swapped), _operand(second, swapped)
    *batch, rows, columns = target.shape
    problem = int(first_flag), int(second_flag), *((columns, rows) if swapped else (rows, columns)), left.shape[-1]
    device, wide, routine = context.device, dtypes.widened(left.dtype), cublas.gemm_strided_batched_ex_64
    if batch in ([], [1]):
        routine, batch = cublas.gemm_ex_64, []
    a_rest, b_rest, c_rest = (it if batch else it[:2] for it in (a, b, c))
    rest = *c_rest, *batch, _COMPUTE_TYPES[dtypes.real(wide).itemsize], _DEFAULT_ALGORITHM

    def step(stream: int, at: Sequence[int]) -> None:
        alpha_at, beta_at = host_scalar(alpha, wide), host_scalar(beta, wide)
        with nvidia.handle(cublas, device, stream) as handle:
            cublas.set_workspace(handle, at[3], _WORKSPACE_BYTES)
            routine(handle, *problem, alpha_at, at[0], *a_rest, at[1], *b_rest, beta_at, at[2], *rest)

    context.submit(step, first.pointer, second.pointer, target.pointer, workspace)
