"""Matrices that are put together from others: blocks, Kronecker products and diagonals. See stacking.cuh."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sparsegpu.algebra.filtering import compressed
from sparsegpu.algebra.mapping import joined
from sparsegpu.dense.elementwise.copy import copy
from sparsegpu.dense.tiles import Binary
from sparsegpu.runtime.arrays import View, view_of
from sparsegpu.runtime.context import LaunchContext, with_cpu_twin
from sparsegpu.runtime.dtypes import INT64, DType
from sparsegpu.runtime.jit.kernels import BLOCK, Launch, grid_for, kernel_template
from sparsegpu.runtime.transfer.direct import upload
from sparsegpu.structure.entries import derived, marked, no_entries
from sparsegpu.structure.pattern import Entries, entry_rows, index_type, with_lengths
from sparsegpu.structure.row_lengths import stacked
from sparsegpu.structure.validation import measure

PLACE_BLOCK = kernel_template(__file__, "place_block")
PIECE = 1 << 23  # entries whose places are worked out at once, which bounds the workspace at about 500 MB


class BlockRow(NamedTuple):
    height: int
    blocks: list[tuple[int, Entries]]  # each with its first column, from the left


class _Place(NamedTuple):
    """Where a block goes. `shifts` says how far its entries move: one number, or one for each row."""

    top: int
    first_column: int
    shifts: Any


def _place_on_cpu(_: LaunchContext, block: Entries, place: _Place, arrays: tuple[Any, ...]) -> None:
    (pattern, values), (top, first_column, shifts), (new_values, new_indices, indptr) = block, place, arrays
    if isinstance(shifts, int):
        indptr[top : top + len(pattern.indptr)] = pattern.indptr.astype(INT64) + shifts
    to = np.arange(pattern.nnz) + (shifts if isinstance(shifts, int) else shifts.repeat(np.diff(pattern.indptr)))
    new_values[to], new_indices[to] = values, pattern.indices.astype(INT64) + first_column


@with_cpu_twin(_place_on_cpu)
def _place(context: LaunchContext, block: Entries, place: _Place, arrays: tuple[Any, ...]) -> None:
    """A block with one shift has its rows to itself, and writes their part of the new indptr too."""
    (pattern, values), (top, first_column, shifts), (new_values, new_indices, indptr) = block, place, arrays
    rows, by_row = pattern.shape[0], not isinstance(shifts, int)
    instance = PLACE_BLOCK(values.dtype, *pattern.index_types, new_values.dtype, new_indices.dtype, indptr.dtype)
    Launch(instance, grid_for(max(pattern.nnz, rows), 4 * BLOCK))(
        context,
        structure=marked(context, pattern, by_row),
        values=values,
        shifts=shifts if by_row else 0,
        shift=0 if by_row else shifts,
        first_column=first_column,
        rows=rows,
        new_starts=indptr.data.ptr + top * indptr.itemsize,
        new_values=new_values,
        new_indices=new_indices,
    )


def assembled(context: LaunchContext, block_rows: Sequence[BlockRow], width: int, dtype: DType) -> Entries:
    xp, height = context.device.xp, sum([row.height for row in block_rows])
    counts = [sum([block[0].nnz for _, block in row.blocks]) for row in block_rows]
    indptr = xp.ndarray(height + 1, index_type(nnz := sum(counts), height))
    arrays, top, before = (xp.ndarray(nnz, dtype), xp.ndarray(nnz, index_type(width)), indptr), 0, 0
    for (own_height, blocks), count in zip(block_rows, counts, strict=True):
        if len(blocks) == 1:
            _place(context, blocks[0][1], _Place(top, blocks[0][0], before), arrays)
        else:
            (starts := indptr[top : top + own_height + 1]).fill(before)
            for _, (pattern, _) in blocks:
                starts += pattern.indptr
            ends = starts[:-1]  # of what has been placed in each row
            for number, (first_column, block) in enumerate(blocks, 1):
                _place(context, block, _Place(top, first_column, shifts := ends - block[0].indptr[:-1]), arrays)
                ends = shifts + block[0].indptr[1:] if number < len(blocks) else None
        top, before = top + own_height, before + count
    if all(len(row.blocks) == 1 for row in block_rows):  # so nothing waits for the copies
        lengths = stacked([row.blocks[0][1][0].lengths for row in block_rows])
    else:
        lengths = measure(context, indptr)
    return with_lengths(context, (height, width), arrays[1], indptr, lengths), arrays[0]


def kronecker(context: LaunchContext, left: Entries, right: Entries, dtype: DType) -> Entries:
    (a, a_values), (b, b_values), xp = left, right, context.device.xp
    shape, nnz = (a.shape[0] * b.shape[0], a.shape[1] * b.shape[1]), a.nnz * b.nnz
    if not nnz:
        return no_entries(context, shape, dtype)
    a_starts, b_starts = a.indptr.astype(INT64), b.indptr.astype(INT64)
    a_lengths, b_lengths = xp.diff(a_starts), xp.diff(b_starts)
    indptr = xp.full(shape[0] + 1, nnz, INT64)
    indptr[:-1] = (a_starts[:-1, None] * b.nnz + a_lengths[:, None] * b_starts[:-1]).ravel()
    indices, values = xp.ndarray(nnz, index_type(shape[1])), xp.ndarray(nnz, dtype)
    for first in range(0, nnz, PIECE):
        places = xp.arange(first, min(first + PIECE, nnz), dtype=INT64)
        rows = xp.searchsorted(indptr[1:], places, side="right")
        places -= indptr[rows]
        a_rows, b_rows = rows // b.shape[0], rows % b.shape[0]
        in_a, in_b = a_starts[a_rows] + places // b_lengths[b_rows], b_starts[b_rows] + places % b_lengths[b_rows]
        indices[first : first + PIECE] = a.indices[in_a].astype(INT64) * b.shape[1] + b.indices[in_b]
        values[first : first + PIECE] = joined(context, a_values[in_a], Binary.MUL, b_values[in_b], dtype)
    return derived(context, shape, indices, indptr), values


def banded(context: LaunchContext, diagonals: dict[int, View], shape: tuple[int, int], dtype: DType) -> Entries:
    """From each offset's diagonal, which is as long as it must be, or one number. Zeros are left out."""
    xp, offsets = context.device.xp, sorted(diagonals)
    table = xp.zeros((shape[0], len(offsets)), dtype)  # a column for each diagonal
    for column, offset in enumerate(offsets):
        target = view_of(table[max(-offset, 0) : max(min(shape[0], shape[1] - offset), 0), column])
        copy(context, upload(context, diagonals[offset]).broadcast(target.shape), target)
    pattern, values = compressed(context, table)
    columns = entry_rows(pattern.indptr, context.device) + xp.asarray(offsets, INT64)[pattern.indices]
    return with_lengths(context, shape, columns, pattern.indptr, pattern.lengths), values


def reshaped(context: LaunchContext, entries: Entries, shape: tuple[int, int]) -> Entries:
    """In C order, which keeps the entries in theirs. The array of values is the same."""
    (pattern, values), xp = entries, context.device.xp
    if not pattern.nnz:
        return no_entries(context, shape, values.dtype)
    places = entry_rows(pattern.indptr, context.device)
    places *= pattern.shape[1]
    places += pattern.indices
    indptr = xp.searchsorted(places, xp.arange(shape[0] + 1, dtype=INT64) * shape[1])
    places %= shape[1]
    return derived(context, shape, places, indptr), values
