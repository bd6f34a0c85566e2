"""The matrix's other members and the ways to make one, on small whole numbers, where SciPy's results are exact."""

import pickle

import numpy as np
import pytest
import scipy.sparse
from support import assert_same, host, precise, put

import sparsegpu as sg
from sparsegpu.runtime import dtypes
from stress_cases.case import pick
from stress_cases.libraries import HAS_GPU

# Each is given two matrices and a dense array of one shape, and the module of `vstack` and its kin.
IDIOMS = [
    lambda A, B, D, lib: (A * 2, 3 * A, A / 2, A**2, A.power(2), -A, abs(A), round(A), sum([A, B])),
    lambda A, B, D, lib: (A.real, A.imag, A.conj(), A.conjugate(), A.astype("complex64"), A.copy(), A.tocsr()),
    lambda A, B, D, lib: (A + B, A + D, D + A, A * D, A.multiply(B), A.multiply(D[:1]), A - B, D - A, A - D),
    lambda A, B, D, lib: (A == B, A != D, A < 1, A <= B, A > D, A >= 1, A.maximum(B), A.minimum(D), A.minimum(1)),
    lambda A, B, D, lib: (A.dot(D.T), A.dot(B.T), A.dot(2), A.T @ D[:, 0], D[:, 0] @ A, D @ A.T.tocsr()[:, :9]),
    lambda A, B, D, lib: (A.diagonal(1), A.trace(), A.nanmax(0), A.nanmin(1), A.max(), A.min(), *A.nonzero()),
    lambda A, B, D, lib: (
        A[-1, 0],
        A[::2, 1:],
        A[D > 0],
        *[row.sum() for row in A[:2]],
        A.todense(),
        A.asformat("csr"),
    ),
    lambda A, B, D, lib: (
        A.transpose(),
        A.shape,
        A.ndim,
        A.size,
        A.nnz,
        A.data,
        A.indices,
        A.indptr,
        bool(A[:1, :1] > 0),
    ),
    lambda A, B, D, lib: (lib.linalg.norm(A, 1), lib.linalg.norm(A, np.inf, 1)) if A.dtype.kind == "f" else (),
]
LEFT_OUT = ["resize", "setdiag", "tobsr", "tocoo", "tocsc", "todia", "todok", "tolil"]


def _whole(case, shape, density=1.0):
    dtype, rng = case.family.values, case.rng
    numbers = rng.integers(-3 * (dtype.kind not in "bu"), 4, (2, *shape)) * (rng.random(shape) < density)
    return (numbers[0] + 1j * numbers[1] if dtype.kind == "c" else numbers[0]).astype(dtype)


def _pair(case, shape):
    """Ours, and SciPy's, which has no 16-bit floats."""
    dense = _whole(case, shape, pick(case.rng, [0.02, 0.3]))
    return case.built(lambda: sg.CSRArray(dense, device=case.device)), scipy.sparse.csr_array(_for_scipy(dense))


def _for_scipy(dense):
    return dense.astype("float32") if dtypes.is_16_bit_float(dense.dtype) else dense


def _assert_equal(found, expected):
    found, expected = (precise(it.toarray() if hasattr(it, "toarray") else it) for it in (found, expected))
    np.testing.assert_array_equal(found, expected)


def idiom(case):
    shape = case.rng.integers(2, [80, 28])  # so that bfloat16 holds every sum
    (left, a), (right, b), dense = _pair(case, shape), _pair(case, shape), _whole(case, shape)
    call = IDIOMS[case.family.number % len(IDIOMS)]
    try:
        expected = call(a, b, _for_scipy(dense), scipy.sparse)
    except (TypeError, NotImplementedError):  # as for the negative of a boolean matrix
        with pytest.raises(TypeError):
            call(left, right, dense, sg)
        return
    operand = dense if case.library == "NumPy" else put(dense, case.device)
    for found, wanted in zip(call(left, right, operand, sg), expected, strict=True):
        _assert_equal(found, wanted)


def member(case):
    """Those that SciPy lacks, or that have nothing to do."""
    (matrix, s), rng = _pair(case, case.rng.integers(2, 28, 2)), case.rng
    copies = [matrix.tuned(), pickle.loads(pickle.dumps(matrix)), matrix.to("cpu").to(case.device), matrix.mT.T]
    copies += [
        matrix.with_data(case.given(s.data.astype(matrix.dtype))),
        matrix.round(),
        matrix.abs().multiply(0) + matrix,
    ]
    if matrix.dtype.kind != "u":
        copies.append(sg.CSRArray(matrix.to_torch(), device=case.device) if HAS_GPU or case.device == "cpu" else matrix)
    if HAS_GPU and case.device == "cuda" and matrix.dtype.name in ("float32", "float64", "complex64", "complex128"):
        copies.append(sg.CSRArray(matrix.to_cupy()))
    for copy in copies:
        _assert_equal(copy.get(), s)
    x, y = (_whole(case, (extent,)) for extent in s.shape)
    _assert_equal(matrix.matvec(case.given(y)), s @ _for_scipy(y))
    matrix.clear_cache()
    _assert_equal(matrix.rmatvec(case.given(x)), s.conj().T @ _for_scipy(x))
    assert_same(matrix.getnnz(1), np.diff(s.indptr).astype(host(matrix.getnnz(1)).dtype))
    assert sg.explain(matrix, y) and matrix.device.startswith(case.device) and matrix.format == "csr"
    assert matrix.has_sorted_indices and matrix.has_canonical_format
    assert matrix.sort_indices() is matrix.sum_duplicates() is None
    with pytest.raises(NotImplementedError):
        getattr(matrix, pick(rng, LEFT_OUT))()


def made(case):
    rng, dtype, where = case.rng, case.family.values, {"device": case.device}
    (rows, columns), count = rng.integers(1, 200, 2), rng.integers(pick(rng, [5, 3000]))
    data, row, column = (
        _whole(case, (count,)),
        np.sort(rng.integers(rows, size=count)),
        rng.integers(columns, size=count),
    )
    s, order = scipy.sparse.coo_array((_for_scipy(data), (row, column)), (rows, columns)), rng.permutation(count)
    triplets = case.given(data[order]), (case.given(row[order]), case.given(column[order].astype("int32")))
    untidy = tuple(map(case.given, (data, column, np.searchsorted(row, np.arange(rows + 1)))))
    if abs(precise(s.toarray())).max() < 256:  # as bfloat16 holds
        for source in triplets, untidy, s.tocsc(), case.given(s.toarray().astype(dtype)):
            _assert_equal(sg.CSRArray(source, (rows, columns), **where), s)
    k, known, seed = int(rng.integers(1 - rows, columns)), s.dtype, int(rng.integers(99))
    for call in (
        lambda lib, **more: lib.eye_array(rows, columns, k=k, dtype=known, **more),
        lambda lib, **more: lib.diags_array([2.0], offsets=[k], shape=(rows, columns), dtype=known, **more),
        lambda lib, **more: lib.random_array((rows, columns), density=0.1, rng=seed, **more),
    ):
        _assert_equal(call(sg, **where), call(scipy.sparse))
