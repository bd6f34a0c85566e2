"""The repair of a product that multiplied padding by an Inf or NaN."""

import numpy as np
import pytest
from support import assert_same, host, put, random_dense, with_row_lengths

import sparsegpu as sg
from sparsegpu.product.kernels.interface import Operands
from sparsegpu.product.kernels.nvidia.repair import repair
from sparsegpu.runtime.arrays import view_of

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("clue", ["", "row"])
@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
@pytest.mark.parametrize(
    ("lengths", "width"), [([0, 9, 1500, 40] * 9 + [2], 44), ([3, 0, 40], 4099)], ids=["tall", "wide"]
)
def test_only_results_that_are_not_finite_are_made_again(lengths, width, orders, clue):
    s = with_row_lengths(lengths, max(lengths) + 7)
    b = random_dense((s.shape[1], width), order=orders[0])
    b[s.indices[0], 0], b[5, 17], b[-1, -1] = np.inf, np.nan, -np.inf
    with np.errstate(invalid="ignore"):
        spoiled, expected = np.array(2 * s.toarray() @ b, order=orders[1]), 2 * (s @ b)
    storage, dense, out = sg.CSRArray(s)._storage, put(b, "cuda"), put(spoiled, "cuda")
    with storage.context() as context:
        operands = Operands(storage.pattern, storage.values.view, view_of(dense), view_of(out), 2)
        repair(context, operands, clue)
    result, is_finite = host(out), np.isfinite(expected)
    assert_same(result[np.isfinite(spoiled)], spoiled[np.isfinite(spoiled)])
    assert_same(result[~is_finite], expected[~is_finite])
    np.testing.assert_allclose(result[is_finite], expected[is_finite], atol=5e-4)
