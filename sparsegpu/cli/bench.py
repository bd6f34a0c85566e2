"""`sparsegpu bench`."""

import importlib.util
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sparsegpu import CSRArray, load
from sparsegpu.cli.contenders import Contenders, on_host
from sparsegpu.cli.output import check_output
from sparsegpu.files.saving import write_whole
from sparsegpu.runtime.context import context_for
from sparsegpu.runtime.devices import CPU, resolve
from sparsegpu.runtime.driver import Deferred

WIDTHS = [1, 8, 32, 128]
_figure = Deferred("matplotlib.figure")
_PLOT_FORMATS = ("png", "svg", "pdf")
_UNDERFLOW = 1e-30  # float32 loses terms this small, so errors below it are no fault
_LEAST_GAIN = 0.03  # a smaller difference between plain and tuned is noise


class Row(NamedTuple):
    width: int
    seconds: dict[str, float]  # for one product, by contender
    tuning: float  # seconds, compiling included; 0 on the CPU, where there is none

    @property
    def payback(self) -> str:
        saved = self.seconds["plain"] - self.seconds["tuned"]
        if not self.tuning or saved < _LEAST_GAIN * self.seconds["plain"]:
            return "never"
        return f"{max(1, math.ceil(self.tuning / saved)):,} products"


def bench(path: str, widths: Sequence[int], plot: str | None, key: str | None) -> None:
    if plot:
        _check_plot(plot)
        check_output(plot, path)
    matrix = load(path, device="cpu", key=key)
    matrix = matrix.astype("complex64" if matrix.dtype.kind == "c" else "float32")
    if not matrix.nnz:
        raise ValueError(f"{path} has no entries, so there is nothing to time")
    device = resolve(None)
    with context_for(device):
        matrix = matrix.to(None)
        rows = _measure(matrix, sorted(set(widths)))
    place = "the CPU, where plain and tuned are both SciPy" if device is CPU else device.hardware.name
    print(f"{matrix}\nMicroseconds for A @ B on {place}, Python included:\n{_table(rows)}")
    if plot:
        _draw(rows, f"{Path(path).name} on {place}", plot)


def _measure(matrix: CSRArray, widths: list[int]) -> list[Row]:
    contenders, rows = Contenders(matrix), []
    exact = contenders.scipy.astype(np.result_type(matrix.dtype, "float64"))
    magnitudes = abs(exact)
    for width in widths:
        operand = np.random.default_rng(0).standard_normal((matrix.shape[1], width)).astype(matrix.dtype)
        column = operand[:, -1]  # one is enough to show that all compute the same thing
        expected, bound = exact @ column, 1e-3 * (magnitudes @ abs(column)) + _UNDERFLOW
        first, steady = {}, {}
        runs = contenders.products(operand)
        for number, (name, run) in enumerate(runs.items(), 1):
            print(f"width {width}: timing {name} ({number} of {len(runs)})", file=sys.stderr, flush=True)
            first[name] = contenders.seconds(run)
            if not _agrees(on_host(run()[:, -1]), expected, bound):
                raise RuntimeError(f"{name} gave a wrong result at width {width}")
            steady[name] = contenders.steady_seconds(run)
        rows.append(Row(width, steady, max(0, first["tuned"] - steady["tuned"]) if contenders.on_gpu else 0))
    return rows


def _agrees(result: Any, expected: Any, bound: Any) -> bool:
    with np.errstate(invalid="ignore"):
        return bool(np.where(np.isfinite(expected), abs(result - expected) <= bound, ~np.isfinite(result)).all())


def _table(rows: list[Row]) -> str:
    lines = [["width", *rows[0].seconds, "tuning", "pays after"]]
    for row in rows:
        times = (f"{seconds * 1e6:,.0f}" for seconds in row.seconds.values())
        lines.append([str(row.width), *times, f"{row.tuning:.2f} s", row.payback])
    sizes = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, sizes)) for line in lines)


def _check_plot(name: str) -> None:
    """Before the timing, which may be long."""
    if Path(name).suffix[1:].lower() not in _PLOT_FORMATS:
        raise ValueError(f"--plot must name a .png, .svg or .pdf file, not {name}")
    if not importlib.util.find_spec("matplotlib"):
        raise RuntimeError("--plot needs matplotlib; install sparsegpu[plot]")


def _draw(rows: list[Row], title: str, name: str) -> None:
    figure = _figure.Figure(layout="constrained")
    axes, widths = figure.subplots(), [row.width for row in rows]
    for contender in rows[0].seconds:
        axes.loglog(widths, [row.seconds[contender] * 1e6 for row in rows], marker="o", label=contender)
    axes.set_xticks(widths, map(str, widths))
    axes.set(title=title, xlabel="width of B", ylabel="microseconds for A @ B")
    axes.legend()
    write_whole(name, lambda file: figure.savefig(file, format=Path(name).suffix[1:].lower()))
