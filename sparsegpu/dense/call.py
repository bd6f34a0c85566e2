"""What every call does around its work: picks the device, and brings the arrays there and back."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import CUPY, NUMPY, Shape, View, as_output
from sparsegpu.runtime.context import LaunchContext, StandaloneContext, open_context
from sparsegpu.runtime.devices import CPU, Device, resolve
from sparsegpu.runtime.dtypes import DType, Scalar
from sparsegpu.runtime.replay import Recorder
from sparsegpu.runtime.transfer.direct import download, output_buffer, upload

Work = Callable[[LaunchContext, list[View], View], None]  # given the inputs and the target, on one device


@dataclass(slots=True)
class Result:
    """Where a call's result goes: into the user's `array`, or into a new one."""

    shape: Shape
    dtype: DType
    array: Any = None
    view: View | None = None
    name: str = "out"
    order: str = "C"
    like: View | None = None  # an input whose kind a new array must have
    is_read: bool = False  # whether the work needs its old values

    def target(self, model: View) -> tuple[Any, View]:
        """The user's array, or a new one of the model's kind; and its view."""
        if self.view:
            return self.array, self.view
        array = model.library.empty(model, self.shape, self.dtype, self.order)
        return array, model.library.view(array, "the result")


def result_in(out: Any, shape: Shape, dtype: DType, name: str = "out", float8: bool = False) -> Result:
    """`out` if it can take a result of this shape and type, or a new array if it is None."""
    if out is None:
        return Result(shape, dtype)
    view = as_output(out, name, float8)
    if view.shape != shape:
        raise ValueError(f"{name} has the shape {view.shape}, but the result has {shape}")
    if not dtypes.same_kind(dtype, view.dtype):
        raise TypeError(f"{name} has the type {view.dtype}, which can't take a result of {dtype}")
    return Result(shape, view.dtype, out, view, name)


def checked_beta(beta: Any, dtype: DType, result: Result) -> Scalar:
    """The weight of the result's old values, which are then read."""
    weight = dtypes.scalar(beta, dtype, "beta")
    if weight and result.view is None:
        raise ValueError(f"beta is {weight}, but there is no {result.name} for it to scale")
    result.is_read = weight != 0
    return weight


def device_for(inputs: dict[str, View], result: Result) -> Device:
    """The GPU that holds the arrays, or the default device if all are on the host."""
    named = [*inputs.items(), *([(result.name, result.view)] if result.view else [])]
    on_gpu = [(name, view.device) for name, view in named if view.device is not CPU]
    if not on_gpu:
        return resolve(None)
    first, device = on_gpu[0]
    for name, other in on_gpu:
        if other != device:
            raise ValueError(f"{name} is on {other}, but {first} is on {device}")
    return device


def native(device: Device) -> View:
    """Stands for an array of NumPy or CuPy."""
    return View(0, (), (), dtypes.FLOAT32, device, None, NUMPY if device is CPU else CUPY)


def _model(inputs: Sequence[View], device: Device) -> View:
    """The input whose kind a new result has: the first on a GPU, else the first that is not NumPy's."""
    return min(inputs or [native(device)], key=lambda view: (view.device is CPU, view.library is NUMPY))


def run(
    work: Work,
    inputs: list[View],
    result: Result,
    device: Device,
    opener: Callable[..., AbstractContextManager[LaunchContext]] | None = None,
    recorder: Recorder | None = None,
) -> Any:
    """Do the work and return the result. `opener` makes a context from the libraries of the GPU arrays."""
    model = result.like or _model(inputs, device)
    libraries = {it.library: None for it in (result.like, *inputs, result.view) if it and it.device is not CPU}
    with opener(*libraries) if opener else open_context(device, *libraries, kind=StandaloneContext) as context:
        if recorder:
            recorder.start(context)
        array, target = result.target(model)
        if 0 not in target.shape:
            out = output_buffer(context, target, result.is_read)
            work(context, [upload(context, view) for view in inputs], out)
            download(context, out, target)
        if recorder:
            recorder.stop(context, array, target)
    return target.library.written(array, target.device)
