"""Seeded random cases of every public call, each compared with SciPy, NumPy or PyTorch in higher precision.

python tests/stress.py COUNT [--first NUMBER] [--seconds LIMIT] [--device cpu]

With no GPU, the kernels run on the emulator. A failure prints its number, with which `--first NUMBER 1` runs it alone.
"""

import argparse
import collections
import concurrent.futures
import faulthandler
import itertools
import multiprocessing
import os
import sys
import time
import traceback

import pytest
from stress_cases import noting
from stress_cases.families import FAMILY, Family, condition_of, run

from sparsegpu.runtime.devices import why_no_gpu


def _start_worker(device):
    faulthandler.enable()
    if device == "cuda" and why_no_gpu():
        import emulator

        emulator.install()
    noting.start()


def _run_family(numbers, device, deadline):
    """The counts of each outcome, operation and condition; the failures; and the public names that were used."""
    family, counts, failures = Family.numbered(numbers[0] // FAMILY), collections.Counter(), []
    with family.setting(device):
        for number in itertools.takewhile(lambda _: time.time() < deadline, numbers):
            try:
                run(number, device)
                counts.update(["passed", family.operation.__name__, condition_of(number).__name__])
            except pytest.skip.Exception:
                counts["beyond the emulator"] += 1
            except (Exception, pytest.fail.Exception):
                counts["failed"] += 1
                failures.append(f"case {number}, {condition_of(number).__name__}, {family}\n{traceback.format_exc(-4)}")
    return counts, failures, noting.used


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no case after this long")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "TQDM_DISABLE": "1", "SPARSEGPU_DEVICE": options.device}
    numbers, deadline = range(options.first, options.first + options.count), time.time() + options.seconds
    families = [list(own) for _, own in itertools.groupby(numbers, lambda it: it // FAMILY)]
    counts, unused, spawning = (
        collections.Counter(passed=0, failed=0),
        set(noting.NAMES),
        multiprocessing.get_context("spawn"),
    )
    with concurrent.futures.ProcessPoolExecutor(None, spawning, _start_worker, [options.device]) as pool:
        runs = [pool.submit(_run_family, own, options.device, deadline) for own in families]
        for done, finished in enumerate(concurrent.futures.as_completed(runs), 1):
            own, failures, used = finished.result()
            counts.update(own)
            unused -= used
            if failures or (own and done % 100 == 0):
                print(*failures[:1], f"{counts['passed']} passed, {counts['failed']} failed", sep="\n", flush=True)
    print(f"On {'the emulator' if options.device == 'cuda' and why_no_gpu() else options.device}:", dict(counts))
    print("Public names that no case used:", ", ".join(sorted(unused)) or "none")
    return bool(counts["failed"])


if __name__ == "__main__":
    sys.exit(main())
