"""Chains of operations, each step against SciPy: values, stored entries, types and errors.

A step draws its arguments and gives a function of a library and a matrix, which runs on both sides. Where the manual
lists a difference, it gives a second function, for SciPy. A chain goes on only from values that add and multiply
exactly, so that both sides find the same zeros.
"""

import operator
import warnings
from fractions import Fraction

import hypothesis.strategies as st
import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
from everyday import FUNCTIONS, assert_like, is_emulated
from hypothesis import HealthCheck, given, note, settings
from support import EXACT, FLOATING, precise

import sparsegpu as sg
import sparsegpu.linalg
from sparsegpu.runtime.dtypes import widened

EXTENTS = st.sampled_from([3, 4, 5, 2, 1, 0])
AXES = st.sampled_from([None, 0, 1, -1, -2, (0, 1), 2])
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


class Draws:
    def __init__(self, data, device):
        self.draw, self.device = data.draw, device
        self.types = [np.dtype(float)] if is_emulated(device) else FLOATING + EXACT
        self.rng = np.random.default_rng(self.draw(st.integers(0, 1 << 16)))

    def one_of(self, *items):
        return self.draw(st.sampled_from(items))

    def values(self, shape, dtype):
        values = self.rng.integers(0 if dtype.kind in "bu" else -3, 4, shape) / (1 if dtype in EXACT else 2)
        return (values + (1j * self.rng.integers(-1, 2, shape) if dtype.kind == "c" else 0)).astype(dtype)

    def dense(self, shape):
        return self.values(shape, widened(self.one_of(*self.types)))

    def matrix(self, shape):
        """Ours, which may be a view or tuned, and SciPy's. Some stored values are zeros."""
        places = np.nonzero(self.rng.random(shape) < self.one_of(0.5, 0.25, 1, 0))
        values, form = self.values(len(places[0]), self.one_of(*self.types)), self.one_of("plain", "view", "tuned")
        step = -1 if form == "view" else 1
        ours = sg.CSRArray((values, places[::step]), shape[::step], device=self.device)
        theirs = scipy.sparse.csr_array((values.astype(widened(values.dtype)), places), shape)
        return {sg: {"plain": ours, "view": ours.T, "tuned": ours.tuned()}[form], scipy.sparse: theirs}

    def number(self):
        number = self.one_of(2, 0, 1, -1, 0.5, -1.5, True)
        if is_emulated(self.device):
            return float(number)
        return self.one_of(
            number, number, np.complex64(1j), 300, np.float32(2), np.float64(0.5), np.int8(-2), np.uint64(1)
        )

    def near(self, shape):
        """Now and then a wrong one."""
        return self.one_of(*[shape] * 7, (shape[0] + 2, shape[1]))

    def broadcast(self, shape):
        return self.one_of(self.near(shape), (shape[0], 1), (1, shape[1]))

    def key(self, extent):
        listed = st.lists(st.integers(-extent, extent), max_size=5).map(lambda it: np.array(it, int))
        return self.draw(st.slices(extent + 1) | listed | st.just(self.rng.random(extent) < 0.5))


def joining(*names):
    return [getattr(operator, name, None) or (lambda a, b, name=name: getattr(a, name)(b)) for name in names]


def with_a_matrix(draws, shape):
    join = draws.one_of(*joining("add", "sub", "mul", "truediv", "maximum", "minimum"), *COMPARISONS)
    other = draws.matrix(draws.broadcast(shape) if join is operator.mul else draws.near(shape))

    def theirs(lib, A):
        """A quotient has the type of both, and SciPy's only that of the dividend."""
        if join is operator.truediv:
            A = A.astype(np.result_type(A.dtype if A.dtype.kind == "c" else float, (other[lib] * 0.5).dtype))
        return join(A, other[lib])

    return lambda lib, A: join(A, other[lib]), theirs


def with_a_relative(draws, shape):
    """It shares the pattern, or is the transpose."""
    join = draws.one_of(*joining("add", "sub", "mul", "maximum", "ne", "ge"))
    relative = draws.one_of(abs, lambda A: A, lambda A: A.T if shape[0] == shape[1] else A.copy())
    return lambda lib, A: join(A, relative(A))


