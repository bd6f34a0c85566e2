"""A copy of a square matrix for one solve, from which an iteration makes its own product. See slices.cuh."""

from typing import Any, NamedTuple

import numpy as np

from sparsegpu.runtime import dtypes
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.driver import cupy
from sparsegpu.runtime.dtypes import INT32, DType
from sparsegpu.runtime.jit.kernels import Launch, grid_for, kernel_template
from sparsegpu.runtime.transfer.direct import receive
from sparsegpu.structure.pattern import Entries, Pattern

LAY_SLICES = kernel_template(__file__, "lay_slices")
# Of the mean row. Up to the first, a thread for each row is as quick as the gather, however few they are.
SHORT_ROW, LONGEST_ROW = 8, 128
ROWS_EACH = 1024  # for each entry of a longer mean row; with fewer, too little is in flight
_MEMORY_SHARE = 1 / 8  # of the GPU's, that the copy may take
_INT16 = np.dtype("int16")


class Slices(NamedTuple):
    values: Any
    distances: Any
    diagonal: Any
    indptr: Any
    rows: int

    @property
    def types(self) -> tuple[DType, ...]:
        return self.diagonal.dtype, self.values.dtype, self.distances.dtype, self.indptr.dtype


def suit(pattern: Pattern, dtype: DType) -> bool:
    """For a pattern on a GPU, whose values have this type."""
    lengths, size = pattern.lengths, pattern.nnz * (dtype.itemsize + pattern.indices.itemsize)
    is_short = lengths.mean <= max(SHORT_ROW, min(LONGEST_ROW, lengths.rows / ROWS_EACH))
    return is_short and not lengths.is_irregular and size <= _MEMORY_SHARE * pattern.device.hardware.memory_bytes


def sliced(context: LaunchContext, entries: Entries, dtype: DType) -> Slices:
    """For vectors of `dtype`. It tries narrow types first, and widens whichever would change a number."""
    (pattern, given), rows, misfits = entries, entries[0].shape[0], np.empty(2, INT32)
    single = dtypes.single(given.dtype)
    wide, flags = (given.dtype, pattern.indices.dtype), context.allocate(misfits.nbytes)
    types = single if given.itemsize > single.itemsize else given.dtype, _INT16
    while True:
        values, distances = (cupy.ndarray(pattern.nnz, own) for own in types)
        slices = Slices(values, distances, cupy.ndarray(rows, dtype), pattern.indptr, rows)
        lay = Launch(LAY_SLICES(*slices.types, *wide), grid_for(rows))
        context.zero(flags, misfits.nbytes)
        lay(context, slices=slices._asdict(), values=given, indices=pattern.indices, misfits=flags)
        receive(context, flags, misfits)
        tried, types = types, (wide[0] if misfits[0] else types[0], wide[1] if misfits[1] else types[1])
        if types == tried:
            return slices
        del values, distances, slices
