"""`sparsify`: which layers it replaces, and that the model still computes the same."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close

from sparsegpu.torch import SparseLinear, sparsify


def pruned(share=0.75, kind=nn.Linear):
    linear = kind(10, 10)
    linear.weight.data.view(-1)[torch.randperm(100)[: round(100 * share)]] = 0
    return linear


def are_sparse(model):
    return [isinstance(layer, SparseLinear) for layer in model]


@pytest.mark.parametrize(("least", "expected"), [(0, [1, 1, 1]), (0.5, [0, 1, 1]), (0.57, [0, 0, 1]), (1, [0, 0, 0])])
def test_the_share_of_zeros_decides(least, expected):
    model, x = nn.Sequential(pruned(0.49), pruned(0.5), pruned(0.57)), torch.randn(3, 10)
    before = model(x)
    assert sparsify(model, least) is model and are_sparse(model) == expected
    assert_close(model(x), before)


def test_pruning_hooks_parametrizations_and_plain_subclasses():
    class Upper(nn.Module):
        def forward(self, weight):
            return weight.triu(1)

    class Initialized(nn.Linear):
        def reset_parameters(self):
            nn.init.ones_(self.weight), nn.init.ones_(self.bias)

    hooked = prune.l1_unstructured(nn.Linear(10, 10), "weight", 0.6)
    masked = parametrize.register_parametrization(nn.Linear(10, 10), "weight", Upper())
    model, x = nn.Sequential(hooked, masked, pruned(kind=Initialized)), torch.randn(3, 10)
    before = model(x)
    assert all(are_sparse(sparsify(model)))
    assert_close(model(x), before)


def test_a_layer_in_two_places_stays_shared():
    layer = pruned()
    model = sparsify(nn.Sequential(layer, layer, nn.Sequential(layer)))
    assert type(model[0]) is SparseLinear and model[0] is model[1] is model[2][0]


def test_a_bare_layer_gives_its_replacement():
    linear, dense, x = pruned(), nn.Linear(3, 3), torch.randn(3, 10)
    assert type(layer := sparsify(linear)) is SparseLinear and sparsify(dense) is dense
    assert_close(layer(x), linear(x))


def test_layers_that_would_break_are_left_with_one_warning():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    layers = {name: pruned() for name in ("tied", "aliased", "hooked", "scaled", "fine")}
    layers |= {"doubled": pruned(kind=Doubled), "lazy": nn.LazyLinear(3), "meta": pruned().to("meta")}
    model = nn.ModuleDict(layers | {"embedding": nn.Embedding(10, 10), "other": nn.Embedding(10, 10)})
    model.embedding.weight, model.other.weight.data = model.tied.weight, model.aliased.weight.data
    model.hooked.register_forward_hook(lambda *_: None)
    model.scaled.register_buffer("scale", torch.ones(1))
    with pytest.warns(UserWarning, match="left these layers dense") as caught:
        sparsify(model)
    assert len(caught) == 1
    for name, layer in layers.items():
        assert (model[name] is layer) == (f"{name} (" in str(caught[0].message)) == (name != "fine")


@pytest.mark.parametrize(
    ("least", "error"), [(-0.1, ValueError), (50, ValueError), (float("nan"), ValueError), ("0.5", TypeError)]
)
def test_bad_arguments_change_nothing(least, error):
    model = nn.Sequential(pruned())
    with pytest.raises(error, match="min_sparsity"):
        sparsify(model, least)
    with pytest.raises(TypeError, match="model must be"):
        sparsify(list(model))
    assert not any(are_sparse(model))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_transformer_in_training_and_in_inference(device):
    dense = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True), 2).to(device)
    for module in dense.modules():
        if isinstance(module, nn.Linear):
            module.weight.data *= torch.rand_like(module.weight) < 0.2
    model, x = sparsify(copy.deepcopy(dense)), torch.randn(3, 5, 8, device=device)
    assert not any(isinstance(module, nn.Linear) for module in model.modules())
    assert_close(model(x), dense(x))
    for it in model, dense:
        (it(x) * x).sum().backward()
    ours, theirs = (it.layers[0].self_attn.out_proj for it in (model, dense))
    assert_close(ours.values.grad, theirs.weight.grad[theirs.weight != 0], atol=1e-4, rtol=1e-4)

    padding = torch.arange(5, device=device) >= torch.tensor([[5], [2], [4]], device=device)
    model.layers[1].linear1 = model.layers[1].linear1.tuned()
    with torch.no_grad():
        for mask in None, padding:
            assert_close(*(it.eval()(x, src_key_padding_mask=mask) for it in (model, dense)))
