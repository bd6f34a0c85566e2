"""Reductions of the columns of a solver's vectors. CuPy's own are slow on tall arrays."""

from typing import Any

import numpy as np

from sparsegpu.dense import call, engine
from sparsegpu.dense.tiles import Binary, Factor, Unary
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import View, view_of
from sparsegpu.runtime.context import LaunchContext

_SAFE = 1e140  # a norm within this factor of 1 has lost nothing to the range of its squares


def on_host(array: Any) -> Any:
    """In double precision."""
    array = array if isinstance(array, np.ndarray) else array.get()
    return array.astype(dtypes.precise(array.dtype))


def _reduced(context: LaunchContext, array: Any, unaries: list[Unary], operator: Binary) -> Any:
    def work(own: LaunchContext, views: list[View], target: View) -> None:
        engine.reduce(own, [Factor(views[0].T, unary) for unary in unaries], target, array.dtype, operator=operator)

    return on_host(call.run(work, [view_of(array)], call.Result(array.shape[1:], array.dtype), context.device)).real


def column_norms(context: LaunchContext, array: Any) -> Any:
    """On the host, of a matrix in double precision whose numbers may have any size."""
    squares = [Unary.CONJ if array.dtype.kind == "c" else Unary.IDENTITY, Unary.IDENTITY]
    norms = np.sqrt(_reduced(context, array, squares, Binary.ADD))
    if ((norms > 1 / _SAFE) & (norms < _SAFE)).all():
        return norms
    largest = _reduced(context, abs(array), [Unary.IDENTITY], Binary.MAX)
    scaled = array / context.device.xp.asarray(np.where(largest > 0, largest, 1))
    return largest * np.sqrt(_reduced(context, scaled, squares, Binary.ADD))
