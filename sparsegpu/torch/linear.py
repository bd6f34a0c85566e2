"""A linear layer with a sparse weight, and its frozen copy."""

import contextlib
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from sparsegpu.matrix.csr import CSRArray
from sparsegpu.matrix.handle import Handle
from sparsegpu.torch import calls, operators
from sparsegpu.torch.indices import Structure, beneath_transforms

WEIGHT_HOOKS = BasePruningMethod, SpectralNorm, WeightNorm
_WEIGHT_NAMES = "values", "indices", "indptr"


def present_tensors(linear: torch.nn.Linear) -> tuple[Tensor, Tensor | None]:
    """The weight and bias. Hooks that prune or normalize update them only at a call, so they are run on a stand-in."""
    stand_in = object.__new__(type(linear))
    vars(stand_in).update(vars(linear), training=False)
    with torch.enable_grad():
        for hook in linear._forward_pre_hooks.values():
            if isinstance(hook, WEIGHT_HOOKS):
                hook(stand_in, ())
        return stand_in.weight, stand_in.bias


def _misfit(prefix: str, error: ValueError) -> str:
    return f"the sparse weight {prefix.rstrip('.')!r} does not fit: {error}"


def _copy_of(handle: Handle, what: str, like: Tensor, dtype: torch.dtype) -> Tensor:
    count = handle.shape[0] + 1 if what == "indptr" else handle.nnz
    return operators.look_up(handle.key, False, what, like.new_empty(1).detach(), count, dtype)


class SparseLinear(torch.nn.Module):
    """A linear layer that stores and trains only the nonzero weights. Make one with `from_dense`.

    `values` and `bias` are its parameters. The buffers `indices` and `indptr` hold the weight's CSR structure.
    """

    __module__ = "sparsegpu.torch"  # pickles name the class by its public path

    values: Tensor
    indices: Tensor
    indptr: Tensor
    bias: torch.nn.Parameter | None
    _pattern: Structure | None

    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        if not isinstance(linear, torch.nn.Linear):
            raise TypeError(f"linear must be a torch.nn.Linear, not {type(linear).__name__}")
        weight, bias = present_tensors(linear)
        self.out_features, self.in_features = weight.shape
        kept = weight != 0
        self.values = torch.nn.Parameter(weight.detach()[kept], weight.requires_grad)
        self.register_parameter(
            "bias", None if bias is None else torch.nn.Parameter(bias.detach().clone(), bias.requires_grad)
        )
        self.register_buffer("indices", kept.nonzero()[:, 1].int())
        self.register_buffer("indptr", torch.nn.functional.pad(kept.sum(1).cumsum(0), (1, 0)))
        self.train(linear.training)
        self._follow_buffers(is_new=True)

    @classmethod
    def from_dense(cls, linear: torch.nn.Linear) -> Self:
        """A layer with a copy of `linear`'s nonzero weights and its bias, on its device."""
        return cls(linear)

    @property
    def weight(self) -> Tensor:
        """The dense weight, made anew at each reading, with a gradient to `values`. A write to it changes nothing."""
        values, shape = self.values, (self.out_features, self.in_features)
        if values.is_meta:
            return values.new_empty(shape)
        handle = self._matrix()._shared_handle
        if values.shape != (handle.nnz,):
            raise ValueError(f"values has the shape {tuple(values.shape)}, but the weight has {handle.nnz} entries")
        indices, indptr = (_copy_of(handle, what, values, torch.int64) for what in ("indices", "indptr"))
        rows = torch.searchsorted(indptr, torch.arange(handle.nnz, device=values.device), right=True) - 1
        return values.new_zeros(shape[0] * shape[1]).scatter(0, rows * shape[1] + indices, values).view(shape)

    def tuned(self) -> "TunedLinear":
        """A frozen copy for inference, on a tuned matrix. It does not follow later changes to this layer."""
        return TunedLinear(self)

    def forward(self, input: Tensor) -> Tensor:
        return calls.multiply(self._matrix()._shared_handle, False, input, True, self.values, "sum", self.bias)

    def extra_repr(self) -> str:
        return self._described(len(self.values))

    def _described(self, nnz: int) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, nnz={nnz}, bias={self.bias is not None}"

    def _matrix(self) -> CSRArray:
        if not torch._C._are_functorch_transforms_active() or torch.compiler.is_compiling():
            return self._matrix_of(self.indices, self.indptr)
        with temporarily_clear_interpreter_stack():  # the pattern outlives the transform
            return self._matrix_of(*(beneath_transforms(getattr(self, name), name) for name in ("indices", "indptr")))

    def _matrix_of(self, indices: Tensor, indptr: Tensor) -> CSRArray:
        if self._pattern is None or not self._pattern.follows(indices, indptr):
            self._pattern = self._pattern_of(indices, indptr)
        return self._pattern.matrix

    def _pattern_of(self, indices: Tensor, indptr: Tensor) -> Structure:
        return Structure((self.out_features, self.in_features), indices, indptr)

    def _follow_buffers(self, is_new: bool) -> None:
        """Now and not in `forward`, where a compiler would meet it. Buffers that hold nothing yet are left to there.

        If `indices` is new, so that nobody else has it, it is exchanged for one in the matrix's own memory.
        """
        self._pattern = None
        with contextlib.suppress(ValueError):
            self._pattern = self._pattern_of(self.indices, self.indptr)
            if is_new:
                self.indices = self._pattern.lend_indices()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = self.indices
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if self.indices is not before:
            self._follow_buffers(is_new=True)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """A checkpoint may have another pattern, with another count of entries."""
        values, indices, indptr = (state_dict.get(prefix + name) for name in _WEIGHT_NAMES)
        before = self.indices
        if values is not None and indices is not None and indptr is not None:
            try:
                self._pattern_of(indices, indptr).matrix._checked_values(values.detach(), "values")
            except ValueError as error:
                arguments[-1].append(_misfit(prefix, error))
                return
            if values.shape != self.values.shape:
                self.values = torch.nn.Parameter(self.values.new_empty(values.shape), self.values.requires_grad)
                self.indices = self.indices.new_empty(indices.shape)
        is_lent = self._pattern is not None and self._pattern.has_lent(self.indices)
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        self._follow_buffers(is_new=(is_lent or self.indices is not before) and self.indices is not indices)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: value for name, value in state.items() if name != "_pattern"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._buffers = self._buffers.copy()  # a shallow copy of a module shares this dict
        self._follow_buffers(is_new=True)


