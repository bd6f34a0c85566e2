"""Analysis code as SciPy's users write it, on our matrix and on CuPy's. Wall time, with no plans kept between calls."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import cupy
import cupyx.scipy.sparse as cusp
import cupyx.scipy.sparse.linalg as culinalg
import matrices
import torch
from call_suites import Cases, Times, agree, plain
from sparse_suites import _with_values, as_cupy
from timing import wall_us

import sparsegpu
import sparsegpu.linalg


def _counts(a: torch.Tensor) -> torch.Tensor:
    return _with_values(a, (2 * a.values()).square().ceil().clamp(min=1))


def _fingerprint(result: Any) -> cupy.ndarray:
    """A dense result itself; a sparse one times a fixed vector."""
    if isinstance(result, cupy.ndarray):
        return result.astype("f8").ravel()
    if getattr(result, "ndim", 2) == 1 or 1 in result.shape:
        return result.toarray().astype("f8").ravel()
    return result.astype("f8") @ cupy.cos(cupy.arange(result.shape[1], dtype="f8"))


EVERYDAY: dict[str, Callable[[Any, Any, Any], Any]] = {
    "log1p": lambda lib, x, y: x.log1p(),
    "x > 2": lambda lib, x, y: x > 2,
    "x + y": lambda lib, x, y: x + y,
    "x.multiply(y)": lambda lib, x, y: x.multiply(y),
    "x.maximum(y)": lambda lib, x, y: x.maximum(y),
    "row sums": lambda lib, x, y: x.sum(axis=1),
    "column sums": lambda lib, x, y: x.sum(axis=0),
    "row maxima": lambda lib, x, y: x.max(axis=1),
    "column maxima": lambda lib, x, y: x.max(axis=0),
    "every third column": lambda lib, x, y: x[:, cupy.arange(0, x.shape[1], 3)],
    "vstack": lambda lib, x, y: lib.vstack([x, y], format="csr"),
    "hstack": lambda lib, x, y: lib.hstack([x, y], format="csr"),
    "triu": lambda lib, x, y: lib.triu(x, format="csr"),
}


def everyday() -> Cases:
    """Single operations on two count matrices of about 15 million entries."""

    def case(operation: Callable, times: Times) -> None:
        pair = [_counts(matrices.counts(50_000, 30_000, 20_000_000, 0.6, 0.9)) for _ in range(2)]
        theirs, ours = [as_cupy(a) for a in pair], [plain(a) for a in pair]
        times["cupy"] = wall_us(lambda: operation(cusp, *theirs))
        times["plain"] = wall_us(lambda: operation(sparsegpu, *ours), lambda: [m.clear_cache() for m in ours])
        agree(_fingerprint(operation(sparsegpu, *ours)), _fingerprint(operation(cusp, *theirs)))

    return {name: partial(case, operation) for name, operation in EVERYDAY.items()}


def _groups(count: int, members: int) -> torch.Tensor:
    labels = torch.randint(count, (members,), device="cuda")
    a = matrices.from_coordinates(labels, torch.arange(members, device="cuda"), (count, members))
    return _with_values(a, torch.ones_like(a.values()))


def _fastest(*ways: Callable[[], Any]) -> tuple[float, Any]:
    """The time and result of the fastest way that runs: cuSPARSE refuses some products."""
    done = []
    for way in ways:
        try:
            done.append((wall_us(way), way))
        except (RuntimeError, MemoryError) as error:
            print("a rival failed:", repr(error)[:80])
        torch.cuda.empty_cache()
        cupy.get_default_memory_pool().free_all_blocks()
    microseconds, way = min(done, key=lambda pair: pair[0])
    return microseconds, way()


def _sparse_pair(make: Callable[[], list[torch.Tensor]], times: Times) -> None:
    a, b = make()
    x, y, ours = as_cupy(a), as_cupy(b), (plain(a), plain(b))
    times["cupy"], expected = _fastest(lambda: x @ y)
    times["torch"] = wall_us(lambda: a @ b)
    times["plain"] = wall_us(lambda: ours[0] @ ours[1], lambda: [m.clear_cache() for m in ours])
    agree(_fingerprint(ours[0] @ ours[1]), _fingerprint(expected))


def _dense_pair(make: Callable[[], list[torch.Tensor]], gram: bool, times: Times) -> None:
    """CuPy takes the better of its sparse product, and of filling in one operand or both."""
    a, b = make()
    x, y, left, right = as_cupy(a), as_cupy(b), plain(a), plain(b)
    x, left = (y.T, right.T) if gram else (x, left)
    ways = [lambda: x @ y.toarray(order="F")]
    if gram:
        ways.append(lambda: (full := y.toarray()).T @ full)
    else:
        ways.append(lambda: (x @ y).toarray())
    times["cupy"], expected = _fastest(*ways)
    run = partial(sparsegpu.matmul, left, right, dense=True)
    times["plain"] = wall_us(run, lambda: (left.clear_cache(), right.clear_cache()))
    agree(run(), expected)


def _words(documents: int) -> torch.Tensor:
    return _counts(matrices.counts(documents, 50_000, 150 * documents, 0.8, 1.05))


def pairs() -> Cases:
    """Sparse x sparse, to a sparse result and to a dense one."""
    sparse = {
        "stencil squared": lambda: [matrices.mesh(64, 1)] * 2,
        "roads squared": lambda: [matrices.roads(1400)] * 2,
        "two hops in a graph": lambda: [matrices.graph(200_000, 2_000_000, 1.0, 40, 0.65)] * 2,
        "coarsening": lambda: [_groups(60_000, 40**3 * 3), matrices.mesh(40, 3)],
    }
    dense = {
        "Gram of 2,000 genes": (lambda: [_counts(matrices.counts(200_000, 2000, 24_000_000, 0.4, 0.6))] * 2, True),
        "Gram of 10,000 items": (lambda: [_counts(matrices.counts(100_000, 10_000, 6_000_000, 0.8, 0.8))] * 2, True),
        "sums of 3,000 groups": (lambda: [_groups(3000, 68_000), _counts(matrices.SYNTHETIC["cells"]())], False),
        "document similarities": (lambda: [_words(2000), _words(20_000).t().to_sparse_csr()], False),
    }
    cases = {f"sparse/{name}": partial(_sparse_pair, make) for name, make in sparse.items()}
    return cases | {f"dense/{name}": partial(_dense_pair, *rest) for name, rest in dense.items()}


def _components_by_cupy(x: Any) -> tuple[cupy.ndarray, cupy.ndarray]:
    """The quickest plain way: fill in the zeros, and take the eigenvectors of the covariance."""
    full = x.toarray()
    full -= full.mean(axis=0)
    values, vectors = cupy.linalg.eigh(full.T @ full)
    return full @ vectors[:, :-51:-1], cupy.sqrt(values[:-51:-1])


def _components(x: sparsegpu.CSRArray) -> tuple[cupy.ndarray, cupy.ndarray]:
    u, s, _ = sparsegpu.linalg.svds(x, 50, center=True, seed=0)
    return u * s, s


def _analysis(x: Any, groups: Any, ours: bool) -> tuple[Times, list[cupy.ndarray]]:
    """Normalise, choose and scale 2,000 variable genes, take 50 components, and sum each group of cells."""
    steps, clock = {}, [time.perf_counter()]

    def done(step: str) -> None:
        torch.cuda.synchronize()
        clock.append(time.perf_counter())
        steps[step] = (clock[-1] - clock[-2]) * 1e6

    x = x.multiply(1e4 / x.sum(axis=1).reshape(-1, 1)).log1p()
    done("normalise")
    mean = x.mean(axis=0).ravel()
    variance = x.var(axis=0) if ours else x.power(2).mean(axis=0).ravel() - mean**2
    done("statistics")
    genes = cupy.sort(cupy.argsort(variance)[-2000:])
    chosen = x[:, genes].multiply(1 / cupy.sqrt(variance[genes]).reshape(1, -1))
    done("select")
    _, singular_values = _components(chosen) if ours else _components_by_cupy(chosen)
    done("components")
    sums = sparsegpu.matmul(groups, x, dense=True) if ours else (x.T @ groups.toarray().T).T
    done("groups")
    return steps, [variance, singular_values, sums]


def _cell_types(cells: int, genes: int, draws: int, types: int) -> torch.Tensor:
    """Counts in which each type of cell favours genes of its own, so that there are components to find."""
    a = matrices.counts(cells, genes, draws, 0.4, 0.8)
    kind = torch.randint(types, (cells,), device="cuda").repeat_interleave(a.crow_indices().diff())
    level = torch.exp(0.8 * torch.randn(types, genes, device="cuda"))
    return _with_values(a, 1 + torch.poisson(level[kind, a.col_indices()]))


def _peak_megabytes(run: Callable[[], object]) -> float:
    """The most of CuPy's pool that it holds at once."""
    pool, held = cupy.cuda.MemoryPool(), [0]

    def allocate(size: int) -> Any:
        memory = pool.malloc(size)
        held.append(pool.used_bytes())
        return memory

    with cupy.cuda.using_allocator(allocate):
        run()
    return max(held) / 1e6


