"""PyTorch's tensors."""

import functools
import importlib.util
import sys
import types
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import exchange
from sparsegpu.runtime.arrays.library import Library, check_version
from sparsegpu.runtime.arrays.views import WIDEST_ACCESS, Shape, View, c_strides
from sparsegpu.runtime.devices import CPU, Device, gpu
from sparsegpu.runtime.driver import Deferred
from sparsegpu.runtime.dtypes import DType
from sparsegpu.runtime.lifetimes import Loan

_torch = Deferred("torch")


def has_tangent(tensor: Any) -> bool:
    """Whether a PyTorch tensor is being differentiated in forward mode."""
    forward = sys.modules["torch"].autograd.forward_ad
    is_on = forward._current_level >= 0 and forward._is_fwd_grad_enabled()  # below autograd, unpacking fails
    return bool(is_on and forward.unpack_dual(tensor).tangent is not None)


def is_transformed() -> bool:
    """Whether forward mode or a transform of `torch.func` is on. A tensor may then hide its need of a gradient."""
    torch = sys.modules["torch"]
    return bool(torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0)


def is_intercepted() -> bool:
    """Whether a compiler, a tracer, a transform or a mode may be watching PyTorch's operators."""
    torch = sys.modules["torch"]
    if torch.compiler.is_compiling():
        return True
    core = torch._C
    if core._get_tracing_state() or core._len_torch_dispatch_stack() or core._are_functorch_transforms_active():
        return True
    return bool(core._is_torch_function_mode_enabled() and is_tracing())  # a default device is such a mode too


def is_tracing() -> bool:
    """Whether `torch.jit.trace`, `make_fx` or `torch.export` is running Python code, and recording only operators."""
    torch, proxies = sys.modules["torch"], sys.modules.get("torch.fx.experimental.proxy_tensor")
    return bool(torch.jit.is_tracing() or (proxies and proxies.get_proxy_mode()))


