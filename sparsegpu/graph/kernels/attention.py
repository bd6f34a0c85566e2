"""Chooses the shape of the passes of attention. See attention.cuh."""

import functools
import math
import struct
from typing import NamedTuple

import torch

from sparsegpu.graph.kernels.traversal import Pass, Tiling, lanes_for, sum_bytes, vector_for
from sparsegpu.graph.structure import Attention, heads_and_depth
from sparsegpu.runtime.jit.kernels import kernel_template, power_of_two, template

ATTEND_EDGES = kernel_template(__file__, "attend_edges")
_INPUTS = "target", "source", "values", "weight", "bias", "seed"
_OF_PASS = "normalizers", "result", "summaries", "by_near", "by_values", "by_weight", "by_bias"
_FEW_LOADS = 8  # more are rounded up to a power of two, so that few kernels are compiled


class Problem(NamedTuple):
    score: str
    dtype: torch.dtype
    heads: int
    depth: int | None  # None if each end has one number for a head
    value_depth: int
    sums_source: bool
    has_weight: bool
    reads_edges: bool
    bias_has_heads: bool

    @property
    def vector(self) -> int:
        return vector_for(self.dtype, self.depth or 0, self.value_depth)


def problem_of(it: Attention) -> Problem:
    summed, bias = it.summed, it.bias
    heads, value_depth = heads_and_depth(summed)
    depth = it.target.shape[-1] if it.target.ndim == summed.ndim else None
    has = it.values is None, it.weight is not None, bias is not None or it.seed is not None
    return Problem(it.score, summed.dtype, heads, depth, value_depth, *has, bias is not None and bias.ndim > 1)


def tiling_for(problem: Problem) -> Tiling:
    vectors = max(1, problem.depth or 0, problem.value_depth) / problem.vector
    lanes = lanes_for(vectors)
    loads = math.ceil(vectors / lanes)
    loads = loads if loads <= _FEW_LOADS else power_of_two(loads)
    words = loads * problem.vector * sum_bytes(problem.dtype) // 4  # the registers of a lane's share of a row
    blocks = 4 if words <= 4 else 2 if words <= 8 else 1
    return Tiling(problem.dtype, lanes, problem.vector, loads, 2 if loads <= 4 else 1, blocks)


def _numbers(name: str, problem: Problem, values: int) -> int:
    """In the pass's state."""
    terms = 1 if problem.depth is None else values
    if name == "SourceGradient":
        return values + terms * (problem.has_weight + (not problem.sums_source))
    return values + 2 if name == "Attend" else 2 * terms + 1


@functools.lru_cache(1024)
def attention(name: str, problem: Problem, numbers: tuple[float, float, float, int]) -> Pass:
    """`numbers` are the scale, the slope, and dropout's factor and threshold."""
    tiling = tiling_for(problem)
    as_real = struct.Struct("d" if problem.dtype == torch.float64 else "f").pack
    depths = {problem.value_depth, problem.value_depth if problem.depth is None else problem.depth}
    return Pass(
        ATTEND_EDGES,
        lambda tile: template(
            name, template("Attention", tile, problem.score, problem.sums_source, problem.reads_edges)
        ),
        tiling,
        _numbers(name, problem, tiling.columns),
        (problem.heads, 1, problem.heads),
        depths != {tiling.slab},
        _INPUTS + _OF_PASS,
        scale=as_real(numbers[0]),
        slope=as_real(numbers[1]),
        rescale=as_real(numbers[2]),
        threshold=numbers[3],
        depth=problem.depth or 0,
        value_depth=problem.value_depth,
        bias_has_heads=problem.bias_has_heads,
    )
