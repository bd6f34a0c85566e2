"""Reads the file of a case, and says whether what came of it is right."""

import dis
import warnings

import numpy as np

import sparsegpu as sg
from fuzz_cases.reference import LARGE, Matrix, TooLarge

FAULT = "fault"


class OutOfTime(BaseException):
    """No reader's `except Exception` takes it."""


def outcome(case):
    """A word for it, and the details."""
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            found = _streamed(case) if case.is_streamed else _loaded(case)
    except (Exception, OutOfTime) as error:
        return _of_error(case, error)
    if noise := [it for it in caught if issubclass(it.category, RuntimeWarning) and "sparsegpu" in it.filename]:
        return FAULT, str(noise[0])
    if found is None:
        return "too large", "to multiply"
    if _agrees(case, found, case.original):
        return "read", "as it was"
    expected = _reference(case)
    if not case.damage or not isinstance(expected, Matrix) or not _agrees(case, found, expected):
        return FAULT, f"it gave {found!s:.300},\n  but the reference {expected!r:.300}"
    if case.needs_warning and not any(case.path.name in str(it.message) for it in caught):
        return FAULT, "a lost chunk passed in silence"
    return "read", "as it is now"


def _loaded(case):
    matrix = sg.load(case.path, device="cpu", key=case.key)
    rows = matrix.indptr.searchsorted(np.arange(matrix.nnz, dtype=matrix.indptr.dtype), "right") - 1
    return Matrix(matrix.shape, list(zip(rows.tolist(), matrix.indices.tolist(), matrix.data, strict=True)))


def _streamed(case):
    """One of the passes that read the rows as they are stored, or made canonical."""
    matrix = sg.StreamedCSR(case.path, case.pick([3000, None]), device="cpu", key=case.key)
    if max(matrix.shape) > LARGE:
        return None
    axis, is_sum = case.pick([0, 1]), case.chance(0.4)
    weights = np.ones(matrix.shape[axis]) + (not is_sum) * np.arange(matrix.shape[axis])
    sums = matrix.sum(axis) if is_sum else matrix @ weights if axis else weights @ matrix
    return matrix.shape, axis, weights, sums


def _reference(case):
    """A `Matrix`, or what it raised."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return case.reference()
    except Exception as error:
        return error


def _summed(matrix):
    sums = {}
    for i, j, value in matrix.entries:
        sums[i, j] = sums[i, j] + value if (i, j) in sums else value
    return {place: value for place, value in sums.items() if value != 0}


@np.errstate(all="ignore")
def _agrees(case, found, expected):
    if found[0] != expected.shape:
        return False
    if not case.is_streamed:
        ours, theirs = _summed(found), _summed(expected)
        return ours.keys() == theirs.keys() and all(_is_near(ours[place], theirs[place]) for place in ours)
    shape, axis, weights, sums = found
    # Duplicates of a narrow type may be added before or after they are widened.
    for entries in [(*place, it) for place, it in _summed(expected).items()], expected.entries:
        exact, scale = np.zeros(shape[1 - axis], complex), np.zeros(shape[1 - axis])
        for *place, value in entries:
            exact[place[1 - axis]] += (term := weights[place[axis]] * complex(value))
            scale[place[1 - axis]] += abs(term)
        if ((abs(sums - exact) <= max(_rounding(sums), 1e-5) * scale) | ~(scale < 1e18) | np.isinf(sums)).all():
            return True
    return False


def _rounding(values):
    return 8 * np.finfo(values.dtype).eps if values.dtype.kind in "fc" else 0


def _is_near(ours, theirs):
    if ours.item() == theirs.item() or (ours != ours and theirs != theirs):
        return True
    return abs(complex(ours) - complex(theirs)) < _rounding(ours) * abs(complex(theirs))


def _of_error(case, error):
    cause = error.__cause__ or error
    code = _last_step(cause).tb_frame.f_code
    details = f"{type(cause).__name__}: {error!s:.300} ({code.co_filename.rpartition('/')[2]}, {code.co_name})"
    if isinstance(cause, MemoryError) and "numcodecs" in code.co_filename:  # for the size in a chunk's own header
        return "allocation in Zarr's decoder", details
    if isinstance(cause, MemoryError | OutOfTime):
        expected = _reference(case)
        is_large = isinstance(expected, Matrix) and expected.shape[0] > LARGE or isinstance(expected, TooLarge)
        return "too large" if is_large else FAULT, details
    is_plugin = isinstance(error, ImportError) and case.strains_hdf5  # a changed byte may name another compression
    is_named = (isinstance(error, ValueError | TypeError | OSError) or is_plugin) and case.path.name in str(error)
    return "refused" if case.damage and is_named and not _is_stumble(cause) else FAULT, details


def _is_stumble(error):
    """Whether these are Python's own words for a line of ours that failed, which name no cause in the file."""
    last = _last_step(error)
    code = last.tb_frame.f_code
    is_raised = dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return "/sparsegpu/" in code.co_filename and type(error).__module__ == "builtins" and not is_raised


def _last_step(error):
    step = error.__traceback__
    while step.tb_next:
        step = step.tb_next
    return step
