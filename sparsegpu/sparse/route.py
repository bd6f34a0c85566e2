"""The way through a format for one layout of operands: which copies, then which kernel."""

from sparsegpu.dense.copy import copy, packed
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.dtypes import DType, Scalar
from sparsegpu.runtime.queues import Queue
from sparsegpu.runtime.views import View, c_strides
from sparsegpu.sparse.formats.base import Format
from sparsegpu.sparse.formats.gather import Gather
from sparsegpu.sparse.pattern import Pattern

FEW_RESULTS = 1 << 16  # scattering this many costs less than launching a transpose


def why_pack(dense: View) -> str | None:
    """Why the kernel needs a C-order copy of the dense operand, if it does."""
    matrix = dense.as_matrix()
    if matrix is None:
        return "its stacked matrices do not form one wide matrix"
    if not matrix.is_aligned():
        return "its elements are not aligned"
    if matrix.strides[1] != matrix.dtype.itemsize:
        return "the kernel reads whole rows of it, and their elements are not adjacent"
    return None


def why_stage(out: View, overlaps: bool) -> str | None:
    """Why the kernel writes to a C-order temporary and not to `out`, if it does."""
    matrix = out.as_matrix()
    if overlaps:
        return "it overlaps an input"
    if matrix is None:
        return "its stacked matrices do not form one wide matrix"
    if not matrix.is_aligned():
        return "its elements are not aligned"
    row_stride, column_stride = map(abs, matrix.strides)
    scattered = column_stride > max(row_stride, matrix.dtype.itemsize)
    if scattered and out.size > FEW_RESULTS:
        return "the kernel makes whole rows of it, and writing them in place would scatter"
    return None


def _matrix_to_come(view: View, dtype: DType | None) -> View:
    """The matrix that the kernel will see: `view`, or a C-order temporary of `dtype`."""
    matrix = view.as_matrix() if dtype is None else None
    if matrix is not None:
        matrix.owner = None  # a route outlives the arrays that it is planned for
        return matrix
    shape, dtype = (view.shape[0], view.size // view.shape[0]), dtype or view.dtype
    return View(0, shape, c_strides(shape, dtype.itemsize), dtype, view.device, None)


class Route:
    def __init__(
        self,
        queue: Queue,
        matrix: Pattern | Format,
        value_type: DType,
        dense: View,
        out: View,
        overlaps: bool,
        blends: bool,
    ) -> None:
        self.why_pack, self.why_stage = why_pack(dense), why_stage(out, overlaps)
        # The temporary holds the product alone. The old values of `out` join it in the copy back.
        self._staged_type = dtypes.widened(dtypes.product_type(value_type, dense.dtype)) if blends else out.dtype
        source = _matrix_to_come(dense, dense.dtype if self.why_pack else None)
        target = _matrix_to_come(out, self._staged_type if self.why_stage else None)
        if isinstance(matrix, Format):
            self.launcher = matrix.bind(queue, value_type, source, target)
        else:
            self.launcher = Gather(queue, matrix, value_type, source, target)

    def run(self, queue: Queue, values: View, dense: View, out: View, alpha: Scalar, beta: Scalar) -> None:
        if self.why_pack:
            dense = packed(queue, dense)
        if self.why_stage:
            staged = queue.scratch(out.shape, self._staged_type)
            self.launcher.run(queue, values.pointer, dense.pointer, staged.pointer, alpha, 0)
            copy(queue, staged, out, beta)
        else:
            self.launcher.run(queue, values.pointer, dense.pointer, out.pointer, alpha, beta)


def route_for(
    queue: Queue, matrix: Pattern | Format, value_type: DType, dense: View, out: View, overlaps: bool, blends: bool
) -> Route:
    key = value_type, dense.shape, dense.layout, out.layout, overlaps, blends
    return matrix.routes.get(key, lambda: Route(queue, matrix, value_type, dense, out, overlaps, blends))
