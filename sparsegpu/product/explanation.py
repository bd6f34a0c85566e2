"""Puts a product's plan into words."""

from collections.abc import Iterator

from sparsegpu.product.dispatch import plan_for
from sparsegpu.product.kernels.padding import Padding
from sparsegpu.product.product import Product
from sparsegpu.product.tuning.race import Race
from sparsegpu.runtime.arrays import View, c_strides
from sparsegpu.runtime.devices import CPU


def describe(product: Product) -> Iterator[str]:
    storage, dense, dtype, device = product.storage, product.dense, product.dtype, product.storage.device
    yield f"Result: shape {product.shape}, {dtype}, computed on {device}."
    if 0 in product.shape or not storage.nnz:
        yield "Kernel: none but a fill with zeros, since there is nothing to multiply."
        return
    if device is not CPU:
        yield f"GPU: {device.hardware.name}."
    if dense.device is not device:
        yield "Copy: the dense operand goes to the GPU and the result comes back, since it is on the host."
        strides = dense.strides if dense.is_compact() else dense.owner.copy(order="K").strides
        dense = View(0, dense.shape, strides, dense.dtype, device, None)
    out = View(0, product.shape, c_strides(product.shape, dtype.itemsize), dtype, device, dense.owner)
    with storage.context() as context:
        operands = (storage, product.transposed), dense.leading(product.axis), out.leading(product.axis)
        plan = plan_for(context, *operands, overlaps=False, blends=False)
    copies = plan.copies
    if plan.transposition or (plan.winner and product.transposed):
        yield "Matrix: its transpose is used, as a second CSR that is built once and cached."
        if storage.writers:
            yield "Copy: its values are reordered at each call, since they may be written from outside."
    if copies.why_pack:
        yield f"Copy: the dense operand is transposed or packed into a temporary, since {copies.why_pack}."
    if isinstance(copies.launcher, Padding):
        yield f"Copy: the dense operand's rows are padded to {copies.launcher.pitch} bytes, as each is read many times."
    yield from _race(plan.winner.race) if plan.winner else copies.launcher.describe()
    if plan.winner and plan.winner.values.view.size < storage.nnz:
        yield "Values: all are equal, so only one is read."
    if copies.why_stage:
        yield f"Copy: the result is transposed out of a temporary, since {copies.why_stage}."
    if not (copies.why_pack or copies.why_stage or isinstance(copies.launcher, Padding)):
        yield "No change of layout is needed."


def _race(race: Race) -> Iterator[str]:
    yield f"Kernel: {race.winner}, which won a race at width {race.width}. Tuning took {race.seconds:.2f} s."
    yield f"  {'time':>12}  {'kept':>12}  {'workspace':>12}  candidate"
    for entry in sorted(race.entries, key=lambda entry: entry.microseconds):
        if entry.why_skipped:
            yield f"  {'skipped':>12}  {'':26}  {entry.name}: {entry.why_skipped}"
        else:
            memory = f"{entry.size / 1e6:9.1f} MB  {entry.workspace / 1e6:9.1f} MB"
            yield f"  {entry.microseconds:9.1f} us  {memory}  {entry.name}"
