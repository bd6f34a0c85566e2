"""Repeats one iteration's work as a CUDA graph, so that the host is not needed between its kernels."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from sparsegpu.runtime.context import LaunchContext, Step, open_context
from sparsegpu.runtime.devices import Device
from sparsegpu.runtime.driver import checked, cuda

_IN_A_GRAPH = 4  # iterations; a larger one takes longer to make than it saves in launches


def repeat_until(
    is_done: Callable[[], bool], device: Device, work: Callable[[LaunchContext], None], run: float
) -> None:
    """`work` is done on CuPy's stream, and `is_done` waits for it.

    Once all that the work queues can be recorded, it is done about `run` times between two looks, so it must be
    harmless to do it too often.
    """
    while True:
        with open_context(device) as context:
            context.steps = []
            work(context)
            if is_done():
                return
            if context.steps:
                with _graph_of(context.steps * (count := min(math.ceil(run), _IN_A_GRAPH))) as graph:
                    while True:
                        for _ in range(math.ceil(run / count)):
                            checked(cuda.cuGraphLaunch(graph, context.stream))
                        if is_done():
                            return


@contextlib.contextmanager
def _graph_of(steps: list[tuple[Step, Sequence[int]]]) -> Iterator[Any]:
    """They are captured on a stream of their own, since the default one can't be."""
    with contextlib.ExitStack() as made:
        stream = checked(cuda.cuStreamCreate(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING.value))
        made.callback(cuda.cuStreamDestroy, stream)
        checked(cuda.cuStreamBeginCapture(stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            for step, addresses in steps:
                step(int(stream), addresses)
        finally:
            made.callback(cuda.cuGraphDestroy, graph := checked(cuda.cuStreamEndCapture(stream)))
        made.callback(cuda.cuGraphExecDestroy, runnable := checked(cuda.cuGraphInstantiate(graph, 0)))
        yield runnable
