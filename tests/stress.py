"""Seeded random cases of every operation, each compared with SciPy or NumPy in higher precision.

python tests/stress.py COUNT [--first NUMBER] [--device cpu]

Consecutive cases form a family, which shares an operation, a format, the types and a width, and so its kernels.
A failure prints its number, with which `--first NUMBER 1` runs it alone.
"""

import argparse
import collections
import concurrent.futures
import dataclasses
import itertools
import multiprocessing
import os
import sys
import traceback

import numpy as np
from forcing import CANDIDATES, CHOICES
from stress_cases import dense, everyday
from stress_cases.case import Case, pick
from support import EXACT, FLOATING

from sparsegpu.runtime import dtypes

FAMILY = 25
OPERATIONS = [dense.product] * 7 + [dense.minibatch, dense.streamed, dense.extreme, dense.sampled]
OPERATIONS += [dense.transposed, dense.contracted, everyday.to_sparse, everyday.to_sparse, everyday.to_dense]
OPERATIONS += [everyday.merged, everyday.mapped, everyday.reduced, everyday.selected, everyday.stacked]
WIDTHS = [1, 1, 2, 3, 4, 7, 8, 16, 20, 32, 33, 64, 128, 130]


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
        if operation is dense.product and not dtypes.is_exact(out):
            method = pick(rng, ["plain"] * 5 + ["cusparse", "cusparse", *CHOICES, *CANDIDATES])
        if method == "windows":
            values = operand = out = pick(rng, FLOATING[:2])
        if rng.random() < 0.2:
            out = pick(rng, [dtype for dtype in FLOATING if dtypes.same_kind(out, dtype)])
        return cls(operation, method, values, operand, out, 1 if "merge path" in method else pick(rng, WIDTHS))


def run(number, device):
    case = Case(number, Family.numbered(number // FAMILY), device)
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
