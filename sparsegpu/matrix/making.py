"""SciPy's functions that make a matrix, or put one together from others."""

import itertools
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import scipy

from sparsegpu.algebra.filtering import on_diagonals
from sparsegpu.algebra.stacking import BlockRow, assembled, banded, kronecker
from sparsegpu.matrix.csr import CSRArray, on_one_device, wrap
from sparsegpu.matrix.methods.operands import Sparse, number_in
from sparsegpu.matrix.mixins.housekeeping import check_format
from sparsegpu.matrix.sources import checked_shape, integer, is_sparse
from sparsegpu.product.product import check_device
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import View, as_view
from sparsegpu.runtime.context import context_for
from sparsegpu.runtime.devices import CPU, resolve
from sparsegpu.structure.storage import Storage


def eye_array(
    m: int, n: int | None = None, *, k: int = 0, dtype: Any = float, format: str | None = None, device: Any = None
) -> CSRArray:
    """Ones on the diagonal `k` of an `m` by `n` matrix, which by default is square."""
    rows, columns = checked_shape((m, m if n is None else n))
    offset = min(max(integer(k, "k"), -rows), columns)
    dtype = float if dtype is None else dtype
    return diags_array([1], offsets=offset, shape=(rows, columns), format=format, dtype=dtype, device=device)


def diags_array(
    diagonals: Any,
    /,
    *,
    offsets: Any = 0,
    shape: Any = None,
    format: str | None = None,
    dtype: Any = ...,
    device: Any = None,
) -> CSRArray:
    """From one vector, or from a vector or a number for each of several `offsets`. Zeros are not stored.

    By default integers become float64. With `dtype=None` they stay.
    """
    check_format(format)
    views = _diagonals(diagonals, offsets)
    if shape is None:
        shape = [view.shape[0] + abs(offset) for offset, view in itertools.islice(views.items(), 1)] * 2
    rows, columns = shape = checked_shape(shape)
    for offset, view in views.items():
        if (length := min(rows + offset, columns - offset, rows, columns)) < 0:
            raise ValueError(f"offsets holds {offset}, which is outside a matrix of the shape {shape}")
        if 1 != view.size < length:
            raise ValueError(f"diagonals has {view.size} elements for the offset {offset}, but it takes {length}")
        views[offset] = view.sliced(slice(0, min(length, view.size)))
    types = [view.dtype for view in views.values()] or [dtypes.FLOAT64]
    if dtype is None or dtype is ...:
        dtype = dtypes.promoted(*(types if dtype is None else map(dtypes.inexact, types)))
    dtypes.check_cast(dtypes.promoted(*types), dtype := dtypes.supported(dtype, "dtype"))
    target = resolve(device, next((view.device for view in views.values() if view.device is not CPU), CPU))
    for view in views.values():
        check_device(target, view, "diagonals")
    with context_for(target, *views.values()) as context:
        storage = Storage(*banded(context, views, shape, dtype))
        context.synchronize()
    return wrap(storage)


def _diagonals(diagonals: Any, offsets: Any) -> dict[int, View]:
    if (one := number_in(offsets)) is not None:
        diagonals, offsets = [diagonals], [one]
    listed = [integer(offset, "each of offsets") for offset in offsets]
    views = [as_view(np.array(it) if isinstance(it, numbers.Number | range) else it, "diagonals") for it in diagonals]
    if len(views) != len(listed) or any(len(view.shape) > 1 for view in views):
        shapes = [view.shape for view in views]
        raise ValueError(f"diagonals must have a vector or a number for each of {len(listed)} offsets, not {shapes}")
    if len(set(listed)) < len(listed):
        raise ValueError(f"offsets must be distinct, not {listed}")
    return {offset: view.broadcast(view.shape or (1,)) for offset, view in zip(listed, views, strict=True)}


def random_array(
    shape: Any,
    *,
    density: float = 0.01,
    format: str | None = None,
    dtype: Any = None,
    rng: Any = None,
    data_sampler: Any = None,
    random_state: Any = None,
    device: Any = None,
) -> CSRArray:
    """SciPy draws it, so that a seed gives the same matrix as there."""
    check_format(format)
    wanted = dtypes.supported(float if dtype is None else dtype, "dtype")
    seeds = {name: seed for name, seed in (("rng", rng), ("random_state", random_state)) if seed is not None}
    options = {"density": density, "dtype": dtypes.widened(wanted), "data_sampler": data_sampler} | seeds
    return CSRArray(scipy.sparse.random_array(checked_shape(shape), **options), dtype=wanted, device=device)


