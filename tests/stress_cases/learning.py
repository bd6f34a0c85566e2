"""Results and gradients of the calls for PyTorch, PyTorch Geometric and JAX."""

import copy
import pickle

import jax
import numpy as np
import torch
from graph_support import CASES, assert_near, assert_right, tensors_for
from pyg.pyg_support import LAYERS, Network, layer, learned, results
from support import host
from torch.testing import assert_close

import sparsegpu.jax
import sparsegpu.torch
from sparsegpu import graph, pyg
from stress_cases.case import pick


def _edges(case, size):
    """Even or skewed, sorted or not, with loops and parallel edges."""
    rng = case.rng
    ends = rng.random((2, rng.integers(pick(rng, [3, 300, 300, 3000])))) ** pick(rng, [1, 1, 8]) * np.c_[list(size)]
    ends = ends[:, np.argsort(ends[1])] if rng.random() < 0.3 else ends
    return torch.from_numpy(ends.astype(pick(rng, ["int32", "int64"]))).to(case.tensor_device)


def _assert_each_near(found, expected, dtype):
    for own, wanted in zip(found, expected, strict=True):
        assert_near(own, wanted, dtype)


def on_a_graph(case):
    rng, family, size = case.rng, case.family, tuple(case.rng.integers(1, 200, 2).tolist())
    edge_index, check, is_tuned = _edges(case, size), bool(rng.integers(2)), family.method == "raced"
    g = case.built(lambda: graph.Graph(edge_index, size, check=check))
    g = case.built(g.tuned) if is_tuned else pickle.loads(pickle.dumps(g)) if rng.random() < 0.1 else g
    name, dtype = list(CASES)[family.number % (2 if is_tuned else len(CASES))], getattr(torch, family.values.name)
    heads, seed = pick(rng, [None, 1, 3]), int(rng.integers(1 << 30))
    assert_right(name, g, edge_index, tensors_for(name, g, case.tensor_device, heads, family.width, dtype, seed))
    for degrees, ends, nodes in zip((g.out_degree(), g.in_degree()), edge_index, size, strict=True):
        assert torch.equal(degrees, torch.bincount(ends, minlength=nodes))


def accelerated(case):
    nodes, name, device = (
        int(case.rng.integers(2, 200)),
        list(LAYERS)[case.family.number % len(LAYERS)],
        case.tensor_device,
    )
    model, x = Network(layer(name, device), layer(name, device)), learned(device, nodes, 6)
    edge_index = _edges(case, (nodes, nodes)).long()
    ours = results(pyg.accelerate(copy.deepcopy(model)), x, edge_index)
    assert_close(ours, results(model, x, edge_index), rtol=1e-7, atol=1e-7)


def _operands(case):
    """A matrix, the places of its entries, and arrays for its values, its rows and its columns."""
    (matrix, s), width = case.oriented(), min(case.family.width, 8)
    shapes = s.nnz, (s.shape[0], width), (s.shape[1], width)
    return matrix, (s.tocoo().row, s.indices), [case.numbers(shape, np.dtype("float32")) for shape in shapes]


def _with_gradients(function, arrays, device, dtype):
    tensors = [torch.tensor(it, device=device).to(dtype).requires_grad_() for it in arrays]
    result = function(*tensors)
    return result, *torch.autograd.grad(result.square().sum(), tensors)


def _by_definition(places, arrays):
    """Of `spmm(A, y, values=values * sddmm(A, x, y.T))`."""
    rows, columns = (torch.from_numpy(it).long() for it in places)

    def function(values, x, y):
        weights = values * (x[rows] * y[columns]).sum(1)
        return torch.zeros_like(x).index_add(0, rows, weights[:, None] * y[columns])

    return _with_gradients(function, arrays, "cpu", torch.float64)


def differentiated(case):
    (matrix, places, arrays), dtype = _operands(case), getattr(torch, case.family.values.name)

    def function(values, x, y):
        return sparsegpu.torch.spmm(matrix, y, values=values * sparsegpu.torch.sddmm(matrix, x, y.T))

    _assert_each_near(
        _with_gradients(function, arrays, case.tensor_device, dtype), _by_definition(places, arrays), dtype
    )


def traced(case):
    (matrix, places, arrays), dtype = _operands(case), case.family.values

    def loss(values, x, y):
        result = sparsegpu.jax.spmm(matrix, y, values=values * sparsegpu.jax.sddmm(matrix, x, y.T))
        return (result * result).sum(), result

    gradients, result = jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))(*(it.astype(dtype) for it in arrays))
    found = [torch.tensor(host(it)) for it in (result, *gradients)]
    _assert_each_near(found, _by_definition(places, arrays), getattr(torch, dtype.name))


def pruned(case):
    rng, dtype, (inputs, outputs) = case.rng, getattr(torch, case.family.values.name), case.rng.integers(1, 200, 2)
    linear = torch.nn.Linear(inputs, outputs, dtype=dtype, device=case.tensor_device)
    kept = torch.from_numpy(rng.random((outputs, inputs)) < pick(rng, [0.01, 0.1, 0.4]))
    linear.weight.data *= kept.to(case.tensor_device)
    model = copy.deepcopy(linear).cpu().double()
    x = torch.from_numpy(rng.standard_normal((pick(rng, [1, 3]), case.family.width, inputs))).to(dtype).double().numpy()
    ours = pick(rng, [sparsegpu.torch.SparseLinear.from_dense, lambda it: sparsegpu.torch.sparsify(it, 0)])(linear)
    if case.family.method == "raced":
        ours = pick(rng, [ours.tuned, ours.tuned().tuned, lambda: sparsegpu.torch.TunedLinear.from_dense(linear)])()
        assert len(ours.values) == len(ours.indices) == ours.indptr[-1]
    assert torch.equal(ours.weight, linear.weight) and f"{inputs}" in repr(ours)
    found, expected = (
        _with_gradients(ours, [x], case.tensor_device, dtype),
        _with_gradients(model, [x], "cpu", torch.float64),
    )
    _assert_each_near(found, expected, dtype)
