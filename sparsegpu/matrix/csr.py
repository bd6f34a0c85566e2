"""The public matrix class."""

import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy

from sparsegpu.dense.elementwise.copy import copy as copy_view
from sparsegpu.dense.elementwise.copy import copy_to
from sparsegpu.matrix import exports
from sparsegpu.matrix.build import build, with_shared_values
from sparsegpu.matrix.handle import Handle
from sparsegpu.matrix.methods import functions, products, reshaping
from sparsegpu.matrix.methods.operands import (
    OTHER,
    ScalarOperandError,
    Sparse,
    checked_out,
    delivered,
    has_elements,
    number_in,
    to_dense,
)
from sparsegpu.matrix.methods.selection import select
from sparsegpu.matrix.mixins.elementwise import Elementwise
from sparsegpu.matrix.mixins.housekeeping import Housekeeping
from sparsegpu.matrix.mixins.protocols import Protocols
from sparsegpu.matrix.mixins.reductions import Reductions
from sparsegpu.matrix.protocol import Matrix
from sparsegpu.matrix.sources import Source, check_same_shape, is_sparse, listed_exactly, read_source
from sparsegpu.product.first import first_product
from sparsegpu.product.product import product_of
from sparsegpu.product.tuning.tuned import TunedStorage
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import View, as_output, as_view, view_of
from sparsegpu.runtime.arrays.jax import is_traced
from sparsegpu.runtime.context import context_for
from sparsegpu.runtime.devices import CPU, Device, resolve
from sparsegpu.runtime.replay import Recorder, replayed
from sparsegpu.structure.pattern import Pattern
from sparsegpu.structure.storage import Storage
from sparsegpu.structure.transposition.transposition import transposition_of

_PICKLE_VERSION = 1


