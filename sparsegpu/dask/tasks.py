"""What runs on the workers: making a block, multiplying or measuring it, and merging partial results."""

import contextlib
import copy
import dataclasses
import functools
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from distributed import get_worker

from sparsegpu.dense import call, engine
from sparsegpu.dense.elementwise.copy import copy_to
from sparsegpu.dense.tiles import Binary, Term
from sparsegpu.files import annotated
from sparsegpu.files.backed import BAND_BYTES
from sparsegpu.files.loading import load
from sparsegpu.matrix import exports
from sparsegpu.matrix.csr import CSRArray
from sparsegpu.product import dispatch
from sparsegpu.product.product import Product, check_device
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import View, as_view, view_of
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.devices import CPU, resolve
from sparsegpu.runtime.driver import is_out_of_gpu_memory
from sparsegpu.runtime.dtypes import DType
from sparsegpu.streaming.blockwise import Measure, Merge, Part, pair_product
from sparsegpu.structure.bands import balanced_bands

_MOST_ENTRIES = 1 << 28  # of a block, unless the user says otherwise; its Gram matrix takes some 10 GB to make


@dataclasses.dataclass(frozen=True)
class Summary:
    shape: tuple[int, int]
    nnz: int
    dtype: DType
    checksum: int


@dataclasses.dataclass(frozen=True)
class Made:
    matrix: CSRArray
    summary: Summary


Reader = Callable[[Any, str, Any], CSRArray]  # given a source, its name for errors, and a device


class Piece(NamedTuple):
    """A matrix in a file, or some of the rows that AnnData stores for it."""

    path: str
    key: str | None
    is_annotated: bool
    rows: slice | None = None
    are_columns: bool = False  # whether those are columns of the matrix

    def __str__(self) -> str:
        lines = "columns" if self.are_columns else "rows"
        return self.path if self.rows is None else f"{self.path} ({lines} {self.rows.start}:{self.rows.stop})"


