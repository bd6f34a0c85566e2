"""New values for a pattern that stays: functions of the old ones, and of a dense array's. See mapping.cuh."""

from typing import Any

from sparsegpu.dense.elementwise import elementwise
from sparsegpu.dense.elementwise.copy import packed
from sparsegpu.dense.tiles import Comparison, Function, Operator, Term, Unary, compute_type
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import View, view_of
from sparsegpu.runtime.context import LaunchContext, with_cpu_twin
from sparsegpu.runtime.driver import cupy
from sparsegpu.runtime.dtypes import BOOL, DType, Scalar
from sparsegpu.runtime.jit.kernels import BLOCK, Launch, grid_for, kernel_template
from sparsegpu.runtime.transfer.direct import upload
from sparsegpu.structure.entries import marked
from sparsegpu.structure.pattern import Entries, entry_rows

PAIR_ENTRIES = kernel_template(__file__, "pair_entries")


def applied(context: LaunchContext, function: Unary | Function, values: Any, dtype: DType) -> Any:
    """A new array of the function of each value."""
    out = context.device.xp.ndarray(values.shape, dtype)
    if out.size:
        elementwise.combine(context, [Term(view_of(values), 1, function)], (), view_of(out), dtypes.widened(dtype))
    return out


def joined(
    context: LaunchContext, left: Any, operator: Operator, right: Any, dtype: DType, out_type: DType | None = None
) -> Any:
    """A new array. `right` is a number or an array of the same shape, and `dtype` what both are promoted to."""
    out = context.device.xp.ndarray(left.shape, out_type or result_type(operator, dtype))
    if out.size:
        terms = Term(view_of(left)), Term(None, right) if isinstance(right, Scalar) else Term(view_of(right))
        elementwise.combine(context, terms, (operator,), view_of(out), compute_type(operator, dtype))
    return out


def result_type(operator: Operator, dtype: DType) -> DType:
    return BOOL if isinstance(operator, Comparison) else dtype


def _paired_on_cpu(context: LaunchContext, entries: Entries, operator: Operator, dense: View, dtype: DType) -> Any:
    pattern, values = entries
    others = dense.broadcast(pattern.shape).owner[entry_rows(pattern.indptr, pattern.device), pattern.indices]
    return joined(context, values, operator, others, dtype)


@with_cpu_twin(_paired_on_cpu)
def paired(context: LaunchContext, entries: Entries, operator: Operator, dense: View, dtype: DType) -> Any:
    """Each value joined with the element in its place. `dense` broadcasts to the matrix, and may be on the host."""
    (pattern, values), out = entries, cupy.ndarray(entries[0].nnz, dtype)
    if pattern.nnz:
        dense = upload(context, dense)
        dense = (dense if dense.is_aligned() else packed(context, dense)).broadcast(pattern.shape)
        down, across = (stride // dense.dtype.itemsize for stride in dense.strides)
        types = values.dtype, dense.dtype, compute_type(operator, dtype), dtype
        pair = Launch(PAIR_ENTRIES(*pattern.index_types, *types, int(operator)), grid_for(pattern.nnz, 4 * BLOCK))
        structure = marked(context, pattern, down != 0)
        pair(context, structure=structure, values=values, dense=dense, out=out, row_step=down, column_step=across)
    return out