def with_an_array(draws, shape):
    join = draws.one_of(*joining("add", "sub", "mul", "truediv", "maximum", "minimum"), *COMPARISONS)
    other = draws.dense(draws.one_of(draws.broadcast(shape), shape[1:]))
    if join is operator.truediv and other.dtype not in EXACT:  # SciPy rounds the reciprocals in the divisor's type
        other = (np.sign(other.real) * 2 ** np.floor(other.real)).astype(other.dtype)
    is_reflected = hasattr(operator, join.__name__) and draws.one_of(False, True)

    def ours(lib, A):
        return join(other, A) if is_reflected else join(A, other)

    def theirs(lib, A):
        """A product of one element keeps the pattern too."""
        if A.shape != (1, 1) or join not in (operator.mul, operator.truediv) or other.size == 1:
            return ours(lib, A)
        return ours(lib, A[[0] * np.atleast_2d(other).shape[0]][:, [0] * other.shape[-1]])

    return ours, theirs


def with_a_number(draws, shape):
    join, number = draws.one_of(*joining("add", "sub", "pow", "maximum", "minimum"), *COMPARISONS), draws.number()
    number = 3 if (join, number) == (operator.pow, 300) else number  # or the last bits of a logarithm would show
    is_reflected = join in (operator.sub, operator.lt) and draws.one_of(False, True)
    return lambda lib, A: join(number, A) if is_reflected else join(A, number)


def scaling(draws, shape):
    join, number = draws.one_of(operator.mul, operator.truediv), draws.number()

    def theirs(lib, A):
        """A floating matrix keeps its precision, and a NumPy factor an integer type that loses nothing."""
        if A.dtype.kind in "iu" and join is operator.mul and isinstance(number, np.generic) and not number.imag:
            limits, products = np.iinfo(A.dtype), [it * Fraction(number.item()) for it in [1, *A.data.tolist()]]
            if all(it.denominator == 1 and limits.min <= it <= limits.max for it in products):
                return A * int(number)
        if A.dtype in EXACT:
            return join(A, number)
        return join(A, number).astype(np.result_type(A.dtype, np.asarray(number).item()))

    return lambda lib, A: join(A, number), theirs


def product(draws, shape):
    other = draws.matrix(draws.near((shape[1], draws.draw(EXTENTS))))
    factors = draws.one_of(lambda A, B: (A, B), lambda A, B: (B.T, A.T), lambda A, B: (A.T, A), lambda A, B: (A, A.T))
    is_dense = draws.one_of(False, True)

    def theirs(lib, A):
        """Integers take a floating operand's type."""
        a, b = factors(A, other[lib])
        dtype = np.result_type(*[it.dtype for it in (a, b) if it.dtype not in EXACT] or (a.dtype, b.dtype))
        result = a.astype(dtype) @ b.astype(dtype)
        return result.toarray() if is_dense else result

    def ours(lib, A):
        return sg.matmul(*factors(A, other[lib]), dense=True) if is_dense else operator.matmul(*factors(A, other[lib]))

    return ours, theirs


def function(draws, shape):
    name = draws.one_of(*FUNCTIONS[: 2 if is_emulated(draws.device) else None])

    def theirs(lib, A):
        """Where NumPy would give float16, we give float32."""
        is_small = getattr(np, name)(A.data).dtype == "float16"
        return getattr(A.astype("float32") if is_small else A, name)()

    return lambda lib, A: getattr(np, name)(A), theirs


def alone(draws, shape):
    offset, dtype = draws.draw(st.integers(-6, 6)), draws.one_of(*draws.types)
    decimals, order = draws.one_of(0, 1, -1), draws.one_of("C", "F")
    extents = draws.one_of(shape[::-1], (1, -1), (-1, 2), (2, 6))
    return draws.one_of(
        lambda lib, A: A.T,
        lambda lib, A: -A,
        lambda lib, A: abs(A),
        lambda lib, A: A.real,
        lambda lib, A: A.imag,
        lambda lib, A: A.conjugate(),
        lambda lib, A: round(A if A.dtype != bool else A * 1, decimals),
        lambda lib, A: abs(A).astype(dtype if lib is sg else widened(dtype)),
        lambda lib, A: A.reshape(extents, order=order),
        lambda lib, A: lib.triu(A, offset, "csr"),
        lambda lib, A: lib.tril(A, offset, "csr"),
        lambda lib, A: A.diagonal(offset),
        lambda lib, A: A.trace(offset),
        lambda lib, A: [A := A.copy(), A.eliminate_zeros()][0],
    )


