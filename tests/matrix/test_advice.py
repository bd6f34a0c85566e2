"""The errors for ordinary mistakes say what to write instead."""

import numpy as np
import pytest

import sparsegpu as sg

ROWS, COLUMNS, DENSE = np.array([True, True, False]), np.array([True, True, True, False]), np.ones((4, 4))


@pytest.mark.parametrize(
    ("mistake", "error", "advice"),
    [
        (lambda A: sg.CSRArray(A.data, A.indices, A.indptr), TypeError, "go in one tuple"),
        (lambda A: sg.CSRArray("cells.h5ad"), TypeError, "sparsegpu.load reads a file"),
        (lambda A: sg.CSRArray((A.data, A.indices + 1, A.indptr + 1)), ValueError, "subtract 1"),
        (lambda A: sg.CSRArray(([1], (["T"], [0]))), TypeError, "row has the type .*cat.codes"),
        (lambda A: A[:, ["CD4"]], IndexError, "not labels"),
        (lambda A: A[ROWS, COLUMNS], IndexError, r"A\[rows\]\[:, columns\]"),
        (lambda A: A.multiply(A.sum(1)), ValueError, r"v has the shape \(3,\), but must have .* or \(3, 1\)"),
        (lambda A: sg.csrmm2(DENSE, A.T, DENSE), TypeError, "csrmmB takes a sparse B_gpu"),
        (lambda A: sg.csrmmB(A, DENSE, DENSE), TypeError, "csrmm2 takes a sparse A_gpu"),
        (lambda A: sg.csrmm2(A, DENSE, DENSE[:3], 2.0, 0.0), TypeError, "alpha and beta come after transB"),
        (lambda A: sg.csrmm2(A, DENSE, None), TypeError, "matmul makes a new one"),
    ],
)
def test_the_error_has_advice(mistake, error, advice):
    with pytest.raises(error, match=advice):
        mistake(sg.CSRArray(np.eye(3, 4), device="cpu"))
