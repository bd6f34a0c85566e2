"""The public class for a matrix on a Dask cluster."""

import math
import os
import warnings
from collections.abc import Iterable
from typing import Any, NoReturn

import dask.array
import numpy as np

from sparsegpu.dask import graphs, merging, tasks
from sparsegpu.dask.placing import Blocks, Cluster
from sparsegpu.files import annotated
from sparsegpu.files.opening import is_path
from sparsegpu.matrix.csr import CSRArray
from sparsegpu.matrix.sources import positive
from sparsegpu.product.product import summed_axis
from sparsegpu.runtime.arrays import NUMPY, as_view, library_of
from sparsegpu.runtime.arrays.foreign import Foreign
from sparsegpu.runtime.devices import CPU, Device
from sparsegpu.streaming.blockwise import Blockwise, Measure, Merge, Part, Place
from sparsegpu.structure.bands import balanced_bands

Path = str | os.PathLike[str]


class DistributedCSR(Blockwise):
    """A sparse matrix in row blocks, each of which stays on one worker's GPU with its plans.

    `A @ B`, `A.T @ G` and `X @ A` take NumPy or Dask arrays, and give lazy Dask arrays. The statistics and `gram`
    wait, and give NumPy's. The constructors use the current `dask.distributed.Client`, and wait for the blocks. Their
    `device` is as in `CSRArray`, on each worker.
    """

    __module__ = "sparsegpu.dask"

    _storage: Blocks

    def __init__(self, *_: object, **__: object) -> None:
        raise TypeError("make a DistributedCSR with from_scipy, from_files or from_dask")

    @classmethod
    def from_scipy(cls, S: Any, partitions: int, *, device: Any = None) -> "DistributedCSR":
        """In `partitions` blocks of about equal nonzeros. A block that is lost with its worker can't be rebuilt.

        A backed AnnData matrix, or the path of one, goes to `from_files`.
        """
        if annotated.is_backed(S, None):
            return cls.from_files([S], device=device, partitions=positive(partitions, "partitions"))
        partitions, cluster = positive(partitions, "partitions"), Cluster()
        matrix = S.to("cpu") if isinstance(S, CSRArray) else CSRArray(S, device="cpu", copy=False)
        pattern, data = matrix._storage.entries(matrix._transposed)
        bands, scattered = balanced_bands(pattern.indptr, partitions), []
        for band, owner in zip(bands, cluster.owners([1] * len(bands)), strict=True):
            offsets = pattern.indptr[band.offsets] - band.entries.start
            source = (data[band.entries], pattern.indices[band.entries], offsets), (band.height, matrix.shape[1])
            scattered += cluster.client.scatter([source], [owner], hash=False)
        names = [f"rows {band.rows.start}:{band.rows.stop}" for band in bands]
        made = cluster.make(tasks.read_scattered, [future.key for future in scattered], names, device)
        return cls._of(cluster.place(made, names, device))

    @classmethod
    def from_files(
        cls, paths: Iterable[Path] | Path, *, device: Any = None, key: str | None = None, partitions: int | None = None
    ) -> "DistributedCSR":
        """The rows of files that `sparsegpu.load` reads with this `key`, in the order given.

        Each file is one block, but an `.h5ad`, a `.zarr` or a backed AnnData matrix is cut into `partitions`: by
        default, enough for every worker. Only the workers read them, each its own rows, and again if a block is lost.
        """
        is_one = is_path(paths) or annotated.node_of(paths) is not None
        listed: Any = [paths] if is_one else paths
        if not (files := [_piece_of(source, annotated.checked_key(key)) for source in listed]):
            raise ValueError("paths must name at least one file")
        partitions, cluster = None if partitions is None else positive(partitions, "partitions"), Cluster()
        pieces = cluster.cut(files, partitions)
        names = [str(piece) for piece in pieces]
        matrix = cls._of(cluster.place(cluster.make(tasks.read_file, pieces, names, device), names, device))
        return matrix.T if pieces[0].are_columns else matrix

    @classmethod
    def from_dask(cls, array: Any, *, device: Any = None) -> "DistributedCSR":
        """From a Dask array that is chunked by rows alone, into SciPy or CuPy matrices. Each chunk is one block."""
        if not isinstance(array, dask.array.Array):
            raise TypeError(f"array must be a Dask array, not {type(array).__name__}")
        if array.ndim != 2 or array.numblocks[1] != 1:
            raise ValueError(f"array must be a matrix chunked by rows alone, but has {array.numblocks} chunks")
        cluster, names = Cluster(), [f"chunk {number} of array" for number in range(array.numblocks[0])]
        made = cluster.make(tasks.read_chunk, cluster.client.compute([*array.to_delayed()[:, 0]]), names, device)
        blocks = cluster.place(made, names, device)
        for name, height, declared in zip(names, blocks.heights, array.chunks[0], strict=True):
            shape, expected = (height, blocks.columns), (declared, array.shape[1])
            if any(own != other and not math.isnan(other) for own, other in zip(shape, expected, strict=True)):
                raise ValueError(f"{name} has the shape {shape}, but the array says that it has {expected}")
        return cls._of(blocks)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a DistributedCSR can't be pickled or copied; its blocks belong to a running cluster")

    @classmethod
    def _of(cls, blocks: Blocks) -> "DistributedCSR":
        matrix = object.__new__(cls)
        matrix._storage = blocks.without_empty_ones()
        return matrix

    @property
    def _place(self) -> str:
        return f"in {len(self._storage.futures)} blocks"

    @property
    def _vector_device(self) -> Device:
        """The client's NumPy arrays. Between two products they are Dask's, and stay on the workers."""
        return CPU

    def _folded(self, measure: Measure, merge: Merge) -> Part:
        return merging.folded(self._storage, measure, merge)

    def _each_pair(self, place: Place) -> None:
        merging.each_pair(self._storage, place)

    def _computed(self, result: Any) -> Any:
        with warnings.catch_warnings():  # vectors go in the graph on purpose
            warnings.filterwarnings("ignore", "Sending large graph")
            return result.compute()

    def _times(self, other: Any, on_left: bool, name: str, own_name: str) -> Any:
        library = library_of(other)
        if (library is NUMPY or isinstance(library, Foreign)) and (view := as_view(other, name)).device is CPU:
            other = view.owner
        elif not isinstance(other, dask.array.Array):
            raise TypeError(f"{name} must be a NumPy or Dask array, not {type(other).__name__}")
        if np.isnan(other.shape).any():
            raise ValueError(f"{name} has chunks of unknown size; call its compute_chunk_sizes first")
        axis = summed_axis(self.shape, other.shape, on_left, own_name, name)
        self._storage.revive()
        return graphs.product(self._storage, self._transposed != on_left, other, axis)


def _piece_of(source: Any, key: str | None) -> tasks.Piece:
    if is_path(source):
        path = os.path.abspath(os.fsdecode(source))
        return tasks.Piece(path, key, annotated.is_annotated(path))
    if not annotated.is_backed(source, key):
        raise TypeError(f"paths must hold paths or backed AnnData matrices, not {type(source).__name__}")
    node = annotated.node_of(source)
    if not os.path.exists(path := annotated.file_of(node)):
        raise ValueError(f"a backed matrix must be in a file that the workers can open, not in {path}")
    return tasks.Piece(os.path.abspath(path), node.name, True)
