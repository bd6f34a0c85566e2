"""Compares what a `CSRArray` gives with what SciPy's `csr_array` does."""

import sys

import ml_dtypes
import numpy as np
import scipy.sparse
from support import host, precise

import sparsegpu as sg
from sparsegpu.runtime.dtypes import widened

FUNCTIONS = ["sqrt", "log1p", "expm1", "sign", "rint", "floor", "ceil", "trunc", "deg2rad", "rad2deg"]
FUNCTIONS += ["sin", "tan", "sinh", "tanh", "arcsin", "arctan", "arcsinh", "arctanh"]
ROUNDINGS = 8  # half for a function on the GPU, and half for the reference


def is_emulated(device):
    """If so, each new type costs runs of a compiler, and tests try fewer."""
    return device == "cuda" and "emulator" in sys.modules


def assert_near(actual, expected, roundings=ROUNDINGS):
    """SciPy has no 16-bit floats, so float32 stands for them, and they may be rounded once more."""
    actual, expected = host(actual), np.asarray(expected)
    assert (actual.shape, widened(actual.dtype)) == (expected.shape, widened(expected.dtype))
    if actual.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected)
        return
    if actual.dtype.kind == "c":  # which part is NaN, and which infinite, is not settled
        actual, expected = (np.where(np.isfinite(it), it, np.nan) for it in (actual, expected))
    limits = ml_dtypes.finfo(actual.dtype)
    share = roundings and max(roundings * float(np.finfo(widened(actual.dtype)).eps), float(limits.eps))
    with np.errstate(all="ignore"):
        actual, expected = precise(actual), precise(expected.astype(actual.dtype))
    np.testing.assert_allclose(actual, expected, share, float(limits.smallest_subnormal))


def assert_like(actual, expected, device, roundings=ROUNDINGS):
    """A sparse result stores the same entries, explicit zeros included. A dense one is on the device, or a number."""
    if not scipy.sparse.issparse(expected):
        assert not isinstance(actual, sg.CSRArray)
        assert_near(actual, expected, roundings)
        return
    assert type(actual) is sg.CSRArray and actual.device.startswith(device)
    found, expected = actual.get(), scipy.sparse.csr_array(expected, copy=True)
    expected.sum_duplicates()
    assert found.shape == expected.shape and actual.nnz == expected.nnz
    np.testing.assert_array_equal(found.indptr, expected.indptr)
    np.testing.assert_array_equal(found.indices, expected.indices)
    assert_near(found.data.astype(actual.dtype), expected.data, roundings)
