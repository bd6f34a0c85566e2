"""Where one call's work goes, and how long its memory must stay."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from sparsegpu.runtime.arrays import CUPY, Library, Shape, View, c_strides, view_of
from sparsegpu.runtime.arrays.foreign import Foreign
from sparsegpu.runtime.devices import CPU, Device, primary_context
from sparsegpu.runtime.driver import checked, cuda, cupy, is_out_of_gpu_memory
from sparsegpu.runtime.dtypes import DType
from sparsegpu.runtime.lifetimes import Resource, event_on, mark_uses, release_dropped, stream_key

_NO_OTHERS = {CUPY, None}

ContextStream = tuple[int, int]  # a CUDA context, and a stream in it
Step = Callable[[int, Sequence[int]], None]  # queues work on a stream, given the address of each array that it touches
Operation = TypeVar("Operation", bound=Callable[..., Any])


class LaunchContext:
    """A context manager for one call on one GPU. The caller's device and context come back on exit.

    Work goes on the current stream of `library`, in the GPU's primary context. It is ordered, by events,
    after and before the work on the current streams of `others`, and on a context of the caller's own.
    """

    advice = (  # for a user who runs out of GPU memory
        "A matrix that is too large for the GPU can be a sparsegpu.StreamedCSR, "
        "whose block_bytes limits the memory that it takes."
    )

    reserve: list[object] | None = None  # takes over what is held, if the work is captured in a graph
    steps: list[tuple[Step, Sequence[int]]] | None = None  # all that was queued, while the call is being recorded
    _other_streams: set[ContextStream] | None = None
    _cupy_stream: Any = None
    _library_workspace = 0, 0

    def __init__(self, device: Device, library: Library = CUPY, *others: Library) -> None:
        if isinstance(library, Foreign):  # it has no pool, and its results are CuPy's
            library, others = CUPY, (library, *others)
        self.device, self.library, self.libraries = device, library, (library, *others)
        self.held: list[object] = []  # all that the work needs alive
        self.used: list[Resource] = []
        self.workspace: list[tuple[int, int]] = []  # addresses and sizes
        self._primary = primary_context(device)

    def __enter__(self) -> "LaunchContext":
        release_dropped()
        caller = int(checked(cuda.cuCtxGetCurrent()))
        if not caller and self.device.index == 0:
            # A thread with no context is on GPU 0. CuPy sets that one up only once, so it must stay current.
            checked(cuda.cuCtxSetCurrent(caller := self._primary))
        self._pushed = caller != self._primary
        self._stream = self.library.stream(self.device)
        if not self._pushed and self.libraries == (CUPY,):
            return self
        for library in self.libraries:
            if library.borrowed:
                self.uses(library.borrowed)
        if self._pushed or len(self.libraries) > 1:
            self._find_other_streams(caller)
        if self._pushed:
            checked(cuda.cuCtxPushCurrent(self._primary))
        try:
            if self._other_streams and self.is_capturing():
                self._other_streams = None
            for other in self._other_streams or ():
                _order(other, (self._primary, self._stream))
            if (self._pushed or self.library is not CUPY) and not self.library.has_own_pool:
                self._share_stream_with_cupy()
        except BaseException:
            self._restore()
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error and is_out_of_gpu_memory(error) and self.advice not in str(error):
                error.args = (f"{str(error).rstrip('. ')}. {self.advice}",)
            if self._stream and (self.used or self.reserve is not None) and is_capturing(self._stream):
                if self.reserve is not None:
                    self.reserve += self.held
            elif self.used:
                mark_uses(self.used, self._stream)
            for other in self._other_streams or ():
                _order((self._primary, self._stream), other)
            for library in self.libraries:
                if not library.has_streams:
                    self.synchronize()
        finally:
            if self._pushed or self._cupy_stream:
                self._restore()

    def _restore(self) -> None:
        if self._cupy_stream is not None:
            self._cupy_stream.__exit__(None, None, None)
            self._cupy_stream = None
            self._callers_stream.use()  # leaving a stream forgets one that was set in this way
        if self._pushed:
            cuda.cuCtxPopCurrent()

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._stream

    def _find_other_streams(self, caller: int) -> None:
        foreign = self._pushed and caller and int(checked(cuda.cuCtxGetDevice())) == self.device.index

        def located(stream: int) -> ContextStream:
            return int(checked(cuda.cuStreamGetCtx(stream))) if foreign else self._primary, stream

        if located(self._stream)[0] != self._primary:
            self._stream = 0
        streams = {located(library.stream(self.device)) for library in self.libraries}
        self._other_streams = streams - {(self._primary, self._stream)}

    def _share_stream_with_cupy(self) -> None:
        """CuPy's pool lends memory to CuPy's current stream, so that must be ours."""
        if not self.is_on_cupys_stream():
            self._callers_stream = cupy.cuda.get_current_stream()
            self._cupy_stream = cupy.cuda.Stream.from_external(self) if self._stream else cupy.cuda.Stream.null
            self._cupy_stream.__enter__()

    def is_on_cupys_stream(self) -> bool:
        return CUPY.stream(self.device) == self._stream

    @property
    def stream(self) -> int:
        """For work that does not go through `submit`. A recording would miss that, so it is given up."""
        self.steps = None
        return self._stream

    def submit(self, step: Step, *addresses: int) -> None:
        """`step` may be called again with other arrays of the same layouts, so it must keep none."""
        step(self._stream, addresses)
        if self.steps is not None:
            self.steps.append((step, addresses))

    def uses(self, *owners: Resource) -> None:
        self.used += owners
        self.held += owners
        for owner in owners:
            self.used += owner.borrowed
            if owner.making and (owner.own_stream != stream_key(self._stream) or is_capturing(self._stream)):
                owner.finish()

    def fills(self, owner: Resource) -> None:
        """For what was just allocated on CuPy's stream, which is ours, and is filled by the work queued so far."""
        owner.making = event_on(self.stream)

    def is_capturing(self) -> bool:
        return is_capturing(self._stream)

    def refuse_capture(self, reason: str) -> None:
        """For work that a graph can't repeat. Neither can a recording."""
        self.steps = None
        if self._stream and is_capturing(self._stream):
            raise RuntimeError(f"this call can't be captured in a CUDA graph: {reason}")

    def synchronize(self) -> None:
        self.steps = None
        checked(cuda.cuStreamSynchronize(self._stream))

    def allocate(self, size: int) -> int:
        """The address of workspace that lasts for this call."""
        pointer, memory = self.library.allocate(size, self.device)
        self.held.append(memory)
        self.workspace.append((pointer, size))
        return pointer

    def library_workspace(self, size: int) -> int:
        """As `allocate`, for a routine that is done with it as it ends. So all of the call's routines share it."""
        if self._library_workspace[1] < size:
            self._library_workspace = self.allocate(size), size
        return self._library_workspace[0]

    def release_workspace(self) -> int:
        """For later work on the same stream. Returns its bytes."""
        size, self.workspace, self._library_workspace = sum(size for _, size in self.workspace), [], (0, 0)
        self.held.clear()
        return size

    def zero(self, pointer: int, size: int) -> None:
        self.submit(lambda stream, at: checked(cuda.cuMemsetD8Async(at[0], 0, size, stream)), pointer)

    def scratch(self, shape: Shape, dtype: DType, strides: Shape | None = None) -> View:
        """A compact array that lasts for this call, in C order unless `strides` say otherwise."""
        pointer = self.allocate(math.prod(shape) * dtype.itemsize)
        strides = strides or c_strides(shape, dtype.itemsize)
        return View(pointer, shape, strides, dtype, self.device, self.held[-1])


