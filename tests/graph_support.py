"""What the tests of `sparsegpu.graph` share: graphs, the calls in plain PyTorch, and a way onto the emulator."""

import contextlib
from unittest import mock

import torch
from torch.nn.functional import leaky_relu
from torch.testing import assert_close

from sparsegpu import graph
from sparsegpu.graph import building
from sparsegpu.graph.kernels.adjacency import pytorch
from sparsegpu.graph.kernels.gpu import GpuStructure

SIZE = 61, 47
TOLERANCES = {torch.float64: 1e-11, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


@contextlib.contextmanager
def kernels():
    """Gives the device of tensors that the kernels run on. For the emulator that is the CPU, whose memory it uses."""
    if torch.cuda.is_available():
        yield "cuda"
        return

    def allocate(size, device):
        memory = torch.full((size,), 0xFF, dtype=torch.uint8)
        return memory.data_ptr(), memory

    stand_ins = {"stream": lambda device: 0, "note_use": lambda *_: None, "allocate": allocate}
    with mock.patch.dict(building.KINDS, cpu=GpuStructure), mock.patch.multiple(pytorch(), **stand_ins):
        yield "cpu"


def awkward_edges(device, size=SIZE, edges=150, hub=90, seed=0):
    """In no order, with a hub at each end, loops, parallel edges, and last nodes that have no edges."""
    generator = torch.Generator().manual_seed(seed)
    ends = torch.stack([torch.randint(max(1, n - 3), (edges + 2 * hub,), generator=generator) for n in size])
    ends[0, :hub], ends[1, hub : 2 * hub] = 2, 1
    ends = torch.cat([ends, torch.tensor([[0, 1, 1, 2, 2], [0, 1, 1, 0, 0]])], 1)
    return ends[:, torch.randperm(ends.shape[1], generator=generator)].to(device)


def _columns(edges, like):
    return edges.view(*edges.shape, *[1] * (like.ndim - edges.ndim))


class Plain:
    """The calls by their definitions, with a message for each edge."""

    def __init__(self, edge_index, size):
        (self.j, self.i), self.targets = edge_index.long(), size[1]

    def _reduced(self, terms, reduce):
        start = {"amax": -torch.inf, "amin": torch.inf}.get(reduce, 0.0)
        empty = terms.new_full((self.targets, *terms.shape[1:]), start)
        result = empty.scatter_reduce(0, _columns(self.i, terms).expand_as(terms), terms, reduce, include_self=False)
        return result.masked_fill(_columns(torch.bincount(self.i, minlength=self.targets) == 0, result), 0)

    def aggregate(self, x, weight=None, reduce="sum"):
        terms = x[self.j] if weight is None else _columns(weight, x) * x[self.j]
        return self._reduced(terms, {"max": "amax", "min": "amin"}.get(reduce, reduce))

    def edge_dot(self, q, k):
        return (q[self.i] * k[self.j]).sum(-1)

    def edge_softmax(self, scores):
        largest = self._reduced(scores.detach(), "amax").nan_to_num(neginf=0)
        powers = (scores - largest[self.i]).exp()
        return powers / self._reduced(powers, "sum").clamp(min=1)[self.i]

    def _biased(self, scores, bias):
        return scores if bias is None else scores + _columns(bias, scores)

    def attention(self, q, k, v, scale=None, bias=None):
        scores = self.edge_dot(q, k) * (max(1, q.shape[-1]) ** -0.5 if scale is None else scale)
        return self.aggregate(v, self.edge_softmax(self._biased(scores, bias)))

    def gat(self, source_score, target_score, v, negative_slope=0.2, bias=None):
        scores = leaky_relu(self._biased(source_score[self.j] + target_score[self.i], bias), negative_slope)
        return self.aggregate(v, self.edge_softmax(scores))

    def gatv2(self, source, target, weight, negative_slope=0.2):
        scores = (weight * leaky_relu(source[self.j] + target[self.i], negative_slope)).sum(-1)
        return self.aggregate(source, self.edge_softmax(scores))


# The call; its tensors, each with its rows (sources, targets, edges or none) and its other axes; and its options.
CASES = {
    **{reduce: ("aggregate", {"x": "shd"}, {"reduce": reduce}) for reduce in ("sum", "mean", "max")},
    "weighted sum": ("aggregate", {"x": "shd", "weight": "e"}, {}),
    "weighted mean": ("aggregate", {"x": "shd", "weight": "eh"}, {"reduce": "mean"}),
    "weighted max": ("aggregate", {"x": "shd", "weight": "e"}, {"reduce": "max"}),
    "weighted min": ("aggregate", {"x": "shd", "weight": "eh"}, {"reduce": "min"}),
    "edge_dot": ("edge_dot", {"q": "thd", "k": "shd"}, {}),
    "edge_softmax": ("edge_softmax", {"scores": "eh"}, {}),
    "attention": ("attention", {"q": "thd", "k": "shd", "v": "shd"}, {}),
    "biased attention": ("attention", {"q": "thd", "k": "shd", "v": "shv", "bias": "e"}, {"scale": 0.3}),
    "gat": ("gat", {"source_score": "sh", "target_score": "th", "v": "shd"}, {}),
    "biased gat": (
        "gat",
        {"source_score": "sh", "target_score": "th", "v": "shd", "bias": "eh"},
        {"negative_slope": 0.4},
    ),
    "gatv2": ("gatv2", {"source": "shd", "target": "thd", "weight": "hd"}, {"negative_slope": 0.3}),
}


def tensors_for(case, g, device, heads=3, depth=4, dtype=torch.float64, seed=1):
    """With `heads` of None, that axis is left out."""
    extents = dict(zip("stehdv", (*g.size, g.num_edges, heads, depth, 2 * depth), strict=True))
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, axes in CASES[case][1].items():
        numbers = torch.randn([extents[axis] for axis in axes if extents[axis] is not None], generator=generator)
        tensors[name] = (numbers / max(1, depth) ** 0.5 if axes == "hd" else numbers).to(device, dtype).requires_grad_()
    return tensors


def call(case, g, tensors, **options):
    return getattr(graph, CASES[case][0])(g, **tensors, **CASES[case][2], **options)


def with_gradients(result, tensors):
    weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(2)).bfloat16().to(result)
    return [result, *torch.autograd.grad(result, list(tensors.values()), weights)]


def assert_near(found, wanted, dtype):
    """To the type's precision, at the size of the largest element."""
    size = max(1.0, float(wanted.detach().abs().max())) if wanted.numel() else 1.0
    assert_close(found.cpu().double(), wanted, rtol=0, atol=TOLERANCES[dtype] * size)


def assert_right(case, g, edge_index, tensors):
    """The result and every gradient, each to its type's precision."""
    name, _, options = CASES[case]
    exact = {key: it.detach().cpu().double().requires_grad_() for key, it in tensors.items()}
    expected = with_gradients(getattr(Plain(edge_index.cpu(), g.size), name)(**exact, **options), exact)
    dtype = next(iter(tensors.values())).dtype
    for found, wanted in zip(with_gradients(call(case, g, tensors), tensors), expected, strict=True):
        assert found.dtype == dtype
        assert_near(found, wanted, dtype)
