"""Focal loss for a language model: tokens that it already predicts well count for less.

    plugins: [examples/focal_loss.py]
    task: {type: focal, gamma: 2.0}

It runs unchanged under tensor, sequence, context and pipeline parallelism, and never holds all
the logits. `metrics.jsonl` gets `focal_weight`, `accuracy` and the plain `cross_entropy` beside
`loss`, and the same with `valid_` in front. The checkpoint is an ordinary language model, which
generates and exports without this file.
"""

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from megatron.objectives import TokenObjective, TokenOutputs, register


@register("focal")
class FocalLoss(TokenObjective):
    metrics = ("focal_weight", "accuracy")

    # The objective's config key. It is checked at start-up, and may not change on resume.
    gamma: NonNegativeFloat = 2.0
    """The exponent of the weight. With 0 the loss is cross-entropy."""

    def token_losses(self, tokens: TokenOutputs) -> tuple[Tensor, dict[str, Tensor]]:
        # 1 - p, kept above 0, where a gamma below 1 would have an infinite gradient.
        miss = (-torch.expm1(tokens.log_prob)).clamp(min=1e-12)
        weight = miss**self.gamma
        return -weight * tokens.log_prob, {"focal_weight": weight, "accuracy": tokens.is_correct}
