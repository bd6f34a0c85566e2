"""Conjugate gradients, restarted from the true residual until that meets the tolerance.

The residual that the iteration updates drifts from the true one, and in single precision soon means nothing. So each
run solves for a correction. Its right-hand side is the true residual, found in double precision and scaled to about 1.
"""

import math
import numbers
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from sparsegpu.dense import call
from sparsegpu.dense.elementwise.copy import converted, copy, on_device, start_copy
from sparsegpu.linalg.columns import column_norms
from sparsegpu.linalg.systems import slices
from sparsegpu.linalg.systems.iteration import BROKEN_DOWN, RUNNING, Iteration, Start, measure_step, take_step
from sparsegpu.matrix.csr import CSRArray
from sparsegpu.matrix.protocol import Matrix
from sparsegpu.matrix.sources import positive
from sparsegpu.product.dispatch import multiply
from sparsegpu.product.product import check_device
from sparsegpu.runtime import dtypes
from sparsegpu.runtime.arrays import View, as_view, view_of
from sparsegpu.runtime.context import LaunchContext, context_for
from sparsegpu.runtime.devices import CPU
from sparsegpu.runtime.dtypes import DType
from sparsegpu.runtime.repeating import repeat_until

# In the time of an entry: an iteration's launches, and a look at the residual times twice the usual iterations.
_LAUNCHES, _LOOKS = 2.5e6, 4e9
_MARGIN = 0.9  # of the tolerance, for the drift; without it, a run that just misses is followed by another
_LEAST_GAIN = 0.9  # a run that leaves more of the true residual has met rounding


class _System(NamedTuple):
    matrix: Matrix
    preconditioner: CSRArray | None
    scales: Any  # the inverse of the diagonal, or None
    dtype: DType
    sliced: slices.Slices | None = None  # the matrix, if an iteration makes its own product


def solve(A: Matrix, b: Any, x0: Any, rtol: Any, atol: Any, maxiter: Any, M: Any) -> tuple[Any, int]:
    views, device, side = _checked_vectors(A, b, x0), A._vector_device, A.shape[0]
    for name, tolerance in ("rtol", rtol), ("atol", atol):
        if not (isinstance(tolerance, numbers.Real) and float(tolerance) >= 0):
            raise ValueError(f"{name} must be a real number that is not negative, not {tolerance!r}")
    most = 10 * side if maxiter is None else positive(maxiter, "maxiter")
    dtype = dtypes.widened(dtypes.inexact(dtypes.product_type(A.dtype, views[0].dtype)))
    system, infos = _system(A, M, dtype), [0]
    if views[-1].dtype.kind == "c" != dtype.kind:
        raise TypeError(f"x0 has the type {views[-1].dtype}, but A and b are real")

    def opener(*_: object) -> AbstractContextManager[LaunchContext]:
        storages = [it._storage for it in (A, M) if isinstance(it, CSRArray)]
        return storages[0].working(*storages[1:], *views) if storages else context_for(device, *views)

    def work(context: LaunchContext, inputs: list[View], target: View) -> None:
        right = start_copy(context, inputs[0], dtypes.precise(dtype)).reshape(side, -1)
        start = start_copy(context, inputs[1], dtype).reshape(side, -1) if x0 is not None else None
        own = _with_slices(context, system) if right.shape[1] == 1 else system
        with np.errstate(all="ignore"):
            x, infos[0] = _refined(context, own, right, start, (float(rtol), float(atol)), most)
        copy(context, view_of(x.reshape(target.shape)), target)

    return call.run(work, views, call.Result(views[0].shape, dtype, like=views[0]), device, opener), infos[0]


def _checked_vectors(A: Matrix, b: Any, x0: Any) -> list[View]:
    views = {name: as_view(it, name) for name, it in (("b", b), ("x0", x0)) if name == "b" or it is not None}
    shape = views["b"].shape
    if len(shape) not in (1, 2) or shape[0] != A.shape[0]:
        raise ValueError(f"b must be a vector or a matrix of {A.shape[0]} rows, as A is, but its shape is {shape}")
    for name, view in views.items():
        check_device(A._vector_device, view, name)
        if view.shape != shape and {view.shape, shape} != {shape[:1], (shape[0], 1)}:
            raise ValueError(f"x0 has the shape {view.shape}, but b has {shape}")
    return list(views.values())


def _system(A: Matrix, M: Any, dtype: DType) -> _System:
    if isinstance(M, CSRArray):
        if M.shape != A.shape:
            raise ValueError(f"M has the shape {M.shape}, but A has {A.shape}")
        if M._vector_device is not A._vector_device:
            raise ValueError(f"M is on {M.device}, but A's vectors are on {A._vector_device}")
        if M.dtype.kind == "c" != dtype.kind:
            raise TypeError(f"M has the type {M.dtype}, but A and b are real")
    elif M is not None and not isinstance(M, str):
        raise TypeError(f"M must be None, 'jacobi' or a CSRArray, not {type(M).__name__}")
    elif M is not None:
        if M != "jacobi":
            raise ValueError(f"M must be None, 'jacobi' or a CSRArray, not {M!r}")
        return _System(A, None, _inverse_diagonal(A, dtypes.real(dtype)), dtype)
    return _System(A, M, None, dtype)