def reduction(draws, shape):
    name, axis = draws.one_of("sum", "mean", "count_nonzero", "max", "min", "argmax", "argmin"), draws.draw(AXES)
    options = {"explicit": draws.one_of(False, True)} if name[-3:] in ("max", "min") else {}
    axis = None if (name, axis) == ("count_nonzero", (0, 1)) else axis

    def theirs(lib, A):
        """Ties go as in NumPy, a mean is rounded once, and counts are int64."""
        if name == "mean" or (name[:3] == "arg" and not options["explicit"]):
            return getattr(A.toarray(), name)(None if axis == (0, 1) else axis)
        result = getattr(A, name)(axis, **options)
        return result.toarray() if lib.issparse(result) else np.int64(result) if name == "count_nonzero" else result

    return lambda lib, A: getattr(A, name)(axis, **options), theirs


def norm(draws, shape):
    axis = draws.one_of(None, 0, 1)
    order = draws.one_of(None, 1, np.inf, -np.inf, -1 if axis is None else 3)

    def theirs(lib, A):
        """The type is NumPy's, since SciPy's changes with its version."""
        A = A.astype(float) if A.dtype in EXACT else A
        return np.asarray(lib.linalg.norm(A, order, axis)).astype(A.data.real.dtype)

    return lambda lib, A: lib.linalg.norm(A, order, axis), theirs


def selection(draws, shape):
    rows, columns = map(draws.key, shape)
    key = rows, columns
    if not isinstance(rows, slice) and not isinstance(columns, slice):
        key = draws.one_of(key, np.ix_(rows, columns), draws.rng.random(shape) < 0.5, (shape[0] - 1, -1))

    def theirs(lib, A):
        """No pairs give a vector too. SciPy fails on an array beside a slice that runs backwards."""
        if isinstance(columns, slice):
            return A[rows][:, columns]
        return result.toarray() if lib.issparse(result := A[key]) and result.ndim == 1 else result

    return lambda lib, A: A[key], theirs


def stacking(draws, shape):
    rows, columns = draws.draw(st.tuples(EXTENTS, EXTENTS))
    below, beside = draws.matrix((rows, shape[1])), draws.matrix((shape[0], columns))
    return draws.one_of(
        lambda lib, A: lib.vstack([A, below[lib], A], format="csr"),
        lambda lib, A: lib.vstack([A, A.T if min(shape) else A], format="csr"),
        lambda lib, A: lib.hstack([beside[lib], A], format="csr"),
        lambda lib, A: lib.block_array([[A, beside[lib]], [below[lib], None]], format="csr"),
        lambda lib, A: lib.block_diag([below[lib], A], format="csr"),
        lambda lib, A: lib.kron(A, below[lib] if A.nnz and below[lib].nnz else A.T, format="csr") if A.nnz else A,
    )


STEPS = [with_a_matrix, with_a_relative, with_an_array, with_a_number, scaling, product, function, alone, reduction]
STEPS += [norm, selection, stacking]


def is_tame(matrix):
    values = 4 * precise(matrix.data)
    return max(matrix.shape) < 30 and (abs(values) < 200).all() and (values == values.round()).all()


def follow(step, draws, ours, theirs):
    """Both sides' results, if they are matrices to go on from."""
    drawn = step(draws, ours.shape)
    our_call, their_call = drawn if isinstance(drawn, tuple) else (drawn, drawn)
    note(f"{step.__name__} of {ours}, with {[cell.cell_contents for cell in our_call.__closure__ or ()]}")
    try:
        expected = their_call(scipy.sparse, theirs)
    except (ValueError, TypeError, IndexError, ArithmeticError, NotImplementedError) as error:
        with pytest.raises(next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")):
            our_call(sg, ours)
        return ours, theirs
    assert_like(result := our_call(sg, ours), expected, draws.device)
    assert_like(ours, theirs, draws.device, 0)
    return (result, result.get()) if isinstance(result, sg.CSRArray) and is_tame(result.get()) else (ours, theirs)


@pytest.mark.parametrize("last", STEPS, ids=lambda step: step.__name__)
def test_a_chain_follows_scipy(device, last):
    @settings(max_examples=6 if is_emulated(device) else 40, suppress_health_check=list(HealthCheck))
    @given(st.data())
    def run(data):
        draws = Draws(data, device)
        ours, theirs = draws.matrix(data.draw(st.tuples(EXTENTS, EXTENTS))).values()
        for step in [*data.draw(st.lists(st.sampled_from(STEPS), max_size=3)), last, last]:
            ours, theirs = follow(step, draws, ours, theirs)

    with warnings.catch_warnings():
        for module in "scipy", "numpy", __name__:
            warnings.filterwarnings("ignore", module=module)
        run()
