"""Blocks of vectors: drawing them, adding them and making them orthonormal. See blocks.cuh.

Vectors stay on their device, and only small matrices come to the host.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from sparsegpu.dense.elementwise.copy import on_device
from sparsegpu.linalg.columns import on_host
from sparsegpu.runtime.context import LaunchContext, Step, with_cpu_twin
from sparsegpu.runtime.devices import Device
from sparsegpu.runtime.driver import cupy
from sparsegpu.runtime.dtypes import FLOAT64, DType, precise
from sparsegpu.runtime.jit.kernels import BLOCK, Launch, grid_for, kernel_template

DRAW, BLEND_BLOCKS = kernel_template(__file__, "draw"), kernel_template(__file__, "blend_blocks")
_MOST_BLOCKS = 4  # kMostBlocks
_RESOLVED = 1e-7  # of the largest singular value of a block: what its Gram matrix can tell from zero
_SOUND = 1e-2  # of its squared length, left to every direction of a block that one pass makes orthonormal


class Space(NamedTuple):
    """Where vectors live, and how random ones are drawn."""

    context: LaunchContext
    dtype: DType
    rng: np.random.Generator

    @property
    def xp(self) -> Any:
        return self.context.device.xp

    def random(self, rows: int, columns: int) -> Any:
        return _drawn(self.context, self, (rows, columns))

    def put(self, array: Any) -> Any:
        return on_device(self.context, array, self.dtype)

    def get(self, array: Any) -> Any:
        """On the host, in double precision."""
        return on_host(self.context, array)


@with_cpu_twin(lambda _, space, shape: space.put(space.rng.random(shape, np.float32) - np.float32(0.5)))
def _drawn(context: LaunchContext, space: Space, shape: tuple[int, int]) -> Any:
    block, seed = cupy.ndarray(shape, space.dtype), int(space.rng.integers(1 << 63))
    Launch(DRAW(space.dtype), grid_for(block.size, 4 * BLOCK))(context, block=block, count=block.size, seed=seed)
    return block


def _blend_on_cpu(_: LaunchContext, blocks: list[Any], weights: Any, out: Any) -> Any:
    out[...] = sum(block * row.astype(block.dtype) for block, row in zip(blocks, weights, strict=True))
    return out


@functools.lru_cache(maxsize=64)
def _blending(device: Device, dtype: DType, out_type: DType, rows: int, columns: int) -> Step:
    whole = columns // math.gcd(columns, BLOCK)  # the fewest blocks of threads that hold whole rows
    grid = -(-min(grid_for(rows * columns)[0], device.hardware.threads // BLOCK) // whole) * whole, 1, 1
    launch = Launch(BLEND_BLOCKS(dtype, out_type), grid, count=rows * columns, columns=columns)
    return launch.as_step(device, ("weights", "out", "blocks"))


@with_cpu_twin(_blend_on_cpu)
def blend(context: LaunchContext, blocks: list[Any], weights: Any, out: Any) -> Any:
    """`out` becomes the sum of a few C-order blocks of one type, each times its row of float64 `weights`.

    Those may be on the host.
    """
    weights = on_device(context, weights, FLOAT64) if isinstance(weights, np.ndarray) else weights
    addresses = [array.data.ptr for array in (weights, out, *blocks)] + [0] * (_MOST_BLOCKS - len(blocks))
    context.submit(_blending(context.device, blocks[0].dtype, out.dtype, *out.shape), *addresses)
    return out


def orthonormal(space: Space, block: Any, basis: Any = None) -> tuple[Any, Any]:
    """Orthonormal columns that span the block's, and that block's Gram matrix.

    They are orthogonal to the rows of `basis` too, as the block nearly is. Random ones make up for a lack of rank.
    """
    grams = []
    while True:
        given = _gram(block)
        if basis is not None:
            block = block - basis.T @ (basis.conj() @ block)
        given, gram = space.get(space.xp.stack([given, given if basis is None else _gram(block)]))
        if not np.isfinite(gram).all():
            raise FloatingPointError
        grams.append(gram)
        squares, directions = np.linalg.eigh(gram)
        least = _RESOLVED**2 * squares[-1] or 1
        block = block @ space.put(directions / np.sqrt(squares.clip(least)))
        if squares[0] > max(_SOUND * given.diagonal().real.max(), least / 2):
            return block, grams[0]
        if len(grams) > 2 and (lost := int((squares < max(least, 1e-8)).sum())):
            block[:, :lost] = space.random(len(block), lost)


def _gram(block: Any) -> Any:
    wide = block.astype(precise(block.dtype), copy=False)
    return wide.conj().T @ wide
