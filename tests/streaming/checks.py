"""What every matrix in blocks must get right."""

import numpy as np
from support import assert_product, assert_same, precise, put, random_dense

import sparsegpu as sg


def assert_all_products(matrix, dense, device="cpu", width=3, order="C"):
    (rows, columns), dtype = dense.shape, dense.dtype
    b, g = random_dense((columns, width), dtype, order), random_dense((rows, width), dtype, order)
    assert_product(matrix @ put(b, device), dense, b)
    assert_product(matrix.T @ put(g, device), dense.T, g)
    assert_product(put(g.T, device) @ matrix, g.T, dense)
    assert_product(put(b.T, device) @ matrix.T, b.T, dense.T)


def assert_statistics(matrix, dense, device):
    """Also of its transpose. The values are NumPy's in double precision, and the types a CSRArray's."""
    model, wide = sg.CSRArray(dense, device="cpu"), precise(dense)
    tolerance = {2: 1e-2, 4: 2e-7, 8: 1e-13}[model.var().dtype.itemsize]
    for own, full in (matrix, wide), (matrix.T, wide.T):
        for axis in None, 0, -1:
            for name, options in ("sum", {}), ("mean", {}), ("var", {"ddof": 1}):
                found, expected = getattr(own, name)(axis, **options), getattr(full, name)(axis, **options)
                assert (found.dtype, found.shape) == (getattr(model, name)().dtype, expected.shape)
                assert isinstance(found, np.ndarray | np.generic) == (device == "cpu")
                np.testing.assert_allclose(precise(found), expected, tolerance, 1e-13)
            assert_same(own.getnnz(axis), np.count_nonzero(full, axis))
        assert own.gram().dtype == dense.dtype and type(own.getnnz()) is int
        assert_product(own.gram(), full.T, full)
