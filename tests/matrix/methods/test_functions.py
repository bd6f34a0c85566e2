"""Functions of one matrix, and of a matrix and a number, against NumPy on the stored values."""

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse
from everyday import FUNCTIONS, assert_near, is_emulated
from support import BFLOAT16, EXACT, FLOATING, assert_holds, assert_same, host, precise, put

import sparsegpu as sg

REAL_ONLY = {"floor", "ceil", "trunc", "deg2rad", "rad2deg"}


def one_row(values, device):
    """It stores them all, zeros too."""
    return sg.CSRArray((values, np.arange(len(values)), [0, len(values)]), device=device)


def awkward(dtype):
    if dtype in EXACT:
        return np.array([0, 1, 2, 5, -3 * (dtype.kind == "i")]).astype(dtype)
    values = np.array([0, 0.5, -0.75, 1.5, 2.5, -7.25])
    if dtype.kind == "c":  # NumPy's own complex functions lose their digits near 0
        return (values * (1 - 0.5j)).astype(dtype)
    tiny = 90 * float(ml_dtypes.finfo(dtype).smallest_subnormal)
    return np.append(values, [tiny, -tiny, 1e-4, 1, -1, np.inf, np.nan]).astype(dtype)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_of_each_stored_value(device, name):
    types = [np.dtype("float64")] + [np.dtype("float32")] * (name in FUNCTIONS[:4])
    for dtype in types if is_emulated(device) else FLOATING + EXACT:
        matrix = one_row(values := awkward(dtype), device)
        if (dtype.kind == "c" and name in REAL_ONLY) or (dtype.kind, name) == ("b", "sign"):
            with pytest.raises(TypeError, match=f"{name} is not defined for a matrix of {dtype}"):
                getattr(matrix, name)()
            continue
        with np.errstate(all="ignore"):
            kind, expected = getattr(np, name)(values).dtype, getattr(np, name)(precise(values))
        kind = dtype if dtype in FLOATING else np.dtype("float32") if kind == "float16" else kind
        for result in getattr(matrix, name)(), getattr(np, name)(matrix.T).T:
            assert result.dtype == kind
            assert_near(result.data, expected.astype(kind))
            assert_same(host(result.data) == 0, expected.astype(kind) == 0)


def test_denormals_count_as_numbers_everywhere(device):
    dense = np.array([[1e-42, 0, -3e-45], [0, 2e-40, 0], [-1e-42, 0, 0]], "float32")
    matrix, eye = sg.CSRArray(dense, device=device), sg.eye_array(3, dtype="float32", device=device)
    for call in abs, lambda x: x * 2, lambda x: x / 0.5, lambda x: x + x.T, lambda x: x > 0, lambda x: x.astype(bool):
        assert_holds(call(matrix), call(dense))
    for same in matrix @ eye, matrix.multiply(np.ones(3, "float32")), matrix**1, sg.kron(eye[:1, :1], matrix):
        assert_holds(same, dense)
    assert_holds(matrix.maximum(0), np.maximum(dense, 0))
    assert_holds(sg.vstack([matrix], dtype="float64"), dense.astype("float64"))
    for axis in 0, 1:
        assert_same(matrix.max(axis), dense.max(axis))
        assert_same(matrix.argmin(axis), dense.argmin(axis))
        assert_same(matrix.count_nonzero(axis), np.count_nonzero(dense, axis))
    assert_same(matrix[matrix != 0], dense[dense != 0])
    assert_same(matrix.trace(), dense.trace())


@pytest.mark.parametrize("dtype", ["int16", "float32", "complex128"])
def test_rounding_goes_to_even_as_in_numpy(device, dtype):
    values = np.array([0.5, 1.5, -2.5, 0.125, 15, 25, -1234.567]) * (1 + 3j if dtype == "complex128" else 1)
    matrix = one_row(values := values.astype(dtype), device)
    for decimals in 0, 2, -1:
        assert_same(round(matrix, decimals).data, values.round(decimals))


def test_parts_and_magnitudes_of_complex_numbers(device):
    values = np.array([3 + 4j, -2j, 3e30 + 4e30j, 3e-30 - 4e-30j], "complex64")
    matrix = one_row(values, device)
    assert_near(abs(matrix).data, abs(values))
    for found, expected in (matrix.real, values.real), (matrix.imag, values.imag), (matrix.conj(), values.conj()):
        assert_same(found.data, expected)


def test_powers(device):
    values = np.array([2, -3, 0, 100], "int8")
    matrix = one_row(values, device)
    assert_same((matrix**3).data, values**3)
    assert_same(matrix.power(2, "int32").data, values.astype("int32") ** 2)
    with np.errstate(all="ignore"):
        assert_near(matrix.power(-1, float).data, 1 / values)
        assert_near((matrix**0.5).data, values**0.5)
    with pytest.raises(ValueError, match="integers have no negative powers"):
        matrix**-1


@pytest.mark.parametrize("dtype", ["float16", BFLOAT16, "float32"], ids=str)
def test_a_floating_matrix_keeps_its_precision_under_a_factor(device, dtype):
    dense = np.array([[3, 0, -1]], dtype)
    matrix, half = sg.CSRArray(dense, device=device), (dense.astype(float) / 2).astype(dtype)
    for result in matrix * 0.5, np.float64(0.5) * matrix, matrix / 2, matrix / put(np.array(2.0), device):
        assert_holds(result, half)
    assert_holds(matrix.multiply(0.5), half)
    assert_holds(matrix.multiply(np.float64(0.5)), half)
    assert_holds(matrix.multiply(np.array(0.5)), half.astype("float64"))


def test_a_bound_that_fills_the_matrix_warns_at_the_callers_line(device):
    matrix = sg.CSRArray(dense := np.array([[3.0, 0, -1, np.nan]]), device=device)
    for name, bound in ("maximum", 1), ("minimum", -0.5), ("maximum", np.nan):
        with pytest.warns(scipy.sparse.SparseEfficiencyWarning, match="fills the result") as caught:
            assert_holds(getattr(matrix, name)(bound), getattr(np, name)(dense, bound))
        assert [it.filename for it in caught] == [__file__]
