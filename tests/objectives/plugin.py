"""Objectives for the tests. Only ranks load this file, so that pytest's registry stays clean."""

import torch
import torch.nn.functional as F
from torch import nn

from megatron import mpu
from megatron.objectives import (
    ClassificationObjective,
    Loss,
    Objective,
    SequenceObjective,
    SequenceTask,
    TokenObjective,
    register,
)
from megatron.tasks.classification import Classification


@register("everything")
class Everything(TokenObjective):
    """Uses every per-token value, and divides by the sum of the tokens' weights."""

    metrics = ("entropy", "accuracy")
    smoothing: float = 0.1

    def count(self, batch):
        return torch.where(batch.labels >= 0, 1 + batch.labels % 3, 0).sum()

    def token_losses(self, tokens):
        smoothed = -torch.lerp(tokens.log_prob, tokens.mean_log_prob, self.smoothing)
        losses = (1 + tokens.labels % 3) * smoothed - 0.3 * tokens.entropy
        losses = losses + 0.01 * tokens.positions * tokens.logsumexp
        losses = losses / tokens.mask  # not finite where it is masked
        return losses, {"entropy": tokens.entropy, "accuracy": tokens.is_correct}


@register("unfused")
class Unfused(TokenObjective):
    def token_losses(self, tokens):
        return -tokens.log_prob


@register("faulty")
class Faulty(TokenObjective):
    mistake: str

    def token_losses(self, tokens):
        if self.mistake == "mean":
            return -tokens.log_prob.mean()
        return -tokens.log_prob, {"undeclared": tokens.entropy}


@register("rescaled")
class Rescaled(Objective):
    wraps: bool

    def loss(self, head, hidden, batch):
        total = 2 * head.loss(hidden, batch).total
        return Loss(total) if self.wraps else total


class SmoothedClassification(Classification):
    def losses(self, outputs, targets, own):
        return F.cross_entropy(outputs[own, 0], targets, reduction="none", label_smoothing=0.2)


@register("smoothed")
class Smoothed(ClassificationObjective):
    sequence_task = SmoothedClassification


class LabelLength(SequenceTask):
    """Predicts the number of a text's labels, as the sum of `terms` outputs."""

    text_keys, target_keys, description = ["text"], ["label"], "label count"

    def targets(self, records):
        return torch.tensor([len(each.values["label"]) for each in records]).float().numpy()

    def output_layer(self, width, axis):
        return mpu.replicate(nn.Linear(width, self.config.objective.terms), axis, partial=False)

    def losses(self, outputs, targets, own):
        return (outputs[own, 0].sum(1) - targets).square()

    def training_metrics(self, outputs, targets, own):
        return {"error": self.losses(outputs, targets, own).sqrt()}

    def metrics(self, outputs, targets):
        losses = self.losses(outputs, targets, slice(None))
        return {"loss": float(losses.mean()), "error": float(losses.sqrt().mean())}

    def predictions(self, outputs):
        return [{"value": value} for value in outputs.sum(1).tolist()]


@register("label_count")
class LabelCount(SequenceObjective):
    sequence_task = LabelLength
    metrics = ("error",)
    terms: int = 1
