"""Running sums on the GPU, in less of the host's time than CuPy's take. See accumulation.cuh."""

from typing import Any

from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.jit.kernels import BLOCK, WARP, kernel_template, power_of_two, step_for

TOTAL_SPANS, SCAN_SPANS = kernel_template(__file__, "total_spans"), kernel_template(__file__, "scan_spans")
LEAST_SPAN = 8 * WARP  # what a warp has in flight
MOST_SPANS = 2048  # each warp reads the totals of all those before it
_FIELDS = "counts", "totals", "length", "span"


def accumulate(context: LaunchContext, counts: Any) -> Any:
    """Turns a contiguous vector of int32 or int64 into its running sum, and gives it back."""
    length = len(counts)
    span = max(1, -(-length // (MOST_SPANS * LEAST_SPAN))) * LEAST_SPAN
    spans = -(-length // span)
    blocks, totals = power_of_two(spans * WARP / BLOCK), context.allocate(spans * counts.itemsize)
    for kernel in (TOTAL_SPANS, SCAN_SPANS)[spans == 1 :]:
        step = step_for(context.device, kernel(counts.dtype), blocks, _FIELDS)
        step(context.stream, (counts.data.ptr, totals, length, span))
    return counts
