"""The vectors and scalars of conjugate gradients, and the work on them between two products. See iteration.cuh."""

from typing import Any, NamedTuple

import numpy as np

from sparsegpu.dense.elementwise.copy import on_device
from sparsegpu.linalg.columns import on_host
from sparsegpu.linalg.systems.slices import Slices
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.context import LaunchContext, with_cpu_twin
from sparsegpu.runtime.devices import CPU
from sparsegpu.runtime.dtypes import FLOAT64, INT32
from sparsegpu.runtime.jit.kernels import BLOCK, WARP, Launch, compile_ahead, kernel_template, power_of_two

MEASURE_STEP, TAKE_STEP = kernel_template(__file__, "measure_step"), kernel_template(__file__, "take_step")
BROKEN_DOWN, RUNNING, ENDED = -1, 0, 1
_FIELDS = "status", "iterations", "goal", "rho", "curvature", "alpha", "beta", "unit"
_PROGRESS = np.dtype([(name, FLOAT64) for name in _FIELDS])
_DOTS = 5  # kDots
BLOCKS_EACH = 4  # kBlocksEach


class Start(NamedTuple):
    """From x = 0, so `r` is the right-hand side."""

    r: Any
    goals: Any  # norms of the residual, on the host
    most_iterations: int
    scales: Any  # a diagonal preconditioner, or None
    has_z: bool  # whether there is another
    slices: Slices | None  # of A, if the iteration is to make q itself


class Iteration:
    """Each column has its own scalars, and ends by itself."""

    def __init__(self, context: LaunchContext, start: Start) -> None:
        self._context, self.start, self.r = context, start, start.r
        self.x, self.p, self.q, *more = (context.device.xp.zeros_like(self.r) for _ in range(3 + 2 * start.has_z))
        self.z: Any = more[0] if more else None
        self.u: Any = more[1] if more else None
        progress = np.zeros(len(start.goals), _PROGRESS)
        progress["goal"], progress["unit"] = start.goals**2, 1
        self._scalars = on_device(context, progress.view(FLOAT64), FLOAT64)
        self.launches = () if context.device is CPU else self._plan(context)

    def progress(self) -> Any:
        """Of each column, on the host. It waits for the work so far."""
        return (self._scalars if self._context.device is CPU else on_host(self._context, self._scalars)).view(_PROGRESS)

    def _plan(self, context: LaunchContext) -> tuple[Launch, ...]:
        (rows, columns), start, dtype = self.r.shape, self.start, self.r.dtype
        lanes = min(WARP, power_of_two(columns))
        groups, room = -(-columns // lanes), context.device.hardware.multiprocessors * BLOCKS_EACH
        parts = min(-(-rows * lanes // BLOCK), -(-room // groups))
        vectors = {name: getattr(self, name) for name in "xrpqzu"} | {"scales": start.scales}
        vectors |= {"progress": self._scalars, "rows": rows, "columns": columns, "lanes": lanes}
        real, slices = dtypes.real(dtype), start.slices
        measure = MEASURE_STEP(real, *(slices.types if slices else (dtype, dtype, INT32, INT32)), bool(slices))
        compile_ahead(context.device, measure, take := TAKE_STEP(dtype, real))

        fields: dict[str, Any] = {"matrix": slices._asdict() if slices else b""}
        fields |= {"partials": context.allocate(FLOAT64.itemsize * _DOTS * parts * columns)}
        fields |= {"arrivals": (arrivals := context.allocate(4 * groups)), "most_iterations": start.most_iterations}
        context.zero(arrivals, 4 * groups)
        return (
            Launch(measure, (groups, parts, 1), early=True, vectors=vectors, **fields),
            Launch(take, (groups, parts, 1), early=True, vectors=vectors),
        )

    def preconditioned(self, vector: Any, given: Any) -> Any:
        scales = self.start.scales
        return given if given is not None else vector if scales is None else scales[:, None] * vector


def _measure_on_cpu(_: LaunchContext, it: Iteration) -> None:
    own, z, u = it.progress(), it.preconditioned(it.r, it.z), it.preconditioned(it.q, it.u)

    def product(a: Any, b: Any) -> Any:
        return np.einsum("ij,ij->j", a.conj(), b, dtype=dtypes.precise(a.dtype)).real

    has_ended = (product(it.r, it.r) <= own["goal"]) | (own["iterations"] >= it.start.most_iterations)
    own["status"][(own["status"] == RUNNING) & has_ended] = ENDED
    for name, values in ("rho", product(it.r, z)), ("curvature", product(it.p, it.q)):
        is_sound = np.isfinite(values) & (values != 0) & (np.sign(values) != -np.sign(own[name]))
        own["status"][(own["status"] == RUNNING) & ~is_sound], own[name] = BROKEN_DOWN, values
    own["alpha"] = alpha = own["rho"] / own["curvature"]
    own["beta"] = np.fmax(product(it.r - alpha * it.q, z - alpha * u) / own["rho"], 0)
    own["iterations"] += own["status"] == RUNNING


@with_cpu_twin(_measure_on_cpu)
def measure_step(context: LaunchContext, iteration: Iteration) -> None:
    """Finds alpha and beta, or ends a column. It needs q and u, unless it has the slices."""
    iteration.launches[0](context)


def _take_on_cpu(_: LaunchContext, it: Iteration) -> None:
    own = it.progress()
    alpha, beta = (own[name].astype(it.r.dtype) for name in ("alpha", "beta"))
    for vector, change in [(it.x, it.p), (it.r, -it.q), *([] if it.z is None else [(it.z, -it.u)])]:
        np.add(vector, alpha * change, out=vector, where=own["status"] == RUNNING)
    it.p[...] = it.preconditioned(it.r, it.z) + beta * it.p


@with_cpu_twin(_take_on_cpu)
def take_step(context: LaunchContext, iteration: Iteration) -> None:
    """Moves x, r and z by alpha, and makes the next p. Before any measure, that is z."""
    iteration.launches[1](context)
