"""A result shares the pattern where that stays, and never the values."""

import numpy as np
import pytest
from support import assert_holds, host, put

import sparsegpu as sg

KEEPING = {
    "multiple": lambda A: A * 1,
    "quotient": lambda A: A / 1,
    "power": lambda A: A**1,
    "function": np.sqrt,
    "floor": np.floor,
    "round": round,
    "abs": abs,
    "real": lambda A: A.real,
    "imag": lambda A: A.imag,
    "conjugate": lambda A: A.conj(),
    "cast": lambda A: A.astype(A.dtype),
    "plus zero": lambda A: A + 0,
    "sum with a relative": lambda A: A + abs(A),
    "scaled columns": lambda A: A.multiply(np.ones(A.shape[1])),
    "bound": lambda A: A.maximum(0),
    "comparison": lambda A: A > 0,
    "triangle of all": lambda A: sg.triu(A, -9),
    "all columns": lambda A: A[:, :],
}
OTHERS = {
    "reshape": lambda A: A.reshape(1, -1),
    "reshape by columns": lambda A: A.reshape(1, -1, order="F"),
    "one block": lambda A: sg.vstack([A]),
    "listed columns": lambda A: A[:, np.arange(A.shape[1])],
    "sum with nothing": lambda A: A + sg.CSRArray(A.shape, device=A.device),
    "product with one": lambda A: A @ sg.eye_array(A.shape[1], device=A.device),
    "kron with one": lambda A: sg.kron(A, [[1.0]]),
}
DENSE = np.array([[1.0, 0, 4], [0, 9, 16]])


@pytest.mark.parametrize("name", KEEPING | OTHERS)
def test_a_write_to_a_result_or_its_source_leaves_the_other_alone(device, name):
    for turn in (lambda it: it), (lambda it: it.T), (lambda it: it.tuned()):
        matrix = sg.CSRArray(DENSE, device=device)
        source = turn(matrix)
        first, second = ((KEEPING | OTHERS)[name](source) for _ in range(2))
        assert name not in KEEPING or first._pattern() is source._pattern()
        expected = host(second.toarray())
        first.data[:] = 0
        assert_holds(source, DENSE if source.shape == DENSE.shape else DENSE.T)
        matrix.data[:] = -1
        assert_holds(second, expected)


@pytest.mark.parametrize("name", KEEPING | OTHERS)
def test_a_result_does_not_depend_on_the_users_arrays(device, name):
    arrays = [put(np.array(it, dtype), device) for it, dtype in [([1, 4], "f8"), ([1, 0], "i4"), ([0, 1, 2], "i4")]]
    result = (KEEPING | OTHERS)[name](sg.CSRArray(tuple(arrays), (2, 2), device=device, copy=False))
    expected = host(result.toarray())
    for array in arrays:
        array[...] = 0
    assert_holds(result, expected)
