"""Lets the tests that SciPy installs for `csr_array` run on a `CSRArray`.

It brings dense results to the host, leaves out the extended types, and checks an error's type but not its words.
"""

import contextlib
import importlib
import types
from unittest import mock

import numpy as np
import pytest
import scipy.sparse

import sparsegpu as sg
from sparsegpu.matrix.methods.operands import with_toarray


class _NoMarks:
    """SciPy's marks are unknown here, and its `slow` is not ours."""

    def __getattr__(self, name):
        return lambda first=None, *_, **__: first if callable(first) else lambda it: it


with mock.patch.object(pytest, "mark", _NoMarks()):
    suite = importlib.import_module("scipy.sparse.tests.test_base")

NAMES = [name for name in dir(suite.TestCSR) if name.startswith("test_")]
TYPES = [it for it in suite.supported_dtypes if it not in (np.longdouble, np.clongdouble)]


def _ours(value):
    if type(value) is tuple:
        return tuple(map(_ours, value))
    return value.matrix if isinstance(value, Adapted) else value


class Adapted:
    """Passes everything on to its `matrix`."""

    __slots__ = ("matrix",)
    device = None

    def __init__(self, source, *arguments, **keywords):
        self.matrix = sg.CSRArray(_ours(source), *arguments, device=self.device, **keywords)

    def _theirs(self, value):
        if value is self.matrix:
            return self
        if isinstance(value, sg.CSRArray):
            (adapted := object.__new__(Adapted)).matrix = value
            return adapted
        if type(value) is tuple:
            return tuple(map(self._theirs, value))
        if not hasattr(value, "__cuda_array_interface__"):
            return value
        array = np.asarray(value.get(), order="C" if value.flags.c_contiguous else "F")[()]
        return with_toarray(array) if hasattr(value, "toarray") else array

    def _call(self, function, *arguments, **keywords):
        __tracebackhide__ = True
        return self._theirs(function(*_ours(arguments), **{name: _ours(it) for name, it in keywords.items()}))

    def __getattr__(self, name):
        if name == "__dict__":  # where SciPy looks for arrays
            return {"data": self.data}
        value = getattr(self.matrix, name)
        return (lambda *given, **named: self._call(value, *given, **named)) if callable(value) else self._theirs(value)

    def __setattr__(self, name, value):
        object.__setattr__(self, name, value) if name == "matrix" else setattr(self.matrix, name, value)

    def __iter__(self):
        return map(self._theirs, self.matrix)

    def __reduce__(self):
        return Adapted, (self.matrix,)

    def __array_ufunc__(self, function, how, *inputs, **keywords):
        return self._call(getattr(function, how), *inputs, **keywords)

    __array__ = sg.CSRArray.__array__


def _forwarded(name):
    return lambda self, *arguments, **keywords: self._call(getattr(self.matrix, name), *arguments, **keywords)


_OPERATORS = "add radd sub rsub mul rmul truediv rtruediv matmul rmatmul pow neg abs round eq ne lt le gt ge"
for _name in [*_OPERATORS.split(), "getitem", "setitem", "bool", "repr"]:
    setattr(Adapted, f"__{_name}__", _forwarded(f"__{_name}__"))


def _raises(error, *call, match=None, **keywords):
    caught = pytest.raises(error, *call, **keywords)
    return types.SimpleNamespace(match=lambda words: True) if call else caught


@contextlib.contextmanager
def suite_on(device, dtypes, **replaced):
    """An instance of `TestCSR` that tries these types. The keywords replace names in its module."""

    class Tests(suite.TestCSR):
        spcreator = csr_container = Adapted
        math_dtypes = [it for it in suite.TestCSR.math_dtypes if it in dtypes]

    replaced |= {"supported_dtypes": dtypes, "assert_raises": _raises}
    replaced["pytest"] = types.SimpleNamespace(**vars(pytest) | {"raises": _raises})
    replaced["issparse"] = lambda it: isinstance(it, Adapted) or scipy.sparse.issparse(it)
    with (
        mock.patch.multiple(suite, **replaced),
        mock.patch.object(Adapted, "device", device),
        mock.patch("scipy.sparse._data._minmax_mixin", object),  # some tests pass over a matrix that is none
    ):
        Tests.init_class()
        Tests.is_array_test = True
        yield Tests()
