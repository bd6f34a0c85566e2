"""Column-major results that are written in place, and operands whose rows are padded."""

import numpy as np
import pytest
from forcing import forcing
from support import assert_product, assert_same, host, put, random_dense, with_row_lengths

import sparsegpu as sg
from sparsegpu.product.kernels import padding

pytestmark = pytest.mark.gpu

ALIKE = with_row_lengths([5, 0, 7, 6] * 525 + [3], 90)
SPLIT = with_row_lengths([0, 1, 3, 33, 200, 2503] * 9, 2503)


def only_plan(matrix):
    (plan,) = matrix._storage.plans._entries.values()
    return plan


@pytest.fixture
def always_padding(monkeypatch):
    for name in "READS_FOR_LOADS", "READS_FOR_LINES", "LEAST_BYTES":
        monkeypatch.setattr(padding, name, 0)
    monkeypatch.setattr(padding, "WORKSPACE_SHARE", np.inf)


@pytest.mark.parametrize(("dtype", "width"), [("f4", 32), ("f4", 135), ("f2", 40), ("c16", 33)])
def test_rows_in_order_are_turned_in_shared_memory(dtype, width):
    s = ALIKE.toarray().astype(dtype)
    matrix, b, frame = sg.CSRArray(s), random_dense((90, width), dtype, "F"), random_dense((2104, 140), dtype, "F", 2)
    written, where = put(frame, "cuda"), np.s_[1:2102, :width]
    sg.matmul(matrix, put(b, "cuda"), written[where], alpha=-2, beta=0.5)
    assert_product(written[where], s, b, -2, 0.5, frame[where])
    frame[where] = host(written[where])
    assert_same(written, frame)
    assert not only_plan(matrix).copies.why_stage and only_plan(matrix).copies.launcher._plan.shape.stores_columns


@pytest.mark.parametrize(("name", "longest"), [("grouped by 3", 20), ("grouped by 4", 20), ("resident", 64)])
def test_tuned_formats_write_columns_in_place(name, longest):
    """A group must be short enough for one warp on any GPU, and resident tiles need long rows."""
    columns = longest * 3 // 2
    s = with_row_lengths([longest - 4, longest, longest - 9] * 700 + [longest - 6], columns)
    b = random_dense((columns, 32))
    with forcing(name):
        matrix = sg.CSRArray(s).tuned()
        result = sg.matmul(matrix, put(b, "cuda"), put(np.full((2101, 32), np.nan, "f4", "F"), "cuda"))
        assert not only_plan(matrix).copies.why_stage
        assert_same(result, host(matrix @ put(b, "cuda")))
        assert f"Kernel: {name.split()[0]}" in sg.explain(matrix, put(b, "cuda"))
    assert_product(result, s, b)


@pytest.mark.parametrize(("dtype", "width"), [("f4", 3), ("f4", 17), ("f4", 44), ("f2", 3), ("f2", 21), ("f8", 5)])
@pytest.mark.parametrize("order", "CF")
def test_padded_rows_give_every_column_and_no_more(always_padding, dtype, width, order):
    s, b = SPLIT.toarray().astype(dtype), random_dense((2503, width), dtype, order)
    matrix, frame = sg.CSRArray(s), random_dense((54, 48), dtype, seed=2)
    first = host(matrix @ put(b, "cuda"))
    assert_product(first, s, b)
    assert_same(matrix @ put(b, "cuda"), first)
    assert ("padded" in sg.explain(matrix, put(b, "cuda"))) == (order == "C")
    written = put(frame, "cuda")
    sg.matmul(matrix, put(b, "cuda"), written[:, :width], beta=2)
    assert_product(written[:, :width], s, b, 1, 2, frame[:, :width])
    assert_same(written[:, width:], frame[:, width:])


@pytest.mark.parametrize("name", ["gather", "grouped by 3", "resident"])
def test_tuned_formats_take_padded_rows_and_stacks(always_padding, name):
    b = random_dense((3, 2503, 7))
    with forcing(name):
        matrix = sg.CSRArray(SPLIT).tuned()
        assert_product(matrix @ put(b[0], "cuda"), SPLIT, b[0])
        assert_product(matrix @ put(b, "cuda"), SPLIT.toarray(), b)


@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_what_lies_beyond_the_last_column_reaches_no_result(reduce):
    b, matrix = random_dense((2503, 8)), sg.CSRArray(SPLIT)
    b[:, 5:] = np.nan
    expected = sg.matmul(sg.CSRArray(SPLIT, device="cpu"), b[:, :5], reduce=reduce)
    np.testing.assert_allclose(host(sg.matmul(matrix, put(b, "cuda")[:, :5], reduce=reduce)), expected, atol=1e-4)
