"""Reads any array through DLPack or the CUDA array interface.

NumPy's and CuPy's readers won't do: one lacks bfloat16, and the other waits for the GPU and has no read-only arrays.
"""

import ctypes
from typing import Any, NamedTuple

import numpy as np

from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays.library import CUPY
from sparsegpu.runtime.arrays.views import Shape, View, c_strides
from sparsegpu.runtime.devices import CPU, Device, device_holding, gpu, resolve
from sparsegpu.runtime.dtypes import DType

_LEGACY_STREAM = 1  # what both protocols call stream 0
_ON_HOST, _ON_GPU = (1, 3), (2, 13)  # DLDeviceType: plain and pinned; plain and managed
_READ_ONLY, _IS_COPIED = 1, 2
_TYPE_NAMES = {0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 5: "complex{}", 6: "bool"}  # by DLDataTypeCode
_TYPE_NAMES |= {10: "float8_e4m3fn", 12: "float8_e5m2"}


class Export(NamedTuple):
    view: View
    is_writable: bool
    stream: int | None = None  # on which the array's library works, if it says


class HostMemory:
    """Shows NumPy the memory that `owner` keeps alive."""

    def __init__(self, interface: dict[str, Any], owner: Any) -> None:
        self.__array_interface__, self.owner = interface, owner


def host_view(pointer: int, shape: Shape, strides: Shape, dtype: DType, owner: Any, is_writable: bool = True) -> View:
    interface = {"data": (pointer, not is_writable), "shape": shape, "strides": strides, "version": 3}
    memory = HostMemory(interface | {"typestr": f"|V{dtype.itemsize}"}, owner)
    array = np.empty(shape, dtype) if 0 in shape else np.asarray(memory).view(dtype)
    return View(array.ctypes.data, shape, array.strides, dtype, CPU, array)


def host_memory(view: View) -> HostMemory | None:
    """That under a `host_view`, unless it is empty."""
    base = view.owner
    while base is not None and not isinstance(base, HostMemory):
        base = base.base
    return base


def is_exportable(array: object) -> bool:
    return hasattr(array, "__dlpack__") or hasattr(array, "__cuda_array_interface__")


def export(array: Any, argument: str) -> Export:
    return _by_dlpack(array, argument) if hasattr(array, "__dlpack__") else _by_interface(array, argument)


def _by_interface(array: Any, argument: str) -> Export:
    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError(f"{argument} has a mask, which would be ignored; fill it first")
    dtype = dtypes.native(np.dtype(interface["typestr"]), argument)
    (pointer, is_read_only), shape, current = interface["data"], tuple(interface["shape"]), resolve("cuda")
    strides = tuple(interface.get("strides") or c_strides(shape, dtype.itemsize))
    view = View(pointer, shape, strides, dtype, current if 0 in shape else device_holding(pointer, argument), array)
    return Export(view, not is_read_only, 0 if (stream := interface.get("stream")) == _LEGACY_STREAM else stream)


class _Tensor(ctypes.Structure):
    """DLTensor, which is also how an unversioned capsule starts."""

    _fields_ = [
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("offset", ctypes.c_uint64),
    ]


class _Versioned(ctypes.Structure):
    _fields_ = [
        ("version", ctypes.c_uint32 * 2),
        ("context_and_deleter", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    ]


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _by_dlpack(array: Any, argument: str) -> Export:
    """The capsule is kept and not consumed, so it frees the array when it dies."""
    kind, index = map(int, array.__dlpack_device__())
    if kind not in _ON_HOST + _ON_GPU:
        raise ValueError(f"{argument} must be on the CPU or a CUDA device, not on DLPack's device type {kind}")
    device = CPU if kind in _ON_HOST else resolve("cuda", gpu(index))
    capsule = _capsule(array, device, argument)
    address = _capsule_pointer(capsule, name := _capsule_name(capsule))
    if name == b"dltensor_versioned":
        managed = _Versioned.from_address(address)
        tensor, is_writable = managed.tensor, not managed.flags & (_READ_ONLY | _IS_COPIED)
    else:  # it can't say whether it may be written
        tensor, is_writable = _Tensor.from_address(address), False

    type_name = _TYPE_NAMES.get(tensor.code, f"DLPack's type {tensor.code}").format(tensor.bits)
    dtype = dtypes.supported(type_name + f" x {tensor.lanes}" * (tensor.lanes != 1), argument, True)
    pointer, shape = (tensor.data or 0) + tensor.offset, tuple(tensor.shape[: tensor.rank])
    steps = tensor.strides[: tensor.rank] if tensor.strides else c_strides(shape, 1)
    strides = tuple([ctypes.c_int64(dtype.itemsize * step).value for step in steps])  # CuPy's negative ones wrap
    if device is CPU:
        return Export(host_view(pointer, shape, strides, dtype, capsule, is_writable), is_writable)
    return Export(View(pointer, shape, strides, dtype, device, capsule), is_writable)


def _capsule(array: Any, device: Device, argument: str) -> Any:
    """The array's library orders CuPy's stream after its own work."""
    stream = {} if device is CPU else {"stream": CUPY.stream(device) or _LEGACY_STREAM}
    try:
        try:
            return array.__dlpack__(**stream, max_version=(1, 0))
        except TypeError:  # the protocol's way to learn of an older library
            return array.__dlpack__(**stream)
    except BufferError as error:
        raise TypeError(f"{argument} can't be read through DLPack: {error}") from error
