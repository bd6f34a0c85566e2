"""The vectors and scalars of conjugate gradients, and the work on them between two products. See iteration.cuh."""

import enum
from typing import Any

import numpy as np

from sparsegpu.linalg.columns import on_device, on_host
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.context import LaunchContext, with_cpu_twin
from sparsegpu.runtime.devices import CPU
from sparsegpu.runtime.jit.kernels import BLOCK, WARP, Launch, compile_ahead, kernel_template, power_of_two

ITERATE = kernel_template(__file__, "iterate")
BROKEN_DOWN, RUNNING, ENDED = -1, 0, 1
PROGRESS = np.dtype([(name, "f8") for name in ("status", "iterations", "goal", "rho", "curvature", "alpha", "beta")])
_ROWS_EACH = 4  # kInFlight


class Stage(enum.IntEnum):
    CURVATURE = 0  # alpha, from p·q
    RESIDUAL = 1  # r -= alpha·q; and beta, unless there is a z
    PRECONDITIONED = 2  # beta, from r·z
    DIRECTION = 3  # x += alpha·p, and p = z + beta·p


class Iteration:
    """It starts from x = 0, so `r` is the right-hand side. Each column has its own scalars, and ends by itself."""

    def __init__(
        self, context: LaunchContext, r: Any, scales: Any, has_z: bool, goals: Any, most_iterations: int
    ) -> None:
        """`goals` are norms of the residual, on the host. `scales` are a diagonal preconditioner, or None."""
        self._context, device = context, context.device
        self.device, self.r, self.scales, self.most_iterations = device, r, scales, most_iterations
        self.x, self.p, self.q = (device.xp.zeros_like(r) for _ in range(3))
        self.z = device.xp.zeros_like(r) if has_z else None
        progress = np.zeros(len(goals), PROGRESS)
        progress["goal"] = goals**2
        self.scalars = on_device(context, progress.view("f8"), dtypes.FLOAT64)
        self.launches = {} if device is CPU else self._plan()

    def progress(self) -> Any:
        """Of each column, on the host. It waits for the work so far."""
        return (self.scalars if self.device is CPU else on_host(self._context, self.scalars)).view(PROGRESS)

    def _plan(self) -> dict[Stage, Launch]:
        (rows, columns), xp = self.r.shape, self.device.xp
        lanes = min(WARP, power_of_two(columns))
        groups, room = -(-columns // lanes), self.device.hardware.threads // (2 * BLOCK)
        parts = min(-(-rows * lanes // (BLOCK * _ROWS_EACH)), -(-room // groups))
        self._workspace = {"partials": xp.empty(2 * parts * columns), "arrivals": xp.zeros(groups, np.uint32)}
        fields = {name: getattr(self, name) for name in ("x", "r", "p", "q", "z", "scales", "most_iterations")}
        fields |= {"progress": self.scalars, "rows": rows, "columns": columns, "lanes": lanes, **self._workspace}
        stages = [stage for stage in Stage if stage is not Stage.PRECONDITIONED or self.z is not None]
        instances = {stage: ITERATE(int(stage), self.r.dtype, dtypes.real(self.r.dtype)) for stage in stages}
        compile_ahead(self.device, *instances.values())
        return {
            stage: Launch(instance, (groups, parts, 1), early=True, **fields) for stage, instance in instances.items()
        }


def _advance_on_cpu(_: LaunchContext, it: Iteration, stage: Stage) -> None:
    own = it.progress()
    running = own["status"] == RUNNING

    def product(a: Any, b: Any) -> Any:
        return np.einsum("ij,ij->j", a.conj(), b, dtype=dtypes.precise(a.dtype)).real

    def z() -> Any:
        return it.z if it.z is not None else it.r if it.scales is None else it.scales[:, None] * it.r

    def keep(name: str, values: Any) -> Any:
        is_sound = np.isfinite(values) & (values != 0) & (np.sign(values) != -np.sign(own[name]))
        own["status"][running & ~is_sound] = BROKEN_DOWN
        own[name] = values
        return running & is_sound

    alpha = own["alpha"].astype(it.r.dtype)
    if stage is Stage.CURVATURE:
        goes_on = keep("curvature", product(it.p, it.q))
        own["alpha"], own["iterations"] = (
            np.where(goes_on, own["rho"] / own["curvature"], 0),
            own["iterations"] + goes_on,
        )
    elif stage is Stage.DIRECTION:
        np.add(it.x, alpha * it.p, out=it.x, where=alpha != 0)
        it.p[...] = z() + own["beta"].astype(it.r.dtype) * it.p
    else:
        if stage is Stage.RESIDUAL:
            it.r -= alpha * it.q
            ends = (product(it.r, it.r) <= own["goal"]) | (own["iterations"] >= it.most_iterations)
            own["status"][running & ends], running = ENDED, running & ~ends
        if stage is Stage.PRECONDITIONED or it.z is None:
            last = own["rho"].copy()
            own["beta"] = np.where(keep("rho", product(it.r, z())) & (last != 0), own["rho"] / last, 0)


@with_cpu_twin(_advance_on_cpu)
def advance(context: LaunchContext, iteration: Iteration, stage: Stage) -> None:
    iteration.launches[stage](context)
