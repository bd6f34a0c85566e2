"""Products between column-major matrices, with a thread for each row."""

import numpy as np
import pytest
import scipy.sparse
from support import EXACT, FLOATING, assert_product, assert_same, host, put, random_dense, with_row_lengths

import sparsegpu as sg
from sparsegpu.product.kernels.direct import column_major
from sparsegpu.product.kernels.nvidia import transient

pytestmark = pytest.mark.gpu

S = with_row_lengths([0, 1, 3, 9, 4, 0, 5, 2, 30] * 35, 203)


@pytest.fixture
def runs(monkeypatch):
    """Notes each product that takes the kernel, which any size does here."""
    made, run = [], column_major.ColumnMajor.run
    monkeypatch.setattr(column_major.ColumnMajor, "run", lambda *arguments: made.append(run(*arguments)))
    monkeypatch.setattr(column_major, "FEWEST_ELEMENTS", 0)
    monkeypatch.setattr(transient, "suits", lambda problem: False)
    return made


@pytest.fixture
def forced(runs, monkeypatch):
    monkeypatch.setattr(column_major, "MOST_LINES", np.inf)
    yield
    assert runs


def gpu(shape, dtype="float32", order="F", seed=1):
    return put(random_dense(shape, dtype, order, seed), "cuda")


def band(size):
    return scipy.sparse.diags_array([1.0, 2, 3], offsets=[0, 1, 2], shape=(size, size), dtype="float32").tocsr()


@pytest.mark.parametrize("width", [2, 3, 8, 21, 150])
@pytest.mark.parametrize("is_tuned", [False, True])
def test_any_width_in_both_directions(forced, runs, width, is_tuned):
    matrix = sg.CSRArray(S).tuned() if is_tuned else sg.CSRArray(S)
    b, x, old = gpu((203, width)), gpu((width, 315), order="C"), random_dense((315, width), order="F", seed=2)
    assert_product(sg.matmul(matrix, b, put(old * np.nan, "cuda")), S, b)
    assert_product(sg.matmul(matrix, b, put(old, "cuda"), alpha=-2, beta=0.5), S, b, -2, 0.5, old)
    assert_product(x @ matrix, x, S)
    assert len(runs) == 3


@pytest.mark.parametrize("dtype", FLOATING, ids=str)
def test_every_floating_type(forced, dtype):
    a = ((S.toarray() != 0) * random_dense(S.shape, dtype)).astype(dtype)
    x, old = gpu((11, 315), dtype, "C"), random_dense((11, 203), dtype, seed=2)
    alpha = 1 - 2j if dtype.kind == "c" else 1.5
    assert_product(sg.matmul(x, sg.CSRArray(a), put(old, "cuda"), alpha=alpha, beta=0.5), x, a, alpha, 0.5, old)


@pytest.mark.parametrize("dtype", EXACT, ids=str)
def test_every_exact_type(forced, dtype):
    a, x = (S.toarray() != 0) * random_dense(S.shape, dtype), random_dense((11, 315), dtype)
    assert_same(put(x, "cuda") @ sg.CSRArray(a), x @ a)


def test_mixed_types_in_reversed_parts_of_larger_arrays(forced):
    big, frame = random_dense((20, 400), "float16"), random_dense((20, 300), "float64", seed=2)
    source, target = np.s_[12:1:-1, 3:318], np.s_[18:7:-1, 1:204]
    sg.matmul(put(big, "cuda")[source], sg.CSRArray(S), (written := put(frame, "cuda"))[target], beta=2)
    assert_product(host(written[target]).astype("float32"), big[source], S, 1, 2, frame[target])
    frame[target] = host(written[target])
    assert_same(written, frame)


def test_stacked_operands(forced):
    x = random_dense((3, 4, 315))
    assert_product(host(put(x, "cuda") @ sg.CSRArray(S)).reshape(12, -1), x.reshape(12, -1), S)


def test_non_finite_values_reach_only_connected_results(forced):
    s, x = S.copy(), random_dense((9, 315))
    s.data[0], s.data[-1], x[0, 1], x[:, 0], x[-1, -2] = 0, np.inf, np.inf, np.nan, -np.inf
    np.testing.assert_allclose(host(put(x, "cuda") @ sg.CSRArray(s)), x @ s, atol=1e-4)


def test_blocks_loop_beyond_the_limits_of_a_grid(forced, monkeypatch):
    monkeypatch.setattr(column_major, "MOST_GRID_ROWS", 1)
    monkeypatch.setattr(column_major, "plan_columns", column_major.plan_columns.__wrapped__)
    x = gpu((300, 203), order="C")
    assert_product(x @ sg.CSRArray(S).T, x, S.T)


def test_the_lines_that_a_warp_touches():
    def lines(s):
        return 32 * column_major.lines_per_row(sg.CSRArray(s)._pattern(), None)

    assert lines(band(6400)) == pytest.approx(1 + 2 + 2, abs=0.05)
    assert lines(scipy.sparse.csr_array((np.ones(640), 32 * np.arange(640), np.arange(641)))) == 32


def test_it_is_chosen_for_short_rows_with_neighbouring_columns(runs):
    s, x = band(5000), gpu((4, 5000), order="C")
    with_a_hub = s.tolil()
    with_a_hub[:100, 7] = 1
    order = np.random.default_rng(0).permutation(5000)
    for other in s[order][:, order], with_a_hub.tocsr():
        assert_product(x @ sg.CSRArray(other), x, other)
    assert_product(sg.CSRArray(s) @ x.T, s, x.T)  # the result is in C order
    before = host(x)
    assert_product(sg.matmul(x, sg.CSRArray(s), x), before, s)
    assert not runs
    assert_product(x @ sg.CSRArray(s), x, s)
    assert runs and "column-major" in str(sg.explain(x, sg.CSRArray(s)))


def test_a_small_product_does_not_wait_to_choose(monkeypatch):
    monkeypatch.setattr(column_major, "lines_per_row", None)
    x = gpu((4, 5000), order="C")
    assert_product(x @ sg.CSRArray(band(5000)), x, band(5000))