class StandaloneContext(LaunchContext):
    """For a call with no matrix to keep its workspace. If it is captured, the graph owns that memory.

    PyTorch's pool already reserves what is allocated during its own captures. CuPy's would lend it out again.
    """

    advice = ""
    _in_graph: tuple[int, ...] = ()

    def allocate(self, size: int) -> int:
        if self.library.has_own_pool or not size or not self.is_capturing():
            return super().allocate(size)
        self._in_graph += (int(checked(cuda.cuMemAllocAsync(size, self.stream))),)
        self.held.append(None)
        return self._in_graph[-1]

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for pointer in self._in_graph:
            cuda.cuMemFreeAsync(pointer, self._stream)
        super().__exit__(kind, error, traceback)


class _Waiting(threading.local):
    outermost: LaunchContext | None = None


_waiting = _Waiting()


def hold_until_waited(*owners: object) -> None:
    """For what this thread's `WaitingContext` reads from a cache, which another thread may empty meanwhile."""
    if context := _waiting.outermost:
        context.held += owners


class WaitingContext(LaunchContext):
    """For work that is complete on exit, and so can't be captured."""

    def __enter__(self) -> LaunchContext:
        super().__enter__()
        try:
            self.refuse_capture("only products with a dense operand can be")
        except RuntimeError as error:
            self.__exit__(type(error), error, None)
            raise
        _waiting.outermost = _waiting.outermost or self
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if not error:
                self.synchronize()
        finally:
            if _waiting.outermost is self:
                _waiting.outermost = None
            super().__exit__(kind, error, traceback)


