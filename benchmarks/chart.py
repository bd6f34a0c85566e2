"""Draw the speed-ups of the `product` suite, from the JSON file that run.py wrote.

python benchmarks/chart.py out.json docs/speed.svg
"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("image")
    options = parser.parse_args()
    report, by_width = json.loads(options.results.read_text("utf-8")), {}
    for row in report["rows"]:
        if row["group"].startswith("product/"):
            by_width.setdefault(row["case"].removeprefix("n="), {})[row["matrix"]] = row["us"]

    figure = Figure((10, 1.2 + 0.24 * max(map(len, by_width.values()))), layout="constrained")
    for axes, (width, times) in zip(figure.subplots(1, len(by_width), sharey=True), by_width.items(), strict=True):
        for name, height in ("tuned", 0.8), ("plain", 0.35):
            axes.barh(list(times), [us["baseline"] / us[name] for us in times.values()], height, label=name)
        axes.axvline(1, color="black", linewidth=1)
        axes.set(title=f"width {width}", ylim=(len(times) - 0.4, -0.6))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.suptitle(f"Speed-up over cuSPARSE at its best: A @ B in float32 on an {report['gpu']}")
    figure.savefig(options.image, metadata={"Date": None} if options.image.endswith(".svg") else None)


if __name__ == "__main__":
    main()
