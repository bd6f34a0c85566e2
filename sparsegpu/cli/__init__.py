"""The `sparsegpu` command."""

import argparse
import sys
import warnings
from collections.abc import Sequence

from sparsegpu.cli import bench, convert, info, multiply, warm

_FORMATS = ".npz, Matrix Market, AnnData (.h5ad, .zarr), 10x Genomics (.h5, a folder) or svmlight"
_KEY = "which of a file's matrices, such as layers/counts in AnnData, or a type of feature or a genome in 10x"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sparsegpu", description="Sparse x dense products on NVIDIA GPUs.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    product = command("multiply", "multiply a sparse matrix and a dense one, in either order, or two sparse ones")
    product.add_argument("left", metavar="LEFT", help=f"dense (.npy), or sparse: {_FORMATS}")
    product.add_argument("right", metavar="RIGHT", help="likewise")
    written = "where to write the product: .npy, or for two sparse matrices .npz, .mtx or .mtx.gz"
    product.add_argument("-o", "--output", metavar="OUT", required=True, help=written)
    product.add_argument("--key", action="append", help=f"{_KEY}; a second one is for a second sparse matrix")

    converting = command("convert", "write a sparse matrix in another format")
    converting.add_argument("matrix", metavar="MATRIX", help=_FORMATS)
    converting.add_argument("-o", "--output", metavar="OUT", required=True, help=".npz, .mtx or .mtx.gz")
    converting.add_argument("--dtype", help="default: the file's own")

    timing = command(
        "bench", "time plain and tuned products with a matrix, beside cuSPARSE and the other libraries installed"
    )
    timing.add_argument("matrix", metavar="MATRIX", help=_FORMATS)
    _add_width(timing, bench.WIDTHS)
    timing.add_argument("--plot", metavar="FILE", help="also draw a chart (.png, .svg, .pdf); needs matplotlib")

    warming = command(
        "warm", "compile the kernels of common products now, for this GPU, so that no later call waits for them"
    )
    warming.add_argument("matrices", metavar="MATRIX", nargs="*", help="your own files, in place of typical matrices")
    warming.add_argument("--dtype", nargs="+", action="extend", help=f"default: {' '.join(warm.TYPES)}")
    _add_width(warming, warm.WIDTHS)
    warming.add_argument("--tuned", action="store_true", help="also those of tuned matrices")

    for each in converting, timing, warming:
        each.add_argument("--key", help=_KEY)
    commands.add_parser("info", help="show the devices, the versions and the kernel cache")
    return parser


def _add_width(parser: argparse.ArgumentParser, default: Sequence[int]) -> None:
    words = f"of the dense side (default: {' '.join(map(str, default))})"
    parser.add_argument("--width", type=int, nargs="+", action="extend", help=words)


def _widths(given: Sequence[int] | None, default: Sequence[int]) -> Sequence[int]:
    if given and min(given) < 1:
        raise ValueError(f"--width must be at least 1, not {min(given)}")
    return given or default


def _run(options: argparse.Namespace) -> None:
    if options.command == "multiply":
        print(multiply.multiply(options.left, options.right, options.output, options.key or ()))
    elif options.command == "convert":
        print(convert.convert(options.matrix, options.output, options.key, options.dtype))
    elif options.command == "bench":
        bench.bench(options.matrix, _widths(options.width, bench.WIDTHS), options.plot, options.key)
    elif options.command == "warm":
        types, widths = options.dtype or warm.TYPES, _widths(options.width, warm.WIDTHS)
        print(warm.warm(options.matrices, types, widths, options.tuned, options.key))
    else:
        print(info.info())


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    with warnings.catch_warnings(record=True) as caught:  # held back, so that a failure is one line
        try:
            _run(options)
        except (ValueError, TypeError, RuntimeError, MemoryError, OSError, ImportError) as error:
            print("sparsegpu: error:", *(str(error).split() or [type(error).__name__]), file=sys.stderr)
            return 1
    for warning in caught:
        print(f"sparsegpu: warning: {warning.message}", file=sys.stderr)
    return 0
