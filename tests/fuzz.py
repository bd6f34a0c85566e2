"""Seeded random files of every kind, damaged as real ones get, and read under a cap on memory and time.

python tests/fuzz.py COUNT [--first NUMBER]

Each must give the matrix that an independent reader finds, or an error that names the file and the cause.
A fault prints its number, with which `--first NUMBER 1` runs it alone. It needs Linux.
What goes wrong inside HDF5 or Zarr's decoders is printed and counted apart, and is no fault.
"""

import argparse
import collections
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "TQDM_DISABLE": "1"}

import sklearn.datasets  # noqa: E402, F401 (once, and not in each worker)
from fuzz_cases import containers, text  # noqa: E402
from fuzz_cases.case import Case  # noqa: E402
from fuzz_cases.judging import FAULT, OutOfTime, outcome  # noqa: E402

KINDS = [text.matrix_market] * 3 + [text.svmlight, text.tenx_folder, containers.npz, containers.npz]
KINDS += [containers.h5ad, containers.h5ad, containers.zarr_store, containers.tenx_file]
ROOM = 1 << 30  # writable bytes beyond the imports'; mere address space grows with the count of cores
SECONDS = 5  # of processor time for a case; one that is stuck outside Python gets twice that
_SHIFT = 500  # cases for one worker, so that what the libraries keep after errors does not use up the room
_PATIENCE = 120  # seconds on the clock, for a worker that waits for ever


def _out_of_time(*_):
    raise OutOfTime(f"it took over {SECONDS} s")


def _work(numbers, scratch, pipe):
    """For each case, it sends what the file is before reading it, and then the outcome."""
    most = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize() + ROOM
    resource.setrlimit(resource.RLIMIT_DATA, (most, most))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGVTALRM, _out_of_time)
    for number in numbers:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            KINDS[number % len(KINDS)](case := Case(number, Path(folder)))
            pipe.send((str(case), case.strains_hdf5))
            signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS)
            signal.setitimer(signal.ITIMER_PROF, 2 * SECONDS)  # its signal ends the process
            found = outcome(case)
            for timer in signal.ITIMER_VIRTUAL, signal.ITIMER_PROF:
                signal.setitimer(timer, 0)
            pipe.send(found)


def _received(pipe):
    """None if the worker died or is stuck."""
    try:
        return pipe.recv() if pipe.poll(_PATIENCE) else None
    except EOFError:
        return None


def outcomes(numbers, scratch):
    """Each case's number, description, outcome and details. A worker that dies is replaced."""
    context = multiprocessing.get_context("fork")
    while numbers:
        pipe, other_end = context.Pipe(duplex=False)
        (worker := context.Process(target=_work, args=(numbers[:_SHIFT], scratch, other_end), daemon=True)).start()
        other_end.close()
        for number in numbers[:_SHIFT]:
            description, strains_hdf5 = _received(pipe) or ("not written", False)
            if is_lost := not (found := _received(pipe)):
                worker.kill()
                worker.join()
                how = "hang" if -worker.exitcode in (signal.SIGPROF, signal.SIGKILL) else "crash"
                found = f"{how} in HDF5" if strains_hdf5 else FAULT, f"a {how}, with the exit code {worker.exitcode}"
            yield number, description, *found
            numbers = numbers[1:]
            if is_lost:
                break


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="print every case, and not only the faults")
    options, counts = parser.parse_args(), collections.Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for number, case, found, details in outcomes(range(options.first, options.first + options.count), scratch):
            counts[found] += 1
            if options.verbose or found not in ("read", "refused", "too large"):
                print(f"case {number}, {case}\n  {found}: {details}", flush=True)
            if counts.total() % 2000 == 0:
                print(f"{counts.total()} cases, {counts[FAULT]} faults", flush=True)
    print(f"{options.count} cases, {counts[FAULT]} faults:", dict(counts.most_common()))
    return bool(counts[FAULT])


if __name__ == "__main__":
    sys.exit(main())
