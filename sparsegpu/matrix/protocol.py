"""What `CSRArray`, `StreamedCSR` and `DistributedCSR` share, and all that the solvers ask of a matrix."""

from typing import Any, ClassVar, Self, cast

from sparsegpu.matrix.methods.operands import has_elements
from sparsegpu.runtime.devices import Device
from sparsegpu.runtime.dtypes import DType


class _StorageOfBase:
    """A transposed view holds none itself, since its base's may be replaced."""

    def __get__(self, view: Any, kind: type) -> Any:
        return self if view is None else view._base._storage


class Matrix:
    __array_ufunc__: Any = None  # makes NumPy, CuPy and Dask leave `X @ A` to us

    _storage: Any = _StorageOfBase()  # which has the `shape`, `dtype` and `nnz`
    _base: Self | None = None  # the matrix of which this is the transposed view
    _view_class: ClassVar[Any]  # our own: a user's subclass may need attributes that a view would lack

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._view_class = getattr(cls, "_view_class", cls)

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self._storage.shape
        return (columns, rows) if self._transposed else (rows, columns)

    @property
    def ndim(self) -> int:
        return 2

    @property
    def dtype(self) -> DType:
        return cast(DType, self._storage.dtype)

    @property
    def nnz(self) -> int:
        """The number of stored entries, explicit zeros and any duplicates included."""
        return int(self._storage.nnz)

    @property
    def T(self) -> Self:
        """The transpose, as a view that follows this matrix's values."""
        if self._base is not None:
            return self._base
        view: Self = object.__new__(self._view_class)
        view._base = self
        return view

    def __matmul__(self, other: Any) -> Any:
        return self._times(other, False, "the right operand", "the left operand")

    def __rmatmul__(self, other: Any) -> Any:
        return self._times(other, True, "the left operand", "the right operand")

    def __eq__(self, other: Any) -> Any:
        if other is not self and has_elements(other):
            raise TypeError(f"a {type(self).__name__} can't be compared element by element; compare its source")
        return NotImplemented

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        (rows, columns), kind = self.shape, self._view_class.__name__
        return f"<{kind} {rows} x {columns}, {self.nnz} stored entries of {self.dtype}, {self._place}>"

    @property
    def _transposed(self) -> bool:
        return self._base is not None

    @property
    def _place(self) -> str:
        raise NotImplementedError

    @property
    def _vector_device(self) -> Device:
        """Where a solver should keep its vectors."""
        raise NotImplementedError

    def _times(self, other: Any, on_left: bool, name: str, own_name: str) -> Any:
        """The product with a dense operand, which is `on_left` or on the right. The names are for errors."""
        raise NotImplementedError

    def _moments(self) -> tuple[Any, Any] | None:
        """`A.T @ A` and the column sums, in double precision on the `_vector_device`; None if one pass can't do it."""
        return None

    def _computed(self, result: Any) -> Any:
        """The values of a product, which may be lazy."""
        return result
