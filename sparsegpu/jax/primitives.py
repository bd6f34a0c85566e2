"""The products as JAX primitives. Each is linear in every input, and its transposes are products again.

So these rules give forward and reverse derivatives of any order. JAX's transposes do not conjugate.
"""

# mypy: allow-untyped-calls

import functools
from dataclasses import replace
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from sparsegpu.jax import running
from sparsegpu.jax.operations import Operation, Product, Sample
from sparsegpu.runtime.dtypes import DType

_WITH_OWN_VALUES, _WITH_VALUES, _SAMPLE = (Primitive(f"sparsegpu_{it}") for it in ("matmul", "spmm", "sddmm"))


def multiply(product: Product, dense: Array, values: Array | None) -> Array:
    return _bind(_WITH_OWN_VALUES, product, dense) if values is None else _bind(_WITH_VALUES, product, dense, values)


def sample(operation: Sample, x: Array, y: Array) -> Array:
    return _bind(_SAMPLE, operation, x, y)


def _bind(primitive: Primitive, operation: Operation, *arrays: Array) -> Array:
    """XLA may give an empty buffer no address, so a product with nothing to add does not reach it."""
    shape = operation.shape_for(arrays[0].shape)
    if not operation.storage.nnz or 0 in arrays[0].shape:
        return jax.numpy.zeros(shape, operation.dtype)
    result: Array = primitive.bind(*arrays, operation=operation)
    return result


def _gradient_type(gradient: Array, primal: Any) -> DType:
    """What to compute an input's gradient in: a real input's is the real part of a complex one."""
    dtype: DType = primal.aval.dtype
    return gradient.dtype if gradient.dtype.kind == "c" else dtype


def _as_gradient(found: Array, primal: Any) -> Array:
    dtype = primal.aval.dtype
    return (found if dtype.kind == "c" else found.real).astype(dtype)


def _of_dense(gradient: Array, dense: Any, values: Array | None = None, *, operation: Product) -> Array:
    reverse = replace(operation, trans_a=not operation.trans_a, dtype=_gradient_type(gradient, dense))
    return _as_gradient(multiply(reverse, gradient, values), dense)


def _of_values(gradient: Array, dense: Array, values: Any, *, operation: Product) -> Array:
    axis = operation.axis
    sides = [jax.numpy.moveaxis(it, axis, 0).reshape(it.shape[axis], -1) for it in (gradient, dense)]
    sampling = Sample(operation.storage, operation.transposed, _gradient_type(gradient, values))
    return _as_gradient(sample(sampling, *(sides[::-1] if operation.trans_a else sides)), values)


def _of_factor(trans_a: bool, gradient: Array, x: Any, y: Any, *, operation: Sample) -> Array:
    own, other = (y, x) if trans_a else (x, y)
    product = Product(operation.storage, operation.transposed, _gradient_type(gradient, own), trans_a, 0)
    return _as_gradient(multiply(product, other, gradient), own)


def _batched(primitive: Primitive, arrays: Any, axes: Any, *, operation: Operation) -> tuple[Array, int]:
    """A batch that shares its values is one wider product. Any other is a loop."""
    if isinstance(operation, Product) and all(axis is None for axis in axes[1:]):
        wider = replace(operation, axis=operation.axis + (axes[0] <= operation.axis))
        return _bind(primitive, wider, *arrays), axes[0]

    def loop(*given: Array) -> Any:
        def one(members: list[Array | None]) -> Array:
            chosen = (whole if member is None else member for member, whole in zip(members, given, strict=True))
            return _bind(primitive, operation, *chosen)

        pairs = zip(given, axes, strict=True)
        return jax.lax.map(one, [None if axis is None else jax.numpy.moveaxis(it, axis, 0) for it, axis in pairs])

    return jax.jit(loop)(*arrays), 0  # JAX would keep a loop that is run eagerly for good, and the matrix with it


def _abstract(first: Any, *_: Any, operation: Operation) -> Any:
    return jax.core.ShapedArray(operation.shape_for(first.shape), operation.dtype)


ad.deflinear2(_WITH_OWN_VALUES, lambda gradient, dense, operation: [_of_dense(gradient, dense, operation=operation)])
ad.defbilinear(_WITH_VALUES, _of_dense, _of_values)
ad.defbilinear(_SAMPLE, functools.partial(_of_factor, False), functools.partial(_of_factor, True))
for _primitive in _WITH_OWN_VALUES, _WITH_VALUES, _SAMPLE:
    _primitive.def_impl(running.at_once)
    _primitive.def_abstract_eval(_abstract)
    batching.primitive_batchers[_primitive] = functools.partial(_batched, _primitive)
    for _platform in "cpu", "cuda", None:
        _rule = mlir.lower_fun(functools.partial(running.compiled, _platform), multiple_results=False)
        mlir.register_lowering(_primitive, _rule, _platform)
