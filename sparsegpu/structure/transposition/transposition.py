"""The transposed pattern, as a second CSR: scattering with atomics would be slow and not repeatable."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy

from sparsegpu.dense.elementwise.copy import copy_to
from sparsegpu.runtime.arrays import Shape, View, view_of
from sparsegpu.runtime.context import LaunchContext, with_cpu_twin
from sparsegpu.runtime.driver import cupy
from sparsegpu.runtime.dtypes import INT64, DType
from sparsegpu.runtime.jit.kernels import BLOCK, Launch, compile_ahead, grid_for, kernel_template
from sparsegpu.runtime.lifetimes import Resource
from sparsegpu.structure.accumulation import accumulate
from sparsegpu.structure.pattern import Pattern, index_type
from sparsegpu.structure.transposition.column_sort import ColumnSort
from sparsegpu.structure.validation import measure, validated_pattern

CHUNK = 1 << 23  # entries sorted at once, which bounds the workspace at about 200 MB
_STEPS = 3
_MOST_COLUMNS_EACH = 8  # for a thread, which then writes one sector of starts
TAKE, FIND_STARTS, COUNT_COLUMNS, PLACE_ENTRIES = (
    kernel_template(__file__, name) for name in ("take", "find_starts", "count_columns", "place_entries")
)


class Transposition(Resource):
    def __init__(self, context: LaunchContext, original: Pattern) -> None:
        super().__init__(original.device)
        indices, indptr, self.sources = _transposed(context, original)
        self.pattern = validated_pattern(original.shape[::-1], indices, indptr, self.device)

    def reorder(self, context: LaunchContext, values: View, target: View) -> None:
        """Write the original's `values`, in the transposed pattern's order, to the contiguous `target`."""
        context.uses(self)
        if self.pattern.nnz:
            _take(context, values, self.sources, target)


def _take_on_cpu(_: LaunchContext, values: View, sources: Any, target: View) -> None:
    target.owner[...] = values.owner[sources]


@with_cpu_twin(_take_on_cpu)
def _take(context: LaunchContext, values: View, sources: Any, target: View) -> None:
    take = Launch(TAKE(values.dtype, sources.dtype), grid_for(len(sources), 4 * BLOCK), count=len(sources))
    take(context, values=values, sources=sources, taken=target, stride=values.strides[0] // values.dtype.itemsize)


def transposition_of(pattern: Pattern, context: LaunchContext | None = None) -> Transposition:
    return pattern.derived(Transposition, lambda own: Transposition(own, pattern), context)


class ColumnOrder(Resource):
    """A transposition with no row statistics, and so with no wait."""

    def __init__(self, context: LaunchContext, original: Pattern) -> None:
        super().__init__(original.device)
        self.indices, self.indptr, self.sources = sorted_by_column(context, original, None, _lasting)


def by_column(context: LaunchContext, pattern: Pattern, values: View) -> tuple[View, View, View]:
    """The transposed indices, indptr and values, with no wait. The sort is kept, unless that would need one."""
    if ColumnOrder not in pattern.structures and (context.is_capturing() or not context.is_on_cupys_stream()):
        return sorted_by_column(context, pattern, values, context.scratch)
    context.uses(order := pattern.derived(ColumnOrder, lambda own: ColumnOrder(own, pattern), context))
    _take(context, values, order.sources.owner, reordered := context.scratch(values.shape, values.dtype))
    return order.indices, order.indptr, reordered


def _lasting(shape: Shape, dtype: DType) -> View:
    return view_of(cupy.ndarray(shape, dtype))


def transposed_once(context: LaunchContext, pattern: Pattern, values: View) -> tuple[Pattern, Any]:
    """The transposed pattern and contiguous values, for one use. It is quick, but its workspace is not bounded."""
    indices, indptr, loads = _transposed(context, pattern, values)
    return Pattern(pattern.shape[::-1], indices, indptr, measure(context, indptr), pattern.device), loads


def _types(pattern: Pattern) -> tuple[DType, DType]:
    rows, columns = pattern.shape
    return index_type(rows), index_type(pattern.nnz, columns)


def _transposed_on_cpu(_: LaunchContext, pattern: Pattern, values: View | None = None) -> tuple[Any, Any, Any]:
    index, offset = _types(pattern)
    places = np.arange(pattern.nnz, dtype=pattern.indptr.dtype)
    found = scipy.sparse.csr_array((places, pattern.indices, pattern.indptr), shape=pattern.shape).tocsc()
    return found.indices.astype(index), found.indptr.astype(offset), values.owner[found.data] if values else found.data


@with_cpu_twin(_transposed_on_cpu)
def _transposed(context: LaunchContext, pattern: Pattern, values: View | None = None) -> tuple[Any, Any, Any]:
    """New indices and indptr; and each entry's value, or else its place in `pattern`."""
    with LaunchContext(context.device) as sorting:  # so that its workspace is free for what follows
        if pattern.nnz > CHUNK and not values:
            return _by_chunks(sorting, pattern)
        arrays = sorted_by_column(sorting, pattern, values, _lasting)
    return arrays[0].owner, arrays[1].owner, arrays[2].owner