class CpuContext(LaunchContext):
    """Work on the CPU is done at once, so there is nothing to order, keep alive or wait for."""

    device, _stream = CPU, 0

    def __init__(self, *_: object) -> None:
        pass

    __exit__ = uses = synchronize = __init__

    def fills(self, owner: Resource) -> None:
        pass

    def __enter__(self) -> "CpuContext":
        return self

    def is_on_cupys_stream(self) -> bool:
        return True

    def scratch(self, shape: Shape, dtype: DType, strides: Shape | None = None) -> View:
        return view_of(np.empty(shape, dtype))


def is_capturing(stream: int) -> bool:
    return stream != 0 and bool(checked(cuda.cuStreamIsCapturing(stream)))


def usual_stream(device: Device, libraries: Iterable[Library]) -> int | None:
    """The stream of all these libraries, if work on it needs no `LaunchContext` to order it or to keep its memory."""
    stream = None
    for library in libraries:
        own = library.stream(device)
        if not library.has_signatures or (own != stream and stream is not None):
            return None
        stream = own
    is_current = int(cuda.cuCtxGetCurrent()[1] or 0) == primary_context(device)
    return stream if is_current and not (stream and is_capturing(stream)) else None


def open_context(device: Device, *libraries: Library, kind: type[LaunchContext] = LaunchContext) -> LaunchContext:
    return CpuContext() if device is CPU else kind(device, *libraries)


def context_for(device: Device, *views: View) -> LaunchContext:
    """On CuPy's stream, for work that reads or writes `views`."""
    return open_context(device, CUPY, *{view.library for view in views if view.device is device} - _NO_OTHERS)


def with_cpu_twin(twin: Callable[..., Any]) -> Callable[[Operation], Operation]:
    """For a function that takes a context first and launches kernels. On the CPU, `twin` runs in its place."""

    def decorate(on_gpu: Operation) -> Any:
        return lambda context, *given, **named: (twin if context.device is CPU else on_gpu)(context, *given, **named)

    return decorate


@contextlib.contextmanager
def current_context(cuda_context: int) -> Iterator[None]:
    checked(cuda.cuCtxPushCurrent(cuda_context))
    try:
        yield
    finally:
        cuda.cuCtxPopCurrent()


def _order(first: ContextStream, then: ContextStream) -> None:
    """Make later work in `then` wait for the work now in `first`, without blocking the host."""
    with current_context(first[0]):
        event = checked(cuda.cuEventCreate(cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        try:
            checked(cuda.cuEventRecord(event, first[1]))
            with current_context(then[0]):
                checked(cuda.cuStreamWaitEvent(then[1], event, 0))
        finally:
            cuda.cuEventDestroy(event)
