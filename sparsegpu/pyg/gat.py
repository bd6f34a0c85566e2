"""GATConv and GATv2Conv: attention whose scores come from a learned vector for each head."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu, linear
from torch_geometric import EdgeIndex, nn

from sparsegpu.graph import gat, gatv2
from sparsegpu.pyg.edges import LINEAR_FILLS, as_rows, sum_of_ends, uncovered_fill, with_loop_rows
from sparsegpu.pyg.layer import Features, Layer, Size, full_pair, pair
from sparsegpu.pyg.linears import apply_each, is_plain, project


class GATConv(Layer, nn.GATConv):  # type: ignore[misc]
    _reductions = ("sum",)

    def forward(
        self,
        x: Features,
        edge_index: Tensor,
        edge_attr: Tensor | None = None,
        size: Size = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        source, target = pair(x)
        attributes = None if edge_attr is None or self.lin_edge is None else edge_attr
        reason = _uncovered_option(self, attributes, return_attention_weights)
        if target is None and self.add_self_loops and isinstance(edge_index, EdgeIndex):
            reason = "add_self_loops with an EdgeIndex and no target features"
        if (extents := self._covered_size(source, target, edge_index, size, reason)) is None:
            return super().forward(x, edge_index, edge_attr, size, return_attention_weights)

        g, dropout = self._graph(edge_index, extents, self.add_self_loops), self.dropout if self.training else 0.0
        residual = None if target is None or self.res is None else self.res(target)
        shared = self.lin
        if shared is not None and source is target:
            v, source_score, target_score = _scored(shared, source, self.att_src, self.att_dst)
        else:
            v, source_score = _scored(self.lin_src if shared is None else shared, source, self.att_src)
            if target is None:
                target_score = source_score.new_zeros(extents[1], self.heads)
            else:
                target_score = _scores(self.lin_dst if shared is None else shared, target, self.att_dst)
        bias = None if attributes is None else self._edge_scores(edge_index, as_rows(attributes, edge_index), extents)
        out = gat(g, source_score, target_score, v, negative_slope=self.negative_slope, bias=bias, dropout=dropout)
        return _finished(self, out, residual, source_score.dtype)

    def _edge_scores(self, edge_index: Tensor, edge_attr: Tensor, size: tuple[int, int]) -> Tensor:
        lin, vector, fill = self.lin_edge, self.att_edge, self.fill_value
        if not self.add_self_loops:
            return _scores(lin, edge_attr, vector)
        if isinstance(fill, str) and fill in LINEAR_FILLS and _is_foldable(lin):  # it is enough to reduce the scores
            return with_loop_rows(edge_index, size, _scores(lin, edge_attr, vector), fill)
        return _scores(lin, with_loop_rows(edge_index, size, edge_attr, fill), vector)


class GATv2Conv(Layer, nn.GATv2Conv):  # type: ignore[misc]
    _reductions = ("sum",)

    def forward(
        self,
        x: Features,
        edge_index: Tensor,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        source, target = full_pair(x)
        reason = _uncovered_option(self, edge_attr, return_attention_weights)
        if (size := self._covered_size(source, target, edge_index, None, reason)) is None:
            return super().forward(x, edge_index, edge_attr, return_attention_weights)

        g, dropout = self._graph(edge_index, size, self.add_self_loops), self.dropout if self.training else 0.0
        residual = None if self.res is None else self.res(target)
        if source is not target:
            left, right = self.lin_l(source), self.lin_r(target)
        elif self.share_weights:
            left = right = self.lin_l(source)
        else:
            left, right = apply_each(source, self.lin_l, self.lin_r)
        shape, weight = (-1, self.heads, self.out_channels), self.att.squeeze(0)
        left, right = left.view(shape), right.view(shape)
        if edge_attr is None:
            out = gatv2(g, left, right, weight, negative_slope=self.negative_slope, dropout=dropout)
        else:
            scores = self._edge_scores(edge_index, as_rows(edge_attr, edge_index), left, right)
            zeros = [scores.new_zeros(count, self.heads) for count in size]  # the whole score is in the bias
            out = gat(g, zeros[0], zeros[1], left, negative_slope=1.0, bias=scores, dropout=dropout)
        return _finished(self, out, residual, weight.dtype)

    def _edge_scores(self, edge_index: Tensor, edge_attr: Tensor, left: Tensor, right: Tensor) -> Tensor:
        """The edges' features go inside the activation, so this keeps one array of edges by heads by depth."""
        if self.lin_edge is None:
            raise ValueError("edge_attr was given to a GATv2Conv that was made without edge_dim")
        if self.add_self_loops:
            edge_attr = with_loop_rows(edge_index, (left.shape[0], right.shape[0]), edge_attr, self.fill_value)
        hidden = sum_of_ends(edge_index, left, right, self.flow, self.add_self_loops)
        hidden = hidden + self.lin_edge(edge_attr).view_as(hidden)
        # In place, the gradient is found from the result's sign, which a negative slope loses.
        hidden = leaky_relu(hidden, self.negative_slope, inplace=self.negative_slope >= 0)
        scores: Tensor = (hidden * self.att).sum(2)
        return scores


def _uncovered_option(layer: Any, edge_attr: Tensor | None, return_attention_weights: bool | None) -> str | None:
    if return_attention_weights:
        return "return_attention_weights"
    if edge_attr is not None and not edge_attr.is_floating_point():
        return f"edge_attr of {edge_attr.dtype}"
    return uncovered_fill(layer.fill_value) if edge_attr is not None and layer.add_self_loops else None


def _is_foldable(module: Any) -> bool:
    return is_plain(module) and module.bias is None


def _folded(weight: Tensor, vectors: Tensor) -> Tensor:
    """`a·(W x)` is `(aᵀW) x`, so the scores need not read the projection. `vectors` are (count, heads, depth)."""
    return (vectors.unsqueeze(3) * torch.unflatten(weight, 0, vectors.shape[1:])).sum(2).flatten(0, 1)


def _scored(module: Any, x: Tensor, *vectors: Tensor) -> list[Tensor]:
    """The projection, (nodes, heads, depth), and then its products with each vector, (nodes, heads)."""
    (_, heads, depth), dtype = vectors[0].shape, vectors[0].dtype
    if not _is_foldable(module):
        v = module(x).view(-1, heads, depth)
        return [v, *[(v * it).sum(2).to(dtype) for it in vectors]]
    # The scores share one product, since a narrow one costs a whole pass over `x`.
    weight = module.weight
    joined = torch.cat(vectors) if len(vectors) > 1 else vectors[0]
    v, scores = project(x, (weight, _folded(weight, joined)), (None, None))
    return [v.view(-1, heads, depth), *torch.split(scores.to(dtype), heads, 1)]


def _scores(module: Any, x: Tensor, vector: Tensor) -> Tensor:
    """One vector's scores, (rows, heads), if possible without making the projection."""
    if _is_foldable(module):
        return linear(x, _folded(module.weight, vector)).to(vector.dtype)
    return _scored(module, x, vector)[1]


def _finished(layer: Any, out: Tensor, residual: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Join the heads, and add the rest. Under autocast, PyG's result has the parameters' `dtype`."""
    out = out.flatten(1) if layer.concat else out.mean(1)
    out = out.to(dtype) if (bias := layer.bias) is None else out + bias
    return out if residual is None else out + residual
