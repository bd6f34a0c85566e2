"""A sparse product with a canonical sparse result, which has no zeros. See to_sparse.cuh."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from sparsegpu.algebra.filtering import compressed, without_zeros
from sparsegpu.algebra.spgemm.factors import Factors, by_warps
from sparsegpu.algebra.spgemm.to_dense import multiply_to_dense
from sparsegpu.runtime.arrays import view_of
from sparsegpu.runtime.context import LaunchContext, with_cpu_twin
from sparsegpu.runtime.driver import cupy, is_out_of_gpu_memory
from sparsegpu.runtime.dtypes import BOOL, INT32, INT64, DType
from sparsegpu.runtime.jit.kernels import BLOCK, WARP, Launch, compile_ahead, grid_for, kernel_template, power_of_two
from sparsegpu.runtime.transfer.direct import receive
from sparsegpu.structure.accumulation import accumulate
from sparsegpu.structure.entries import derived, no_entries
from sparsegpu.structure.ordering.row_order import row_order_of
from sparsegpu.structure.pattern import Entries, Pattern, index_type, with_lengths
from sparsegpu.structure.row_lengths import RowLengths, bucket_of
from sparsegpu.structure.validation import measure

COUNT_TERMS, MERGE_ROWS, RANK_ROWS, MARK_COLUMNS, ADD_STRETCHES = (
    kernel_template(__file__, name)
    for name in ("count_terms", "merge_rows", "rank_rows", "mark_columns", "add_stretches")
)
_MOST_MERGED, _MOST_WAYS, _STRETCH = 32, 8, 512  # kMostMerged, kMostWays and kStretch
ROOMS = 128, 256, 512, 1024  # the terms of a row that a warp ranks. With more, too few warps fit.
WIDE_ROOMS = 2048, 4096  # these still beat a bitmap of several windows
WINDOW = 1 << 18  # columns, in 32 KB
_ENOUGH_WARPS = 1 << 16
# A result with this many terms for each element is nearly full, and quicker to make dense, if that is this small.
TERMS_EACH, DENSE_BYTES = 4, 1 << 30
MANY_TERMS = 1 << 30  # counting so many takes long enough to look first whether the result can fit at all


class _Tiers(NamedTuple):
    """The rows, grouped by their terms. Each group is the address of its part of a list, and its count."""

    has_merged: bool
    ranked: dict[int, tuple[int, int]]  # by their room
    marked: tuple[int, int]


def multiply_to_sparse(context: LaunchContext, factors: Factors) -> Entries:
    (right, values), xp = factors.right, context.device.xp
    if not (factors.left[0].nnz and right.nnz):
        return no_entries(context, factors.shape, factors.dtype)
    if right.shape[1] <= max(right.nnz, WINDOW):
        return _multiply(context, factors)
    # The time and the workspace must not follow a width that is mostly unused, as that of hashed features is.
    used, indices = xp.unique(right.indices, return_inverse=True)
    narrow = with_lengths(context, (right.shape[0], len(used)), indices, right.indptr, right.lengths)
    pattern, values = _multiply(context, Factors(factors.left, (narrow, values)))
    return with_lengths(context, factors.shape, used[pattern.indices], pattern.indptr, pattern.lengths), values


def _multiply_on_cpu(context: LaunchContext, factors: Factors) -> Entries:
    (sums := factors.by_scipy()).sort_indices()
    with np.errstate(over="ignore"):
        values = sums.data.astype(factors.dtype)
    return without_zeros(context, (derived(context, factors.shape, sums.indices, sums.indptr), values))


@with_cpu_twin(_multiply_on_cpu)
def _multiply(context: LaunchContext, factors: Factors) -> Entries:
    (rows, columns), dtype, index = factors.shape, factors.dtype, factors.right[0].indices.dtype
    work = _work(context, factors, None)
    terms = measure(context, work)
    if rows * columns <= min(terms.nnz // TERMS_EACH, DENSE_BYTES // dtype.itemsize):
        multiply_to_dense(context, factors, view_of(dense := cupy.ndarray(factors.shape, dtype)))
        return compressed(context, dense)
    if terms.nnz >= MANY_TERMS:
        _work(context, factors, least := cupy.zeros(1, INT64))
        with _room_for("at least ", int(least[0]), factors):
            cupy.ndarray(int(least[0]), dtype), cupy.ndarray(int(least[0]), index)

    tiers, indptr = _tiers(context, factors, work, terms), cupy.zeros(rows + 1, index_type(terms.nnz, rows))
    counting, filling = (list(_launches(factors, tiers, indptr.dtype, fills)) for fills in (False, True))
    compile_ahead(context.device, *(launch.instance for launch in counting + filling))
    fields = {"factors": factors.fields(), "work": work, "indptr": indptr}
    for launch in counting:
        launch(context, **fields, indices=None, values=None, has_zeros=None)
    lengths = measure(context, accumulate(context, indptr))

    with _room_for("", lengths.nnz, factors):
        values, indices = cupy.ndarray(lengths.nnz, dtype), cupy.ndarray(lengths.nnz, index)
    context.zero(flag := context.allocate(INT32.itemsize), INT32.itemsize)
    for launch in filling:
        launch(context, **fields, indices=indices, values=values, has_zeros=flag)
    entries = with_lengths(context, factors.shape, indices, indptr, lengths), values
    receive(context, flag, has_zeros := np.empty(1, INT32))
    with _room_for("", lengths.nnz, factors):
        return without_zeros(context, entries) if has_zeros else entries


@contextlib.contextmanager
def _room_for(bound: str, nnz: int, factors: Factors) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        if not is_out_of_gpu_memory(error):
            raise
        size = nnz * (factors.dtype.itemsize + factors.right[0].indices.itemsize)
        raise MemoryError(
            f"the product has {bound}{nnz:,} entries, in {size / 1e9:.3g} GB, for which the GPU has no room; if it is "
            "mostly full, use sparsegpu.matmul(a, b, dense=True), and otherwise multiply fewer rows at a time"
        ) from None


def _work(context: LaunchContext, factors: Factors, least_entries: Any) -> Any:
    """The running sum of the rows' terms."""
    rows, team = factors.shape[0], min(WARP, power_of_two(factors.left[0].lengths.mean / 4))
    count = Launch(COUNT_TERMS(factors.types()), grid_for(rows, BLOCK // team), team=team)
    count(context, factors=factors.fields(), work=(work := cupy.ndarray(rows + 1, INT64)), least_entries=least_entries)
    return accumulate(context, work)


def _tiers(context: LaunchContext, factors: Factors, work: Any, terms: RowLengths) -> _Tiers:
    def above(most: int) -> int:
        return sum(terms.counts[bucket_of(most) + 1 :])

    if not above(_MOST_MERGED):
        return _Tiers(True, {}, (0, 0))
    context.uses(order := row_order_of(Pattern((terms.rows, 0), work[:0], work, terms, context.device), context))
    first, step = order.list.data.ptr, order.list.strides[0]
    rooms = ROOMS + WIDE_ROOMS * (factors.shape[1] > 2 * WINDOW)
    ranked = {
        room: (first + above(room) * step, count)
        for less, room in zip((_MOST_MERGED, *rooms), rooms, strict=False)
        if (count := above(less) - above(room))
    }
    return _Tiers(above(_MOST_MERGED) < terms.rows, ranked, (first, above(rooms[-1])))


def _launches(factors: Factors, tiers: _Tiers, offset: DType, fills: bool) -> Iterator[Launch]:
    """The longest rows come first."""
    (rows, columns), longest = factors.shape, factors.left[0].lengths.longest
    index_bytes, (listing, count) = factors.right[0].indices.itemsize, tiers.marked
    if count:
        # Each thread has an odd number of words, so as to meet every bank.
        room = (-(-min(columns, WINDOW) // (WARP * BLOCK)) | 1) * BLOCK
        marking = MARK_COLUMNS(factors.types(), offset, fills)
        yield Launch(marking, grid_for(count, 1), shared=4 * room, listing=listing, count=count, room=room, spread=0)
    if count and fills:
        sums, spread = factors.sum_type(longest), max(1, min(-(-columns // _STRETCH), _ENOUGH_WARPS // count))
        adding, own_bytes = ADD_STRETCHES(factors.types(sums), offset), _STRETCH * (index_bytes + sums.itemsize)
        yield by_warps(adding, count * spread, own_bytes, listing=listing, room=0, spread=spread)
    for room, (listing, count) in reversed(tiers.ranked.items()):
        sums = factors.sum_type(min(longest, room)) if fills else BOOL
        term_bytes = 2 + max(sums.itemsize, index_bytes + 6)  # kTermBytes
        ranking = RANK_ROWS(factors.types(sums if fills else None), offset, fills)
        yield by_warps(ranking, count, room * term_bytes, listing=listing, room=room, spread=0)
    if tiers.has_merged:
        types = factors.types(factors.sum_type(0) if fills else None)
        ways = min(_MOST_WAYS, max(4, power_of_two(longest)))
        yield Launch(MERGE_ROWS(types, offset, fills, ways), grid_for(rows), listing=None, count=0, room=0, spread=0)
