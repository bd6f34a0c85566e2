"""Has the workers make the blocks of a matrix, checks that they fit together, and balances them."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import distributed
import numpy as np

from sparsegpu.dask import tasks
from sparsegpu.dask.pinning import Pinning, pinned_keys
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.dtypes import DType
from sparsegpu.structure.bands import balanced_bands

_WORTH_MOVING = 0.9  # blocks change workers only if the fullest is left with under this share of its entries


@dataclass(frozen=True)
class Blocks:
    futures: list[Any]
    heights: tuple[int, ...]
    columns: int
    nnz: int
    dtype: DType

    @property
    def shape(self) -> tuple[int, int]:
        return sum(self.heights), self.columns

    def without_empty_ones(self) -> "Blocks":
        """Dask's reductions give NaN or fail on a chunk with no rows."""
        kept = [number for number, height in enumerate(self.heights) if height] or [0]
        return replace(self, futures=[self.futures[it] for it in kept], heights=tuple(self.heights[it] for it in kept))

    def revive(self) -> None:
        """Try again to rebuild those that failed: a file may be back, or memory free."""
        if any(future.cancelled() for future in self.futures):
            raise RuntimeError(
                "the matrix's blocks are lost and can't be rebuilt: the cluster was restarted or closed, "
                "or data that had been scattered died with its worker; build the matrix again"
            )
        if failed := [future for future in self.futures if future.status == "error"]:
            failed[0].client.retry(failed)


class Cluster:
    """The current client, and the workers that it has now."""

    def __init__(self) -> None:
        try:
            self.client: Any = distributed.get_client()
        except ValueError:
            raise RuntimeError("a DistributedCSR needs a dask.distributed.Client; start one first") from None
        known = self.client.scheduler_info(n_workers=-1)["workers"]
        # By address, so that those of one machine are adjacent.
        self.workers = sorted(address for address in known if known[address]["status"] == "running")
        if not self.workers:
            raise RuntimeError("the cluster has no running worker; call client.wait_for_workers first")
        self.client.register_plugin(Pinning())

    def owners(self, weights: Sequence[int]) -> list[str]:
        """A worker for each block. Neighbours share one, so that most of a tree sum needs no network."""
        bands = balanced_bands(np.cumsum([0, *weights]), len(self.workers))
        return [worker for worker, band in zip(self.workers, bands, strict=False) for _ in range(band.height)]

    def cut(self, files: Sequence[tasks.Piece], partitions: int | None) -> list[tasks.Piece]:
        """AnnData's are cut into pieces, by default so that every worker gets one."""
        options = partitions, -(-len(self.workers) // len(files)), len(files) == 1
        cuts = [self.client.submit(tasks.cut, it, *options, pure=False) if it.is_annotated else [it] for it in files]
        pieces = [it if isinstance(it, list) else it.result() for it in cuts]
        for failure in pieces:
            if isinstance(failure, Exception):
                raise failure
        return [piece for own in pieces for piece in own]

    def make(self, read: tasks.Reader, sources: Sequence[Any], names: Sequence[str], device: Any) -> list[Any]:
        owners = self.owners([1] * len(sources))
        return self._each_on(owners, tasks.make, [(read, *it, device) for it in zip(sources, names, strict=True)])

    def place(self, made: list[Any], names: Sequence[str], device: Any) -> Blocks:
        """Waits for the blocks. The last step holds what each was found to be, which a rebuilt one must match."""
        with self._cancelling(made):
            summaries = self.client.gather(self.client.map(tasks.summarize, made, pure=False))
            for summary in summaries:
                if isinstance(summary, Exception):
                    raise summary
            columns, sizes = summaries[0].shape[1], [summary.nnz for summary in summaries]
            for name, summary in zip(names, summaries, strict=True):
                if summary.shape[1] != columns:
                    raise ValueError(f"{name} has {summary.shape[1]} columns, but {names[0]} has {columns}")
            dtype = dtypes.promoted(*{summary.dtype for summary in summaries})
            now, better = self.owners([1] * len(made)), self.owners(sizes)
            owners = better if _fullest(better, sizes) < _WORTH_MOVING * _fullest(now, sizes) else now
            arguments = [(*it, dtype, device) for it in zip(made, summaries, names, strict=True)]
            futures = self._each_on(owners, tasks.place, arguments)
            for future in distributed.wait(futures).done:
                if future.status == "error":
                    future.result()
        return Blocks(futures, tuple(summary.shape[0] for summary in summaries), columns, sum(sizes), dtype)

    def _each_on(self, owners: list[str], task: Any, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        return [
            self.client.submit(task, *own, key=key, workers=[owner], allow_other_workers=True)
            for key, owner, own in zip(pinned_keys(len(owners)), owners, arguments, strict=True)
        ]

    @contextlib.contextmanager
    def _cancelling(self, futures: list[Any]) -> Iterator[None]:
        """After a failure, its traceback would keep the other blocks on their GPUs."""
        try:
            yield
        except BaseException:
            self.client.cancel(futures)
            raise


def _fullest(owners: list[str], sizes: list[int]) -> int:
    return int(np.bincount(np.unique(owners, return_inverse=True)[1], sizes).max())
