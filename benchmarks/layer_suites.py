"""A pruned `SparseLinear` against the `nn.Linear` that it was made from, in device time."""

import itertools
from functools import partial

import matrices
import torch
from call_suites import Cases, Times, agree
from timing import device_us

from sparsegpu.torch import SparseLinear

Weight = tuple[int, int, float]  # outputs, inputs and density

LARGE = (4096, 4096, 0.2), (11008, 4096, 0.05), (2048, 512, 0.1), (4096, 4096, 0.01)
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2}


def _pair(weight: Weight, dtype: torch.dtype) -> tuple[torch.nn.Linear, SparseLinear]:
    linear = torch.nn.Linear(weight[1], weight[0], device="cuda", dtype=dtype)
    linear.weight.data.masked_fill_(matrices.pruned(*weight).to_dense() == 0, 0)
    return linear, SparseLinear.from_dense(linear)


def _step_us(layer: torch.nn.Module, x: torch.Tensor, gradient: torch.Tensor) -> float:
    adam = torch.optim.Adam(layer.parameters(), fused=True)

    def step() -> None:
        adam.zero_grad()
        x.grad = None
        layer(x).backward(gradient)
        adam.step()

    return device_us(step, host_us=3000)


def _training(weight: Weight, batch: int, dtype: torch.dtype, times: Times) -> None:
    linear, sparse = _pair(weight, dtype)
    x = torch.randn(batch, weight[1], device="cuda", dtype=dtype, requires_grad=True)
    gradient = torch.randn(batch, weight[0], device="cuda", dtype=dtype)
    of_x, of_weight, of_bias = torch.autograd.grad(linear(x), (x, linear.weight, linear.bias), gradient)
    ours = torch.autograd.grad(sparse(x), (x, sparse.values, sparse.bias), gradient)
    for found, expected in zip(ours, (of_x, of_weight[linear.weight != 0], of_bias), strict=True):
        agree(found, expected, TOLERANCES[dtype])
    times.update(dense=_step_us(linear, x, gradient), plain=_step_us(sparse, x, gradient))


@torch.no_grad()
def _inference(weight: Weight, batch: int, dtype: torch.dtype, times: Times) -> None:
    linear, sparse = _pair(weight, dtype)
    fast, x = sparse.tuned(), torch.randn(batch, weight[1], device="cuda", dtype=dtype)
    agree(fast(x), linear(x), TOLERANCES[dtype])
    times.update(dense=device_us(lambda: linear(x)), tuned=device_us(lambda: fast(x), host_us=1000))


def layers() -> Cases:
    """A training step with fused Adam, and a forward pass of the tuned copy."""
    training = [*itertools.product(LARGE, (1024, 8192)), ((64, 64, 0.2), 1_000_000)]
    modes = {"training": (_training, training), "inference": (_inference, [*itertools.product(LARGE, (16, 512))])}
    return {
        f"{mode}/{weight} batch {batch} {dtype}": partial(measure, weight, batch, dtype)
        for mode, (measure, sizes) in modes.items()
        for (weight, batch), dtype in itertools.product(sizes, TOLERANCES)
    }
