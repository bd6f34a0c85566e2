"""Shapes that have a way of their own, since the usual one would take many times as long."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse
from forcing import forcing
from support import BFLOAT16, EXACT, assert_product, assert_same, host, precise, put, random_dense, with_row_lengths
from tensors import assert_close

import sparsegpu as sg
from sparsegpu.product.dispatch import multiply
from sparsegpu.product.kernels import sampled
from sparsegpu.runtime.arrays import View, view_of

FEW = with_row_lengths([2, 0, 900, 1, 0, 33], 40_001)  # few of its columns have entries
HUB = with_row_lengths([0, 1, 9000, 3, 0, 300], 9001)

pytestmark = pytest.mark.gpu


def workspace_of(cupy, run):
    run()
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        result = run()
    return pool.total_bytes() - getattr(result, "nbytes", 0)


@pytest.mark.parametrize("tuned", [False, True])
@pytest.mark.parametrize("where", [np.s_[:, :], np.s_[::-1, ::-2], np.s_[:, 3:4]], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
def test_few_rows_of_an_f_order_operand_are_read_where_they_lie(cupy, dtype, where, tuned):
    b = put(random_dense((40_001, 37), dtype, "F"), "cuda")[where]
    matrix = sg.CSRArray(FEW).tuned() if tuned else sg.CSRArray(FEW)
    assert_product(matrix @ b, FEW, b)
    assert workspace_of(cupy, lambda: matrix @ b) < 40_001


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("width", [2, 7, 20])
def test_a_nearly_empty_product_is_written_where_it_lies(cupy, width, order):
    matrix, x = sg.CSRArray(FEW), put(random_dense((width, 6), order=order), "cuda")
    old = random_dense((width, 40_001), seed=3)
    assert_product(sg.matmul(x, matrix, put(old, "cuda"), alpha=2, beta=-3), x, FEW, 2, -3, old)
    assert workspace_of(cupy, lambda: x @ matrix) < 40_001


def test_a_nearly_empty_product_with_a_hub_and_an_out_that_overlaps():
    rows = np.r_[np.full(2000, 5), np.arange(0, 30_000, 100)]
    s = scipy.sparse.csr_array((np.ones(len(rows), "float32"), (rows, np.arange(len(rows)) * 13)), (30_000, 30_000))
    b = random_dense((30_000, 3), order="F")
    assert_product(sg.matmul(sg.CSRArray(s), put(b, "cuda"), order="F"), s, b)
    assert_product(sg.matmul(sg.CSRArray(s), both := put(b, "cuda"), both), s, b)


@pytest.mark.parametrize("reduce", ["max", "min"])
@pytest.mark.parametrize("dtype", [*EXACT, "float16", "float32", "float64"], ids=str)
def test_an_extreme_over_a_row_that_is_split_over_blocks(dtype, reduce):
    b, pattern = random_dense((9001, 6), dtype), HUB.toarray() != 0
    if b.dtype.kind == "f":
        b[:, 0], b[:, 1], b[HUB.indices[5000], 2] = -np.inf, np.inf, np.nan
    elif b.dtype.kind != "b":
        b[:, 0], b[:, 1] = np.iinfo(dtype).min, np.iinfo(dtype).max
    expected = [getattr(b[row], reduce)(0) if row.any() else np.zeros(6, dtype) for row in pattern]
    assert_same(sg.matmul(sg.CSRArray(pattern.astype(dtype)), put(b, "cuda"), reduce=reduce), expected)


@pytest.mark.parametrize("reduce", ["max", "min"])
def test_an_empty_row_among_like_rows_that_are_all_split_over_blocks(reduce):
    s, b = with_row_lengths([3000, 0, 3000, 3000], 3000), random_dense((3000, 64))
    matrix, out, winners = (
        sg.CSRArray(s),
        put(np.ones((4, 64), "float32"), "cuda"),
        put(np.ones((4, 64), "int32"), "cuda"),
    )
    assert "in order:\n    4 rows" in (plan := sg.explain(matrix, b)) and "split over blocks" in plan
    terms = s.toarray()[..., None] * b
    assert_same(sg.matmul(matrix, b, reduce=reduce), getattr(terms, reduce)(1))
    dense = view_of(put(b, "cuda"))
    with matrix._storage.context() as context:
        multiply(context, matrix._oriented, dense, view_of(out), reduce=reduce, winners=view_of(winners))
    assert_same(out, getattr(terms, reduce)(1))
    assert_same(winners, np.where([[1], [0], [1], [1]], getattr(terms, f"arg{reduce}")(1), -1).astype("int32"))


@pytest.mark.parametrize("width", [1, 5, 16])
@pytest.mark.parametrize("columns", [2045, 2048])
def test_a_row_of_inf_and_odd_extents_in_the_dense_format(columns, width):
    s = with_row_lengths([0, 2000, 400, 3, 700, 0, 90], columns)
    s.data = s.data.astype("float16").astype("float32")
    b = random_dense((columns, width), "float16")
    with forcing("dense"):
        matrix = sg.CSRArray(s, dtype="float16").tuned()
        assert_product(clean := matrix @ put(b, "cuda"), s, b)
    b[5] = np.inf
    result, expected = host(matrix @ put(b, "cuda")), s @ b.astype("float32")
    assert 0 < np.isinf(expected).sum() < expected.size
    np.testing.assert_allclose(result, expected, 2e-3, 2e-3)
    np.testing.assert_allclose(result[np.isfinite(expected)], host(clean)[np.isfinite(expected)], 2e-3, 2e-3)


def assert_sampled(matrix, s, x, y):
    found, (rows, columns), (x, y) = sg.sddmm(matrix, x, y).data, s.nonzero(), (host(x), host(y))
    if found.dtype in EXACT:
        assert_same(found, (x @ y)[rows, columns])
    else:
        x, y = precise(x), precise(y)
        assert_close(found, (x @ y)[rows, columns], (abs(x) @ abs(y))[rows, columns])


@pytest.mark.parametrize("depth", [512, 1001, 20_000])
@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "float32", "complex128"])
def test_a_deep_sddmm_with_few_entries_is_split_over_blocks(dtype, depth):
    s = with_row_lengths([0, 5, 1, 9], 11)
    x, y = (put(random_dense((rows, depth), dtype, seed=rows), "cuda") for rows in s.shape)
    assert_sampled(sg.CSRArray(s), s, x, y.T)


@pytest.mark.parametrize("orders", ["CF", "FC"])
@pytest.mark.parametrize("types", [("float16",) * 2, ("float32",) * 2, ("int8", "float64"), ("complex64", "float32")])
def test_sddmm_from_the_whole_product_in_bands(monkeypatch, types, orders):
    monkeypatch.setattr(sampled, "is_whole_product_cheaper", lambda *_: True)
    monkeypatch.setattr(sampled, "_BAND_BYTES", 9000)
    s = with_row_lengths([0, 50, 1, 90, 0] * 13, 91)
    x, y = (put(random_dense(*it), "cuda") for it in zip([(65, 300), (300, 91)], types, orders, strict=True))
    assert_sampled(sg.CSRArray(s), s, x, y)


def test_the_whole_product_is_for_deep_sums_at_many_entries():
    def cheaper(density, depth, dtype="float32"):
        pattern = sg.CSRArray(scipy.sparse.random_array((256, 256), density=density, rng=0))._pattern()
        factor = View(0, (256, depth), (4 * depth, 4), np.dtype(dtype), pattern.device, None)
        return sampled.is_whole_product_cheaper(pattern, factor, factor, factor.dtype)

    assert cheaper(0.3, 1 << 18) and not any([cheaper(0.3, 64), cheaper(0.02, 1 << 18), cheaper(0.3, 1 << 18, "int32")])


@pytest.mark.parametrize("architecture", [75, 80])
def test_the_whole_product_in_bfloat16_needs_a_gpu_on_which_cublas_has_it(monkeypatch, architecture):
    pattern = sg.CSRArray(np.ones((256, 256)))._pattern()
    factor = View(0, (256, 1 << 18), (1 << 19, 2), BFLOAT16, pattern.device, None)
    monkeypatch.setattr(pattern.device, "hardware", replace(pattern.device.hardware, architecture=architecture))
    assert sampled.is_whole_product_cheaper(pattern, factor, factor, BFLOAT16) == (architecture == 80)


@pytest.mark.parametrize("depth", [3, 40, 600])
def test_sddmm_reads_few_rows_of_a_wide_factor_where_they_lie(cupy, depth):
    x, y, matrix = put(random_dense((6, depth)), "cuda"), put(random_dense((depth, 40_001)), "cuda"), sg.CSRArray(FEW)
    assert_sampled(matrix, FEW, x, y)
    assert workspace_of(cupy, lambda: sg.sddmm(matrix, x, y)) < y.nbytes / 20
