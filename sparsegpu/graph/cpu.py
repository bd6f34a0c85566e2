"""A graph on the CPU, through PyTorch. Edges are taken a run at a time, and sums are in float64."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import leaky_relu

from sparsegpu.graph.structure import Attention, Layout, Structure, has_heads, heads_and_depth
from sparsegpu.torch.operators import widened

_RUN_ELEMENTS = 1 << 17  # of the messages that exist at once, which then stay in cache
_SPLITMIX = (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)  # as in attention.cuh

Terms = Callable[[slice], Tensor]  # those of a run of edges


def _by_head(nodes: Tensor) -> Tensor:
    return nodes.reshape(len(nodes), *heads_and_depth(nodes))


def _leak(x: Tensor, slope: float) -> Tensor:
    return torch.full_like(x, slope).masked_fill_(x > 0, 1)


class CpuStructure(Structure):
    def __init__(self, edge_index: Tensor, layout: Layout) -> None:
        super().__init__(edge_index, layout)
        sources, targets = (edge_index.flip(0) if layout.flipped else edge_index).long()
        is_good = (sources >= 0) & (sources < layout.sources) & (targets >= 0) & (targets < layout.targets)
        self._poison = 0.0 if is_good.all() else math.nan
        kept = (is_good & (sources != targets) if layout.loops else is_good).nonzero()[:, 0]
        loops = torch.arange(layout.new_loops, device=self.device)
        self._sources, self._targets = torch.cat([sources[kept], loops]), torch.cat([targets[kept], loops])
        self._numbers = torch.cat([kept, loops + len(sources)])

    def has_bad_node(self) -> bool:
        return math.isnan(self._poison)

    def edges(self) -> tuple[Tensor, Tensor, Tensor]:
        return self._sources, self._targets, self._numbers

    def degrees(self, reverse: bool) -> Tensor:
        ends, count = self._rows(reverse)
        return torch.bincount(ends, minlength=count)

    def _rows(self, reverse: bool) -> tuple[Tensor, int]:
        return (self._sources, self.layout.sources) if reverse else (self._targets, self.layout.targets)

    def _runs(self, like: Tensor) -> Iterator[slice]:
        length = max(1, _RUN_ELEMENTS // max(1, math.prod(like.shape[1:])))
        return (slice(start, start + length) for start in range(0, max(1, len(self._numbers)), length))

    def _total(self, reverse: bool, like: Tensor, terms: Terms) -> Tensor:
        """The sum at each node, in rows that are `like` those of this tensor."""
        ends, count = self._rows(reverse)
        total = like.new_zeros((count, *like.shape[1:]), dtype=torch.float64)
        for run in self._runs(like):
            total.index_add_(0, ends[run], terms(run).double())
        return total

    def _each(self, like: Tensor, terms: Terms) -> Tensor:
        """The sum over the depth, for each edge and head."""
        return torch.cat([terms(run).sum(-1, dtype=torch.float64) for run in self._runs(like)])

    def _taken(self, edges: Tensor | None, absent: float) -> Tensor:
        """A copy of an edge tensor, as (edges in effect, heads or 1)."""
        if edges is None:
            return self._numbers.new_full((len(self._numbers), 1), absent, dtype=torch.float32)
        return (edges if edges.ndim > 1 else edges[:, None])[self._numbers]

    def _placed(self, taken: Tensor, by_head: bool, dtype: torch.dtype) -> Tensor:
        edges = taken.new_zeros((self.num_edges, taken.shape[1])).index_copy_(0, self._numbers, taken)
        return ((edges if by_head else edges.sum(1)) + self._poison).to(dtype)

    def _result(self, total: Tensor, like: Tensor) -> Tensor:
        return (total.reshape(len(total), *like.shape[1:]) + self._poison).to(like.dtype)

    def sum(
        self, reverse: bool, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: Tensor | None, scaling: str
    ) -> Tensor:
        rows, far, factors = _by_head(x), self._rows(not reverse)[0], self._taken(weight, 1).double()
        self.scale(factors, self._sources, self._targets, scaling)
        total = self._total(reverse, rows, lambda run: rows[far[run]] * factors[run, :, None])
        if eps is not None:
            total += (1 + eps.double()) * rows
        return self._result(total if bias is None else total + bias.reshape(rows.shape[1:]), x)

    def dot(self, target: Tensor, source: Tensor, by_head: bool) -> Tensor:
        near, far = _by_head(target), _by_head(source)
        dots = self._each(near, lambda run: near[self._targets[run]].double() * far[self._sources[run]])
        return self._placed(dots, by_head, widened(target.dtype))

    def _weighted(self, x: Tensor, weight: Tensor | None) -> Terms:
        rows, factors = _by_head(x), self._taken(weight, 1)
        return lambda run: rows[self._sources[run]] * factors[run, :, None]

    def _best(self, like: Tensor, terms: Terms, start: float, reduce: str) -> Tensor:
        best = like.new_full((self.layout.targets, *like.shape[1:]), start)
        for run in self._runs(like):
            own = terms(run)
            best.scatter_reduce_(0, self._targets[run].view(-1, *[1] * (own.ndim - 1)).expand_as(own), own, reduce)
        return best

    def extreme(self, x: Tensor, weight: Tensor | None, is_max: bool) -> tuple[Tensor, Tensor]:
        terms = self._weighted(x, weight)
        best = self._best(_by_head(x), terms, *((-math.inf, "amax") if is_max else (math.inf, "amin")))
        ties = self._total(False, best, lambda run: terms(run) == best[self._targets[run]])
        best[self.degrees(False) == 0] = 0
        return self._result(best, x), self._result(ties, x)

    def extreme_gradients(self, x: Tensor, weight: Tensor | None, best: Tensor, share: Tensor) -> list[Tensor]:
        terms, factors = self._weighted(x, weight), self._taken(weight, 1)
        rows, best, share = _by_head(x), _by_head(best), _by_head(share)

        def won(run: slice, by: Tensor) -> Tensor:
            return torch.where(terms(run) == best[self._targets[run]], share[self._targets[run]] * by, 0)

        gradients = [self._result(self._total(True, rows, lambda run: won(run, factors[run, :, None])), x)]
        if weight is not None:
            dots = self._each(rows, lambda run: won(run, rows[self._sources[run]]))
            gradients.append(self._placed(dots, has_heads(weight), x.dtype))
        return gradients

    def _ends(self, attention: Attention, run: slice) -> tuple[Tensor, Tensor]:
        target, source = attention.target[self._targets[run]], attention.source[self._sources[run]]
        if attention.score == "Additive":
            target, source = target[..., None], source[..., None]
        return _by_head(target).double(), _by_head(source).double()

    def _term_and_partials(self, attention: Attention, run: slice) -> tuple[Tensor, list[Tensor]]:
        """The twin of scores.cuh. The partials are by the target, the source and the weight."""
        target, source = self._ends(attention, run)
        if attention.score == "Dot":
            return target * source, [source, target]
        both = target + source
        if attention.weight is None:
            return both, [torch.ones_like(both)] * 2
        rectified, partial = leaky_relu(both, attention.slope), attention.weight * _leak(both, attention.slope)
        return attention.weight * rectified, [partial, partial, rectified]

    def _scores(self, attention: Attention) -> tuple[Tensor, Tensor | float]:
        """And their slopes by the bias."""
        sums = self._each(attention.source, lambda run: self._term_and_partials(attention, run)[0])
        sums = sums * attention.scale + self._taken(attention.bias, 0)
        if attention.score == "Additive":
            return leaky_relu(sums, attention.slope), _leak(sums, attention.slope)
        return sums, 1.0

    def _softmax(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        largest = self._best(scores, lambda run: scores[run], torch.finfo(scores.dtype).min, "amax")
        powers = (scores - largest[self._targets]).exp()
        total = self._total(False, powers, lambda run: powers[run])
        inverse = torch.where(total == 0, 0, 1 / total)
        return powers * inverse[self._targets], torch.stack([largest, inverse], -1)

    def _kept(self, attention: Attention, heads: int) -> Tensor | float:
        """The factor that dropout gives each attention weight."""
        if attention.seed is None:
            return 1.0
        step, first, second = map(np.uint64, _SPLITMIX)
        places = (self._numbers[:, None] * heads + torch.arange(heads, device=self.device)).numpy().astype(np.uint64)
        bits = places * step + np.uint64(int(attention.seed))
        bits = (bits ^ bits >> 30) * first
        bits = (bits ^ bits >> 27) * second
        return torch.from_numpy((bits >> 32 >= attention.threshold) * attention.rescale)

    def attend(self, attention: Attention) -> tuple[Tensor, Tensor]:
        (weights, normalizers), values = self._softmax(self._scores(attention)[0]), _by_head(attention.summed)
        weights = weights * self._kept(attention, values.shape[1])
        total = self._total(False, values, lambda run: values[self._sources[run]] * weights[run, :, None])
        return self._result(total, attention.summed), normalizers.to(widened(values.dtype))

    def attention_gradients(self, attention: Attention, normalizers: Tensor, gradient: Tensor) -> list[Tensor]:
        (scores, slopes), values, incoming = self._scores(attention), _by_head(attention.summed), _by_head(gradient)
        weights = self._softmax(scores)[0]
        kept = weights * self._kept(attention, values.shape[1])
        gains = kept * self._each(
            values, lambda run: incoming[self._targets[run]].double() * values[self._sources[run]]
        )
        by_bias = (gains - weights * self._total(False, gains, lambda run: gains[run])[self._targets]) * slopes

        def by_operand(place: int, reverse: bool) -> Tensor:
            def terms(run: slice) -> Tensor:
                return self._term_and_partials(attention, run)[1][place] * by_bias[run, :, None] * attention.scale

            return self._total(reverse, self._ends(attention, slice(0))[0], terms)

        by_values = self._total(True, values, lambda run: incoming[self._targets[run]] * kept[run, :, None])
        totals = [by_operand(0, False), by_operand(1, True), by_values]
        if attention.values is None:
            totals[1] += totals.pop()
        gradients = list(map(self._result, totals, (attention.target, attention.source, attention.summed)))
        if attention.weight is not None:
            gradients.append(self._result(by_operand(2, True).sum(0, keepdim=True), attention.weight[None])[0].clone())
        if attention.bias is not None:
            gradients.append(self._placed(by_bias, has_heads(attention.bias), attention.bias.dtype))
        return gradients
