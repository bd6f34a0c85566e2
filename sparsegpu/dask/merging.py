"""Measures the blocks where they are, and brings the merged result to the client."""

import functools
import itertools
from typing import Any

from sparsegpu.dask import tasks
from sparsegpu.dask.graphs import split
from sparsegpu.dask.placing import Blocks
from sparsegpu.streaming.blockwise import Measure, Merge, Part, Place


def folded(blocks: Blocks, measure: Measure, merge: Merge) -> Part:
    """In the tree of `A.T @ G`, which does not depend on where the blocks are, or when they finish."""
    blocks.revive()
    submit = functools.partial(blocks.futures[0].client.submit, pure=False)

    def future_of(numbers: range) -> Any:
        if len(numbers) == 1:
            return submit(tasks.measured, blocks.futures[numbers[0]], measure)
        return submit(tasks.merged, merge, *map(future_of, split(numbers)))

    return tuple(future_of(range(len(blocks.futures))).result())


def each_pair(blocks: Blocks, place: Place) -> None:
    """A copy of one block at a time goes to the later ones, which stay where they are."""
    blocks.revive()
    client, cuts = blocks.futures[0].client, itertools.accumulate(blocks.heights, initial=0)
    rows = list(itertools.starmap(slice, itertools.pairwise(cuts)))
    for first, block in enumerate(blocks.futures):
        travelling = client.submit(tasks.on_host, block, pure=False)
        products = [client.submit(tasks.paired, later, travelling, pure=False) for later in blocks.futures[first:]]
        for own, product in zip(rows[first:], client.gather(products), strict=True):
            place(own, rows[first], product)
