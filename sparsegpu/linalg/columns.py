"""A solver's small arrays, and the reductions that make them. CuPy's own calls take the host several times as long."""

from typing import Any

import numpy as np

from sparsegpu.dense import call, engine
from sparsegpu.dense.elementwise.copy import on_device
from sparsegpu.dense.tiles import Binary, Factor, Unary
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import View, view_of
from sparsegpu.runtime.context import LaunchContext, with_cpu_twin
from sparsegpu.runtime.driver import cupy
from sparsegpu.runtime.replay import Recorder, Replays, replayed
from sparsegpu.runtime.transfer.direct import receive

_SAFE = 1e140  # a norm within this factor of 1 has lost nothing to the range of its squares
_replays: Replays = {}


@with_cpu_twin(lambda _, array: array.astype(dtypes.precise(array.dtype)))
def on_host(context: LaunchContext, array: Any) -> Any:
    """In double precision."""
    array, found = cupy.ascontiguousarray(array), np.empty(array.shape, array.dtype)
    receive(context, array.data.ptr, found)
    return found.astype(dtypes.precise(found.dtype), copy=False)


def _reduced(context: LaunchContext, arrays: tuple[Any, ...], operator: Binary) -> Any:
    """Of one matrix, or of the product of two, the first conjugated."""
    dtype = arrays[0].dtype

    def work(own: LaunchContext, views: list[View], target: View) -> None:
        unaries = Unary.CONJ if dtype.kind == "c" else Unary.IDENTITY, Unary.IDENTITY
        engine.reduce(own, list(map(Factor, (view.T for view in views), unaries)), target, dtype, operator=operator)

    def compute(recorder: Recorder | None) -> Any:
        result = call.Result(arrays[0].shape[1:], dtype)
        return call.run(work, list(map(view_of, arrays)), result, context.device, recorder=recorder)

    return on_host(context, replayed(_replays, (int(operator), arrays[0] is arrays[-1]), arrays, None, compute)).real


def column_dots(context: LaunchContext, left: Any, right: Any) -> Any:
    """Their real parts, on the host."""
    return _reduced(context, (left, right), Binary.ADD)


def column_norms(context: LaunchContext, array: Any) -> Any:
    """On the host, of a matrix whose numbers may have any size in double precision."""
    norms = np.sqrt(column_dots(context, array, array))
    if ((norms > 1 / _SAFE) & (norms < _SAFE)).all():
        return norms
    largest = _reduced(context, (abs(array),), Binary.MAX)
    scaled = array / on_device(context, np.where(largest > 0, largest, 1), dtypes.real(array.dtype))
    return largest * np.sqrt(column_dots(context, scaled, scaled))
