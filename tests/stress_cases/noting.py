"""Notes which public functions and members are used, so that a run can name those that it missed."""

import functools
import inspect
import pkgutil
import re

from support import ROOT

# Constants, a type that is never called, and a constructor that only refuses are left out.
_LINES = (ROOT / "tests" / "public.txt").read_text("utf-8").splitlines()
NAMES = {re.match(r"[\w.]+", line)[0] for line in _LINES if not re.search(r"==|\.Mode\(|\.DistributedCSR\(", line)}
used = set()


def _noting(name, function):
    @functools.wraps(function)
    def call(*arguments, **keywords):
        used.add(name)
        return function(*arguments, **keywords)

    return call


def start():
    for name in sorted(NAMES, key=len, reverse=True):  # a subclass's members before those that it inherits them from
        path, member = name.rsplit(".", 1)
        owner = pkgutil.resolve_name(path)
        if inspect.isclass(value := inspect.getattr_static(owner, member, None) or getattr(owner, member)):
            owner, member, value = value, "__init__", value.__init__
        if isinstance(value, property):
            value = value.getter(_noting(name, value.fget))
        elif isinstance(value, classmethod | staticmethod):
            value = type(value)(_noting(name, value.__func__))
        else:
            value = _noting(name, getattr(owner, member))
        setattr(owner, member, value)
