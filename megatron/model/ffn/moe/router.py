"""The router, which chooses each token's experts, and its auxiliary losses."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.config import ModelConfig
from megatron.model.context import Context
from megatron.model.dropout import random_words
from megatron.mpu import Axis, Mesh, ParamSpec, ShardedModule

_SINKHORN_ROUNDS = 3
_SINKHORN_TOLERANCE = 1e-4
_SINKHORN_EPSILON = 1e-8


class Choices(NamedTuple):
    experts: Tensor
    """[tokens, k]."""
    weights: Tensor
    """[tokens, k]."""
    counts: Tensor
    """How many tokens chose each expert."""
    loss_sums: Tensor | None
    """The balancing loss and the z loss, summed over the loss tokens, and their number."""


class Router(ShardedModule):
    """A top-k or Sinkhorn router. It works in fp32, since half precision makes ties common.

    Every tensor rank routes all the tokens, and gets the gradient of its own part of the experts.
    """

    weight: Tensor

    def __init__(self, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__()
        self.top_k = config.moe_top_k
        self.uses_sinkhorn = config.moe_router_type == "sinkhorn"
        self.normalizes = config.moe_normalize_top_k
        self.jitter = 0.0 if self.uses_sinkhorn else config.moe_jitter_eps
        self.has_losses = bool(config.moe_aux_loss_coeff or config.moe_z_loss_coeff)
        self.tensor_axis = mesh.tensor
        self.context_axis = mesh.context
        shape = (config.moe_num_experts, config.hidden_size)
        spec = ParamSpec.replicated(shape, "input", mesh.tensor, partial=True, role="matrix")
        self.declare("weight", spec)

    def forward(self, x: Tensor, context: Context, jitter_keys: Tensor | None) -> Choices:
        x = x.float()
        if jitter_keys is not None:
            x = x * (1 + self.jitter * (random_words(jitter_keys, x.shape[1]) / 2**31 - 1))
        logits = F.linear(x, self.weight.float())
        experts = self._choose(logits.detach())
        scores = logits.sigmoid() if self.uses_sinkhorn and self.top_k == 1 else logits.softmax(-1)
        weights = scores.gather(1, experts)
        if self.normalizes:
            weights = weights / weights.sum(-1, keepdim=True)
        chosen = torch.zeros_like(logits, dtype=torch.int32).scatter(1, experts, 1)
        loss_sums = None
        if self.training and self.has_losses:
            loss_sums = self._loss_sums(logits, chosen, context)
        return Choices(experts, weights, chosen.sum(0), loss_sums)

    def _choose(self, logits: Tensor) -> Tensor:
        if self.uses_sinkhorn and self.training:
            logits = sinkhorn(logits, self.context_axis)
        experts = logits.topk(self.top_k).indices
        # Tensor ranks may round differently, and must not pick different experts in a near tie.
        return self.tensor_axis.sum_(experts * (self.tensor_axis.rank == 0))

    def _loss_sums(self, logits: Tensor, chosen: Tensor, context: Context) -> Tensor:
        """Sum the auxiliary losses. Balance is per sample, so it is the same on any layout."""
        labels = torch.zeros_like(context.tokens) if context.labels is None else context.labels
        has_loss = (labels >= 0).unsqueeze(-1)
        logits, chosen = logits.unflatten(0, labels.shape), chosen.unflatten(0, labels.shape)
        counts = self.context_axis.sum_((chosen * has_loss).sum(1))
        shares = counts / counts.sum(-1, keepdim=True).clamp(min=1)
        balance = logits.shape[-1] * (shares * (logits.softmax(-1) * has_loss).sum(1)).sum()
        z = (logits.logsumexp(-1, keepdim=True).square() * has_loss).sum()
        return torch.stack([balance, z, has_loss.sum().float()])


def sinkhorn(logits: Tensor, axis: Axis) -> Tensor:
    """Scale the scores so that the experts get about equal shares of all `axis` ranks' tokens."""
    scores = logits.exp()
    tokens, experts = len(scores) * axis.size, scores.shape[1]
    by_expert = 1 / (experts * axis.sum_(scores.sum(0)))
    has_converged = torch.zeros((), dtype=torch.bool, device=scores.device)
    for _ in range(_SINKHORN_ROUNDS):
        by_token = (1 / tokens) / ((scores * by_expert).sum(1, keepdim=True) + _SINKHORN_EPSILON)
        updated = (1 / experts) / (axis.sum_((scores * by_token).sum(0)) + _SINKHORN_EPSILON)
        # Leaving the loop early would make the host wait for the device.
        updated = torch.where(has_converged, by_expert, updated)
        has_converged = (updated - by_expert).abs().mean() < _SINKHORN_TOLERANCE
        by_expert = updated
    return scores * by_expert
