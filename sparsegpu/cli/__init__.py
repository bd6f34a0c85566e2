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
    summary = "multiply a sparse matrix and a dense one, in either order, or two sparse ones"
    product = commands.add_parser("multiply", help=summary, description=summary)
    product.add_argument("left", metavar="LEFT", help=f"dense (.npy), or sparse: {_FORMATS}")
    product.add_argument("right", metavar="RIGHT", help="likewise")
    written = "where to write the product: .npy, or for two sparse matrices .npz, .mtx or .mtx.gz"
    product.add_argument("-o", "--output", metavar="OUT", required=True, help=written)
    product.add_argument("--key", action="append", help=f"{_KEY}; a second one is for a second sparse matrix")
    summary = "write a sparse matrix in another format"
    converting = commands.add_parser("convert", help=summary, description=summary)
    converting.add_argument("matrix", metavar="MATRIX", help=_FORMATS)
    converting.add_argument("-o", "--output", metavar="OUT", required=True, help=".npz, .mtx or .mtx.gz")
    converting.add_argument("--dtype", help="default: the file's own")
    summary = "time plain and tuned products with a matrix, beside cuSPARSE and the other libraries installed"
    timing = commands.add_parser("bench", help=summary, description=summary)
    timing.add_argument("matrix", metavar="MATRIX", help=_FORMATS)
    timing.add_argument("--width", type=int, nargs="+", action="extend", help="of the dense side (default: 1 8 32 128)")
    timing.add_argument("--plot", metavar="FILE", help="also draw a chart (.png, .svg, .pdf); needs matplotlib")
    summary = "compile the kernels of common products now, for this GPU, so that no later call waits for them"
    warming = commands.add_parser("warm", help=summary, description=summary)
    warming.add_argument("matrices", metavar="MATRIX", nargs="*", help="your own files, in place of typical matrices")
    warming.add_argument("--dtype", nargs="+", action="extend", help=f"default: {' '.join(warm.TYPES)}")
    widths = f"of the dense side (default: {' '.join(map(str, warm.WIDTHS))})"
    warming.add_argument("--width", type=int, nargs="+", action="extend", help=widths)
    warming.add_argument("--tuned", action="store_true", help="also those of tuned matrices")
    for command in converting, timing, warming:
        command.add_argument("--key", help=_KEY)
    commands.add_parser("info", help="show the devices, the versions and the kernel cache")
    return parser


def _run(options: argparse.Namespace) -> None:
    if options.command == "multiply":
        print(multiply.multiply(options.left, options.right, options.output, options.key or ()))
    elif options.command == "convert":
        print(convert.convert(options.matrix, options.output, options.key, options.dtype))
    elif options.command == "bench":
        bench.bench(options.matrix, options.width or [1, 8, 32, 128], options.plot, options.key)
    elif options.command == "warm":
        types, widths = options.dtype or warm.TYPES, options.width or warm.WIDTHS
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
