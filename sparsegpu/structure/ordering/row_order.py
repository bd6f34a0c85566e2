"""The rows of a pattern, listed from the longest bucket to the shortest. One list serves every width."""

from typing import Any

from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.devices import Device
from sparsegpu.runtime.driver import checked, cuda, cupy
from sparsegpu.runtime.jit.kernels import BLOCK, kernel_template, step_for
from sparsegpu.runtime.lifetimes import Resource, event_on
from sparsegpu.structure.pattern import Pattern
from sparsegpu.structure.row_lengths import FIRST_BUCKET, LENGTH_BUCKETS, RowLengths

_WINDOW = 8 * BLOCK  # kRowsEach * kBlock in row_order.cuh
_SPARE_ROWS = LENGTH_BUCKETS  # at the end of a list, for the kernel's counters; that saves an allocation
# Rows of nearly one length end together, and pass over the dense rows in step. Finer grades take longer to list.
FINE_GRADE_BITS, FINE_ENTRIES = 6, 1 << 23
ORDER_ROWS = kernel_template(__file__, "order_rows")
_FIELDS = "indptr", "list", "filled", "rows", "counts"


class RowOrder(Resource):
    def __init__(self, listing: Any, lengths: RowLengths, device: Device) -> None:
        super().__init__(device)
        self.list = listing  # each row's number, first entry and length
        self.lengths = lengths  # its counts are those of the list's parts


def _by_length(stream: int, pattern: Pattern) -> RowOrder:
    rows, offset = pattern.shape[0], pattern.index_types[1]
    listing = cupy.ndarray((rows + _SPARE_ROWS, 3), offset)
    filled = (first := listing.data.ptr) + (rows + rows % 2) * 3 * offset.itemsize
    checked(cuda.cuMemsetD8Async(filled, 0, 8 * LENGTH_BUCKETS, stream))
    grade_bits = FINE_GRADE_BITS if pattern.nnz >= FINE_ENTRIES else FIRST_BUCKET
    order = step_for(pattern.device, ORDER_ROWS(offset, grade_bits), -(-rows // _WINDOW), _FIELDS)
    order(stream, (pattern.indptr.data.ptr, first, filled, rows, *pattern.lengths.counts))
    return RowOrder(listing, pattern.lengths, pattern.device)


def row_order_of(pattern: Pattern, caller: LaunchContext) -> RowOrder:
    return pattern.derived(RowOrder, lambda context: _by_length(context.stream, pattern), caller)


def row_order_on(stream: int, pattern: Pattern) -> RowOrder:
    """With no context, for work on `stream`, which is CuPy's current one."""

    def build() -> RowOrder:
        order = _by_length(stream, pattern)
        order.making = event_on(stream)
        return order

    order = pattern.structures.get(RowOrder, build)
    if order.making and order.own_stream != stream:
        order.finish()
    return order
