"""Makes a function a `torch.library` operator, and goes around that in eager mode.

An operator costs more host time than a small product does. Only compilers, tracers, transforms and tensor subclasses
need one. It has kernels for autograd and for batches, as PyTorch's own do, so nested transforms take it in turn.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from sparsegpu.runtime.arrays import check_version
from sparsegpu.runtime.arrays.pytorch import is_intercepted

check_version("torch")

Function = TypeVar("Function", bound=Callable[..., Any])
Arguments = tuple[Any, ...]
Gradient = tuple[Callable[..., None], Callable[..., Any]]  # `setup_context` and `backward`
Tangent = Callable[[Arguments, Any, Arguments], Any]  # given the inputs, the result and the inputs' tangents
Axes = tuple[int | None, ...]  # for each argument, that of its batch
Batched = tuple[Any, int | None]  # a result, and the axis of its batch
Batch = Callable[[int, Axes, Arguments], Batched | None]  # given the batch's size

_PLAIN_TENSORS, _CONSTANTS = {Tensor, torch.nn.Parameter}, {torch.dtype, bool, int, float, str, type(None)}
# A matrix's key is read on the host, so the graphs that torch.compile captures must leave these calls out.
_TAGS = torch.Tag.cudagraph_unsafe, torch.Tag.pt2_compliant_tag

_library: Any = torch.library.Library("sparsegpu", "FRAGMENT")  # type: ignore[no-untyped-call]


def is_unwatched(arguments: Arguments) -> bool:
    """Whether a call may skip the dispatcher. Meta tensors may not, nor those of a batched gradient."""
    if is_intercepted() or forward_ad._current_level >= 0:
        return False
    try:
        for it in arguments:
            if type(it) not in _CONSTANTS and not (
                type(it) in _PLAIN_TENSORS and (it.data_ptr() or not (it.numel() or it.is_meta))
            ):
                return False
    except RuntimeError:  # it has no memory of its own
        return False
    return True


def _needs_gradient(arguments: Arguments) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)


def _as_function(method: Callable[..., Any]) -> Callable[..., Any]:
    """For those parts of PyTorch's compiler that take no bound method."""
    return lambda *arguments: method(*arguments)


def _applying(name: str, backward: Callable[..., Any], **methods: Callable[..., Any]) -> Callable[..., Any]:
    """The `apply` of a new `autograd.Function`, of the kind that leaves transforms to the dispatcher, and is faster."""
    methods.update(
        backward=_as_function(backward), _compiled_autograd_key=torch.autograd.Function._compiled_autograd_key
    )
    kind: Any = type(name, (_SingleLevelFunction,), {key: staticmethod(it) for key, it in methods.items()})
    return cast(Callable[..., Any], kind.apply)


@dataclass
class _Finished:
    """A call that has run, and that autograd has yet to record."""

    inputs: Arguments
    result: Any


def _tensors_of(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)


def _has_derivative(it: Any) -> bool:
    return isinstance(it, Tensor) and (it.is_floating_point() or it.is_complex())


def replaced(arguments: Arguments, changes: dict[int, Any]) -> Arguments:
    return tuple(changes.get(at, it) for at, it in enumerate(arguments))


