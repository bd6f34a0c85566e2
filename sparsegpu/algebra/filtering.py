"""Matrices of the entries that a rule keeps, from one matrix or from the union of two. See filtering.cuh."""

import functools
from typing import Any, NamedTuple

import numpy as np

from sparsegpu.algebra.mapping import joined, result_type
from sparsegpu.dense import engine
from sparsegpu.dense.tiles import Comparison, Operator, compute_type
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import view_of
from sparsegpu.runtime.context import LaunchContext, with_cpu_twin
from sparsegpu.runtime.devices import Device
from sparsegpu.runtime.driver import cupy
from sparsegpu.runtime.dtypes import BOOL, INT32, UINT64, DType
from sparsegpu.runtime.jit.compiler import Instance
from sparsegpu.runtime.jit.kernels import BLOCK, WARP, Launch, compile_ahead, grid_for, kernel_template, template
from sparsegpu.structure.accumulation import accumulate
from sparsegpu.structure.entries import derived, marked, numbered
from sparsegpu.structure.pattern import Entries, Pattern, entry_rows, index_type, with_lengths
from sparsegpu.structure.row_lengths import RowLengths
from sparsegpu.structure.validation import measure

_WORDS_EACH, _PACE_BITS = 4, 16  # kWordsEach and kPaceBits
MARK_KEPT, COUNT_KEPT, PLACE_KEPT = (kernel_template(__file__, f"{verb}_kept") for verb in ("mark", "count", "place"))
NUMBER_COLUMNS = kernel_template(__file__, "number_columns")


class _Rule(NamedTuple):
    name: str  # of the struct in filtering.cuh
    needs_rows: bool = False
    keeps_columns: bool = True  # whether they keep their numbers
    table: Any = None
    low: int = 0
    high: int = 0


@functools.lru_cache(maxsize=256)
def _kernels(device: Device, rule: str, merges: bool, *given: DType) -> tuple[Instance, ...]:
    types = template("FilterTypes", *given)
    compile_ahead(device, *(kernels := (MARK_KEPT(types, rule), COUNT_KEPT(types, merges), PLACE_KEPT(types, rule))))
    return kernels