class CSRArray(Elementwise, Reductions, Housekeeping, Protocols, Matrix):
    """A sparse matrix in compressed sparse row form, on a GPU or the CPU. It follows SciPy's `csr_array`.

    `source` is a SciPy, CuPy or PyTorch sparse matrix, a dense 2-D array, a shape, `(data, indices, indptr)` or
    `(data, (row, col))`. It is validated and never changed. Columns are sorted and duplicates summed;
    explicit zeros stay. `copy=False` shares canonical arrays that are already on the device.

    `device` is `"cuda"`, `"cuda:N"` or `"cpu"`. The default is `SPARSEGPU_DEVICE`, else the GPU that holds
    the source, else the current GPU, else the CPU with a warning.
    """

    __module__ = "sparsegpu"  # pickles name the class by its public path
    # There is no __torch_function__: torch.compile would hand it `A @ X` with the sides swapped.

    _storage: Storage

    def __init__(
        self, source: Any, shape: Any = None, dtype: Any = None, *, device: Any = None, copy: bool = True
    ) -> None:
        if getattr(dtype, "ndim", 0) == 1 and not isinstance(dtype, np.dtype):
            raise TypeError("dtype is an array; data, indices and indptr go in one tuple: (data, indices, indptr)")
        if isinstance(source, CSRArray):
            check_same_shape(shape, source.shape)
            pattern = source._pattern()
            source, shape = (source._values() if copy else source.data, pattern.indices, pattern.indptr), source.shape
        wanted = None if dtype is None else dtypes.supported(dtype, "dtype")
        parts = read_source(source, shape, wanted)
        dtype = parts.data.dtype if wanted is None else wanted
        self._hold(build(parts, dtype, resolve(device, parts.data.device), copy))

    @property
    def device(self) -> str:
        """`"cpu"` or `"cuda:N"`."""
        return self._storage.device.name

    @property
    def size(self) -> int:
        """The stored entries, as in SciPy."""
        return self.nnz

    @property
    def data(self) -> Any:
        """The stored values. The next product sees any write to them.

        Those of `A.T`, and of a tuned matrix, are a copy.
        """
        return self._values() if self._transposed or self._is_tuned else self._exposed()

    @data.setter
    def data(self, values: Any) -> None:
        if self._is_tuned:
            raise ValueError("data can't be assigned on a tuned matrix, which is frozen; use with_data")
        if self._transposed:
            raise ValueError("data can't be assigned on a transposed view; assign to the original matrix")
        storage, view = self._storage, self._checked_values(listed_exactly(values, self.dtype), "data")
        if not dtypes.same_kind(view.dtype, self.dtype):
            raise TypeError(f"data has the type {view.dtype}, which a matrix of {self.dtype} can't take")
        if values is self._exposed():  # as after `A.data *= 2`
            return
        as_output(storage.values.array, "data, which the matrix shares,")
        new = copy_to(view, storage.device, self.dtype)
        with storage.context() as context:
            copy_view(context, view_of(new), storage.values.view)
            context.synchronize()

    @property
    def indices(self) -> Any:
        """The column of each entry. It is read-only on the CPU, and a copy on a GPU."""
        return self._storage.structure(self._transposed, "indices")

    @property
    def indptr(self) -> Any:
        """Where each row's entries start. It is read-only on the CPU, and a copy on a GPU."""
        return self._storage.structure(self._transposed, "indptr")

    def get(self) -> "scipy.sparse.csr_array":
        """A copy in SciPy, where the 16-bit types become float32."""
        return exports.to_scipy(self._pattern(), self._values())

    def toarray(self, order: str | None = "C", out: Any = None) -> Any:
        """A dense copy on the matrix's device: a CuPy array, or a NumPy one on the CPU. Or it goes into `out`."""
        checked_out(out, self.shape, self.dtype, self._storage.device)
        return delivered(to_dense(self._oriented, checked_order(order or "C")), out)

    todense = toarray

    def to_cupy(self) -> Any:
        """A copy as a `cupyx.scipy.sparse.csr_matrix`, where the 16-bit types become float32."""
        return exports.to_cupy(self._pattern(), self._values())

    def to_torch(self) -> Any:
        """A copy as a PyTorch CSR tensor on the matrix's device."""
        return exports.to_torch(self._pattern(), self._values())

    def astype(self, dtype: Any, casting: Any = "unsafe", copy: bool = True) -> "CSRArray":
        """A copy with values of another type. Without `copy`, a matrix that has the type gives itself."""
        dtype = dtypes.supported(dtype, "dtype")
        dtypes.check_cast(self.dtype, dtype, casting)
        return self if dtype == self.dtype and not copy else wrap(functions.cast(self._oriented, dtype))

    def to(self, device: Any) -> "CSRArray":
        """The matrix on `device`: itself if it is there already, else a copy."""
        target = resolve(device, self._storage.device)
        if target == self._storage.device:
            return self
        pattern = self._pattern()
        source = Source("csr", self.shape, *map(view_of, (self._values(), pattern.indices, pattern.indptr)))
        moved = wrap(build(source, self.dtype, target, copy=True))
        return moved.tuned() if self._is_tuned else moved

    def copy(self) -> "CSRArray":
        """A matrix with values of its own. It shares the pattern, unless that is in the user's own arrays."""
        return wrap(self._storage.copied(self._transposed))

    def with_data(self, values: Any) -> "CSRArray":
        """A matrix that shares this one's pattern and plans, and shares `values` if they are on its device.

        From a tuned matrix it is tuned too, with the same choices and its own copy of `values`.
        """
        view = self._checked_values(values, "values")
        if view.device not in (CPU, self._storage.device):
            raise ValueError(f"values is on {view.device}, but the matrix is on {self.device}")
        if not isinstance(storage := self._storage, TunedStorage):
            return wrap(with_shared_values(storage, self._transposed, view, borrows=True), is_copy=False)
        array = copy_to(view, storage.device)
        if self._transposed:  # the choices belong to the stored pattern, so the values go back to its order
            with context_for(storage.device):
                array, given = array.copy(), array
                array[transposition_of(storage.pattern).sources] = given
                array = copy_to(view_of(array), storage.device)
        matrix = wrap(TunedStorage(storage.pattern, array, storage.choices))
        return matrix.T if self._transposed else matrix

    def tuned(self) -> "CSRArray":
        """A frozen copy, for a matrix that is multiplied many times.

        At the first product of each direction, type and range of widths, it races the formats that could
        win, and keeps the fastest.
        """
        return self if self._is_tuned else wrap(TunedStorage(self._pattern(), self._values()))

    def clear_cache(self) -> None:
        """Free the plans and the cached transpose. Products rebuild what they need, without tuning again."""
        self._storage.clear_cache()

    @property
    def mT(self) -> "CSRArray":
        return self.T

    def transpose(self, axes: Any = None, copy: bool = False) -> "CSRArray":
        """`A.T`, or a copy of it."""
        if axes is not None and (not hasattr(axes, "__len__") or tuple(axes) != (1, 0)):
            raise ValueError(f"axes must be None or (1, 0), not {axes!r}")
        return self.T.copy() if copy else self.T

    def reshape(self, *shape: Any, order: str = "C", copy: bool = False) -> "CSRArray":
        """A copy with two other extents. Without `copy`, a matrix that has them gives itself."""
        extents, order = reshaping.new_shape(self.shape, shape), checked_order(order)
        return self.tocsr(copy) if extents == self.shape else wrap(reshaping.reshaped(self._oriented, extents, order))

    def eliminate_zeros(self) -> None:
        """Drop the explicit zeros, in place. If there are any, the matrix gets new arrays and shares none."""
        if self._is_tuned:
            raise ValueError("zeros can't be eliminated from a tuned matrix, which is frozen; do so before tuning")
        if (storage := reshaping.pruned(self._storage)) is not self._storage:
            storage.reserved = self._storage.reserved
            (self if self._base is None else self._base)._hold(storage)

    def nonzero(self) -> tuple[Any, Any]:
        """The rows and the columns of the elements that are not zero, row by row."""
        return reshaping.nonzero(self._oriented)

    def __getitem__(self, key: Any) -> Any:
        """A copy of some rows and columns; or one element, or a dense vector of those at pairs of indices."""
        keys = key if isinstance(key, tuple) else (key,)
        return self._wrapped(select(self._oriented, [it if type(it) is slice else self._operand(it) for it in keys]))

    def __iter__(self) -> Iterator["CSRArray"]:
        return map(self.__getitem__, range(self.shape[0]))

    def dot(self, other: Any) -> Any:
        """`A @ other`, or for a scalar `A * other`."""
        return self @ other if number_in(other) is None else self * other

    def matvec(self, x: Any) -> Any:
        return self @ x

    def rmatvec(self, x: Any) -> Any:
        """The product of the conjugate transpose."""
        return self.conj(copy=False).T @ x

    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        """True, except for a matrix of bool, so that `if A == B` can't mislead."""
        if self.dtype.kind != "b":
            return True
        if self.shape != (1, 1):
            raise ValueError(
                f"the truth value of a boolean matrix of the shape {self.shape} is ambiguous; "
                "to test two matrices for equality, use (A != B).nnz == 0"
            )
        return bool(self._values().any())

    def __copy__(self) -> "CSRArray":
        return self if self._is_tuned else self.copy()

    def __deepcopy__(self, memo: dict[int, Any]) -> "CSRArray":
        return self.__copy__()

    def __getstate__(self) -> dict[str, Any]:
        arrays = exports.arrays_on(CPU, self._pattern(), self._values(), self.dtype)
        state = {"version": _PICKLE_VERSION, "arrays": arrays, "shape": self.shape, "cpu": self.device == "cpu"}
        return state | {"tuned": self._is_tuned}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A matrix from a GPU goes to the default device, so that it opens on any machine."""
        if state["version"] > _PICKLE_VERSION:
            raise ValueError(f"this pickle has format version {state['version']}, and needs a newer sparsegpu")
        matrix = CSRArray(state["arrays"], state["shape"], device="cpu" if state["cpu"] else None)
        self._hold((matrix.tuned() if state["tuned"] else matrix)._storage)

    @property
    def _place(self) -> str:
        return f"tuned, on {self.device}" if self._is_tuned else f"on {self.device}"

    @property
    def _vector_device(self) -> Device:
        return self._storage.device

    @property
    def _is_tuned(self) -> bool:
        return isinstance(self._storage, TunedStorage)

    @property
    def _oriented(self) -> Sparse:
        return Sparse(self._storage, self._base is not None)

    @property
    def _shared_handle(self) -> Handle:
        return self._handle if self._base is None else self._base._handle

    def _times(self, other: Any, on_left: bool, name: str, own_name: str) -> Any:
        transposed = self._base is not None
        if hasattr(other, "grad_fn"):
            import sparsegpu.torch.calls as calls  # only a program that has tensors pays for this import

            if calls.is_recorded(other) and other.layout is calls.STRIDED:
                return calls.multiply(self._shared_handle, transposed != on_left, other, on_left)
        elif hasattr(other, "aval") and is_traced(other):
            from sparsegpu.jax.calls import multiply  # as above, for a program that has JAX's tracers

            return multiply((self._storage, transposed), other, on_left, own_name, name)
        storage = self._storage
        if storage.is_unused and not (transposed or on_left) and (result := first_product(storage, other)) is not None:
            return result

        def compute(recorder: Recorder | None) -> Any:
            if isinstance(operand := self._operand(other), Sparse):
                factors = (operand, self._oriented) if on_left else (self._oriented, operand)
                products.check_extents(*factors, "the left operand", "the right operand")
                return wrap(products.to_sparse(*factors))
            if isinstance(other, numbers.Number):
                raise ScalarOperandError(f"{name} must be a dense or sparse array, not a scalar; use * to scale")
            if not has_elements(other) and hasattr(other, "__matmul__" if on_left else "__rmatmul__"):
                return NotImplemented
            return product_of((storage, transposed), operand, on_left, own_name, name).compute(recorder)

        return replayed(storage.replays, (transposed, on_left), (other,), None, compute)

    def _moments(self) -> tuple[Any, Any]:
        return products.precise_gram(self._oriented), self.sum(0, dtypes.precise(self.dtype))

    def _hold(self, storage: Storage) -> None:
        self._storage, self._handle = storage, Handle(storage)

    def _exposed(self) -> Any:
        self._handle.make_writable()
        return self._storage.expose()

    def _operand(self, other: Any) -> Any:
        if not is_matrix(other):
            return other
        return on_one_device([other], OTHER, self._storage.device)[0]

    def _wrapped(self, result: Any) -> Any:
        return wrap(result) if isinstance(result, Storage) else result

    def _pattern(self) -> Pattern:
        return self._storage.pattern_for(self._transposed)

    def _values(self) -> Any:
        return self._storage.copy_of_values(self._transposed)

    def _checked_values(self, values: Any, name: str) -> View:
        view = as_view(values, name)
        if view.shape != (self.nnz,):
            raise ValueError(f"{name} has the shape {view.shape}, but the matrix has {self.nnz} stored entries")
        return view


def wrap(storage: Storage, is_copy: bool = True) -> CSRArray:
    """For new storage. A copy must not change with the arrays that a user shared with its original."""
    if is_copy:
        storage.pattern = storage.pattern.unshared()
    matrix = object.__new__(CSRArray)
    matrix._hold(storage)
    return matrix


def is_matrix(operand: Any) -> bool:
    """Whether it is a sparse one: ours, SciPy's, CuPy's or PyTorch's."""
    return isinstance(operand, CSRArray) or is_sparse(operand)


def on_one_device(sources: list[Any], name: str, device: Device | None = None) -> list[Sparse]:
    """Those that are no `CSRArray` become one, on `device` or else on the device of those that are."""
    for source in sources:
        if isinstance(source, CSRArray) and source._storage.device is not (device := device or source._storage.device):
            raise ValueError(f"{name} is on {source.device}, but the matrix is on {device}")
    matrices = []
    for source in sources:
        matrices.append((source if isinstance(source, CSRArray) else CSRArray(source, device=device))._oriented)
        device = matrices[-1].storage.device
    return matrices


def checked_matrix(matrix: Any, name: str) -> CSRArray:
    if not isinstance(matrix, CSRArray):
        raise TypeError(f"{name} must be a CSRArray, not {type(matrix).__name__}")
    return matrix


def checked_order(order: str) -> str:
    if order not in ("C", "F"):
        raise ValueError(f"order must be 'C' or 'F', not {order!r}")
    return order
