"""The one way in to every product: look up its plan, or choose how to multiply and make one."""

import math
from typing import cast

from sparsegpu.dense.elementwise.copy import scale
from sparsegpu.product.copies import Copies, has_whole_columns, reads_in_place, with_copies, writes_in_place
from sparsegpu.product.kernels.cpu import NumPyExtreme, SciPySum
from sparsegpu.product.kernels.direct import column_major, merge_path, unplanned
from sparsegpu.product.kernels.gather import plain
from sparsegpu.product.kernels.interface import Candidate, Format, Problem
from sparsegpu.product.kernels.nvidia import transient
from sparsegpu.product.kernels.nvidia.cusparse import Cusparse
from sparsegpu.product.plan import Plan
from sparsegpu.product.tuning.tuned import TunedStorage
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import View
from sparsegpu.runtime.context import LaunchContext
from sparsegpu.runtime.devices import CPU
from sparsegpu.runtime.dtypes import DType, Scalar
from sparsegpu.structure.storage import Oriented


def choose(problem: Problem) -> Candidate | None:
    """None leaves it to the race. It never matters how a matrix was made, so equal matrices give equal bits."""
    if problem.pattern.device is CPU:
        return SciPySum(problem.transposed) if problem.reduce == "sum" else NumPyExtreme(problem.reduce)
    if problem.algorithm == "cusparse":
        return Cusparse()
    if problem.reduce != "sum" or problem.reads_in_place or problem.writes_in_place:
        return plain.fitted(problem)
    is_dense, is_small = transient.suits(problem), unplanned.suits(problem)
    if not (is_dense or is_small) and column_major.suits(problem):
        return column_major.ColumnMajor()
    if problem.is_tuned and not dtypes.is_exact(problem.result_type):
        return None
    if is_dense:
        return transient.Transient(problem.transposed)
    if is_small:
        return unplanned.Unplanned(problem.transposed)
    return merge_path.MergePath() if merge_path.suits(problem) else plain.fitted(problem)


def multiply(
    context: LaunchContext,
    matrix: Oriented,
    dense: View,
    out: View,
    alpha: Scalar = 1,
    beta: Scalar = 0,
    *,
    reduce: str = "sum",
    algorithm: str = "auto",
    winners: View | None = None,
    may_overlap: bool = True,
) -> None:
    """`out = alpha * matrix @ dense + beta * out`, along the first axis of arrays that are on the context's device."""
    storage = matrix[0]
    if 0 in out.shape or (reduce == "sum" and not (alpha and storage.nnz)):
        scale(context, out, beta)
        return
    overlaps = may_overlap and (out.may_overlap(dense) or out.may_overlap(storage.values.view))
    plan = plan_for(
        context, matrix, dense, out, overlaps, beta != 0, (reduce, algorithm, winners.dtype if winners else None)
    )
    plan.run(context, storage, dense, out, alpha, beta, winners)


def plan_for(
    context: LaunchContext,
    matrix: Oriented,
    dense: View,
    out: View,
    overlaps: bool,
    blends: bool,
    how: tuple[str, str, DType | None] = ("sum", "auto", None),
) -> Plan:
    """`blends` says whether `out` is read, and `how` is the reduction, the algorithm and the type of any winners."""
    storage, transposed = matrix

    def make_plan() -> Plan:
        problem = Problem(
            storage.pattern,
            storage.dtype,
            dense.dtype,
            math.prod(dense.shape[1:]),
            context.device.hardware,
            transposed,
            *how,
            is_tuned=isinstance(storage, TunedStorage),
            reads_in_place=reads_in_place(dense, storage.nnz),
            writes_in_place=not overlaps and writes_in_place(out, storage.nnz),
            reads_columns=has_whole_columns(dense),
            writes_columns=not overlaps and has_whole_columns(out),
            context=context,
        )
        if (candidate := choose(problem)) is None:
            winner = cast(TunedStorage, storage).winner_for(context, problem)
            problem.pattern, problem.transposed = winner.pattern, False
            return Plan(with_copies(context, problem, winner.format, dense, out, overlaps, blends), None, winner)
        transposition = None
        if transposed and not candidate.transposes:
            transposition = storage.pattern_for(True, context)
            problem.pattern, problem.transposed = transposition, False
        built = cast(Format, candidate.build(problem))
        if candidate.takes_any_layout:
            return Plan(Copies(built.bind(context, storage.dtype, dense, out)), transposition)
        return Plan(with_copies(context, problem, built, dense, out, overlaps, blends), transposition)

    key = transposed, storage.dtype, dense.shape, dense.layout, out.layout, overlaps, blends, how
    return storage.plans.get(key, make_plan)
