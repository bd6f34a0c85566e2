"""Seeded random cases of every operation, each compared with SciPy or NumPy in higher precision.

python tests/stress.py COUNT [--first NUMBER] [--device cpu]

Consecutive cases form a family, which shares an operation, a format, the types and a width, and so its kernels.
A failure prints its number, with which `--first NUMBER 1` runs it alone.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import dataclasses
import itertools
import multiprocessing
import os
import sys
import traceback

import numpy as np
import scipy.sparse
from forcing import CANDIDATES, CHOICES, choosing, forcing
from support import EXACT, FLOATING, assert_same, host, precise, random_dense
from tensors import Placed, assert_close, assert_einsum, random_shape

import sparsegpu as sg
from sparsegpu.runtime import dtypes

FAMILY = 25
WIDTHS = [1, 1, 2, 3, 4, 7, 8, 16, 20, 32, 33, 64, 128, 130]
CONTRACTIONS = ["ij,jk->ik", "bij,bjk->bik", "ijk->j", "ij,ji->", "ijk,kl->lji", "ij,j->ij", "iij->ji", "ijk,ijl->lk"]


def pick(rng, items):
    return items[rng.integers(len(items))]


@dataclasses.dataclass
class Family:
    operation: object
    method: str
    values: np.dtype
    operand: np.dtype
    out: np.dtype
    width: int

    @classmethod
    def numbered(cls, number):
        rng = np.random.default_rng([0, number])
        operation = OPERATIONS[number % len(OPERATIONS)]
        values = operand = pick(rng, EXACT if rng.random() < 0.15 else FLOATING + [np.dtype("float32")] * 3)
        if rng.random() < 0.2:
            operand = pick(rng, EXACT + FLOATING)
        out = dtypes.product_type(values, operand)
        method = "plain"
        if operation is product and not dtypes.is_exact(out):
            method = pick(rng, ["plain"] * 5 + ["cusparse", "cusparse", *CHOICES, *CANDIDATES])
        if method == "windows":
            values = operand = out = pick(rng, FLOATING[:2])
        if rng.random() < 0.2:
            out = pick(rng, [dtype for dtype in FLOATING if dtypes.same_kind(out, dtype)])
        return cls(operation, method, values, operand, out, 1 if "merge path" in method else pick(rng, WIDTHS))


class Case:
    def __init__(self, number, device):
        self.family, self.device = Family.numbered(number // FAMILY), device
        self.rng = np.random.default_rng([1, number])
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

    def placed(self, array):
        return Placed(array, self.device if self.rng.random() < 0.9 else "cpu", self.rng)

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
        return sg.CSRArray((data, indices, indptr), (rows, columns), device=self.device), reference

    def oriented(self):
        matrix, s = self.matrix()
        return (matrix.T, s.T.tocsr()) if self.rng.random() < 0.5 else (matrix, s)

    def wide(self, array):
        return array.astype(self.dtype) if self.is_exact else precise(array.astype(self.dtype))

    def scalar(self, plain):
        choices = {"b": [0, 1], "u": [0, 3], "i": [0, -3], "c": [0, 0.5 - 2j]}.get(self.dtype.kind, [0, -1.5, 0.25])
        return pick(self.rng, [plain, plain, 1, *choices])

    def check(self, result, expected, magnitude):
        """Complex arithmetic may give either an infinity or NaN, so there only finiteness must agree."""
        result = host(result)
        if dtypes.is_exact(result.dtype):
            assert_same(result, expected.astype(result.dtype))
            return
        result, finite = result.copy(), np.isfinite(expected)
        if result.dtype.kind == "c":
            assert not np.isfinite(result[~finite]).any()
        else:
            np.testing.assert_array_equal(precise(result)[~finite], expected[~finite])
        result[~finite] = 0
        is_double = all(dtypes.real(dtypes.widened(it)).itemsize == 8 for it in (self.dtype, result.dtype))
        assert_close(result, *(np.where(finite, it, 0) for it in (expected, magnitude)), 1e-14 if is_double else 4e-6)


def product(case):
    """Through each entry point, on either side, into an output that holds something. Some calls are replays."""
    family, rng, (matrix, s) = case.family, case.rng, case.matrix()
    matrix = matrix.tuned() if family.method in CANDIDATES else matrix
    turned, call = bool(rng.integers(2)), pick(rng, ["matmul", "rmatmul", "csrmm2", "csrmmB"])
    s, algorithm = s.T if turned else s, "cusparse" if family.method == "cusparse" else "auto"
    alpha, beta = case.scalar(1), case.scalar(0)
    b = case.numbers((s.shape[1], family.width), family.operand, wild=True)
    old = case.numbers((s.shape[0], family.width), family.out, wild=not beta)
    settings, layout = {"alpha": alpha, "beta": beta, "algorithm": algorithm}, rng.integers(1 << 32)
    earlier = []  # kept, so that each turn has other addresses
    for arrays in [(b[::-1], old[::-1])] * pick(rng, [0, 0, 3]) + [(b, old)]:
        case.rng = np.random.default_rng(layout)
        earlier.append((dense := case.placed(arrays[0]).array, out := case.placed(arrays[1])))
        force = (
            forcing if family.method in CANDIDATES else choosing if family.method in CHOICES else contextlib.nullcontext
        )
        with force(family.method):
            if call == "matmul":
                sg.matmul(matrix.T if turned else matrix, dense, out.array, **settings)
            elif call == "rmatmul":
                sg.matmul(dense.T, matrix if turned else matrix.T, out.array.T, **settings)
            elif call == "csrmm2":
                sg.csrmm2(matrix, dense.T, out.array, turned, True, **settings)
            else:
                sg.csrmmB(dense, matrix, out.array.T, True, not turned, **settings)

    b = case.wide(b)
    terms = s @ b if alpha else np.zeros(old.shape, b.dtype)
    terms = terms if alpha == 1 else terms * b.dtype.type(alpha)
    kept = old if dtypes.is_exact(family.out) else precise(old)
    kept = kept * kept.dtype.type(beta) if beta else np.zeros_like(kept)
    magnitude = abs(terms) if case.is_exact else abs(alpha) * (abs(s) @ abs(b)) if alpha else 0
    case.check(out.values(), terms + kept, magnitude + abs(kept))


def _times(case, matrix, s):
    b = case.numbers((s.shape[1], case.family.width), case.family.operand, wild=True)
    dense, b = case.placed(b).array, case.wide(b)
    result = matrix @ dense if case.rng.random() < 0.5 else (dense.T @ matrix.T).T
    assert result.dtype == case.dtype
    case.check(result, s @ b, abs(s) @ abs(b))


def minibatch(case):
    matrix, s = case.matrix()
    rows = case.rng.integers(-s.shape[0], s.shape[0], case.rng.integers(40)) if s.shape[0] else np.zeros(0, int)
    matrix, s = matrix[rows], s[rows]
    _times(case, *((matrix.T, s.T) if case.rng.random() < 0.5 else (matrix, s)))


def streamed(case):
    matrix, s = case.matrix()
    matrix = sg.StreamedCSR(
        matrix.to("cpu"), 1 + (8 * s.nnz + 99 * s.shape[0]) // pick(case.rng, [1, 3]), device=case.device
    )
    _times(case, *((matrix.T, s.T) if case.rng.random() < 0.5 else (matrix, s)))


def extreme(case):
    if case.dtype.kind == "c":
        return _times(case, *case.oriented())
    (matrix, s), how = case.oriented(), pick(case.rng, ["max", "min"])
    b = case.numbers((s.shape[1], case.family.width), case.family.operand, wild=True)
    result, b = sg.matmul(matrix, case.placed(b).array, reduce=how), case.wide(b)
    expected, filled = np.zeros(result.shape, b.dtype), np.flatnonzero(np.diff(s.indptr))
    fold = np.maximum if how == "max" else np.minimum
    expected[filled] = fold.reduceat(s.data[:, None] * b[s.indices], s.indptr[filled], dtype=b.dtype)
    case.check(result, expected, abs(expected))


def sampled(case):
    (matrix, s), family = case.oriented(), case.family
    x, y = (
        case.numbers((extent, family.width), dtype, True)
        for extent, dtype in zip(s.shape, (family.values, family.operand), strict=True)
    )
    result = sg.sddmm(matrix, case.placed(x).array, case.placed(y).array.T)
    case.dtype = dtypes.promoted(x.dtype, y.dtype)
    case.is_exact = dtypes.is_exact(case.dtype)
    terms = case.wide(x)[s.tocoo().row] * case.wide(y)[s.indices]
    assert result.dtype == case.dtype
    case.check(result.data, terms.sum(1, terms.dtype), abs(terms).sum(1))


def transposed(case):
    rng, family = case.rng, case.family
    x = case.numbers(
        random_shape(rng, int(rng.integers(1, 6)), pick(rng, [30, 3000, 3000, 3000, 100_000])), family.values, True
    )
    axes = tuple(rng.permutation(x.ndim).tolist())
    out = case.placed(np.zeros_like(x.transpose(axes)))
    sg.transpose(case.placed(x).array, axes, out.array)
    assert out.values().tobytes() == x.transpose(axes).tobytes()


def contracted(case):
    rng, family = case.rng, case.family
    subscripts = CONTRACTIONS[family.width % len(CONTRACTIONS)]
    extents = {label: pick(rng, [0, 1, 2, 3, 5, 8, 8, 17, 17, 32]) for label in "bijkl"}
    shapes = [[extents[label] for label in labels] for labels in subscripts.split("->")[0].split(",")]
    operands = [case.numbers(shape, family.values) for shape in shapes]
    assert_einsum(sg.einsum(subscripts, *(case.placed(it).array for it in operands)), subscripts, *operands)


OPERATIONS = [product] * 7 + [minibatch, streamed, extreme, sampled, transposed, contracted]


def run(number, device):
    case = Case(number, device)
    with np.errstate(all="ignore"):
        case.family.operation(case)


def _failures(numbers, device):
    found = []
    for number in numbers:
        try:
            run(number, device)
        except Exception:
            found.append(f"case {number}, {Family.numbered(number // FAMILY)}\n{traceback.format_exc(-3)}")
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "TQDM_DISABLE": "1", "SPARSEGPU_DEVICE": options.device}
    numbers = range(options.first, options.first + options.count)
    families, failed = [list(own) for _, own in itertools.groupby(numbers, lambda it: it // FAMILY)], 0
    with concurrent.futures.ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for own, found in zip(families, pool.map(_failures, families, itertools.repeat(options.device)), strict=True):
            failed += len(found)
            if found or own[0] % 2000 == 0:
                print(*found[:1], f"{own[-1] + 1 - options.first} cases, {failed} failed", sep="\n", flush=True)
    kinds = collections.Counter(Family.numbered(number // FAMILY).operation.__name__ for number in numbers)
    print(f"{options.count} cases on {options.device}, {failed} failed:", dict(kinds))
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