class _Operator:
    """An operator's kernels. Those of `custom_op` cost a compiled graph more host time."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.name = function, f"sparsegpu::{function.__name__}"
        _library.define(function.__name__ + torch.library.infer_schema(function, mutates_args=()), tags=_TAGS)
        self.overload = getattr(torch.ops.sparsegpu, function.__name__).default
        schema = self.overload._schema
        self._defaults = tuple(it.default_value for it in schema.arguments)
        self._gives_list = isinstance(schema.returns[0].type, torch.ListType)
        self.fake: Callable[..., Any]
        self.gradient: Gradient | None = None
        self.tangent: Tangent | None = None
        self.batch: Batch | None = None
        self._was_traced_with_duals = False

        title = f"Sparse{function.__name__.title()}"
        self._run_and_record = _applying(title, forward=self._forward, backward=self._backward)
        self._record = _applying(title, forward=self._forward_finished, backward=self._backward_finished, jvp=self._jvp)
        for key, kernel in ("CompositeExplicitAutograd", self._compute), ("Autograd", self._differentiate):
            _library.impl(function.__name__, _disable_dynamo(self._given_defaults(kernel)), key)
        torch.library.register_fake(self.name, self._given_defaults(lambda given: self.fake(*given)), lib=_library)
        torch.library.register_vmap(self.name, _disable_dynamo(_as_function(self._vmap)), lib=_library)

    def _given_defaults(self, kernel: Callable[[Arguments], Any]) -> Callable[..., Any]:
        """The dispatcher leaves out last arguments that equal their defaults."""
        return lambda *arguments: kernel(arguments + self._defaults[len(arguments) :])

    def run_unwatched(self, arguments: Arguments) -> Any:
        if not _needs_gradient(arguments):
            return self.function(*arguments)
        if torch.is_inference_mode_enabled():
            return self._compute(arguments)
        result = self._run_and_record(*arguments)
        return list(result) if self._gives_list else result

    def _compute(self, arguments: Arguments) -> Any:
        """Below autograd, where the arguments may still carry gradients that the function would refuse."""
        if not torch.is_grad_enabled() and forward_ad._current_level < 0:
            return self.function(*arguments)
        with torch.no_grad(), forward_ad._set_fwd_grad_enabled(False):
            return self.function(*arguments)

    def _differentiate(self, arguments: Arguments) -> Any:
        if is_unwatched(arguments) and not self._was_traced_with_duals:
            return self.run_unwatched(arguments)  # saves a compiled graph a second trip through the dispatcher
        if forward_ad._current_level >= 0 and torch._C._len_torch_dispatch_stack():
            self._was_traced_with_duals = True  # such a graph enters forward mode without setting `_current_level`
        # Not inside the `autograd.Function`, which would turn gradients off for the transforms around this one.
        with torch._C._AutoDispatchBelowAutograd():
            finished = _Finished(arguments, self.overload(*arguments))
        try:
            with enable_single_level_autograd_function():
                result = self._record(*arguments, finished)
        finally:
            finished.inputs, finished.result = (), None  # the result's own node holds this
        return list(result) if self._gives_list else result

    def _saved(self, ctx: Any, inputs: Arguments, result: Any) -> Any:
        if self.gradient:
            self.gradient[0](ctx, inputs, result)
        return tuple(result) if self._gives_list else result  # autograd does not look into a list

    def _forward(self, ctx: Any, *inputs: Any) -> Any:
        return self._saved(ctx, inputs, self.function(*inputs))

    def _backward(self, ctx: Any, *gradients: Tensor | None) -> Any:
        if not self.gradient:
            raise RuntimeError(
                f"{self.name} has no autograd formula, so there is no second derivative through it; "
                "a PyG layer with attention or an extreme has one only if it is not accelerated"
            )
        return self.gradient[1](ctx, list(gradients)) if self._gives_list else self.gradient[1](ctx, *gradients)

    def _forward_finished(self, ctx: Any, *inputs: Any) -> Any:
        ctx._finished = finished = inputs[-1]
        return self._saved(ctx, finished.inputs, finished.result)

    def _backward_finished(self, ctx: Any, *gradients: Tensor | None) -> Any:
        needs = ctx.needs_input_grad
        ctx.needs_input_grad = needs[:-1]
        try:
            found = self._backward(ctx, *gradients)
        finally:
            ctx.needs_input_grad = needs
        return (*found, None) if isinstance(found, tuple) else (found, None)

    def _jvp(self, ctx: Any, *_: Tensor | None) -> Any:
        """Autograd gives zeros for missing tangents, which an Inf would turn to NaN, so they are read anew."""
        inputs, result = ctx._finished.inputs, ctx._finished.result
        if not any(map(_has_derivative, _tensors_of(result))):
            return (None,) * len(_tensors_of(result))
        if not self.tangent:
            raise NotImplementedError(f"{self.name} has no derivative in forward mode; use a backward pass")
        with forward_ad._set_fwd_grad_enabled(True):  # or a `jvp` around this one would get zeros
            pairs = [torch._unpack_dual(it, 0) if _has_derivative(it) else (it, None) for it in inputs]
            primals, tangents = zip(*pairs, strict=True)
            found = self.tangent(primals, result, tangents)
        return tuple(found) if self._gives_list else found

    def _vmap(self, info: Any, axes: Axes, *arguments: Any) -> Batched:
        left_out = self._defaults[len(arguments) :]
        axes, arguments = axes + (None,) * len(left_out), arguments + left_out
        found = self.batch(info.batch_size, axes, arguments) if self.batch else None
        return found or (self._looped(info.batch_size, axes, arguments), 0)

    def _looped(self, size: int, axes: Axes, arguments: Arguments) -> Any:
        batches = {at: arguments[at].movedim(axis, 0) for at, axis in enumerate(axes) if axis is not None}
        if size:
            items = {at: it.unbind() for at, it in batches.items()}
            results = [
                self.overload(*replaced(arguments, {at: it[turn] for at, it in items.items()})) for turn in range(size)
            ]
            stacks = [torch.stack(parts) for parts in zip(*map(_tensors_of, results), strict=True)]
        else:
            results = [self.fake(*replaced(arguments, {at: it.new_empty(it.shape[1:]) for at, it in batches.items()}))]
            stacks = [it.new_empty((0, *it.shape)) for it in _tensors_of(results[0])]
        return stacks[0] if isinstance(results[0], Tensor) else type(results[0])(stacks)


_operators: dict[Callable[..., Any], _Operator] = {}


def operator(function: Function) -> Function:
    """It must be `register`ed before it is called. Its results are new tensors: one, a tuple or a list."""
    made = _Operator(function)
    overload, run_unwatched = made.overload, made.run_unwatched

    def call(*arguments: Any) -> Any:
        if torch.compiler.is_compiling() or not is_unwatched(arguments):
            return overload(*arguments)
        return run_unwatched(arguments)

    _operators[call] = made
    return cast(Function, call)


def register(
    call: Callable[..., Any],
    fake: Callable[..., Any],
    gradient: Gradient | None = None,
    *,
    tangent: Tangent | None = None,
    batch: Batch | None = None,
) -> None:
    """`fake` makes an empty result, for tracing. If the result is a list, `backward` gets a list of gradients.

    A backward pass with no `gradient` is refused, and so is forward mode with no `tangent`. That gets `None` for an
    input that has no tangent. `vmap` is a loop if there is no `batch`, or if that gives `None`.
    """
    made = _operators[call]
    made.fake, made.gradient, made.tangent, made.batch = fake, gradient, tangent, batch
