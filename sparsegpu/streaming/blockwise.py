"""Statistics of a matrix in blocks of rows. Each block's own methods measure it, and the results merge in order."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from sparsegpu.dense import call
from sparsegpu.dense.elementwise.copy import copy, copy_to
from sparsegpu.matrix.calls import matmul
from sparsegpu.matrix.csr import CSRArray
from sparsegpu.matrix.methods.operands import delivered
from sparsegpu.matrix.methods.statistics import checked_axis
from sparsegpu.matrix.protocol import Matrix
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import as_view, view_of
from sparsegpu.runtime.context import context_for
from sparsegpu.runtime.dtypes import DType

Part = tuple[Any, ...]  # what is known of some consecutive blocks: arrays, which nothing else holds, and counts
Measure = Callable[[CSRArray], Part]
Merge = Callable[[Part, Part], Part]  # of earlier blocks and the next ones; it may write to the first
Place = Callable[[slice, slice, Any], None]  # given the rows of two blocks, and the product of those

_ONLY_IN_MEMORY = "only a CSRArray has it, so work on a band of rows at a time"


class Blockwise(Matrix):
    """The base of `StreamedCSR` and `DistributedCSR`. Entries that share a place count as one, their sum."""

    def sum(self, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
        """As `CSRArray.sum`, in one pass."""
        dtype = self._checked_type(self._sample().sum(axis, dtype), axis, out)
        measure = functools.partial(_sums, dtype=_merged_type(dtype))
        return self._delivered(self._reduced(axis, measure, _added), axis, dtype, out)

    def mean(self, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
        """As `CSRArray.mean`, in one pass."""
        dtype = self._checked_type(self._sample().mean(axis, dtype), axis, out)
        measure = functools.partial(_sums, dtype=dtypes.precise(dtype))
        return self._delivered(self._reduced(axis, measure, _added, self._length(axis)), axis, dtype, out)

    def var(self, axis: Any = None, ddof: float = 0, *, dtype: Any = None, out: Any = None) -> Any:
        """As `CSRArray.var`, in one pass."""
        dtype = self._checked_type(self._sample().var(axis, ddof, dtype=dtype), axis, out)
        divisor = max(self._length(axis) - float(ddof), 0)
        return self._delivered(self._reduced(axis, _spread, _pooled, divisor), axis, dtype, out)

    def getnnz(self, axis: Any = None) -> Any:
        """As `CSRArray.getnnz`, in one pass. Unlike `nnz`, it counts duplicates once."""
        counts = self._reduced(axis, _counts, _added)
        return counts if checked_axis(axis) is None else self._delivered(counts, axis, dtypes.INT64, None)

    def gram(self) -> Any:
        """The dense `A.T @ A`, of the matrix's type. It takes one pass if the blocks are rows of the matrix."""
        device = self._vector_device
        with context_for(device):
            if not self._blocks_are_columns:
                (gram,) = self._folded(_gram, _added)
                return gram if gram.dtype == self.dtype else _rounded(gram, self.dtype)
            gram = device.xp.ndarray((self.shape[1],) * 2, self.dtype)
            self._each_pair(functools.partial(_place, gram))
            return gram

    def __getattr__(self, name: str) -> NoReturn:
        kind = type(self).__name__
        advice = f"; {_ONLY_IN_MEMORY}" if not name.startswith("_") and hasattr(CSRArray, name) else ""
        raise AttributeError(f"{kind!r} object has no attribute {name!r}{advice}")

    def _moments(self) -> tuple[Any, Any] | None:
        if self._blocks_are_columns:
            return None
        with context_for(self._vector_device):
            gram, sums = self._folded(CSRArray._moments, _added)
        return gram, sums

    @property
    def _blocks_are_columns(self) -> bool:
        return self._transposed

    def _folded(self, measure: Measure, merge: Merge) -> Part:
        """Of all blocks, on the `_vector_device`. The order of the merges depends on nothing but their count."""
        raise NotImplementedError

    def _each_pair(self, place: Place) -> None:
        """Gives `place` the `pair_product` of each block with itself, and with each earlier one."""
        raise NotImplementedError

    def _sample(self) -> CSRArray:
        """Its methods refuse what a `CSRArray` refuses, and show the type of the result."""
        return CSRArray((1, 1), dtype=self.dtype, device="cpu")

    def _checked_type(self, sampled: Any, axis: Any, out: Any) -> DType:
        """That of the result, once `out` is known to take it."""
        dtype: DType = sampled.dtype
        call.result_in(out, self._shape_without(axis), dtype)
        return dtype

    def _shape_without(self, axis: Any) -> tuple[int, ...]:
        return () if (own := checked_axis(axis)) is None else (self.shape[1 - own],)

    def _length(self, axis: Any) -> int:
        return math.prod(self.shape) if (own := checked_axis(axis)) is None else self.shape[own]

    def _reduced(self, axis: Any, measure: Callable[..., Part], merge: Merge, divisor: float | None = None) -> Any:
        """The first member of the parts: side by side if each line lies in one block, and else merged."""
        along = None if (own := checked_axis(axis)) is None else own ^ self._blocks_are_columns
        measure = functools.partial(measure, axis=along)
        with context_for(self._vector_device), np.errstate(all="ignore"):
            if along == 1:
                found = self._vector_device.xp.concatenate(
                    self._folded(functools.partial(_first, measure), operator.add)
                )
            else:
                found = self._folded(measure, merge)[0]
            return found if divisor is None else found / np.float64(divisor)

    def _delivered(self, vector: Any, axis: Any, dtype: DType, out: Any) -> Any:
        with context_for(self._vector_device):
            return delivered(_rounded(vector.reshape(self._shape_without(axis)), dtype), out)


