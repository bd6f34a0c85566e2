"""Copies between views of any strides and types. They serve `transpose` and the sparse product alike."""

import functools
import math
from typing import Any

import numpy as np

from sparsegpu.dense import cpu
from sparsegpu.dense.elementwise.elementwise import combine, plan_elementwise
from sparsegpu.dense.elementwise.interleaved import plan_interleaved
from sparsegpu.dense.elementwise.shifted import plan_shifted
from sparsegpu.dense.tiles import Binary, Form, Term, Unary
from sparsegpu.dense.tiles.space import Axis, extent_of, merged_axes
from sparsegpu.dense.tiles.tiling import SMALL
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import WIDEST_ACCESS, Layout, Shape, View, view_of
from sparsegpu.runtime.context import LaunchContext, context_for, with_cpu_twin
from sparsegpu.runtime.devices import CPU, Device
from sparsegpu.runtime.driver import checked, cuda, cupy
from sparsegpu.runtime.dtypes import DType, Scalar
from sparsegpu.runtime.jit.kernels import Launch
from sparsegpu.runtime.transfer.direct import receive, send

_BITS = {1: "uint8", 2: "uint16", 4: "uint32", 8: "uint64", 16: "complex128"}  # moved, never computed with


@functools.lru_cache(maxsize=1024)
def plan_move(shape: Shape, target: Layout, source: Layout) -> Launch | None:
    """A copy of bits, which needs one kernel for all types of a size. None if it is one block of memory."""
    axes, size = merged_axes(shape, [target, source]), target.dtype.itemsize
    shared = next((axis for axis in axes if axis.strides[:2] == (size, size)), None)
    if axes in ([], [shared]):
        return None
    if shared and extent_of(axes) > SMALL:  # elements that stay together move as one
        axes.remove(shared)
        starts = target.alignment, source.alignment, *(stride for axis in axes for stride in axis.strides)
        run = shared.extent * size
        size = max(size, math.gcd(WIDEST_ACCESS, run, *starts))
        axes.append(Axis(run // size, (size, size, 0, 0)))

    bits = np.dtype(_BITS[size])
    shape = tuple(axis.extent for axis in axes)
    target, source = (
        Layout(bits, tuple(axis.strides[operand] for axis in axes), layout.alignment)
        for operand, layout in enumerate((target, source))
    )
    axes = merged_axes(shape, [target, source])
    special = plan_interleaved(axes, target, source) or plan_shifted(axes, target, source)
    return special or plan_elementwise(shape, target, (Form(source, Unary.IDENTITY, False),), (), bits)


def copy(context: LaunchContext, source: View, target: View, beta: Scalar = 0, conjugate: bool = False) -> None:
    """`target = source + beta * target`, for views of one shape that do not overlap."""
    if 0 in target.shape:
        return
    if beta or conjugate or source.dtype != target.dtype:
        term = Term(source, 1, Unary.CONJ if conjugate else Unary.IDENTITY)
        if beta:
            compute = dtypes.blend_type(source.dtype, target.dtype)
            combine(context, [term, Term(target, beta)], (Binary.ADD,), target, compute)
        else:
            combine(context, [term], (), target, source.dtype)
    else:
        _move(context, source, target)


@with_cpu_twin(cpu.move)
def _move(context: LaunchContext, source: View, target: View) -> None:
    if launch := plan_move(target.shape, target.layout, source.layout):
        launch(context, data=(target.pointer, source.pointer))
    else:
        size = target.size * target.dtype.itemsize
        context.submit(lambda on, at: checked(cuda.cuMemcpyDtoDAsync(*at, size, on)), target.pointer, source.pointer)


def scale(context: LaunchContext, target: View, beta: Scalar) -> None:
    """`target *= beta`, where a `beta` of 0 does not read `target`."""
    if 0 not in target.shape:
        combine(context, [Term(target, beta)], (), target, dtypes.sum_type(target.dtype))


def packed(context: LaunchContext, source: View, dtype: DType | None = None) -> View:
    """A C-order copy that lasts for this call."""
    target = context.scratch(source.shape, dtype or source.dtype)
    copy(context, source, target)
    return target


def ready(context: LaunchContext, view: View, dtype: DType) -> View:
    return view if view.is_ready(dtype) else packed(context, view, dtype)


def copy_to(source: View, device: Device, dtype: DType | None = None) -> Any:
    """A new C-order NumPy or CuPy array, complete on return."""
    dtype = dtype or source.dtype
    if source.device is CPU and device is CPU:
        return np.array(source.owner, dtype, order="C")
    if source.device not in (CPU, device):
        array = np.empty(source.shape, source.dtype)
        with context_for(source.device, source) as context:
            receive(context, (source if source.is_c_contiguous() else packed(context, source)).pointer, array)
        return array.astype(dtype, copy=False) if device is CPU else copy_to(view_of(array), device, dtype)
    with context_for(device, source) as context:
        array = start_copy(context, source, dtype)
        context.synchronize()
    return array


def start_copy(context: LaunchContext, source: View, dtype: DType) -> Any:
    """As `copy_to` the context's device, but complete only once its stream gets there. That must be CuPy's."""
    if context.device is CPU or source.device not in (CPU, context.device):
        return copy_to(source, context.device, dtype)
    context.refuse_capture("it makes a lasting copy")
    if source.device is CPU:
        return on_device(context, source.owner, dtype)
    copy(context, source, view_of(array := cupy.ndarray(source.shape, dtype)))
    return array


@with_cpu_twin(lambda _, array, dtype: np.asarray(array, dtype, order="C"))
def on_device(context: LaunchContext, array: Any, dtype: Any) -> Any:
    """A NumPy array, in C order on the context's device."""
    array = np.asarray(array, dtype, order="C")
    send(context, array, (target := cupy.ndarray(array.shape, dtype)).data.ptr)
    return target


def converted(context: LaunchContext, array: Any, dtype: DType) -> Any:
    """An array of our own making itself, if it has the type; or else as `start_copy` gives it."""
    array = np.asarray(array) if isinstance(array, np.generic) else array
    return array if array.dtype == dtype else start_copy(context, view_of(array), dtype)