def cells() -> Cases:
    """A whole single-cell analysis. The steps' own times are shown as `who.step`."""

    def case(count: int, times: Times) -> None:
        a, groups, results = _cell_types(count, 20_000, 2000 * count, 30), _groups(30, count), {}
        for who, wrap in (("cupy", as_cupy), ("plain", plain)):
            runs = [_analysis(wrap(a), wrap(groups), who == "plain") for _ in range(4)]
            steps, results[who] = min(runs, key=lambda run: sum(run[0].values()))
            times |= {who: sum(steps.values())} | {f"{who}.{step}": us for step, us in steps.items()}
            times[f"{who}_MB"] = _peak_megabytes(partial(_analysis, wrap(a), wrap(groups), who == "plain"))
        for got, want in zip(results["plain"], results["cupy"], strict=True):
            agree(got, want, 5e-3)

    return {f"{count} cells": partial(case, count) for count in (68_000, 300_000)}


def _laplacian(a: torch.Tensor, shift: float) -> cusp.csr_matrix:
    links = as_cupy(_with_values(a, torch.ones_like(a.values(), dtype=torch.float64)))
    result = (cusp.diags(links.sum(axis=1).ravel() + shift) - links).tocsr()
    result.sum_duplicates()
    return result


def _cg(make: Callable[[], torch.Tensor], times: Times, is_weighted: bool = False) -> None:
    a = _laplacian(make(), 0.01)
    if is_weighted:
        scale = cusp.diags(cupy.linspace(1, 1.1, a.shape[0]))
        a = (scale @ a @ scale).tocsr()
    b, ours = cupy.from_dlpack(torch.randn(a.shape[0], device="cuda", dtype=torch.float64)), sparsegpu.CSRArray(a)
    for who, solve in (("cupy", partial(culinalg.cg, a)), ("plain", lambda b, **k: sparsegpu.linalg.cg(ours, b, **k))):
        times[who] = wall_us(lambda: solve(b, rtol=1e-8), ours.clear_cache)
        x, info = solve(b, rtol=1e-8)
        if info or cupy.linalg.norm(a @ x - b) > 2e-8 * cupy.linalg.norm(b):
            raise AssertionError(f"{who} did not solve it")