def _inverse_diagonal(A: Matrix, dtype: DType) -> Any:
    """Times its smallest element, which changes no iterate and keeps them all in range."""
    if not isinstance(A, CSRArray):
        raise TypeError(f"M='jacobi' needs A to be a CSRArray; for a {type(A).__name__}, give M as a diagonal one")
    with context_for(A._vector_device) as context, np.errstate(all="ignore"):
        diagonal = start_copy(context, view_of(A.diagonal()), dtypes.precise(A.dtype)).real
        if not diagonal.size:
            return None
        if not (least := float(abs(diagonal).min())):
            raise ValueError(f"M='jacobi' divides by A's diagonal, which is 0 in row {int(abs(diagonal).argmin())}")
        return start_copy(context, view_of(least / diagonal), dtype)


def _with_slices(context: LaunchContext, system: _System) -> _System:
    A = system.matrix
    if system.preconditioner is not None or context.device is CPU or not isinstance(A, CSRArray):
        return system
    if not slices.suit(A._pattern(), A.dtype):
        return system
    return system._replace(sliced=slices.sliced(context, A._oriented.entries(), system.dtype))


def _refined(
    context: LaunchContext, system: _System, b: Any, x: Any, tolerances: tuple[float, float], most: int
) -> tuple[Any, int]:
    """`b` is in double precision, and `x` of the system's type or None."""
    xp, A = context.device.xp, system.matrix

    def miss() -> tuple[Any, Any]:
        residual = b - A._computed(A @ converted(context, x, b.dtype))
        return residual, column_norms(context, residual)

    # M·r is updated too, and a run must end before its drift can pass for a breakdown.
    least_share = np.finfo(system.dtype).eps ** (1 if system.preconditioner is None else 2 / 3)
    norms = column_norms(context, b)
    goals = np.maximum(tolerances[0] * norms, tolerances[1])
    if x is None:
        x, residual = xp.zeros(b.shape, system.dtype), b
    else:
        x[:, xp.asarray(np.flatnonzero(norms == 0))] = 0
        residual, norms = miss()
    done, is_broken, goes_on = 0, ~np.isfinite(norms), np.isfinite(norms)
    while (goes_on := goes_on & (norms > goals)).any() and done < most:
        factors = on_device(context, scales := np.where(goes_on, norms, 1), np.float64)
        shares = np.where(goes_on, np.maximum(_MARGIN * goals / scales, least_share), np.inf)
        right = converted(context, xp.where(on_device(context, goes_on, bool), residual / factors, 0), system.dtype)
        correction, progress = _run(context, system, right, shares, most - done)
        x = converted(context, x, b.dtype) + converted(context, correction, b.dtype) * factors
        x = converted(context, x, system.dtype)
        last, (residual, norms) = norms, miss()
        done += int(progress["iterations"].max())
        is_broken |= (progress["status"] == BROKEN_DOWN) | ~np.isfinite(norms)
        goes_on &= ~is_broken & (norms < _LEAST_GAIN * last)
    has_failed = ~(np.isfinite(norms) & (norms <= goals))
    return x, -1 if (has_failed & is_broken).any() else max(done, 1) * bool(has_failed.any())


def _run(context: LaunchContext, system: _System, right: Any, goals: Any, most: int) -> tuple[Any, Any]:
    """The solution from zero, and each column's progress."""
    A, M = system.matrix, system.preconditioner
    it = Iteration(context, Start(right, goals, most, system.scales, M is not None, system.sliced))

    def iterate(step: LaunchContext) -> None:
        if not system.sliced:
            _multiply(step, A, it.p, it.q)
        if M is not None:
            _multiply(step, M, it.q, it.u)
        measure_step(step, it)
        take_step(step, it)

    if M is not None:
        _multiply(context, M, it.r, it.z)
    take_step(context, it)
    run = math.sqrt(_LOOKS / (_LAUNCHES + A.nnz + 8 * right.size))  # as much is lost to looks as to overshooting
    repeat_until(lambda: RUNNING not in it.progress()["status"], context.device, iterate, run)
    return it.x, it.progress()


def _multiply(context: LaunchContext, matrix: Matrix, source: Any, target: Any) -> None:
    if isinstance(matrix, CSRArray):
        multiply(context, matrix._oriented, view_of(source), view_of(target), may_overlap=False)
    else:
        context.refuse_capture("the matrix is not on the GPU")
        target[...] = matrix._computed(matrix @ source)