def sorted_by_column(
    context: LaunchContext, pattern: Pattern, values: View | None, empty: Callable[[Shape, DType], View]
) -> tuple[View, View, View]:
    """What `_transposed` gives, in one sort and with no wait, in arrays that `empty` makes."""
    columns, nnz, (index, offset) = pattern.shape[1], pattern.nnz, _types(pattern)
    indices, indptr = empty((nnz,), index), empty((columns + 1,), offset)
    each = min(columns // context.device.hardware.threads + 1, _MOST_COLUMNS_EACH)
    find = Launch(FIND_STARTS(pattern.indices.dtype, offset), grid_for(columns + 1, each * BLOCK), each=each)
    compile_ahead(context.device, find.instance)
    loads, in_order = empty((nnz,), (values or pattern.indptr).dtype), context.allocate(pattern.indices.nbytes)
    if nnz:
        result = in_order, loads.pointer, indices.pointer
        ColumnSort(context, pattern, loads.dtype, nnz).run(0, nnz, result, values.pointer if values else 0)
    find(context, sorted=in_order, starts=indptr, nnz=nnz, columns=columns)
    return indices, indptr, loads


def starts_of(keys: Any, extent: int) -> Any:
    """Where each key's run would start if they were sorted, and then their count. CuPy's bincount needs more room."""
    with LaunchContext(view_of(keys).device) as context:
        counts = cupy.ndarray(extent + 1, INT64)
        context.zero(counts.data.ptr, counts.nbytes)
        Launch(COUNT_COLUMNS(keys.dtype), grid_for(len(keys)))(context, indices=keys, counts=counts[1:], nnz=len(keys))
        return accumulate(context, counts)


def _by_chunks(context: LaunchContext, pattern: Pattern) -> tuple[Any, Any, Any]:
    nnz, (index, offset), cursors = pattern.nnz, _types(pattern), starts_of(pattern.indices, pattern.shape[1])
    indptr = copy_to(view_of(cursors), pattern.device, offset)
    indices, sources = cupy.ndarray(nnz, index), cupy.ndarray(nnz, pattern.indptr.dtype)
    sort = ColumnSort(context, pattern, sources.dtype, CHUNK)
    chunk = sort.scratch()
    for first in range(0, nnz, CHUNK):
        sort.run(first, count := min(CHUNK, nnz - first), chunk)
        place = Launch(PLACE_ENTRIES(*sort.types[:3]), grid_for(count), chunk=chunk, cursors=cursors, count=count)
        for step in range(_STEPS):
            place(context, new_indices=indices, sources=sources, step=step)
    return indices, indptr, sources