def _eigsh(make: Callable[[], torch.Tensor], times: Times) -> None:
    pattern = make()
    links = as_cupy(_with_values(pattern, torch.ones_like(pattern.values(), dtype=torch.float64)))
    scale = cusp.diags(1 / cupy.sqrt(links.sum(axis=1).ravel() + 5))
    a = (scale @ links @ scale).tocsr()
    theirs, ours = partial(culinalg.eigsh, a, 16, which="LA", tol=1e-8), sparsegpu.CSRArray(a)
    times["cupy"] = wall_us(theirs)
    run = partial(sparsegpu.linalg.eigsh, ours, 16, which="LA", tol=1e-8, seed=0)
    times["plain"] = wall_us(run, ours.clear_cache)
    values, vectors = run()
    agree(a @ vectors, vectors * values, 1e-6)
    agree(values, cupy.sort(theirs()[0]), 1e-7)


def solvers() -> Cases:
    """Conjugate gradients on shifted Laplacians, and 16 eigenvectors of a graph, in float64."""
    return {
        "cg, roads of 10,000": partial(_cg, lambda: matrices.roads(100)),
        "cg, roads of 250,000": partial(_cg, lambda: matrices.roads(500)),
        "cg, stencil of 260,000": partial(_cg, lambda: matrices.mesh(64, 1)),
        "cg, stencil of 1.4 million": partial(_cg, lambda: matrices.mesh(112, 1)),
        "eigsh, 20,000 nodes": partial(_eigsh, lambda: matrices.graph(20_000, 400_000, 0.8, 20, 0.8)),
        "eigsh, 500,000 nodes": partial(_eigsh, lambda: matrices.graph(500_000, 15_000_000, 0.8, 20, 0.8)),
    }


def weighted() -> Cases:
    """The stencils of `solvers`, with weights that float32 can't hold, so that `cg` has no narrower copy to read."""
    return {
        "cg, stencil of 260,000": partial(_cg, lambda: matrices.mesh(64, 1), is_weighted=True),
        "cg, stencil of 1.4 million": partial(_cg, lambda: matrices.mesh(112, 1), is_weighted=True),
    }
