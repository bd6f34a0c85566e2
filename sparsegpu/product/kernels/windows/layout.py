"""Lists the columns of each window, and packs values in its tiles. See layout.cuh."""

from typing import Any, NamedTuple

from sparsegpu.dense import integers
from sparsegpu.product.kernels.interface import Problem
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.dtypes import INT32, INT64
from sparsegpu.runtime.jit.kernels import Launch, grid_for, kernel_template
from sparsegpu.structure.pattern import Pattern

WINDOW_ROWS = 8
STEP_COLUMNS = 16
MOST_COLUMNS = 8192  # of a window, since one warp adds them all up in float32
FILL_WINDOWS = kernel_template(__file__, "fill_windows")


class WindowLayout(NamedTuple):
    first_steps: Any
    columns: Any  # a window's last step is filled up with its last column
    most_steps: int

    def with_pattern(self, pattern: Pattern) -> dict[str, Any]:
        """`WindowedPattern`, as addresses."""
        arrays = {"indices": pattern.indices, "indptr": pattern.indptr}
        arrays |= {"first_steps": self.first_steps, "columns": self.columns}
        return {name: array.data.ptr for name, array in arrays.items()} | {"rows": pattern.shape[0]}

    def packed(self, pattern: Pattern, values: Any) -> Any:
        """A kernel finds each value's slot, since a table of them would take as much memory as the tiles."""
        packed = pattern.device.xp.zeros(len(self.columns) * WINDOW_ROWS, values.dtype)
        launch = Launch(FILL_WINDOWS(values.dtype, *pattern.index_types), grid_for(pattern.shape[0]))
        with LaunchContext(pattern.device) as context:
            launch(context, pattern=self.with_pattern(pattern), values=values, packed=packed)
        return packed


def lay_out(problem: Problem) -> WindowLayout | None:
    """None if a window is too long."""
    xp, (rows, columns) = problem.xp, problem.pattern.shape
    keys = xp.unique((problem.entry_rows // WINDOW_ROWS).astype(INT64) * columns + problem.indices)
    firsts = xp.searchsorted(keys, xp.arange(-(-rows // WINDOW_ROWS) + 1) * columns)
    steps = (xp.diff(firsts) + (STEP_COLUMNS - 1)) // STEP_COLUMNS
    if (most_steps := int(steps.max())) * STEP_COLUMNS > MOST_COLUMNS:
        return None
    first_steps = integers.starts(steps, xp)
    stored = xp.arange(int(first_steps[-1]) * STEP_COLUMNS, dtype=INT32)
    step = stored // STEP_COLUMNS
    window = xp.searchsorted(first_steps[1:], step, "right")
    in_window = (step - first_steps[window]) * STEP_COLUMNS + stored % 4 * 4 + stored // 4 % 4
    listed = keys[xp.minimum(firsts[window] + in_window, firsts[window + 1] - 1)] % columns
    return WindowLayout(first_steps, listed.astype(INT32), most_steps)