def _kept(context: LaunchContext, rule: _Rule, sides: list[Entries], width: int, dtype: DType) -> Entries:
    """If one matrix keeps all its entries, so does it its pattern, and its values are not copied."""
    (pattern, values), (other, other_values), merges = sides[0], sides[-1], len(sides) == 2
    rows, words = pattern.shape[0], [len(own) // WARP + 1 for _, own in sides]
    rank, index = index_type(sum(len(own) for _, own in sides), rows), index_type(width)
    given = values.dtype, pattern.indptr.dtype, other_values.dtype, other.indptr.dtype, pattern.indices.dtype
    mark, count, place = _kernels(context.device, rule.name, merges, *given, dtype, index, rank)
    turns = -(-max(words) // _WORDS_EACH)

    ranks, indptr = cupy.ndarray(sum(words) + 1, rank), cupy.ndarray(rows + 1, rank)
    fields = {"table": rule.table, "low": rule.low, "high": rule.high, "rows": rows, "turns": turns, "other": b""}
    fields |= {"bits": context.allocate(4 * sum(words)), "ranks": ranks, "new_indptr": indptr}
    hints = context.allocate((WARP + rank.itemsize) * sum(words)) if merges else 0
    fields |= {"hints": hints, "bases": hints and hints + WARP * sum(words)}
    for name, (own, own_values), first, length in zip(("own", "other"), sides, (0, words[0]), words, strict=False):
        structure = marked(context, own, rule.needs_rows) | {"nnz": len(own_values)}
        pace = -(-(length << _PACE_BITS) // turns)
        fields[name] = {"structure": structure, "values": own_values, "first_word": first, "pace": pace}
    grid = grid_for(turns, BLOCK // WARP)
    fields = (marking := Launch(mark, grid)).converted(context.device, **fields)
    marking(context, **fields, new_values=0, new_indices=0)
    accumulate(context, ranks)
    Launch(count, grid_for(rows + 1))(context, **fields, new_values=0, new_indices=0)
    lengths = measure(context, indptr)
    if rule.keeps_columns and not merges and lengths.nnz == pattern.nnz:
        return pattern, values
    new_values, indices = cupy.ndarray(lengths.nnz, dtype), cupy.ndarray(lengths.nnz, index)
    Launch(place, grid)(context, **fields, new_values=new_values, new_indices=indices)
    return with_lengths(context, (rows, width), indices, indptr, lengths), new_values


def _kept_on_cpu(context: LaunchContext, entries: Entries, keeps: Any, columns: Any = None, width: int = 0) -> Entries:
    """`columns` has each entry's new one, of `width`."""
    (pattern, values), kept = entries, np.flatnonzero(keeps)
    if columns is None:
        if len(kept) == pattern.nnz:
            return entries
        columns, width = pattern.indices, pattern.shape[1]
    return derived(context, (pattern.shape[0], width), columns[kept], kept.searchsorted(pattern.indptr)), values[kept]


@with_cpu_twin(lambda context, entries: _kept_on_cpu(context, entries, entries[1] != 0))
def without_zeros(context: LaunchContext, entries: Entries) -> Entries:
    """The same pattern and array, if there are none."""
    return _kept(context, _Rule("Nonzero<false>"), [entries], entries[0].shape[1], entries[1].dtype)


def _compressed_on_cpu(context: LaunchContext, dense: Any) -> Entries:
    (rows, width), places = dense.shape, np.flatnonzero(dense != 0)
    indptr = places.searchsorted(np.arange(rows + 1) * width)
    return derived(context, dense.shape, places % max(width, 1), indptr), dense.ravel()[places]


@with_cpu_twin(_compressed_on_cpu)
def compressed(context: LaunchContext, dense: Any) -> Entries:
    """The elements of a matrix in C order that are not zero."""
    rows, width = dense.shape
    indptr = cupy.arange(rows + 1, dtype=index_type(dense.size, rows, width)) * width
    full = Pattern(dense.shape, cupy.ndarray(0, INT32), indptr, RowLengths(rows, 0, 0, ()), context.device)
    rule = _Rule("Nonzero<true>", keeps_columns=False, high=width)
    return _kept(context, rule, [(full, dense.reshape(-1))], width, dense.dtype)


def _diagonals_on_cpu(context: LaunchContext, entries: Entries, offsets: range) -> Entries:
    own = entries[0].indices - entry_rows(entries[0].indptr, context.device)
    return _kept_on_cpu(context, entries, (offsets.start <= own) & (own < offsets.stop))


@with_cpu_twin(_diagonals_on_cpu)
def on_diagonals(context: LaunchContext, entries: Entries, offsets: range) -> Entries:
    """The same pattern and array, if all entries are."""
    rule = _Rule("Between<true>", needs_rows=True, low=offsets.start, high=offsets.stop)
    return _kept(context, rule, [entries], entries[0].shape[1], entries[1].dtype)


def _adjacent_on_cpu(context: LaunchContext, entries: Entries, columns: range) -> Entries:
    own = entries[0].indices - columns.start
    return _kept_on_cpu(context, entries, (own >= 0) & (own < len(columns)), own, len(columns))


@with_cpu_twin(_adjacent_on_cpu)
def adjacent_columns(context: LaunchContext, entries: Entries, columns: range) -> Entries:
    rule = _Rule("Between<false>", keeps_columns=False, low=columns.start, high=columns.stop)
    return _kept(context, rule, [entries], len(columns), entries[1].dtype)


def ascending_columns(context: LaunchContext, entries: Entries, columns: Any) -> Entries:
    """For distinct columns in range. A table of all columns could dwarf a matrix of hashed features."""
    pattern, xp, index = entries[0], context.device.xp, index_type(len(columns))
    if by_entry := pattern.shape[1] > pattern.nnz + len(columns):
        places = xp.searchsorted(columns, pattern.indices) if len(columns) else xp.zeros_like(pattern.indices)
        # The -1 stands for the place after the last, and matches no entry.
        is_listed = xp.concatenate([columns, xp.full(1, -1, columns.dtype)])[places] == pattern.indices
        table = xp.where(is_listed, places + 1, 0).astype(index)
    else:
        table = _new_numbers(context, columns, xp.zeros(pattern.shape[1], index))
    return _renumbered(context, entries, table, by_entry, len(columns))


def _numbers_on_cpu(_: LaunchContext, columns: Any, table: Any) -> Any:
    table[columns] = np.arange(1, len(columns) + 1)
    return table


@with_cpu_twin(_numbers_on_cpu)
def _new_numbers(context: LaunchContext, columns: Any, table: Any) -> Any:
    number = Launch(NUMBER_COLUMNS(columns.dtype, table.dtype), grid_for(len(columns)))
    number(context, columns=columns, table=table, count=len(columns))
    return table


def _renumbered_on_cpu(context: LaunchContext, entries: Entries, table: Any, by_entry: bool, width: int) -> Entries:
    columns = (table if by_entry else table[entries[0].indices]) - 1
    return _kept_on_cpu(context, entries, columns >= 0, columns, width)


@with_cpu_twin(_renumbered_on_cpu)
def _renumbered(context: LaunchContext, entries: Entries, table: Any, by_entry: bool, width: int) -> Entries:
    rule = _Rule(template("Renumbered", by_entry), keeps_columns=False, table=table)
    return _kept(context, rule, [entries], width, entries[1].dtype)


def _aligned(context: LaunchContext, left: Any, operator: Operator, right: Any, dtype: DType) -> Any:
    """For the values of one pattern."""
    if not isinstance(operator, Comparison):
        return joined(context, left, operator, right, dtype)
    holds = context.device.xp.ndarray(left.shape, BOOL)
    engine.compare(context, view_of(left), operator, view_of(right), view_of(holds))
    return holds


def _merged_on_cpu(
    context: LaunchContext, left: Entries, operator: Operator, right: Entries, dtype: DType, inverts: bool
) -> Entries:
    union = numbered(left[0]) + 1j * numbered(right[0])
    places = union.data.real.astype(int), union.data.imag.astype(int)
    a, b = (np.insert(values, 0, 0)[own] for (_, values), own in zip((left, right), places, strict=True))
    pattern = derived(context, left[0].shape, union.indices, union.indptr)
    values = _aligned(context, a, operator, b, dtype)
    return _kept_on_cpu(context, (pattern, values), (values != 0) != inverts)


@with_cpu_twin(_merged_on_cpu)
def _merged(
    context: LaunchContext, left: Entries, operator: Operator, right: Entries, dtype: DType, inverts: bool
) -> Entries:
    compute = compute_type(operator, dtype)
    if isinstance(operator, Comparison) and dtypes.is_exact(left[1].dtype) and dtypes.is_exact(right[1].dtype):
        compute = dtype if dtypes.is_exact(dtype) else UINT64
    rule = _Rule(template("Merged", int(operator), compute, inverts), needs_rows=True)
    return _kept(context, rule, [left, right], left[0].shape[1], result_type(operator, dtype))


def merged(context: LaunchContext, left: Entries, operator: Operator, right: Entries, inverts: bool = False) -> Entries:
    """The results that are not zero, over the entries of two matrices of one shape; or if it `inverts`, the others."""
    dtype = dtypes.promoted(left[1].dtype, right[1].dtype)
    if left[0] is right[0] and not inverts:
        return without_zeros(context, (left[0], _aligned(context, left[1], operator, right[1], dtype)))
    return _merged(context, left, operator, right, dtype, inverts)
