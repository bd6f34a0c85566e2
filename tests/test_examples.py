"""The notebooks, the manual's examples and the demo all run."""

import importlib.util
import json
import re

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from support import ROOT, random_sparse, run_python, run_script

PAGES = sorted(ROOT.glob("docs/*.md"))


def run_notebook(path, device, **settings):
    """`settings` replace the notebook's own, which are set in one line of its first cell."""
    cells = [cell for cell in json.loads(path.read_text("utf-8"))["cells"] if cell["cell_type"] == "code"]
    code, lines = "\n".join("".join(cell["source"]) for cell in cells), [f"{n} = {v!r}" for n, v in settings.items()]
    code = re.sub(r"(?m)^[A-Z ,=]+ = None.*", lambda found: "\n".join([found[0], *lines]), code, count=1)
    assert f"computed on {device}" in run_script(code, SPARSEGPU_DEVICE=device, MPLBACKEND="agg")


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_a_notebook_runs(device, path):
    run_notebook(path, device)


@pytest.mark.parametrize(
    ("name", "matrix"),
    [("graph_network", "GRAPH"), ("principal_components", "COUNTS"), ("minibatches", "SAMPLES"), ("solvers", "GRAPH")],
)
def test_a_notebook_takes_the_users_files(device, name, matrix, tmp_path):
    counts, labels, features = (str(tmp_path / file) for file in ("counts.mtx", "labels.npy", "features.npy"))
    scipy.io.mmwrite(counts, scipy.sparse.coo_array(random_sparse(60, 60, "uint8")))
    np.save(labels, np.resize(["red", "green", "blue"], 60))
    np.save(features, random_sparse(60, 5, "float64"))
    settings = {matrix: counts, "LABELS": labels, "FEATURES": features}
    run_notebook(ROOT / "notebooks" / f"{name}.ipynb", device, **settings)


def test_the_readme_example_runs(device):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)
    assert run_script(example + "print(A.device)", SPARSEGPU_DEVICE=device).startswith(device)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text("utf-8")], ids=lambda it: it.name
)
def test_the_examples_on_a_page_run(device, page):
    examples = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    if "import anndata" in examples[0] and not importlib.util.find_spec("anndata"):
        pytest.skip("needs anndata")
    # Now and then a timer of Dask's own expires as its client closes, which asyncio logs.
    is_kept = "lambda record: not (record.exc_info and record.exc_info[0] is TimeoutError)"
    quiet = f"import logging; logging.getLogger('asyncio').addFilter({is_kept})\n"
    assert run_script(quiet + "".join(examples) + "print('done')", SPARSEGPU_DEVICE=device).endswith("done\n")


@pytest.mark.parametrize("own_file", [False, True])
def test_the_demo_checks_both_directions(device, own_file, tmp_path):
    scipy.io.mmwrite(tmp_path / "a.mtx", scipy.sparse.coo_array(random_sparse(6, 8, "complex64")))
    done = run_python("benchmarks/demo.py", *[tmp_path / "a.mtx"][:own_file], SPARSEGPU_DEVICE=device)
    assert done.returncode == 0, done.stderr
    assert f"on {device}" in done.stdout and done.stdout.count(": correct") == 2
