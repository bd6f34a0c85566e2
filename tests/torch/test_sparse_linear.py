"""`SparseLinear`: its results, its checkpoints, and the layers that it is made from."""

import copy
import io

import pytest
import torch
from torch.nn.utils import prune
from torch.testing import assert_close
from torch_support import assert_same_gradients, learned, sparse_layer

from sparsegpu.runtime.arrays import view_of
from sparsegpu.torch import SparseLinear

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("leading", [(), (5,), (2, 3), (2, 0, 3)], ids=str)
def test_the_layer_matches_the_dense_one(device, leading, bias):
    (layer, linear), x = sparse_layer(device, bias=bias), learned(device, *leading, 7, dtype="float32")
    assert_same_gradients(layer(x), linear(x), x)
    for module in layer, linear:
        module(x).square().sum().backward()
    assert_close(layer.values.grad, linear.weight.grad[linear.weight != 0])
    assert [name for name, _ in layer.named_parameters()] == ["values", "bias"][: 1 + bias]


def test_the_layer_moves_copies_and_saves(device):
    (layer, linear), x = sparse_layer("cpu"), torch.randn(3, 7, dtype=torch.float64)
    expected, file = linear.double()(x).to(device), io.BytesIO()
    layer.to(device, torch.float64)
    torch.save(layer, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=False)
    for module in layer, copy.deepcopy(layer), loaded.to(device):
        assert_close(module(x.to(device)), expected)


@pytest.mark.parametrize("by_way_of_meta", [False, True])
def test_a_checkpoint_brings_its_own_pattern(device, by_way_of_meta):
    (source, linear), layer, file = sparse_layer(device), sparse_layer(device, seed=3)[0], io.BytesIO()
    assert len(source.values) != len(layer.values)
    torch.save(source.state_dict(), file)
    layer = layer.to("meta").to_empty(device=device) if by_way_of_meta else layer
    layer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu"))
    x = torch.randn(3, 7, device=device)
    assert_close(layer(x), linear(x))
    for change in {"indices": source.indices + 7}, {"indices": source.indices.flip(0)}, {"values": source.values[1:]}:
        with pytest.raises(RuntimeError, match="does not fit"):
            layer.load_state_dict(source.state_dict() | change)
    assert_close(layer(x), linear(x))


def test_the_layer_follows_buffers_that_are_swapped_or_written(device):
    layer, linear = sparse_layer(device)
    linear.weight.data = linear.weight.data.flip(0, 1)
    other, x = SparseLinear.from_dense(linear).state_dict(), torch.randn(3, 7, device=device)
    before = layer(x)
    assert_close(torch.func.functional_call(layer, other, x), linear(x))
    assert_close(layer(x), before)
    for name, tensor in layer.state_dict().items():
        tensor.copy_(other[name])
    assert_close(layer(x), linear(x))


def test_training_goes_on_after_a_checkpoint_with_another_pattern(device):
    layer, x = sparse_layer(device)[0], torch.randn(3, 7, device=device)
    (loss := layer(x).sum()).backward()
    layer.load_state_dict(sparse_layer(device, seed=3)[0].state_dict())
    (layer(x).sum() + loss.detach()).backward()
    assert_close(layer.values.grad, x.sum(0)[layer.indices])


def test_a_layer_from_a_pruning_hook_compiles_for_inference(device):
    linear, x = prune.l1_unstructured(torch.nn.Linear(7, 4, device=device), "weight", 0.5), torch.randn(3, 7).to(device)
    linear.weight_orig.data *= 2
    compiled = torch.compile(SparseLinear.from_dense(linear), fullgraph=True, backend="aot_eager")
    with torch.inference_mode():
        assert_close(compiled(x), linear(x))


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    "wrap",
    [
        lambda linear: prune.l1_unstructured(linear, "bias", 0.5),
        torch.nn.utils.weight_norm,
        torch.nn.utils.spectral_norm,
        torch.nn.utils.parametrizations.weight_norm,
    ],
)
def test_a_layer_takes_the_present_values_of_derived_parameters(wrap):
    linear, x = wrap(torch.nn.Linear(7, 4)).eval(), torch.randn(3, 7)
    with torch.no_grad():
        for parameter in linear.parameters():
            parameter += 1
        with linear.register_forward_hook(lambda *_: pytest.fail("the source was called")):
            layer = SparseLinear.from_dense(linear)
    assert_close(layer(x), linear(x))
    assert layer.values.requires_grad and layer.bias.requires_grad


def test_the_weight_is_dense_and_carries_a_gradient(device):
    layer, linear = sparse_layer(device)
    weights = torch.randn(4, 7, device=device)
    for weight in layer.weight, torch.compile(lambda: layer.weight, fullgraph=True, backend="aot_eager")():
        assert torch.equal(weight, linear.weight)
        assert_close(torch.autograd.grad(weight, layer.values, weights)[0], weights[linear.weight != 0])
    assert layer.to("meta").weight.shape == (4, 7)


