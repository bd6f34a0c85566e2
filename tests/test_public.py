"""Every public name and signature is as `public.txt` lists it. Programs rely on them, so lines may only be added."""

import importlib
import inspect
import re

from support import ROOT, run_script

MODULES = ["", ".cusparse", ".cutensor", ".dask", ".graph", ".jax", ".linalg", ".pyg", ".torch"]
OPERATORS = ["getitem", "matmul", "rmatmul", "mul", "rmul", "truediv", "neg", "add", "radd", "sub", "rsub"]
OPERATORS += ["eq", "ne", "lt", "le", "gt", "ge", "bool", "abs", "iter", "pow", "round"]


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([it.replace(annotation=it.empty) for it in parameters])


def lines(name, value):
    if inspect.isclass(value):
        yield f"{name}{signature(value)}"
        for member in sorted(
            {name for kind in value.__mro__ if kind.__module__.startswith("sparsegpu") for name in vars(kind)}
        ):
            if not member.startswith("_") or member.strip("_") in OPERATORS:
                yield from lines(f"{name}.{member}", getattr(value, member))
    elif isinstance(value, property):
        yield name + " = ..." * bool(value.fset)
    else:
        yield f"{name}{signature(value)}" if callable(value) else f"{name} == {int(value)}"


def described():
    modules = [importlib.import_module(f"sparsegpu{name}") for name in MODULES]
    found = (lines(f"{it.__name__}.{name}", getattr(it, name)) for it in modules for name in sorted(it.__all__))
    return "".join(f"{line}\n" for own in found for line in own)


def test_the_public_names_and_their_signatures():
    assert described().splitlines() == (ROOT / "tests" / "public.txt").read_text("utf-8").splitlines()


def test_a_module_is_imported_at_its_first_use():
    code = "import sys, sparsegpu as sg; print('torch' in sys.modules, sg.torch.spmm.__name__, hasattr(sg, 'x'))"
    assert run_script(code) == "False spmm False\n"


def test_the_reference_has_every_public_name():
    page = (ROOT / "docs" / "reference.md").read_text("utf-8")
    quoted = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", re.sub(r"(?s)```.*?```", "", page)))))
    names = {re.match(r"[\w.]+", line)[0].rpartition(".")[2] for line in described().splitlines()}
    assert {name for name in names - quoted if not name.startswith("__")} == {"extra_repr", "forward"}  # a module's own