def _matrices(given: Iterable[Any], name: str) -> list[Sparse]:
    """A dense vector or a number is one row."""

    def in_two_dimensions(item: Any) -> Any:
        if isinstance(item, CSRArray):
            return item
        if isinstance(item, numbers.Number | list | tuple):
            return np.array(item, ndmin=2)
        is_flat = getattr(item, "ndim", 2) < 2
        if not is_flat and not is_sparse(item):
            as_view(item, name)
        return item.reshape((1, -1)) if is_flat else item

    return on_one_device([in_two_dimensions(item) for item in given], name)


def _assembled(grid: list[tuple[int, list[tuple[int, Sparse]]]], width: int, format: Any, dtype: Any) -> CSRArray:
    """`grid` has each row of blocks: its height, and each block with its first column."""
    check_format(format)
    if not (blocks := [block for _, row in grid for _, block in row]):
        raise ValueError("blocks must hold at least one matrix")
    checked_shape((sum(height for height, _ in grid), width))
    common = dtypes.promoted(*{block.dtype for block in blocks})
    dtypes.check_cast(common, dtype := common if dtype is None else dtypes.supported(dtype, "dtype"))
    with blocks[0].storage.working(*(block.storage for block in blocks)) as context:
        rows = [BlockRow(height, [(first, block.entries()) for first, block in row]) for height, row in grid]
        return wrap(Storage(*assembled(context, rows, width, dtype)))


def block_array(blocks: Any, *, format: str | None = None, dtype: Any = None) -> CSRArray:
    """From rows of sparse or dense blocks, in which None stands for zeros."""
    if not all(isinstance(row, Sequence | np.ndarray) for row in blocks) or len({len(row) for row in blocks}) > 1:
        raise ValueError("blocks must be a list of rows of blocks, all of one length")
    given = {(i, j): block for i, row in enumerate(blocks) for j, block in enumerate(row) if block is not None}
    matrices = dict(zip(given, _matrices(given.values(), "a block"), strict=True))
    extents: tuple[dict[int, int], ...] = {}, {}  # of each row of blocks, and of each column
    for place, block in matrices.items():
        for known, line, extent, name in zip(extents, place, block.shape, ("rows", "columns"), strict=True):
            if known.setdefault(line, extent) != extent:
                raise ValueError(f"the block at {place} has {extent} {name}, but one in line with it has {known[line]}")
    firsts = [0, *itertools.accumulate(extents[1].get(j, 0) for j in range(max(extents[1], default=-1) + 1))]
    grid = [
        (extents[0][i], [(firsts[j], matrices[i, j]) for _, j in places])
        for i, places in itertools.groupby(matrices, lambda place: place[0])
    ]
    return _assembled(grid, firsts[-1], format, dtype)


def vstack(blocks: Any, format: str | None = None, dtype: Any = None) -> CSRArray:
    """The blocks, one below another."""
    return block_array([[block] for block in blocks], format=format, dtype=dtype)


def hstack(blocks: Any, format: str | None = None, dtype: Any = None) -> CSRArray:
    """The blocks, side by side."""
    return block_array([list(blocks)], format=format, dtype=dtype)


def block_diag(mats: Any, format: str | None = None, dtype: Any = None) -> CSRArray:
    """The blocks along the diagonal."""
    blocks = _matrices(mats, "a block")
    firsts = [0, *itertools.accumulate(block.shape[1] for block in blocks)]
    grid = [(block.shape[0], [(first, block)]) for first, block in zip(firsts, blocks, strict=False)]
    return _assembled(grid, firsts[-1], format, dtype)


def kron(A: Any, B: Any, format: str | None = None) -> CSRArray:
    """The Kronecker product."""
    check_format(format)
    left, right = _matrices([A, B], "a factor")
    checked_shape([a * b for a, b in zip(left.shape, right.shape, strict=True)])
    dtype = dtypes.promoted(left.dtype, right.dtype)
    with left.storage.working(right.storage) as context:
        return wrap(Storage(*kronecker(context, left.entries(), right.entries(), dtype)))


def _triangle(A: Any, k: Any, is_upper: bool, format: Any) -> CSRArray:
    check_format(format)
    (matrix,) = _matrices([A], "A")
    rows, columns = matrix.shape
    edge = min(max(integer(k, "k") + (not is_upper), -rows), columns)
    offsets = range(edge, columns) if is_upper else range(-rows, edge)
    return wrap(matrix.remade(lambda context, entries: on_diagonals(context, entries, offsets)))


def triu(A: Any, k: int = 0, format: str | None = None) -> CSRArray:
    """The entries on and above the diagonal `k`."""
    return _triangle(A, k, True, format)


def tril(A: Any, k: int = 0, format: str | None = None) -> CSRArray:
    """The entries on and below the diagonal `k`."""
    return _triangle(A, k, False, format)
