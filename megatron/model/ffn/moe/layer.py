"""The mixture-of-experts layer."""

from typing import NamedTuple

import torch
from torch import Tensor

from megatron.model.branch import LayerArgs, RoutedFeedForward, Wrapper
from megatron.model.context import Context
from megatron.model.dropout import fold
from megatron.model.ffn.moe.dispatch import Permutation, sort_keys, start_counting
from megatron.model.ffn.moe.experts import Experts
from megatron.model.ffn.moe.router import Router


class Routed(NamedTuple):
    """A micro-batch's tokens, each once for every expert that it chose, in the experts' order."""

    rows: Tensor
    """The experts' input rows. Under expert parallelism, the tokens, which `run_experts` sorts."""
    weights: Tensor
    permutation: Permutation
    counts: Tensor
    """Rows for each expert, or for each of `sort_keys` under expert parallelism, with spares."""
    statistics: Tensor
    """Tokens for each expert, and then the router's `loss_sums` where it has them."""
    loss: Tensor | None
    """This rank's share of the weighted auxiliary losses, summed over the loss tokens."""


class MoE(RoutedFeedForward):
    """A router, and the experts that it sends each token to. No token is dropped."""

    def __init__(self, args: LayerArgs) -> None:
        super().__init__(args)
        self.expert_axis = args.mesh.expert
        self.balance_weight = args.config.moe_aux_loss_coeff
        self.z_weight = args.config.moe_z_loss_coeff
        self.router = Router(args.config, args.mesh)
        self.experts = Experts(args.config, args.mesh)
        self.statistics: Tensor | None = None
        """`Routed.statistics`, summed until it is reset. Activation checkpointing doubles it."""

    def wrap_parts(self, wrap: Wrapper) -> None:
        self.experts.wrap_parts(wrap)
        self.to_rows = wrap(self.to_rows)  # type: ignore[method-assign]

    def prepare(self, context: Context) -> Tensor | None:
        """Return a key for each token's jitter, from the block's dropout keys."""
        keys = context.dropout_keys
        if keys is None or not self.router.jitter:
            return None
        return self.parallel.gather_tokens(fold(keys[:, 0], keys[:, 1]))

    def route(self, x: Tensor, context: Context) -> Routed:
        x = self.parallel.enter(x)
        experts, weights, counts, loss_sums = self.router(x, context, context.prepared)
        keys, rows_by_key = experts, counts
        if self.expert_axis.size > 1:
            keys, key_count = sort_keys(experts, len(counts), self.expert_axis.size)
            ones = torch.ones_like(keys).flatten()
            rows_by_key = counts.new_zeros(key_count).scatter_add(0, keys.flatten(), ones)
        # Some grouped kernels leave the gradient of an expert without rows unwritten. So where
        # there will be gradients, every expert gets a spare row of weight zero.
        has_spares = torch.is_grad_enabled()
        order = Permutation.sorting(keys, spares=len(rows_by_key) * has_spares)
        row_weights = x.new_zeros(len(order.sources))
        row_weights = row_weights.scatter(0, order.places.flatten(), weights.flatten().to(x))
        statistics, loss = counts.float(), None
        if loss_sums is not None:
            statistics = torch.cat([statistics, loss_sums.detach()])
            loss = self.balance_weight * loss_sums[0] + self.z_weight * loss_sums[1]
            loss = loss / self.parallel.axis.size
        rows = x if self.expert_axis.size > 1 else order.to_rows(x)
        return Routed(rows, row_weights, order, rows_by_key + int(has_spares), statistics, loss)

    def run_experts(self, routed: Routed, context: Context) -> tuple[Tensor, Permutation]:
        weights = routed.weights
        if self.training:
            self.statistics = routed.statistics + (
                0 if self.statistics is None else self.statistics
            )
        if routed.loss is not None:
            weights = context.with_auxiliary_loss(weights, routed.loss)
        if self.expert_axis.size == 1:
            return self.experts(routed.rows, weights, routed.counts), routed.permutation
        # Activation checkpointing routes the same way again, and need not wait a second time.
        splits = context.cache.get(self)
        wait = None if splits else start_counting(routed.counts, self.expert_axis)
        rows = self.to_rows(routed.rows, routed.permutation)  # overlaps the host's wait
        if wait:
            splits = context.cache[self] = wait()
        return self.experts(rows, weights, splits), routed.permutation

    def to_rows(self, x: Tensor, permutation: Permutation) -> Tensor:
        return permutation.to_rows(x)

    def combine(self, outputs: tuple[Tensor, Permutation]) -> Tensor:
        rows, permutation = outputs
        return self.parallel.leave(permutation.to_tokens(rows))
