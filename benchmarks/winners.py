"""For each matrix and width, in float32: the tuned winner, its speed-up, its floor, and what tuning cost.

    python benchmarks/winners.py --matrices FOLDER

The floor is the time to move the CSR matrix, the operand and the result once, at a plain copy's bandwidth.
"""

import argparse
import time
import warnings
from typing import NamedTuple

import cupy
import matrices
import torch
from sparse_suites import _best_cusparse, _checked_us, _parts, _random, view
from timing import device_us

import sparsegpu

WIDTHS = (1, 8, 32, 128)


class Case(NamedTuple):
    tuned: float  # the speed-up over cuSPARSE
    winner: str
    over_floor: float
    tuning_seconds: float  # with the kernels compiled already
    memory: float  # of the winner, over the bytes of CSR
    workspace: float  # of each product, likewise


def bytes_per_us() -> float:
    source, target = torch.ones(2, 1 << 28, device="cuda")
    return 2 * source.nbytes / device_us(lambda: target.copy_(source))


def measure(a: torch.Tensor, width: int, bandwidth: float) -> Case:
    plain = sparsegpu.CSRArray(_parts(a), shape=tuple(a.shape))
    b, c = _random(a.shape[1], width), _random(a.shape[0], width)
    operand, out = view(b), view(c)
    sparsegpu.matmul(plain.tuned(), operand, out)  # compiles
    plain.clear_cache()
    torch.cuda.synchronize()
    start = time.perf_counter()
    sparsegpu.matmul(tuned := plain.tuned(), operand, out)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start

    (race,) = tuned._storage.choices.races.values()
    (won,) = (entry for entry in race.entries if entry.name == str(race.winner))
    csr_bytes, baseline = sum(part.nbytes for part in _parts(a)), _best_cusparse(a, b, c)
    ours = _checked_us(lambda: sparsegpu.matmul(tuned, operand, out), a, b, c)
    floor = (csr_bytes + b.nbytes + c.nbytes) / bandwidth
    shares = won.size / csr_bytes, won.workspace / csr_bytes
    winner = str(race.winner).split(",")[0]
    return Case(baseline / ours, winner, ours / floor, seconds, *shares)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    matrices.add_options(parser)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", module="torch|matrices|sparse_suites")

    bandwidth = bytes_per_us()
    print(f"On {torch.cuda.get_device_name()}, where a copy moves {bandwidth / 1e6:.2f} TB/s.\n")
    print("| Matrix | Entries |", *(f"Width {width} |" for width in WIDTHS), "Tuning | Kept | Workspace |")
    print("|---" * (len(WIDTHS) + 5) + "|")
    for _, name, a in matrices.chosen(options):
        row = [measure(a, width, bandwidth) for width in WIDTHS]
        cells = (f"{case.tuned:.2f} {case.winner} ({case.over_floor:.1f}) |" for case in row)
        costs = "{:.2f} s | {:.2f} | {:.2f} |".format(*(max(case[field] for case in row) for field in (-3, -2, -1)))
        print(f"| {name} | {a._nnz() / 1e6:.2f} M |", *cells, costs, flush=True)
        torch.cuda.empty_cache()
        cupy.get_default_memory_pool().free_all_blocks()


if __name__ == "__main__":
    main()
