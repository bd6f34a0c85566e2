"""A matrix's first `A @ B`. For a minibatch it is the only one, and the whole path would take most of its time.

It covers what a replay would, where the plain gather needs no copy. Its launches follow from the row statistics and the
operand's signature alone, and are the ones that a plan would have, so the bits are too.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from sparsegpu.product.copies import why_pack
from sparsegpu.product.dispatch import choose
from sparsegpu.product.kernels.gather.gather import plan_gather
from sparsegpu.product.kernels.gather.plain import Plain
from sparsegpu.product.kernels.gather.settings import PLAIN
from sparsegpu.product.kernels.interface import Problem
from sparsegpu.product.kernels.padding import better_pitch
from sparsegpu.product.kernels.product_types import scalars
from sparsegpu.product.tuning.tuned import TunedStorage
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import CUPY, Library, View, as_view, by_type, c_strides
from sparsegpu.runtime.context import Step, usual_stream
from sparsegpu.runtime.devices import CPU
from sparsegpu.runtime.driver import is_out_of_gpu_memory
from sparsegpu.runtime.lifetimes import Resource, mark_uses, release_dropped
from sparsegpu.structure.ordering.row_order import row_order_on
from sparsegpu.structure.pattern import Cache
from sparsegpu.structure.storage import Storage

_ADDRESSES = "values", "indices", "indptr", "list", "dense", "out", "partials"
_UNUSED = "carried", "carried_starts", "winners", "is_spoiled", "slope", "intercept"


class _FirstPlan(NamedTuple):
    make_result: Callable[[], tuple[Any, int]]
    is_listed: bool
    workspace_bytes: int
    steps: list[Step]


_plans = Cache(limit=256)


def _planned(storage: Storage, library: Library, dense: View) -> _FirstPlan | None:
    pattern, device = storage.pattern, storage.device
    if dense.as_matrix() is not dense or dense.shape[0] != pattern.shape[1] or dense.device is not device:
        return None
    problem = Problem(pattern, storage.dtype, dense.dtype, dense.shape[1], device.hardware)
    if why_pack(dense) or better_pitch(pattern.lengths, dense) or type(choose(problem)) is not Plain:
        return None
    shape, dtype = (pattern.shape[0], dense.shape[1]), dtypes.product_type(storage.dtype, dense.dtype)
    out = View(0, shape, c_strides(shape, dtype.itemsize), dtype, device, None)
    matrix = pattern.lengths, (storage.dtype, *pattern.index_types), (shape[0], *dense.shape)
    plan = plan_gather(*matrix, dense.layout, out.layout, PLAIN, 0, device)
    rest = dict.fromkeys(_UNUSED, 0) | {"scalars": scalars(1, 0, plan.types)}
    steps = [launch.as_step(device, _ADDRESSES, **rest) for launch in plan.launches]
    return _FirstPlan(library.maker(out), plan.shape.listed, plan.workspace_bytes, steps)


def first_product(storage: Storage, operand: Any) -> Any:
    """None if this call must take the whole path."""
    storage.is_unused, library = False, by_type.get(type(operand))
    if library is None or (found := library.signature(operand)) is None or isinstance(storage, TunedStorage):
        return None
    pattern, values, device = storage.pattern, storage.values, storage.device
    if device is CPU or not storage.nnz or values.view.strides != (storage.dtype.itemsize,):
        return None
    if (stream := usual_stream(device, (CUPY, library, *storage.writers))) is None:
        return None
    key = pattern.lengths, pattern.shape, pattern.index_types, storage.dtype, device, found[0]
    if (plan := _plans.get(key, lambda: _planned(storage, library, as_view(operand, "the right operand")))) is None:
        return None

    storage.check_borrowed()
    release_dropped()
    library.note_use(operand, device, stream)
    used: list[Resource] = [pattern, values, *pattern.borrowed, *values.borrowed]
    try:
        result, out = plan.make_result()
        partials, _memory = library.allocate(plan.workspace_bytes, device) if plan.workspace_bytes else (0, None)
        listing = 0
        if plan.is_listed:
            used.append(order := row_order_on(stream, pattern))
            listing = order.list.data.ptr
        structure = pattern.indices.data.ptr, pattern.indptr.data.ptr, listing
        for step in plan.steps:
            step(stream, (values.view.pointer, *structure, found[1], out, partials))
    except Exception as error:
        if is_out_of_gpu_memory(error):  # the whole path has advice
            return None
        raise
    finally:
        mark_uses(used, stream)
    return result
