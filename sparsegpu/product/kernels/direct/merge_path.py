"""The product with one column, for rows of very unequal lengths. See merge_path.cuh."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sparsegpu.product.kernels.interface import Candidate, Format, Launcher, Operands, Problem
from sparsegpu.product.kernels.product_types import product_types, scalars
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import View
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.driver import cupy
from sparsegpu.runtime.dtypes import DType
from sparsegpu.runtime.jit.kernels import BLOCK, WARP, Launch, compile_ahead, grid_for, kernel_template
from sparsegpu.structure.pattern import Pattern, index_type, row_table

FIND_CHUNKS, MERGE_PATH, JOIN_CHUNKS = (
    kernel_template(__file__, name) for name in ("find_chunks", "merge_path", "join_chunks")
)

ITEMS = 8  # of the path, for each thread
FEWEST_ENTRIES, LEAST_BYTES = 1 << 22, 1 << 21  # and of the operand; with less, L1 serves the gather well


def _chunks(pattern: Pattern) -> int:
    return -(-(pattern.nnz + pattern.shape[0]) // (ITEMS * BLOCK))


def _first_rows(context: LaunchContext, pattern: Pattern) -> Any:
    first_rows, offset = cupy.ndarray(_chunks(pattern) + 1, pattern.index_types[1]), pattern.index_types[1]
    find = Launch(FIND_CHUNKS(offset), grid_for(len(first_rows)), rows=pattern.shape[0], chunk=ITEMS * BLOCK)
    find(context, indptr=pattern.indptr, first_rows=first_rows, chunks=_chunks(pattern))
    return first_rows


class _Chunks(Launcher):
    def __init__(self, context: LaunchContext, built: Format, value_type: DType, dense: View, out: View) -> None:
        pattern, chunks = built.pattern, _chunks(built.pattern)
        self._types = product_types(value_type, dense.dtype, out.dtype, *pattern.index_types)
        self._workspace_bytes = 2 * chunks * self._types.sum.itemsize
        fixed: dict[str, Any] = {
            "indices": pattern.indices.data.ptr,
            "indptr": pattern.indptr.data.ptr,
            "chunks": chunks,
            "path": pattern.nnz + pattern.shape[0],
            "dense_stride": dense.strides[0],
            "out_stride": out.strides[0],
            "value_step": int(not built.repacks),
        }
        self._launches = [
            Launch(MERGE_PATH(self._types, ITEMS), (chunks, 1, 1), **fixed),
            Launch(JOIN_CHUNKS(self._types, ITEMS), (-(-chunks * WARP // BLOCK), 1, 1), early=True, **fixed),
        ]
        compile_ahead(context.device, FIND_CHUNKS(self._types.offset), *(it.instance for it in self._launches))

    def run(self, context: LaunchContext, operands: Operands) -> None:
        first_rows, shared_rows = (
            row_table(context, operands.pattern, _first_rows),
            context.allocate(self._workspace_bytes),
        )
        arrays = {"values": operands.values, "dense": operands.dense, "out": operands.out, "first_rows": first_rows}
        factors = scalars(operands.alpha, operands.beta, self._types)
        for launch in self._launches:
            launch(context, shared_rows=shared_rows, scalars=factors, **arrays)

    def describe(self) -> Iterator[str]:
        yield "Kernel: merge path, which gives each block the same count of entries and rows."


class _Chunked(Format):
    def bind(self, context: LaunchContext, value_type: DType, dense: View, out: View) -> Launcher:
        return _Chunks(context, self, value_type, dense, out)


@dataclass(frozen=True)
class MergePath(Candidate):
    def __str__(self) -> str:
        return "merge path"

    def build(self, problem: Problem) -> Format:
        built = _Chunked(problem.pattern)
        if problem.has_one_value:
            built.keep_one_value()
        return built


def can_multiply(problem: Problem) -> bool:
    holds_rows = index_type(*problem.pattern.shape).itemsize <= problem.pattern.index_types[1].itemsize
    return problem.width == 1 and not dtypes.is_exact(problem.result_type) and holds_rows


def suits(problem: Problem) -> bool:
    """With no race."""
    operand_bytes = problem.shape[1] * problem.operand_type.itemsize
    if not can_multiply(problem) or problem.pattern.nnz < FEWEST_ENTRIES or operand_bytes < LEAST_BYTES:
        return False
    return problem.multiplied_pattern().lengths.needs_a_list


def candidates(problem: Problem) -> Iterator[MergePath]:
    if can_multiply(problem):
        yield MergePath()
