"""Work on single entries, on either device. See entries.cuh."""

from typing import Any

import numpy as np
import scipy

from sparsegpu.dense.elementwise.copy import copy_to
from sparsegpu.runtime.arrays import View
from sparsegpu.runtime.context import LaunchContext, with_cpu_twin
from sparsegpu.runtime.driver import cupy
from sparsegpu.runtime.dtypes import DType
from sparsegpu.runtime.jit.kernels import WARP, Launch, grid_for, kernel_template, power_of_two, step_for
from sparsegpu.structure.pattern import Entries, Pattern, entry_rows, index_type, row_table, with_lengths
from sparsegpu.structure.validation import measure

MARK_ROWS, FIND_ENTRIES = kernel_template(__file__, "mark_rows"), kernel_template(__file__, "find_entries")
_MARK_FIELDS = "indptr", "marks", "count", "rows", "nnz"


def _marks(context: LaunchContext, pattern: Pattern) -> Any:
    marks = cupy.ndarray(-(-pattern.nnz // WARP) + 1, pattern.indptr.dtype)
    mark = step_for(context.device, MARK_ROWS(marks.dtype), power_of_two(grid_for(len(marks))[0]), _MARK_FIELDS)
    mark(context.stream, (pattern.indptr.data.ptr, marks.data.ptr, len(marks), pattern.shape[0], pattern.nnz))
    return marks


def marked(context: LaunchContext, pattern: Pattern, has_rows: bool = True, keeps: bool = False) -> dict[str, Any]:
    """`Marked` in searching.cuh. Without `has_rows`, it can't tell an entry's row.

    It `keeps` the marks with the pattern for a call that is replayed. Otherwise they last for this call, since keeping
    them takes the host longer than making them.
    """
    marks = row_table(context, pattern, _marks) if keeps else _marks(context, pattern) if has_rows else None
    context.held.append(marks)
    return {"indices": pattern.indices, "indptr": pattern.indptr, "marks": marks, "nnz": pattern.nnz}


def _elements_on_cpu(_: LaunchContext, entries: Entries, rows: Any, columns: Any) -> Any:
    (pattern, values), found = entries, np.zeros(len(rows), entries[1].dtype)
    if len(rows):
        places = numbered(pattern)[rows, columns]
        found[places > 0] = values[places[places > 0] - 1]
    return found


@with_cpu_twin(_elements_on_cpu)
def elements(context: LaunchContext, entries: Entries, rows: Any, columns: Any) -> Any:
    """The element at each row and column, which are contiguous int64 and in range."""
    (pattern, values), found = entries, cupy.ndarray(len(rows), entries[1].dtype)
    search = Launch(FIND_ENTRIES(*pattern.index_types, values.dtype), grid_for(len(rows)), count=len(rows), found=found)
    search(context, indices=pattern.indices, indptr=pattern.indptr, values=values, rows=rows, columns=columns)
    return found


def numbered(pattern: Pattern) -> Any:
    """For a pattern on the CPU: SciPy's matrix of each entry's place, counted from 1."""
    return scipy.sparse.csr_array((np.arange(1, pattern.nnz + 1), pattern.indices, pattern.indptr), pattern.shape)


def derived(context: LaunchContext, shape: tuple[int, int], indices: Any, indptr: Any) -> Pattern:
    """From new arrays that are canonical by construction."""
    return with_lengths(context, shape, indices, indptr, measure(context, indptr))


def no_entries(context: LaunchContext, shape: tuple[int, int], dtype: DType) -> Entries:
    xp = context.device.xp
    indices, indptr = xp.zeros(0, index_type(shape[1])), xp.zeros(shape[0] + 1, index_type(shape[0]))
    return derived(context, shape, indices, indptr), xp.zeros(0, dtype)


def filled(entries: Entries, order: str = "C", background: Any = 0) -> Any:
    """As a dense array, with `background` where there is no entry."""
    (pattern, values), xp = entries, entries[0].device.xp
    dense = xp.zeros(pattern.shape, values.dtype, order=order)
    if background != 0:  # an array keeps a denormal
        dense[...] = xp.asarray(np.array(background, values.dtype))
    if pattern.nnz:
        dense[entry_rows(pattern.indptr, pattern.device), pattern.indices] = values
    return dense


def is_nonzero(values: View) -> Any:
    """CuPy's own comparison would take a denormal for zero."""
    return copy_to(values, values.device, np.dtype(bool))
