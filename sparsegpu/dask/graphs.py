"""The two products of a matrix in blocks, as lazy Dask arrays."""

import uuid
from typing import Any

import dask.array
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, Task, TaskRef

from sparsegpu.dask import tasks
from sparsegpu.dask.placing import Blocks
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.dtypes import DType

_BRANCHES = 4  # of the tree sum; with fewer there are more tasks, and with more one worker receives too much


def split(numbers: range) -> list[range]:
    size = 1
    while size * _BRANCHES < len(numbers):
        size *= _BRANCHES
    return [numbers[at : at + size] for at in range(0, len(numbers), size)]


def product(blocks: Blocks, transposed: bool, dense: Any, axis: int) -> Any:
    """The matrix or its transpose, times a NumPy or Dask array along `axis`."""
    dtype = dtypes.product_type(blocks.dtype, dtypes.supported(dense.dtype, "the dense operand"))
    name, count = "sparsegpu-product-" + uuid.uuid4().hex, len(blocks.futures)
    layer: dict[Any, Any] = {future.key: future for future in blocks.futures}  # so the result keeps the blocks alive

    def along(item: Any, others: Any) -> tuple[Any, ...]:
        return tuple(item if own == axis else other for own, other in enumerate(others))

    def key(array: str, number: int) -> tuple[Any, ...]:
        return array, *along(number, [0] * dense.ndim)

    is_lazy = isinstance(dense, dask.array.Array) and dense.size > 0  # Dask does not rechunk an empty array
    chunks: list[Any]
    if is_lazy:
        dense = dense.rechunk(along(blocks.heights if transposed else -1, [-1] * dense.ndim))
        chunks = [TaskRef(key(dense.name, number * transposed)) for number in range(count)]
    else:
        # A NumPy array goes in the graph, which the scheduler keeps. A scattered one would be lost with its worker.
        dense = np.array(dense) if dense.size else np.empty(dense.shape, dense.dtype)
        if transposed:
            chunks = np.split(dense, np.cumsum(blocks.heights[:-1], dtype=int), axis)
        else:
            layer[f"operand-{name}"] = DataNode(f"operand-{name}", dense)
            chunks = [TaskRef(f"operand-{name}")] * count

    def add_task(own: Any, numbers: range, dtype: DType) -> Any:
        """The sum of these blocks' products. Its order does not depend on where they are, or when they finish."""
        if len(numbers) == 1:
            block = TaskRef(blocks.futures[numbers[0]].key)
            layer[own] = Task(own, tasks.multiply, block, transposed, chunks[numbers[0]], axis, dtype)
        else:
            parts = [add_task((f"part-{name}", it.start, it.stop), it, dtypes.widened(dtype)) for it in split(numbers)]
            layer[own] = Task(own, tasks.add, dtype, *parts)
        return TaskRef(own)

    for numbers in [range(count)] if transposed else [range(number, number + 1) for number in range(count)]:
        add_task(key(name, numbers.start), numbers, dtype)
    graph = HighLevelGraph.from_collections(name, layer, [dense] if is_lazy else [])
    sizes = along((blocks.columns,) if transposed else blocks.heights, [(extent,) for extent in dense.shape])
    return dask.array.Array(graph, name, sizes, dtype, dense._meta if is_lazy else np.empty(0))