@pytest.mark.parametrize("leading", [(), (5,), (2, 3), (0,)], ids=str)
@pytest.mark.parametrize("is_empty", [False, True])
def test_the_gradient_of_the_bias(device, leading, is_empty):
    linear, x = sparse_layer(device)[1], torch.randn(*leading, 7, device=device)
    linear.weight.data *= not is_empty
    layer = SparseLinear.from_dense(linear)
    for module in layer, linear:
        module(x).square().sum().backward()
    assert_close(layer.bias.grad, linear.bias.grad)
    assert_close(layer.tuned()(x), linear(x))
    assert torch.equal(layer.weight, linear.weight)


def test_the_indices_are_held_once(device):
    layer = sparse_layer("cpu")[0].to(device)
    copied, loaded = copy.deepcopy(layer), sparse_layer(device, seed=3)[0]
    for _ in range(2):  # with another count of entries, and with the same
        loaded.load_state_dict(copied.state_dict())
    for module in layer, loaded, copy.deepcopy(copied):
        module(torch.ones(2, 7, device=device)).sum().backward()
        assert torch._C._data_address(module.indices) == view_of(module._matrix()._pattern().indices).pointer


def test_a_layer_exports_after_it_is_saved(device):
    (layer, linear), x = sparse_layer(device), torch.randn(3, 7, device=device)
    torch.save(layer.state_dict(), io.BytesIO())
    assert_close(torch.export.export(layer, (x,), strict=False).module()(x), linear(x))


def test_bad_indices_never_reach_a_kernel(device):
    (layer, linear), x = sparse_layer(device), learned(device, 3, 7, dtype="float32")
    result = layer(x)
    layer.indices.data.fill_(1 << 30)
    assert_same_gradients(result, linear(x), x)
    for use in lambda: layer(x), lambda: layer.weight, layer.tuned:
        with pytest.raises(ValueError, match="indices"):
            use()


@pytest.mark.parametrize("bias", [True, False])
def test_a_tuned_copy_is_frozen_and_independent(device, bias):
    (layer, linear), x = sparse_layer(device, bias=bias), learned(device, 2, 3, 7, dtype="float32")
    fast = layer.tuned()
    for tensor in *layer.parameters(), fast.values, fast.weight:
        tensor.data.zero_()
    assert_same_gradients(fast(x), linear(x), x)
    assert torch.equal(fast.weight, linear.weight) and f"nnz={len(layer.values)}" in repr(fast)
    assert not fast.training and not any(it.requires_grad for it in fast.parameters())
    with torch.autocast(device, torch.bfloat16):
        assert_close(fast(x), linear(x), atol=0.03, rtol=0.03)
    with torch.no_grad():
        assert_close(torch.compile(fast, fullgraph=True, backend="aot_eager")(x), linear(x))


def test_a_tuned_copy_moves_copies_and_saves(device):
    (layer, linear), x = sparse_layer("cpu"), torch.randn(3, 7, dtype=torch.float64)
    fast, expected, file = layer.tuned().to(device, torch.float64), linear.double()(x).to(device), io.BytesIO()
    matrix = fast._matrix()
    assert fast.to(device)._matrix() is matrix and "tuned" in repr(matrix)
    torch.save(fast, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=False)
    for module in fast, fast.tuned(), copy.deepcopy(fast), loaded.to(device):
        assert_close(module(x.to(device)), expected)
    assert b"sparsegpu.torch." not in file.getvalue()
    with pytest.raises(ValueError, match="meta"):
        fast.to("meta")


def test_checkpoints_pass_between_tuned_and_plain_layers(device):
    (source, linear), x = sparse_layer(device), torch.randn(3, 7, device=device)
    fast, plain = (torch.nn.Sequential(sparse_layer(device, seed=3)[0]) for _ in range(2))
    fast[0] = fast[0].tuned()
    fast.load_state_dict(state := torch.nn.Sequential(source).state_dict())
    plain.load_state_dict(fast.state_dict())
    assert_close(fast.state_dict(), state)
    with pytest.raises(RuntimeError, match="does not fit"):
        fast.load_state_dict(state | {"0.indices": source.indices + 7})
    assert fast.load_state_dict({}, strict=False).missing_keys == ["0.values", "0.indices", "0.indptr", "0.bias"]
    for model in fast, plain:
        assert_close(model(x), linear(x))


@pytest.mark.parametrize("shape", [(), (1, 4), (3, 1)], ids=str)
def test_a_bias_of_another_shape_is_broadcast(device, shape):
    (layer, linear), x = sparse_layer(device), torch.randn(3, 7, device=device)
    layer.bias = torch.nn.Parameter(torch.randn(shape, device=device))
    assert_close(layer(x), x @ linear.weight.T + layer.bias)
