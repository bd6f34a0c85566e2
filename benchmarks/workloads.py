"""Whole workloads in wall time, beside the same work in PyTorch or CuPy. Each checks that both sides agree.

python benchmarks/workloads.py training components minibatch
"""

import argparse
import warnings
from collections.abc import Callable

import cupy
import cupyx.scipy.sparse.linalg
import matrices
import torch
from sparse_suites import as_cupy, as_ours
from timing import milliseconds

import sparsegpu.linalg
import sparsegpu.torch

WIDTH, COMPONENTS, BATCH = 128, 50, 4096
TOLERANCE = 1e-4  # that `svds` promises in float32


def report(name: str, ours: float, theirs: float, rival: str) -> None:
    print(f"{name}: {ours:.3f} ms; {rival}: {theirs:.3f} ms; {theirs / ours:.2f} x", flush=True)


def assert_near(ours: object, theirs: object, share: float) -> None:
    ours, theirs = torch.from_dlpack(ours), torch.from_dlpack(theirs)
    if not (ours - theirs).norm() <= share * theirs.norm():
        raise AssertionError(f"the two sides differ by {(ours - theirs).norm() / theirs.norm():.2g} of the norm")


def training() -> None:
    """A step of Adam on a 3-layer graph convolutional network."""
    graph = matrices.SYNTHETIC["reddit-like"]()
    graph.values().abs_().div_(graph._nnz() / len(graph))
    features, labels = torch.randn(len(graph), WIDTH, device="cuda"), torch.randint(WIDTH, (len(graph),), device="cuda")

    def trainer(spread: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[], torch.Tensor]:
        torch.manual_seed(0)
        layers = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH, device="cuda") for _ in range(3))
        optimizer = torch.optim.Adam(layers.parameters())

        def step() -> torch.Tensor:
            optimizer.zero_grad()
            hidden = spread(layers[0](features))
            for layer in layers[1:]:
                hidden = spread(layer(hidden.relu()))
            torch.nn.functional.cross_entropy(hidden, labels).backward()
            optimizer.step()
            return torch.cat([weight.grad.flatten() for weight in layers.parameters()])

        return step

    theirs = trainer(lambda x: torch.sparse.mm(graph, x))
    gradients, rival = theirs(), milliseconds(theirs, 5)
    for name, matrix in as_ours(graph).items():
        ours = trainer(lambda x: sparsegpu.torch.spmm(matrix, x))
        assert_near(ours(), gradients, 1e-3)
        report(f"training, {name}", milliseconds(ours, 5), rival, "torch.sparse")


def _centred(matrix: object, transpose: object) -> cupyx.scipy.sparse.linalg.LinearOperator:
    def forward(x: cupy.ndarray) -> cupy.ndarray:
        y = matrix @ x
        return y - y.mean(axis=0)

    def adjoint(y: cupy.ndarray) -> cupy.ndarray:
        return transpose @ (y - y.mean(axis=0))

    return cupyx.scipy.sparse.linalg.LinearOperator(matrix.shape, forward, adjoint, forward, "float32", adjoint)


def components() -> None:
    """The 50 largest centred singular triplets. CuPy gets the loosest tolerance that is as accurate as promised."""
    cells = matrices.SYNTHETIC["cells"]()
    peer, ours = as_cupy(cells), as_ours(cells)
    operators = {"CuPy": _centred(peer, peer.T), "CuPy with a stored transpose": _centred(peer, peer.T.tocsr())}

    def error(u: cupy.ndarray, s: cupy.ndarray, vt: cupy.ndarray) -> float:
        misses = cupy.vstack([operators["CuPy"] @ vt.T - u * s, operators["CuPy"].H @ u - vt.T * s])
        return float((cupy.linalg.norm(misses, axis=0) / s).max())

    times = {}
    for name, matrix in ours.items():
        found = sparsegpu.linalg.svds(matrix, COMPONENTS, center=True, seed=0)
        times[name] = milliseconds(lambda: sparsegpu.linalg.svds(matrix, COMPONENTS, center=True, seed=0), 3)
        print(f"{name}: the largest residual is {error(*found):.2g} of its singular value")
        if not error(*found) <= TOLERANCE:
            raise AssertionError("the result is less accurate than promised")
    for rival, operator in operators.items():
        for share in 1e-3, 3e-4, 1e-4, 1e-5, 0:

            def run() -> tuple[cupy.ndarray, ...]:
                cupy.random.seed(0)
                return cupyx.scipy.sparse.linalg.svds(operator, COMPONENTS, tol=share * float(found[1][-1]) ** 2)

            if error(*(theirs := run())) <= TOLERANCE:
                break
        print(f"{rival}: the largest residual is {error(*theirs):.2g}, at a tolerance of {share:g}")
        assert_near(found[1], cupy.sort(theirs[1])[::-1].copy(), 1e-5)
        rival_time = milliseconds(run, 2)
        for name, own in times.items():
            report(f"components, {name}", own, rival_time, rival)


def minibatch() -> None:
    """Gather random rows, then `X @ W` and `X.T @ G`. Every run has new rows."""
    words = matrices.SYNTHETIC["words"]()
    weights, gradient = (cupy.random.standard_normal((rows, WIDTH), "float32") for rows in (words.shape[1], BATCH))
    batches = cupy.random.permutation(len(words))[: 61 * BATCH].reshape(-1, BATCH)

    def step(matrix: object, rows: cupy.ndarray) -> tuple[cupy.ndarray, cupy.ndarray]:
        batch = matrix[rows]
        return batch @ weights, batch.T @ gradient

    contenders = as_ours(words)["plain"], as_cupy(words)
    for ours, theirs in zip(*(step(matrix, batches[0]) for matrix in contenders), strict=True):
        assert_near(ours, theirs, 1e-5)
    times = [milliseconds(lambda rows=iter(batches): step(matrix, next(rows)), 60) for matrix in contenders]  # noqa: B008
    report("minibatch", *times, "CuPy")


def main() -> None:
    workloads = {workload.__name__: workload for workload in (training, components, minibatch)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="+", choices=workloads)
    names = parser.parse_args().workloads
    warnings.filterwarnings("ignore", module="torch|matrices|sparse_suites")
    print(torch.cuda.get_device_name())
    for name in names:
        torch.manual_seed(0)
        workloads[name]()


if __name__ == "__main__":
    main()
