"""NumPy's `dtype`, `order`, `casting` and `optimize` arguments of `einsum`."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from sparsegpu.dense import call, engine
from sparsegpu.dense.tiles import Term
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import Shape, View
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.devices import CPU
from sparsegpu.runtime.dtypes import BOOL, DType

_CASTINGS = "no", "equiv", "safe", "same_kind", "unsafe"
_SEARCHES = "greedy", "optimal", "einsum_path"


class Options(NamedTuple):
    dtype: DType | None = None
    order: str = "C"
    casting: Any = None

    def readable(self, operand: Any) -> Any:
        """Only NumPy can cast an array of Python objects."""
        holds_objects = isinstance(operand, np.ndarray) and operand.dtype.kind == "O"
        is_cast = holds_objects and self.dtype is not None and self.casting == "unsafe"
        return operand.astype(self.dtype) if is_cast else operand

    def result(self, out: Any, shape: Shape, operands: Mapping[str, Any], common: DType) -> tuple[call.Result, DType]:
        """Where the result goes, and the type to compute in. `common` is the operands' promoted type."""
        dtype = common if self.dtype is None else self.dtype
        result = call.result_in(out, shape, dtype if out is None or self.casting is None else BOOL)
        if self.dtype is None:
            dtype = _working_type(dtype, result.dtype)
        if self.dtype is not None or self.casting in ("no", "equiv"):
            for name, operand in operands.items():
                _check_cast(operand.dtype, dtype, self.casting or "safe", name)
        if self.casting:
            _check_cast(dtype, result.dtype, self.casting, "the result, for out,")
        result.order = _layout(self.order, operands.values())
        return result, dtype

    def around(self, work: call.Work, dtype: DType) -> call.Work:
        """`work`, with the casts before and after it that it would not make as it reads and writes."""
        if self.dtype is None and self.casting is None:
            return work

        def cast_work(context: LaunchContext, views: list[View], target: View) -> None:
            views = [
                it if np.can_cast(it.dtype, dtype) else _cast(context, it, context.scratch(it.shape, dtype))
                for it in views
            ]
            if target.dtype == dtype:
                work(context, views, target)
            else:
                work(context, views, computed := context.scratch(target.shape, dtype))
                _cast(context, computed, target)

        return cast_work


def checked_options(dtype: Any, order: Any, casting: Any, optimize: Any) -> Options:
    """`optimize` is only checked: the order of the contractions is always optimized."""
    if not isinstance(order, str | None) or (order := (order or "C").upper()) not in ("C", "F", "A", "K"):
        raise ValueError(f"order must be 'C', 'F', 'A' or 'K', not {order!r}")
    if casting is not None and casting not in _CASTINGS:
        raise ValueError(f"casting must be {', '.join(map(repr, _CASTINGS))} or None, not {casting!r}")
    search = optimize[0] if isinstance(optimize, list | tuple) and optimize else optimize
    if not isinstance(optimize, int | np.bool_ | None) and search not in _SEARCHES:
        raise TypeError(f"optimize must be a bool, 'greedy', 'optimal' or a path from einsum_path, not {optimize!r}")
    return Options(None if dtype is None else dtypes.supported(dtype, "dtype"), order, casting)


def _working_type(dtype: DType, out: DType) -> DType:
    """As in NumPy, a wider `out` widens the arithmetic. But uint64 with a signed type must not become a float."""
    wider = dtypes.promoted(dtype, out)
    both_exact = dtypes.is_exact(dtype) and dtypes.is_exact(out)
    return np.dtype(f"{dtype.kind}8") if both_exact and not dtypes.is_exact(wider) else wider


def _check_cast(source: DType, target: DType, casting: Any, name: str) -> None:
    if not (dtypes.same_kind(source, target) if casting == "same_kind" else np.can_cast(source, target, casting)):
        raise TypeError(f"{name} can't be cast from {source} to {target} with casting={casting!r}")


def _layout(order: str, operands: Iterable[Any]) -> str:
    if order in ("C", "F"):
        return order
    dense = [operand for operand in operands if isinstance(operand, View)]
    is_either = order == "K" and all(view.is_c_contiguous() for view in dense)
    return "F" if all(view.T.is_c_contiguous() for view in dense) and not is_either else "C"


def _cast(context: LaunchContext, source: View, target: View) -> View:
    if source.dtype.kind == "c" and target.dtype.kind not in "bc":
        owner = source.owner.real if source.device is CPU else source.owner
        source = dataclasses.replace(source, dtype=dtypes.real(source.dtype), owner=owner)
    engine.combine(context, [Term(source)], (), target, source.dtype)
    return target
