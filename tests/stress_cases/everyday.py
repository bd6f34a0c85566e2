"""SciPy's everyday methods and sparse x sparse, on matrices whose rows reach each tier of their kernels."""

import numpy as np
import scipy.sparse
from support import assert_same, precise

import sparsegpu as sg
from sparsegpu.runtime import dtypes
from stress_cases.case import pick

MOST_ENTRIES, MOST_TERMS, MOST_ELEMENTS = 100_000, 400_000, 2_000_000
FUNCTIONS = ["sqrt", "log1p", "expm1", "sign", "rint", "floor", "ceil", "trunc", "sin", "tan", "sinh", "tanh", "abs"]
FUNCTIONS += ["arcsin", "arctan", "arcsinh", "arctanh", "deg2rad", "rad2deg", "square"]


def _shape(rng):
    """Small, flat, tall or square."""
    bounds = pick(rng, [(3, 60), (60, 3), (60, 60), (400, 400), (400, 400), (30, 60_000), (60_000, 30), (1400, 1400)])
    return tuple(int(rng.integers(bound // 30, bound)) for bound in bounds)


def _pattern(rng, shape, most=MOST_ENTRIES):
    """Rows are alike or uneven, and some may be full."""
    rows, columns = shape
    mean = min(pick(rng, [0.3, 2, 6, 40, 300, 5000]), columns, most / max(rows, 1))
    lengths = rng.poisson(mean * pick(rng, [np.ones(rows), rng.pareto(1, rows).clip(max=300) / 6]))
    places = np.repeat(np.arange(rows), lengths) * columns + rng.integers(max(columns, 1), size=lengths.sum())
    if rows and 2 * columns <= most and rng.random() < 0.3:
        places = np.append(places, rng.integers(rows, size=(2, 1)) * columns + np.arange(columns))
    return np.divmod(np.unique(places), max(columns, 1))


def _matrix(case, shape, dtype, places=None):
    """Ours, which may be a view, and SciPy's in the case's precise type."""
    places = places or _pattern(case.rng, shape)
    data = case.numbers(len(places[0]), dtype, wild=case.rng.random() < 0.5)
    data[case.rng.random(len(data)) < 0.02] = 0
    if max(shape) < MOST_ELEMENTS and case.rng.random() < 0.3:
        matrix = case.built(lambda: sg.CSRArray((data, places[::-1]), shape[::-1], device=case.device)).T
    else:
        matrix = case.built(lambda: sg.CSRArray((data, places), shape, device=case.device))
    return matrix, scipy.sparse.csr_array((case.wide(data), places), shape)


def _alone(case):
    case.in_type(case.family.values)
    return _matrix(case, _shape(case.rng), case.dtype)


def _ones(s):
    return scipy.sparse.csr_array((np.ones(s.nnz, bool), s.indices, s.indptr), s.shape)


def _at(s, places):
    s.sort_indices()
    return s[places] if len(places[0]) else np.zeros(0, s.dtype)


def _nonzeros_at(found, places):
    """Of a result that must be canonical, and store no zero and nothing elsewhere."""
    assert found.has_canonical_format
    assert np.count_nonzero(values := _at(found, places)) == found.nnz
    return values


def _assert_entries(case, result, expected):
    found, expected = result.get(), scipy.sparse.csr_array(expected)
    expected.sum_duplicates()
    assert (result.shape, result.dtype) == (expected.shape, case.dtype)
    assert np.array_equal(found.indptr, expected.indptr) and np.array_equal(found.indices, expected.indices)
    case.check(result.data, expected.data, abs(expected.data))


def _factors(case, widths):
    """Both are ours and SciPy's. The right one thins out as the left grows, to bound the terms."""
    rng, shape = case.rng, _shape(case.rng)
    left, a = _matrix(case, shape, case.family.values)
    uses = np.bincount(a.indices, minlength=shape[1])
    has_small_gram = shape[0] <= 1400 and uses @ uses < 10 * MOST_TERMS
    if case.family.values == case.family.operand and has_small_gram and rng.random() < 0.3:
        return left, a, left.T, a.T.tocsr()
    shape = shape[1], int(pick(rng, widths(shape[0])))
    rows, columns = _pattern(rng, shape, min(MOST_ENTRIES, MOST_TERMS * shape[0] / max(a.nnz, 1)))
    kept = np.cumsum(uses[rows]) < 4 * MOST_TERMS
    rows, columns = rows[kept], columns[kept]
    if shape[1] == 600_000 and not uses.all():  # a full row that nothing meets, so that no columns are set aside
        kept = rows != uses.argmin()
        rows, columns = np.append(rows[kept], np.full(shape[1], uses.argmin())), np.r_[columns[kept], : shape[1]]
    return left, a, *_matrix(case, shape, case.family.operand, (rows, columns))


def to_sparse(case):
    left, a, right, b = _factors(case, lambda _: [0, 1, 9, 80, 700, 5000, 5000, 70_000, 300_000, 600_000])
    stretch = 1 << 32 if case.rng.random() < 0.1 else 1
    if stretch > 1:
        arrays = right.data, b.indices.astype(int) * stretch, b.indptr
        right = sg.CSRArray(arrays, (b.shape[0], b.shape[1] * stretch), device=case.device)
    result, places = left @ right, (_ones(a) @ _ones(b)).nonzero()
    assert (result.shape, result.dtype) == ((a.shape[0], right.shape[1]), case.dtype)
    found = _nonzeros_at(result.get(), (places[0], places[1].astype(int) * stretch))
    case.check(found.astype(case.dtype), _at(a @ b, places), _at(abs(a) @ abs(b), places))


def to_dense(case):
    left, a, right, b = _factors(
        case, lambda rows: [it for it in (0, 1, 9, 33, 700, 5000, 70_000) if rows * it < MOST_ELEMENTS]
    )
    alpha, beta = case.scalar(1), case.scalar(0)
    out = case.placed(old := case.numbers((a.shape[0], b.shape[1]), case.family.out, wild=not beta), True)
    sg.matmul(left, right, out.array, alpha=alpha, beta=beta)
    case.check_product(case.values_of(out), a, b, alpha, beta, old)


def merged(case):
    family, shape = case.family, _shape(case.rng)
    case.in_type(family.values, family.operand)
    left, a = _matrix(case, shape, family.values)
    right, b = _matrix(case, shape, family.operand, _ones(a).nonzero() if case.rng.random() < 0.2 else None)
    joins = [np.add, np.multiply, np.not_equal] + [np.subtract] * (case.dtype != bool)
    joins += [np.maximum, np.minimum, np.less, np.greater] * (case.dtype.kind != "c")
    join, places = joins[(family.width + case.rng.integers(2)) % len(joins)], (_ones(a) + _ones(b)).nonzero()
    result, expected = join(left, right), join(_at(a, places), _at(b, places))
    assert (result.shape, result.dtype) == (shape, bool if expected.dtype == bool else case.dtype)
    case.check(_nonzeros_at(result.get(), places).astype(result.dtype), expected, abs(expected))


def mapped(case):
    (matrix, s), rng = _alone(case), case.rng
    shape = pick(rng, [(s.shape[0], 1), s.shape[1:], s.shape])
    dense = case.numbers(shape, case.dtype, wild=True)
    terms = s.data * np.broadcast_to(case.wide(dense), s.shape)[_ones(s).nonzero()]
    _assert_entries(case, matrix * case.given(dense), type(s)((terms, s.indices, s.indptr), s.shape))
    if case.dtype.kind not in "biuc":
        name = FUNCTIONS[(7 * case.family.number + rng.integers(7)) % len(FUNCTIONS)]
        exact = getattr(np, name)(s.data)
        exact = np.where(np.isinf(rounded := precise(exact.astype(case.dtype))), rounded, exact)
        result = getattr(matrix, name)() if name != "square" and rng.random() < 0.5 else getattr(np, name)(matrix)
        _assert_entries(case, result, type(s)((exact, s.indices, s.indptr), s.shape))


def reduced(case):
    (matrix, s), axis = _alone(case), pick(case.rng, [None, 0, 0, 1, 1])
    dense = s.toarray()
    wide = precise(dense).astype(np.clongdouble if dense.dtype.kind == "c" else np.longdouble)
    assert_same(matrix.count_nonzero(axis), np.count_nonzero(dense, axis))
    total = (dense if case.is_exact else wide).sum(axis)
    case.check(np.ravel(matrix.sum(axis)), np.ravel(total), np.ravel(abs(wide).sum(axis)))
    if not dense.size:
        return
    case.dtype, mean, variance = dtypes.inexact(case.dtype), np.ravel(wide.mean(axis)), np.ravel(wide.var(axis))
    case.check(np.ravel(matrix.mean(axis)), mean, np.ravel(abs(wide).mean(axis)))
    case.check(np.ravel(matrix.var(axis)), variance, variance + 1e-15 * abs(mean) ** 2)
    if case.dtype.kind != "c" or not case.is_wild:
        name = pick(case.rng, ["max", "min"])
        assert_same(getattr(matrix, name)(axis), getattr(dense, name)(axis).astype(matrix.dtype))
        assert_same(getattr(matrix, f"arg{name}")(axis), getattr(dense, f"arg{name}")(axis))


def selected(case):
    (matrix, s), rng = _alone(case), case.rng

    def key(extent):
        listed = rng.integers(-extent, max(extent, 1), min(extent, 200) * 2) % max(extent, 1)
        band = slice(*sorted(rng.integers(extent + 1, size=2)))
        return pick(rng, [listed, np.unique(listed), band, band, slice(None, None, -2), rng.random(extent) < 0.5])

    rows, columns = map(key, s.shape)
    _assert_entries(case, matrix[rows][:, columns], s[rows][:, columns])
    k, name = int(rng.integers(-s.shape[0], s.shape[1] + 1)), pick(rng, ["triu", "tril"])
    _assert_entries(case, getattr(sg, name)(matrix, k), getattr(scipy.sparse, name)(s, k))
    places = tuple(rng.integers(max(extent, 1), size=5000 * all(s.shape)) for extent in s.shape)
    assert_same(matrix[places], _at(s, places).astype(case.dtype))
    matrix = matrix.copy()  # other threads may be reading the first
    for own in matrix, s:
        own.eliminate_zeros()
    _assert_entries(case, matrix, s)


def stacked(case):
    (matrix, s), rng = _alone(case), case.rng
    beside, below, corner = (
        _matrix(case, shape, case.dtype) for shape in ((s.shape[0], 50), (50, s.shape[1]), rng.integers(1, 4, 2))
    )
    call = pick(
        rng,
        [
            lambda lib, A, at: lib.vstack([below[at], A, below[at]], "csr"),
            lambda lib, A, at: lib.hstack([A, beside[at], A], "csr"),
            lambda lib, A, at: lib.block_array([[A, beside[at]], [below[at], None]], format="csr"),
            lambda lib, A, at: lib.block_diag([A, corner[at]], "csr"),
            lambda lib, A, at: lib.kron(*pick(np.random.default_rng(s.nnz), [(A, corner[at]), (corner[at], A)]), "csr"),
            lambda lib, A, at: A.reshape(s.shape[::-1], order="CF"[s.nnz % 2]),
        ],
    )
    _assert_entries(case, call(sg, matrix, 0), call(scipy.sparse, s, 1))
