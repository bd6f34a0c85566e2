"""The products as JAX's programs hold them: a matrix and settings, which are then called with arrays of any library."""

from dataclasses import dataclass
from typing import Any, ClassVar

from sparsegpu.dense import call
from sparsegpu.matrix.build import with_shared_values
from sparsegpu.product.dispatch import multiply
from sparsegpu.product.kernels.sampled import sample
from sparsegpu.product.product import check_device
from sparsegpu.runtime.arrays import CUPY, Shape, View, as_view
from sparsegpu.runtime.arrays.library import CuPy
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.dtypes import DType
from sparsegpu.runtime.replay import Recorder, replayed
from sparsegpu.structure.storage import Oriented, Storage, shape_of

# XLA's buffers come as CuPy's arrays. This second library tells a race to free what its losers leave in CuPy's pool.
_XLA = CuPy()


@dataclass(frozen=True, repr=False)
class Operation:
    """It keeps its matrix alive. JAX's caches do not keep it in turn, since they hold what is callable weakly."""

    storage: Storage
    transposed: bool  # whether the matrix is the transpose of what is stored
    dtype: DType  # of the result

    names: ClassVar[tuple[str, str]]  # of the inputs, for errors

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(str, self._settings))})"

    def __call__(self, *arrays: Any, out: Any = None) -> Any:
        """The result is `out`, or else of the first array's kind."""

        def compute(recorder: Recorder | None) -> Any:
            views = [as_view(array, name) for array, name in zip(arrays, self.names, strict=False)]
            for view, name in zip(views, self.names, strict=False):
                check_device(self.storage.device, view, name)
            result = call.result_in(out, self.shape_for(views[0].shape), self.dtype)
            matrix, inputs = self._operands(views)
            return call.run(
                lambda context, *operands: self._work(context, matrix, *operands),
                inputs,
                result,
                self.storage.device,
                lambda library=CUPY, *others: matrix[0].context(library, *others, _XLA),
                self.storage.described(recorder),
            )

        return replayed(self.storage.replays, ("jax", *self._settings), arrays, out, compute)

    def shape_for(self, first: Shape) -> Shape:
        """That of the result, given the first input's."""
        raise NotImplementedError

    @property
    def _settings(self) -> tuple[Any, ...]:
        return self.transposed, self.dtype

    def _operands(self, views: list[View]) -> tuple[Oriented, list[View]]:
        return (self.storage, self.transposed), views

    def _work(self, context: LaunchContext, matrix: Oriented, inputs: list[View], target: View) -> None:
        raise NotImplementedError


@dataclass(frozen=True, repr=False)
class Product(Operation):
    """The matrix times a dense array. A second input replaces the matrix's values, and is in their order."""

    trans_a: bool  # whether it is the transpose of that matrix that multiplies
    axis: int  # of the dense array, which is summed over; the result has the matrix's rows there

    names = "the dense operand", "values"

    def shape_for(self, first: Shape) -> Shape:
        rows = shape_of(self.storage, self.transposed != self.trans_a)[0]
        return (*first[: self.axis], rows, *first[self.axis + 1 :])

    @property
    def _settings(self) -> tuple[Any, ...]:
        return self.transposed, self.dtype, self.trans_a, self.axis

    def _operands(self, views: list[View]) -> tuple[Oriented, list[View]]:
        if len(views) == 1:
            return (self.storage, self.transposed != self.trans_a), views
        storage = with_shared_values(self.storage, self.transposed, views[1])
        storage.values.is_operand = True
        return (storage, self.trans_a), views[:1]

    def _work(self, context: LaunchContext, matrix: Oriented, inputs: list[View], target: View) -> None:
        multiply(context, matrix, inputs[0].leading(self.axis), target.leading(self.axis), may_overlap=False)


class Sample(Operation):
    """`x @ y.T` at the matrix's entries."""

    names = "X", "Y"

    def shape_for(self, first: Shape) -> Shape:
        return (self.storage.nnz,)

    def _work(self, context: LaunchContext, matrix: Oriented, inputs: list[View], target: View) -> None:
        sample(context, self.storage.pattern_for(self.transposed, context), inputs[0], inputs[1], target)
