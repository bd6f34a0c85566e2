"""Matches a matrix with a dense operand on either side, as `numpy.matmul` does."""

from typing import Any

from sparsegpu.runtime.libraries import as_view
from sparsegpu.runtime.views import View
from sparsegpu.sparse.product import Product
from sparsegpu.sparse.storage import Oriented, shape_of


def _dense_operand(operand: Any, name: str) -> View:
    view = operand if isinstance(operand, View) else as_view(operand, name)
    if not view.shape:
        raise ValueError(f"{name} must have at least 1 dimension, but it is a scalar")
    return view


def sparse_times_dense(matrix: Oriented, operand: Any, matrix_name: str, name: str) -> Product:
    dense = _dense_operand(operand, name)
    axis, columns = max(len(dense.shape) - 2, 0), shape_of(*matrix)[1]
    if dense.shape[axis] != columns:
        raise ValueError(f"{name} has {dense.shape[axis]} rows, but {matrix_name} has {columns} columns")
    return Product(*matrix, dense, axis, name)


def dense_times_sparse(operand: Any, matrix: Oriented, name: str, matrix_name: str) -> Product:
    """`Cᵀ = Bᵀ Aᵀ` puts the sparse operand on the left."""
    dense = _dense_operand(operand, name)
    axis, rows = len(dense.shape) - 1, shape_of(*matrix)[0]
    if dense.shape[axis] != rows:
        raise ValueError(f"{name} has {dense.shape[axis]} columns, but {matrix_name} has {rows} rows")
    return Product(matrix[0], not matrix[1], dense, axis, name)
