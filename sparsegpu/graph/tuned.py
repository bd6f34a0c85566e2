"""Unweighted sums over a graph, as products with tuned matrices."""

import math

import torch
from torch import Tensor

from sparsegpu.graph.structure import Structure
from sparsegpu.matrix.calls import matmul
from sparsegpu.matrix.csr import CSRArray
from sparsegpu.torch.operators import widened


class TunedSum:
    """Parallel edges become one entry, whose value counts them. Each matrix is made when it is first needed."""

    def __init__(self, structure: Structure) -> None:
        self._structure = structure
        self._matrices: dict[tuple[str, torch.dtype], tuple[CSRArray, CSRArray]] = {}

    def _both_ways(self, scaling: str, dtype: torch.dtype) -> tuple[CSRArray, CSRArray]:
        structure = self._structure
        sources, targets, _ = structure.edges()
        values = torch.ones_like(sources, dtype=torch.float64)
        structure.scale(values[:, None], sources, targets, scaling)
        shape = structure.layout.targets, structure.layout.sources
        entries = torch.sparse_coo_tensor(torch.stack([targets, sources]), values, shape, check_invariants=False)
        matrix = CSRArray(entries.coalesce().to(dtype), device=str(structure.device)).tuned()
        return matrix, matrix.T

    def __call__(self, reverse: bool, x: Tensor, scaling: str) -> Tensor:
        kind = scaling, widened(x.dtype)
        matrix = (self._matrices.get(kind) or self._matrices.setdefault(kind, self._both_ways(*kind)))[reverse]
        result, width = x.new_empty((matrix.shape[0], *x.shape[1:])), math.prod(x.shape[1:])
        matmul(matrix, x.detach().reshape(len(x), width), out=result.view(len(result), width))
        return result


def tuned(structure: Structure) -> Structure:
    other = structure.alias()
    other.tuned_sum = TunedSum(structure)
    return other