class TunedLinear(SparseLinear):
    """What `SparseLinear.tuned` gives. It has the same `state_dict`, and its input gets a gradient.

    The weight lives in the tuned matrix alone, so nothing can fall out of step with it: `values`, `indices` and
    `indptr` are copies. Moving or casting the layer, or loading a checkpoint, makes a new matrix.
    """

    __module__ = "sparsegpu.torch"

    def __init__(self, layer: SparseLinear) -> None:
        torch.nn.Module.__init__(self)
        if not isinstance(layer, SparseLinear):
            raise TypeError(f"layer must be a SparseLinear, not {type(layer).__name__}")
        self.out_features, self.in_features = layer.out_features, layer.in_features
        self._freeze(layer.values, layer.indices, layer.indptr)
        bias = layer.bias
        self.register_parameter("bias", None if bias is None else torch.nn.Parameter(bias.detach().clone(), False))
        self.eval()

    @classmethod
    def from_dense(cls, linear: torch.nn.Linear) -> Self:
        return cls(SparseLinear(linear))

    @property
    def values(self) -> Tensor:  # type: ignore[override]
        return _copy_of(self._frozen._shared_handle, "values", self._like, self._like.dtype)

    @property
    def indices(self) -> Tensor:  # type: ignore[override]
        return _copy_of(self._frozen._shared_handle, "indices", self._like, torch.int32)

    @property
    def indptr(self) -> Tensor:  # type: ignore[override]
        return _copy_of(self._frozen._shared_handle, "indptr", self._like, torch.int64)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _WEIGHT_NAMES:
            raise AttributeError(
                f"the {name} of a tuned layer can't be replaced; use load_state_dict or a SparseLinear"
            )
        super().__setattr__(name, value)

    def forward(self, input: Tensor) -> Tensor:
        return calls.multiply(self._frozen._shared_handle, False, input, True, None, "sum", self.bias)

    def extra_repr(self) -> str:
        return self._described(self._frozen.nnz)

    def _matrix(self) -> CSRArray:
        return self._frozen

    def _weight_tensors(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in _WEIGHT_NAMES}

    def _freeze(self, values: Tensor, indices: Tensor, indptr: Tensor) -> None:
        if values.is_meta:
            raise ValueError("a tuned layer needs its values, so it can't be on the meta device")
        matrix = self._pattern_of(indices.to(values.device), indptr.to(values.device)).matrix
        self._frozen = matrix.with_data(values.detach().clone()).tuned()
        self._like = values.detach().new_empty(0)  # has the weight's type and device

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        like = fn(self._like)
        if (like.dtype, like.device) != (self._like.dtype, self._like.device):
            self._freeze(self.values.to(like), self.indices, self.indptr)
        torch.nn.Module._apply(self, fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: tensor for name, tensor in self._weight_tensors().items()})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        metadata, _, missing, _, errors = arguments
        found = {name: state_dict[prefix + name] for name in _WEIGHT_NAMES if prefix + name in state_dict}
        missing += [prefix + name for name in _WEIGHT_NAMES if name not in found]
        if found:
            values, indices, indptr = (found[name] if name in found else getattr(self, name) for name in _WEIGHT_NAMES)
            try:
                self._freeze(
                    values if metadata.get("assign_to_params_buffers") else values.to(self._like), indices, indptr
                )
            except ValueError as error:
                errors.append(_misfit(prefix, error))
                return
        others = {key: tensor for key, tensor in state_dict.items() if key.removeprefix(prefix) not in found}
        torch.nn.Module._load_from_state_dict(self, others, prefix, *arguments)

    def __getstate__(self) -> dict[str, Any]:
        """The weight goes as tensors, which `torch.load` can map to another device."""
        state = {name: value for name, value in super().__getstate__().items() if name not in ("_frozen", "_like")}
        return state | self._weight_tensors()

    def __setstate__(self, state: dict[str, Any]) -> None:
        others = {name: value for name, value in state.items() if name not in _WEIGHT_NAMES}
        torch.nn.Module.__setstate__(self, others)  # type: ignore[no-untyped-call]
        self._freeze(*(state[name] for name in _WEIGHT_NAMES))
