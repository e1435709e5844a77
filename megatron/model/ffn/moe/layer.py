"""The feed-forward branch of a block with experts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megatron.config import ModelConfig
from megatron.model.context import Context
from megatron.model.dropout import fold
from megatron.model.ffn.moe.dispatch import Permutation
from megatron.model.ffn.moe.exchange import sort_keys, start_counting
from megatron.model.ffn.moe.experts import Experts
from megatron.model.ffn.moe.router import Router
from megatron.mpu import Mesh, TensorParallel


class Routed(NamedTuple):
    """A micro-batch's tokens, each once for every expert that it chose, in the experts' order."""

    rows: Tensor
    """With expert ranks these are still the tokens, which `run_experts` sorts."""
    weights: Tensor
    placement: Permutation
    counts: Tensor
    """Rows for each expert, or with expert ranks for each of `sort_keys`, spare ones included."""
    tally: Tensor
    """Tokens for each expert, and then the router's `loss_sums` where it has them."""
    loss: Tensor | None
    """This rank's share of the weighted auxiliary losses, summed over the scored tokens."""


class MoE(nn.Module):
    """A pass is `route`, `run_experts` and `combine`.

    Shapes in the first and the last do not depend on the routing, so each joins a compiled graph.
    """

    def __init__(self, config: ModelConfig, parallel: TensorParallel, mesh: Mesh) -> None:
        super().__init__()
        self.parallel = parallel
        self.expert_axis = mesh.expert
        self.balance_weight = config.moe_aux_loss_coeff
        self.z_weight = config.moe_z_loss_coeff
        self.router = Router(config, mesh)
        self.experts = Experts(config, mesh)
        self.tally: Tensor | None = None
        """Summed over training passes until it is reset. Recomputation counts them all twice."""

    def wrap_parts(self, wrap: Callable[[Callable], Callable]) -> None:
        self.experts.wrap_parts(wrap)
        self.to_rows = wrap(self.to_rows)  # type: ignore[method-assign]

    def jitter_keys(self, dropout_keys: Tensor | None) -> Tensor | None:
        """A key for every token, from the block's dropout keys."""
        if dropout_keys is None or not self.router.jitter:
            return None
        return self.parallel.spread(fold(dropout_keys[:, 0], dropout_keys[:, 1]))

    def route(self, x: Tensor, context: Context, jitter_keys: Tensor | None) -> Routed:
        x = self.parallel.enter(x)
        experts, weights, counts, loss_sums = self.router(x, context, jitter_keys)
        keys, rows_by_key = experts, counts
        if self.expert_axis.size > 1:
            keys, key_count = sort_keys(experts, len(counts), self.expert_axis.size)
            ones = torch.ones_like(keys).flatten()
            rows_by_key = counts.new_zeros(key_count).scatter_add(0, keys.flatten(), ones)
        # Some grouped kernels leave the gradient of an expert without rows unwritten. So where
        # there will be gradients, every expert gets a spare row of weight zero.
        has_spares = torch.is_grad_enabled()
        placement = Permutation.sorting(keys, spares=len(rows_by_key) * has_spares)
        row_weights = x.new_zeros(len(placement.sources))
        row_weights = row_weights.scatter(0, placement.places.flatten(), weights.flatten().to(x))
        tally, loss = counts.float(), None
        if loss_sums is not None:
            tally = torch.cat([tally, loss_sums.detach()])
            loss = self.balance_weight * loss_sums[0] + self.z_weight * loss_sums[1]
            loss = loss / self.parallel.axis.size
        rows = x if self.expert_axis.size > 1 else placement.to_rows(x)
        return Routed(rows, row_weights, placement, rows_by_key + int(has_spares), tally, loss)

    def run_experts(self, routed: Routed, context: Context) -> Tensor:
        weights = routed.weights
        if self.training:
            self.tally = routed.tally + (0 if self.tally is None else self.tally)
        if routed.loss is not None and context.gradient_scale is not None:
            weights = _Carry.apply(weights, routed.loss, context.gradient_scale)
        elif routed.loss is not None:
            context.moe_losses.append(routed.loss)
        if self.expert_axis.size == 1:
            return self.experts(routed.rows, weights, routed.counts)
        # Activation checkpointing routes the same way again, and need not wait a second time.
        splits = context.expert_splits.get(self)
        wait = None if splits else start_counting(routed.counts, self.expert_axis)
        rows = self.to_rows(routed.rows, routed.placement)  # the device works while the host waits
        if wait:
            splits = context.expert_splits[self] = wait()
        return self.experts(rows, weights, splits)

    def to_rows(self, x: Tensor, placement: Permutation) -> Tensor:
        return placement.to_rows(x)

    def combine(self, outputs: Tensor, placement: Permutation) -> Tensor:
        return self.parallel.leave(placement.to_tokens(outputs))


class _Carry(torch.autograd.Function):
    """Passes `x` on, and gives `loss` the gradient `scale` when the backward pass reaches `x`.

    So the loss acts on any pipeline stage, and is no part of the one that is logged.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor, scale: Tensor) -> Tensor:
        ctx.scale = scale.to(loss).view_as(loss)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, ctx.scale.clone(), None
