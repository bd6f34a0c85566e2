"""What is not covered runs PyG's own code, with one warning that names it."""

import copy
import warnings

import pytest
import torch
from pyg_support import EDGES, NODES, WIDTH, Network, all_accelerated, edges, layer, learned, randomised, results
from torch.testing import assert_close
from torch_geometric import nn
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.utils import to_torch_csr_tensor

from sparsegpu.pyg import accelerate


class Doubled(nn.SAGEConv):
    def message(self, x_j):
        return 2 * x_j


def assert_falls_back(original, message, *arguments, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours = accelerate(copy.deepcopy(original))
        for _ in range(2):
            assert_close(results(ours, *arguments, **options), results(original, *arguments, **options))
    (said,) = [str(it.message) for it in caught if "sparsegpu" in str(it.message)]
    assert message in said


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.SGConv(WIDTH, WIDTH), "SGConv runs PyG's own code"),
        (
            lambda: Doubled(WIDTH, WIDTH),
            "Doubled runs PyG's own code, since sparsegpu does not cover subclasses of SAGE",
        ),
        (lambda: nn.SAGEConv(WIDTH, WIDTH, aggr="softmax"), "aggr=softmax"),
        (lambda: nn.SAGEConv(WIDTH, WIDTH, aggr=["mean", "var"]), "aggr=['mean', 'var']"),
        (lambda: nn.GATConv(WIDTH, WIDTH, aggr="max"), "aggr=max"),
        (lambda: nn.GCNConv(WIDTH, WIDTH, decomposed_layers=2), "decomposed_layers"),
    ],
)
def test_an_uncovered_layer_warns_once_for_the_model(device, make, message):
    original = randomised(Network(make(), nn.GraphConv(WIDTH, WIDTH), make()), device)
    assert_falls_back(original, message, learned(device, NODES, WIDTH), edges(device))


@pytest.mark.parametrize("name", ["gat", "gatv2", "transformer"])
def test_asking_for_the_attention_weights(device, name):
    x, message = learned(device, NODES, WIDTH), "return_attention_weights"
    assert_falls_back(layer(name, device), message, x, edges(device), return_attention_weights=True)


@pytest.mark.parametrize("name", ["gcn", "gin"])
def test_a_sparse_adjacency_matrix(device, name):
    original, adjacency = layer(name, device, dtype=torch.float32), to_torch_csr_tensor(edges(device), size=NODES)
    assert_falls_back(original, "sparse adjacency", learned(device, NODES, WIDTH, dtype=torch.float32), adjacency)


def test_a_batch_of_features_on_one_graph(device):
    assert_falls_back(layer("gcn", device), "node features", learned(device, 3, NODES, WIDTH), edges(device))


def test_a_product_as_the_features_of_loops(device):
    arguments = learned(device, NODES, WIDTH), edges(device), learned(device, EDGES, 2)
    assert_falls_back(layer("gat", device, edge_dim=2, fill_value="mul"), "fill_value=mul", *arguments)


@pytest.mark.parametrize("options", [{}, {"flow": "target_to_source"}, {"add_self_loops": False}], ids=str)
@pytest.mark.parametrize("has_weights", [False, True])
def test_a_hook_that_comes_later_sees_the_cached_graph(device, options, has_weights):
    original, x = layer("gcn", device, cached=True, **options), learned(device, NODES, WIDTH)
    ours, weight = accelerate(copy.deepcopy(original)), learned(device, EDGES, positive=True).detach()
    handles, other = [], edges(device, seed=1)
    for model in original, ours:
        model(x, edges(device), weight if has_weights else None)
        handles.append(model.register_message_forward_hook(lambda module, inputs, output: output.sin()))
    with pytest.warns(UserWarning, match="hooks on propagate, message"):
        assert_close(ours(x, other), original(x, other))
    for handle in handles:
        handle.remove()
    expected = original(x, other)
    with all_accelerated():
        assert_close(ours(x, other), expected)


def test_an_explainer_finds_the_same_masks_and_leaves_the_model_accelerated():
    original = randomised(Network(nn.GCNConv(WIDTH, WIDTH), nn.SAGEConv(WIDTH, 1)), "cpu", torch.float32)
    ours, x, edge_index = accelerate(copy.deepcopy(original)), torch.randn(NODES, WIDTH), edges("cpu")
    edge_index = edge_index[:, edge_index[0] != edge_index[1]]

    def mask(model):
        torch.manual_seed(0)
        task = {"mode": "regression", "task_level": "node"}
        explainer = Explainer(model, GNNExplainer(epochs=3), "model", task, edge_mask_type="object")
        return explainer(x, edge_index, index=2).edge_mask

    with pytest.warns(UserWarning, match="explain mode"):
        assert_close(mask(ours), mask(original))
    expected = original(x, edge_index)
    with all_accelerated():
        assert_close(ours(x, edge_index), expected)


def test_a_warning_that_is_raised_leaves_the_model_as_it_was():
    model = Network(nn.GCNConv(WIDTH, WIDTH), nn.SGConv(WIDTH, WIDTH))
    with all_accelerated(), pytest.raises(UserWarning, match="SGConv"):
        accelerate(model)
    assert type(model.layers[0]) is nn.GCNConv


@pytest.mark.parametrize("name", ["gat", "gatv2"])
def test_edge_attributes_that_are_integers(device, name):
    original, kinds = layer(name, device, dtype=torch.float32, edge_dim=3), torch.ones(EDGES, 3, device=device).long()
    x = learned(device, NODES, WIDTH, dtype=torch.float32)
    assert_falls_back(original, "edge_attr of torch.int64", x, edges(device), kinds)


def test_weights_in_the_place_of_size_are_named(device):
    with pytest.raises(TypeError, match="size must be a pair of counts.*SAGEConv takes no edge_weight"):
        accelerate(layer("sage", device))(learned(device, NODES, WIDTH), edges(device), learned(device, EDGES))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no torch.jit.trace")
def test_a_trace_passes_its_check_with_gradients_off(device):
    original, inputs = layer("gcn", device), (learned(device, NODES, WIDTH).detach(), edges(device))
    assert_close(torch.jit.trace(accelerate(copy.deepcopy(original)), inputs)(*inputs), original(*inputs))
