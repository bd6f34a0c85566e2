"""A sparse product with a dense result. Neither factor is filled in. See to_dense.cuh."""

import math

from sparsegpu.algebra.spgemm.factors import MOST_TERMS, Factors, by_warps
from sparsegpu.runtime.arrays import View
from sparsegpu.runtime.context import LaunchContext, with_cpu_twin
from sparsegpu.runtime.jit.kernels import WARP, Launch, compile_ahead, grid_for, kernel_template, power_of_two

ADD_SLABS, MIRROR = kernel_template(__file__, "add_slabs"), kernel_template(__file__, "mirror")
CHUNK_BYTES = 256 << 20  # of the partial rows; twice that if they are in double precision for their length
LEAST_CHUNK = MOST_TERMS // 8
SLAB_BYTES, _LEAST_SLAB = 8 << 10, 256  # a wider slab leaves room for too few warps; each one costs two searches


def _on_cpu(_: LaunchContext, factors: Factors, target: View) -> None:
    sums = factors.by_scipy()
    target.owner[...] = (sums.astype(factors.dtype) if sums.dtype.kind == "u" else sums).toarray()


@with_cpu_twin(_on_cpu)
def multiply_to_dense(context: LaunchContext, factors: Factors, target: View) -> None:
    """`target` is in C order, not empty, and of the product's type or that type widened."""
    (rows, columns), left, device = factors.shape, factors.left[0], context.device
    longest, row_bytes = left.lengths.longest, columns * factors.sum_type(0).itemsize
    chunk = power_of_two(max(LEAST_CHUNK, left.nnz * row_bytes / CHUNK_BYTES, math.sqrt(longest)))
    chunks = left.nnz // chunk if longest > 2 * chunk else 0
    sums = factors.sum_type(min(longest, 2 * chunk))
    enough = device.hardware.threads // WARP // max(rows, chunks)  # slabs, to fill the GPU
    slabs = max(-(-columns * sums.itemsize // SLAB_BYTES), min(enough, columns // _LEAST_SLAB))
    slab = -(-columns // (slabs * WARP)) * WARP
    slabs = -(-columns // slab)

    launches = [
        by_warps(ADD_SLABS(factors.types(sums), target.dtype, makes_chunks), count * slabs, slab * sums.itemsize)
        for count, makes_chunks in ((chunks, True), (rows, False))
        if count
    ]
    compile_ahead(device, *(launch.instance for launch in launches), *[MIRROR(target.dtype)] * factors.is_gram)
    fields = {"factors": factors.fields(), "out": target, "slabs": slabs, "slab": slab, "is_triangle": factors.is_gram}
    partials = context.allocate(chunks * columns * sums.itemsize) if chunks else None
    for launch in launches:
        launch(context, **fields, chunks=partials, chunk_bits=chunk.bit_length() - 1)
    if factors.is_gram:
        mirror(context, target)


def mirror(context: LaunchContext, square: View) -> None:
    """Copies the upper triangle of a matrix in C order to the lower one."""
    side = square.shape[0]
    Launch(MIRROR(square.dtype), grid_for((-(-side // WARP)) ** 2, 1))(context, square=square, side=side)
