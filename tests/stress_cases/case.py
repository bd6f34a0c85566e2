"""The random operands of one case, and how near its results must be."""

import contextlib
import threading

import numpy as np
import scipy.sparse
from support import assert_same, host, precise, put, random_dense
from tensors import assert_close

import sparsegpu as sg
from sparsegpu.runtime import dtypes
from stress_cases.libraries import HAS_GPU, LIBRARIES, lent, usable


def pick(rng, items):
    return items[rng.integers(len(items))]


class Shared:
    """What a case has built, in order, for its other threads and its later tries."""

    def __init__(self):
        self.built, self.lock = {}, threading.Lock()


class Case:
    streams = None

    def __init__(self, number, family, device, shared=None):
        self.number, self.family, self.device = number, family, device
        self.rng, self._shared, self._turn = np.random.default_rng([1, number]), shared, 0
        self.library = usable(pick(self.rng, LIBRARIES), device)
        self.tensor_device = device if HAS_GPU else "cpu"
        self.dtype = dtypes.product_type(self.family.values, self.family.operand)
        self.is_exact = dtypes.is_exact(self.dtype)
        self.is_wild = not self.is_exact and self.rng.random() < 0.25  # whether it has infinities and NaNs
        is_single = self.dtype == self.family.out == "float32"
        self.decades = pick(self.rng, [0, 0, 4, 15]) if is_single else 0  # by which magnitudes differ, either way

    def numbers(self, shape, dtype, wild=False):
        """Integers are small where a float must hold them."""
        array = random_dense(shape, dtype, seed=self.rng.integers(1 << 32))
        if dtype.kind in "iu" and not (self.is_exact and dtypes.is_exact(self.family.out)):
            array = self.rng.integers(-3 * (dtype.kind == "i"), 4, shape).astype(dtype)
        if wild and self.decades and dtype == "float32":
            array *= (10 ** self.rng.uniform(-self.decades, self.decades, shape)).astype(dtype)
        if wild and self.is_wild and array.size and not dtypes.is_exact(dtype):
            array.flat[self.rng.integers(array.size, size=3)] = np.array([np.inf, -np.inf, np.nan], dtype)
        return array

    def built(self, make):
        """`make()`, which draws nothing, on the stream for building. Threads and later tries get the same object."""
        self._turn += 1
        shared = self._shared or Shared()
        with shared.lock, self._building():
            if self._turn not in shared.built:
                shared.built[self._turn] = make()
            return shared.built[self._turn]

    def _building(self):
        return self.streams.building if self.streams else contextlib.nullcontext()

    def overwrite_freed(self, s):
        """Once a matrix like `s` is dropped, fills what memory it gave back."""
        with self._building():
            sizes = [s.nnz * size for size in (4, self.family.values.itemsize)] + [4 * it + 4 for it in s.shape]
            return [put(np.full(size, 0xFF, "u1"), self.device) for size in 2 * sizes]

    def placed(self, array, is_written=False):
        placed = lent(array, self.library, self.device, self.rng, is_written)
        if self.streams and self.library in ("CuPy", "PyTorch", "DLPack", "interface"):
            self.streams.fill_late(placed)
        elif self.streams:
            self.streams.kept.append(placed)  # as the manual asks of PyCUDA's operands, if other streams use their pool
            self.streams.cupy.synchronize()
        return placed

    def given(self, array):
        return self.placed(array).array

    def values_of(self, placed):
        if self.streams and self.library == "PyCUDA":
            type(self.streams.cupy).null.synchronize()
        elif self.streams:
            self.streams.of(placed).synchronize()
        return placed.values()

    def matrix(self):
        """Ours, and SciPy's in the product's precise type. Rows are empty, alike, uneven or huge."""
        rng, kind = self.rng, self.rng.random()
        rows, columns = (int(pick(rng, [0, 1, 2]) if rng.random() < 0.05 else rng.integers(3, 400)) for _ in range(2))
        lengths = rng.integers(pick(rng, [1, 4, 30, 400]), size=rows)
        if kind < 0.1:
            rows, columns = int(rng.integers(1, 30)), int(rng.integers(5000, 1_200_000 // max(self.family.width, 16)))
            lengths = rng.integers(4, size=rows)
            lengths[rng.integers(rows, size=2)] = columns, rng.integers(columns)
        elif kind < 0.5:
            lengths = rng.pareto(1, rows).clip(max=columns).astype(int)
        chosen = [np.sort(rng.choice(columns, length, replace=False)) for length in lengths.clip(max=columns)]
        indices, indptr = np.concatenate([np.zeros(0, int), *chosen]), np.cumsum([0, *map(len, chosen)])
        data = self.numbers(len(indices), self.family.values, wild=rng.random() < 0.3)
        data[rng.random(len(data)) < 0.02] = 0
        reference = scipy.sparse.csr_array((self.wide(data), indices, indptr), (rows, columns))
        arrays, shares = (data, indices.astype("int32"), indptr.astype("int32")), rng.random() < 0.3

        def build():
            source = tuple(put(it, self.device) for it in arrays) if shares else (data, indices, indptr)
            return sg.CSRArray(source, (rows, columns), device=self.device, copy=not shares)

        return self.built(build), reference

    def oriented(self):
        matrix, s = self.matrix()
        return (matrix.T, s.T.tocsr()) if self.rng.random() < 0.5 else (matrix, s)

    def in_type(self, *types):
        """For an operation whose result does not have the product's type."""
        self.dtype = dtypes.promoted(*types)
        self.is_exact = dtypes.is_exact(self.dtype)
        self.decades *= self.dtype == "float32"

    def wide(self, array):
        """Beyond float64 for that type, since SciPy's running sums lose more digits than ours may."""
        array = array.astype(self.dtype)
        if self.is_exact or dtypes.real(self.dtype).itemsize < 8:
            return array if self.is_exact else precise(array)
        return array.astype(np.promote_types(array.dtype, np.longdouble))

    def scalar(self, plain):
        choices = {"b": [0, 1], "u": [0, 3], "i": [0, -3], "c": [0, 0.5 - 2j]}.get(self.dtype.kind, [0, -1.5, 0.25])
        return pick(self.rng, [plain, plain, 1, *choices])

    def check(self, result, expected, magnitude):
        """Complex arithmetic may give either an infinity or NaN, so there only finiteness must agree."""
        result = host(result)
        if dtypes.is_exact(result.dtype):
            assert_same(result, expected.astype(result.dtype))
            return
        if self.is_exact and result.dtype == "float16":  # a long sum of whole numbers may pass its range
            expected = np.where(np.isinf(rounded := expected.astype("float16")), precise(rounded), expected)
        result, finite = result.copy(), np.isfinite(expected)
        if result.dtype.kind == "c":
            assert not np.isfinite(result[~finite]).any()
        else:
            np.testing.assert_array_equal(precise(result)[~finite], expected[~finite])
        result[~finite] = 0
        is_double = all(dtypes.real(dtypes.widened(it)).itemsize == 8 for it in (self.dtype, result.dtype))
        assert_close(result, *(np.where(finite, it, 0) for it in (expected, magnitude)), 1e-14 if is_double else 4e-6)

    def check_product(self, result, s, b, alpha, beta, old):
        """`b` is dense or sparse."""

        def times(left, right):
            return product.toarray() if scipy.sparse.issparse(product := left @ right) else product

        terms = times(s, b) if alpha else np.zeros(old.shape, b.dtype)
        terms = terms if alpha == 1 else terms * b.dtype.type(alpha)
        kept = old if dtypes.is_exact(self.family.out) else precise(old)
        kept = kept * kept.dtype.type(beta) if beta else np.zeros_like(kept)
        magnitude = abs(terms) if self.is_exact else abs(alpha) * times(abs(s), abs(b)) if alpha else 0
        self.check(result, terms + kept, magnitude + abs(kept))