del Blockwise._view_class  # each class that extends it makes views of its own kind


def pair_product(later: CSRArray, earlier_transposed: CSRArray) -> Any:
    return matmul(later, earlier_transposed, dense=True)


def _place(gram: Any, rows: slice, columns: slice, product: Any) -> None:
    tile = view_of(product)
    with context_for(tile.device) as context:
        copy(context, tile, view_of(gram[rows, columns]))
        if rows != columns:
            copy(context, tile.T, view_of(gram[columns, rows]))
        context.synchronize()


def _rounded(array: Any, dtype: DType) -> Any:
    with np.errstate(all="ignore"):
        return copy_to(view := as_view(array, "the result"), view.device, dtype)


def _merged_type(dtype: DType) -> DType:
    """Integers wrap, and so give the same in any order."""
    return dtype if dtypes.is_exact(dtype) else dtypes.precise(dtype)


def _first(measure: Measure, block: CSRArray) -> Part:
    return measure(block)[:1]


def _sums(block: CSRArray, axis: int | None, dtype: DType) -> Part:
    return (block.sum(axis, dtype).reshape(-1),)


def _counts(block: CSRArray, axis: int | None) -> Part:
    return (block.getnnz(axis),)


def _gram(block: CSRArray) -> Part:
    return (matmul(block.T, block, dense=True),) if dtypes.is_exact(block.dtype) else block._moments()[:1]


def _spread(block: CSRArray, axis: int | None) -> Part:
    """The summed squares of the distances from the means, those means, and how many elements each is of."""
    dtype, count = dtypes.precise(block.dtype), math.prod(block.shape) if axis is None else block.shape[axis]
    with np.errstate(all="ignore"):  # that ddof gives a divisor even with no elements
        squares = block.var(axis, -1, dtype=dtype).reshape(-1) * float(count + 1)
    return squares, None if axis == 1 else block.mean(axis, dtype).reshape(-1), count


def _added(first: Part, second: Part) -> Part:
    with np.errstate(all="ignore"):
        return tuple(map(operator.iadd, first, second))


def _pooled(first: Part, second: Part) -> Part:
    """Chan, Golub and LeVeque's pairwise formula, which subtracts no large sums from each other."""
    (squares, means, count), (more_squares, other_means, more) = first, second
    if not count or not more:
        return first if count else second
    with np.errstate(all="ignore"):
        gaps, share = other_means - means, more / (count + more)
        return squares + more_squares + abs(gaps) ** 2 * (count * share), means + gaps * share, count + more