class PyTorch(Library):
    has_own_pool = has_signatures = True

    def __init__(self) -> None:
        check_version("torch")
        self.torch = sys.modules["torch"]
        self._forward = self.torch.autograd.forward_ad
        self._plain_types = self.torch.Tensor, self.torch.nn.Parameter
        self._own_streams: dict[tuple[Device, int], Any] = {}  # by device and handle; PyTorch never destroys them

    def _refuse_gradients(self, tensor: Any, argument: str) -> None:
        backward = tensor.requires_grad and self.torch.is_grad_enabled()
        if backward or has_tangent(tensor):
            raise ValueError(
                f"{argument} requires a gradient, which this call would not compute; "
                "use sparsegpu.torch, detach it, or call under torch.no_grad()"
            )

    def view(self, array: Any, argument: str) -> View:
        if array.layout is not self.torch.strided:
            raise TypeError(f"{argument} must be dense, but its layout is {array.layout}")
        if not self.torch.compiler.is_dynamo_compiling() and is_intercepted() and is_tracing():
            raise TypeError(f"{argument} is being traced by PyTorch, which records only `@` and sparsegpu.torch")
        self._refuse_gradients(array, argument)
        if self.torch._C._functorch.is_functorch_wrapped_tensor(array):
            raise TypeError(f"{argument} is inside a transform of torch.func, which takes only `@` and sparsegpu.torch")
        if hasattr(array, "as_tensor"):  # PyTorch Geometric's EdgeIndex and Index only wrap one
            array = array.as_tensor()
        dtype = dtypes.supported(array.dtype, argument, True)
        if array.is_conj() or array.is_neg():
            array = array.resolve_conj().resolve_neg()
        if not (pointer := array.data_ptr()) and array.numel() and not array.is_meta:
            raise TypeError(f"{argument} is a {type(array).__name__}, which has no memory of its own")
        strides = tuple([dtype.itemsize * stride for stride in array.stride()])
        if array.is_cuda:
            return View(pointer, tuple(array.shape), strides, dtype, gpu(array.get_device()), array, self)
        if not array.is_cpu:
            raise ValueError(f"{argument} must be on the CPU or a CUDA device, not on {array.device}")
        # Not by `numpy()`, after which the tensor could never be resized.
        view = exchange.host_view(pointer, tuple(array.shape), strides, dtype, array.untyped_storage())
        view.library = self
        return view

    def signature(self, array: Any) -> tuple[Hashable, int] | None:
        if is_intercepted() or type(array) not in self._plain_types or not array.is_cuda:
            return None
        if array.is_conj() or array.is_neg() or (array.requires_grad and self.torch.is_grad_enabled()):
            return None
        try:
            address = array.data_ptr()
            layout = array.shape, array.stride(), array.dtype, array.get_device(), address % WIDEST_ACCESS
        except RuntimeError:  # it is sparse or nested
            return None
        return (layout, address) if address and not (self._forward._current_level >= 0 and has_tangent(array)) else None

    def maker(self, like: View) -> Callable[[], tuple[Any, int]]:
        strides = tuple([stride // like.dtype.itemsize for stride in like.strides])
        layout, device = (like.shape, strides, getattr(self.torch, dtypes.name_of(like.dtype))), like.device
        return lambda: (array := self._empty_on(device, *layout), array.data_ptr())

    def _empty_on(self, device: Device, shape: Shape, strides: Shape, dtype: Any) -> Any:
        """On a GPU. If it is the current one, by the function that compiled graphs use, which skips the dispatcher."""
        core = self.torch._C
        if core._cuda_getDevice() == device.index:
            return core._dynamo.guards._empty_strided_cuda(shape, strides, dtype)
        return self.torch.empty_strided(shape, strides, dtype=dtype, device=device.index)

    def is_sparse(self, array: Any) -> bool:
        return array.layout is not self.torch.strided

    def sparse_parts(self, matrix: Any) -> Any:
        self._refuse_gradients(matrix, "source")
        matrix, layout = matrix.detach(), str(matrix.layout).removeprefix("torch.sparse_")
        if matrix.dense_dim():
            raise ValueError("source must be sparse in both dimensions, but it is a hybrid tensor")
        if layout in ("csr", "csc"):
            indices = matrix.col_indices() if layout == "csr" else matrix.row_indices()
            indptr = matrix.crow_indices() if layout == "csr" else matrix.ccol_indices()
            return types.SimpleNamespace(format=layout, data=matrix.values(), indices=indices, indptr=indptr)
        entries = matrix.to_sparse_coo()
        row, col = entries._indices()  # `indices()` refuses a tensor that is not coalesced
        return types.SimpleNamespace(format="coo", data=entries._values(), row=row, col=col)

    def why_not_writable(self, array: Any) -> str | None:
        return "a lazily conjugated or negated view" if array.is_conj() or array.is_neg() else None

    def empty(self, like: View, shape: Shape, dtype: DType, order: Any) -> Any:
        strides = c_strides(shape, 1) if order == "C" else c_strides(shape[::-1], 1)[::-1]
        device = "cpu" if like.device is CPU else like.device.index
        return self.torch.empty_strided(shape, strides, dtype=getattr(self.torch, dtypes.name_of(dtype)), device=device)

    def written(self, array: Any, device: Device) -> Any:
        self.torch.autograd.graph.increment_version(array)  # or a backward pass would miss the change
        return array

    def memory_owner(self, array: Any) -> Any:
        return array.detach()  # the tensor itself may be pointed at other memory

    def note_use(self, array: Any, device: Device, stream: int) -> None:
        if (current := self._own_streams.get((device, stream))) is None:
            current = self.torch.cuda.current_stream(device.index)
            # PyTorch comes back to the stream when the tensor is freed, and one from outside may be gone by then.
            if current.stream_id == current.cuda_stream != 0 or not self._is_native:
                return
            self._own_streams[device, stream] = current
        array.record_stream(current)

    @functools.cached_property
    def _is_native(self) -> bool:
        """Other allocators may warn of a stream that is recorded for nothing."""
        return bool(self.torch.cuda.get_allocator_backend() == "native")

    def borrow(self, view: View) -> list[Loan]:
        """Resizing a tensor frees its memory. That can be forbidden on the CPU, and noticed on a GPU."""
        if view.device is not CPU:
            storage = view.owner.untyped_storage()
            start = storage.data_ptr()
            return [((start, start + storage.nbytes()), storage, lambda: storage.data_ptr() != start)]
        if memory := exchange.host_memory(view):
            self.torch.empty(0, dtype=self.torch.uint8, device="cpu").set_(memory.owner).numpy()
        return []

    def stream(self, device: Device) -> int:
        return int(self.torch._C._cuda_getCurrentRawStream(device.index))  # a Stream object costs microseconds

    def allocate(self, size: int, device: Device) -> tuple[int, Any]:
        memory = self._empty_on(device, (int(size),), (1,), self.torch.uint8)
        return memory.data_ptr(), memory


def is_installed(for_gpu: bool) -> bool:
    return bool(importlib.util.find_spec("torch")) and (not for_gpu or _torch.cuda.is_available())


def tensor_of(array: Any) -> Any:
    """A copy of a NumPy or CuPy array, in memory that PyTorch can resize and whose streams it knows."""
    bits = array.view("int16") if dtypes.is_16_bit_float(array.dtype) else array
    alias = _torch.from_numpy(bits) if isinstance(array, np.ndarray) else _torch.from_dlpack(bits)
    tensor = alias.view(getattr(_torch, array.dtype.name)).clone()
    if tensor.is_cuda:
        _torch.cuda.current_stream(tensor.device).synchronize()
    return tensor


def csr_tensor(data: Any, indices: Any, indptr: Any, shape: Shape) -> Any:
    return _torch.sparse_csr_tensor(*map(tensor_of, (indptr, indices, data)), shape, check_invariants=False)