def cut(whole: Piece, partitions: int | None, fewest: int, is_alone: bool) -> list[Piece] | Exception:
    """Reads only the offsets. Pieces of a CSC matrix can't be stacked with other files, so then it stays whole."""
    try:
        file = annotated.opened(whole.path, whole.key)
    except Exception as error:
        return error.with_traceback(None)
    if file.transposed and not is_alone:
        return [whole]
    bands = balanced_bands(file.indptr, partitions or max(fewest, -(-int(file.indptr[-1]) // _MOST_ENTRIES)))
    return [whole._replace(rows=band.rows, are_columns=file.transposed) for band in bands]


def read_file(piece: Piece, name: str, device: Any) -> CSRArray:
    if not piece.is_annotated:
        return load(piece.path, device=device, key=piece.key)
    file, target = annotated.opened(piece.path, piece.key), resolve(device)
    if piece.rows and (piece.rows.stop > file.shape[0] or piece.are_columns != file.transposed):
        raise ValueError(f"{name} has changed")
    return file.stored_rows(piece.rows, target) if piece.rows else file.matrix(None, target)


def read_chunk(chunk: Any, name: str, device: Any) -> CSRArray:
    try:
        return CSRArray(chunk, device=device)
    except (TypeError, ValueError) as error:
        raise (TypeError if isinstance(error, TypeError) else ValueError)(f"{name}: {error}") from None


def read_scattered(key: str, name: str, device: Any) -> CSRArray:
    """Were the key a dependency, Dask would answer its loss by cancelling every task after it, and give no cause."""
    held: Any = get_worker().data
    if key not in held:
        raise RuntimeError(f"from_scipy keeps no copy of {name}, whose worker is gone; build again, or use from_files")
    return CSRArray(*held[key], device=device)


@contextlib.contextmanager
def _portable_errors() -> Iterator[None]:
    """CuPy's error loses our advice in a pickle, and a client may not have CuPy."""
    try:
        yield
    except MemoryError as error:
        if is_out_of_gpu_memory(error):
            raise MemoryError(str(error)) from None
        raise


def make(read: Reader, source: Any, name: str, device: Any) -> Made | Exception:
    """A failure is returned, since only the next task knows whether the block is new or is being rebuilt."""
    try:
        with _portable_errors():
            matrix = read(source, name, device)
            return Made(matrix, Summary(matrix.shape, matrix.nnz, matrix.dtype, _checksum(matrix)))
    except Exception as error:
        return error.with_traceback(None)


def _checksum(matrix: CSRArray) -> int:
    storage, checksum = matrix._storage, 0
    for array in storage.values.array, storage.pattern.indices, storage.pattern.indptr:
        for at in range(0, len(array), step := BAND_BYTES // array.itemsize):
            checksum = zlib.crc32(copy_to(view_of(array[at : at + step]), CPU).view("uint8"), checksum)
    return checksum


def summarize(made: Made | Exception) -> Summary | Exception:
    return made.summary if isinstance(made, Made) else made


@_portable_errors()
def place(made: Made | Exception, first_seen: Summary, name: str, dtype: DType, device: Any) -> CSRArray:
    """The block, on the worker that keeps it."""
    if not isinstance(made, Made) or made.summary != first_seen:
        cause = f"{name} has changed" if isinstance(made, Made) else made
        raise RuntimeError(f"the block from {name} was lost with its worker and can't be rebuilt: {cause}")
    matrix = made.matrix.to(device)
    return matrix if matrix.dtype == dtype else matrix.astype(dtype)


@_portable_errors()
def multiply(block: CSRArray, transposed: bool, chunk: Any, axis: int, dtype: DType) -> Any:
    """The result is of the chunk's kind, and has the type `dtype`."""
    storage, dense = block._storage, as_view(chunk, "a chunk of the dense operand")
    check_device(storage.device, dense, "a chunk of the dense operand")
    product = Product(storage, transposed, dense, axis)
    if dense.shape[axis : axis + 1] != (block.shape[not transposed],) or not dtypes.same_kind(product.dtype, dtype):
        raise ValueError(f"a chunk of the dense operand is {dense.shape} of {dense.dtype}, unlike its Dask array")

    def work(context: LaunchContext, inputs: list[View], target: View) -> None:
        dispatch.multiply(context, (storage, transposed), inputs[0].leading(axis), target.leading(axis))

    return call.run(work, [dense], call.Result(product.shape, dtype), storage.device, storage.context)


@_portable_errors()
def add(dtype: DType, *parts: Any) -> Any:
    """Partial results, from left to right and where they are. CuPy's own sum would flush denormals."""

    def work(context: LaunchContext, inputs: list[View], target: View) -> None:
        total, wide = inputs[0], inputs[0].dtype
        between = target if wide == dtype else context.scratch(target.shape, wide)
        for part in inputs[1:]:
            into = target if part is inputs[-1] else between
            engine.combine(context, [Term(total), Term(part)], (Binary.ADD,), into, wide)
            total = into

    views = [as_view(part, "a partial result") for part in parts]
    return call.run(
        work, views, call.Result(views[0].shape, dtype), max((view.device for view in views), key=lambda it: it.index)
    )


@_portable_errors()
def measured(block: CSRArray, measure: Measure) -> Part:
    """In NumPy's arrays, which any worker can merge and the client can hold."""
    return tuple(copy_to(view_of(it), CPU) if hasattr(it, "shape") else it for it in measure(block))


def merged(merge: Merge, first: Part, *others: Part) -> Part:
    """From left to right. Dask may give a task the same arguments again, so they must not change."""
    return functools.reduce(merge, others, copy.deepcopy(first))


@_portable_errors()
def on_host(block: CSRArray) -> tuple[tuple[Any, Any, Any], tuple[int, int]]:
    return exports.arrays_on(CPU, block._pattern(), block._values(), block.dtype), block.shape


@_portable_errors()
def paired(block: CSRArray, earlier: tuple[tuple[Any, Any, Any], tuple[int, int]]) -> Any:
    return copy_to(view_of(pair_product(block, CSRArray(*earlier, device=block.device).T)), CPU)
