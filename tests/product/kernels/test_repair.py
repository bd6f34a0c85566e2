"""The repair of a product that multiplied padding by an Inf or NaN."""

import numpy as np
import pytest
from forcing import forcing
from support import assert_same, host, put, random_dense, with_row_lengths

import sparsegpu as sg
from sparsegpu.product.kernels.interface import Operands
from sparsegpu.product.kernels.nvidia.repair import repair
from sparsegpu.runtime.arrays import view_of
from sparsegpu.runtime.context import LaunchContext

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


@pytest.fixture
def finite_workspace(monkeypatch):
    """So that a sum of what was never written can't pass for a NaN."""
    allocate = LaunchContext.allocate

    def zeroed(context, size):
        context.zero(pointer := allocate(context, size), size)
        return pointer

    monkeypatch.setattr(LaunchContext, "allocate", zeroed)


@pytest.mark.parametrize("name", ["structured", "dense"])
@pytest.mark.parametrize("lengths", [[6000] + [30] * 40, [6000] * 25], ids=["one split row", "all split"])
@pytest.mark.parametrize("source", ["value", "operand"])
def test_a_split_row_that_is_rightly_not_finite_stays_so(finite_workspace, name, lengths, source):
    for row in 0, len(lengths) - 1:
        s, b = with_row_lengths(lengths, 6000), random_dense((6000, 16))
        entry = s.indptr[row + 1] - 1  # in a column too rare for the tiles
        if source == "value":
            s.data[entry] = np.inf
        else:
            b[s.indices[entry], :2] = np.inf, np.nan
        with forcing(name):
            np.testing.assert_allclose(host(sg.CSRArray(s).tuned() @ put(b, "cuda")), s @ b, atol=2e-3)
