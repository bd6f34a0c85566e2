"""Times GPU work as it runs between other kernels: with nothing of its own in L2, and no launch gaps."""

import statistics
import struct
from collections.abc import Callable

from sparsegpu.runtime import kernels
from sparsegpu.runtime.compiler import Instance
from sparsegpu.runtime.devices import hardware
from sparsegpu.runtime.driver import cupy
from sparsegpu.runtime.queues import Queue

INSTANCE = Instance("sparse/stopwatch.cuh", "settle<4>")
_HOST_CYCLES = 400_000  # about 0.2 ms, in which the host queues the timed call
_MOST_RUNS = 5
_ENOUGH_US = 1500  # of timed work, after which more runs would change little


class Stopwatch:
    def __init__(self, queue: Queue) -> None:
        """`queue` is on CuPy's current stream."""
        card, self._queue = hardware(queue.device), queue
        self._filler = cupy.zeros(2 * card.l2_bytes, "uint8")
        self._arguments = struct.pack("Q2q", self._filler.data.ptr, len(self._filler) // 16, _HOST_CYCLES)
        self._grid = card.threads // kernels.BLOCK, 1, 1

    def microseconds(self, run: Callable[[], object], hopeless: float = float("inf")) -> float:
        """The median time. Two runs that take longer than `hopeless` are enough."""
        run()
        times = [self._once(run)]
        while len(times) < _MOST_RUNS and sum(times) < _ENOUGH_US and (len(times) < 2 or min(times) < hopeless):
            times.append(self._once(run))
        return statistics.median_low(times)

    def _once(self, run: Callable[[], object]) -> float:
        start, stop = cupy.cuda.Event(), cupy.cuda.Event()
        kernels.load(INSTANCE, self._queue.device).launch(self._queue, self._grid, self._arguments)
        start.record()
        run()
        stop.record()
        stop.synchronize()
        return float(cupy.cuda.get_elapsed_time(start, stop)) * 1e3
