"""The classes that a plugin needs to define a training objective, selected by the `task` key."""

from abc import abstractmethod

import torch
from torch import Tensor

from megatron.config.registry import register
from megatron.config.task import (
    DYNAMIC_FEATURES,
    ClassificationObjective,
    Objective,
    SequenceObjective,
)
from megatron.errors import UserError
from megatron.model import Context
from megatron.model.head import LanguageModelHead, Loss, TokenOutputs
from megatron.tasks import Record, SequenceTask

__all__ = [
    "ClassificationObjective",
    "Loss",
    "Objective",
    "Record",
    "SequenceObjective",
    "SequenceTask",
    "TokenObjective",
    "TokenOutputs",
    "register",
]


class TokenObjective(Objective):
    """A language-model loss that is a function of each token's prediction, on any layout.

    The trained model is a plain language model. Its `cross_entropy` is logged beside the loss.
    """

    supports = DYNAMIC_FEATURES

    @abstractmethod
    def token_losses(self, tokens: TokenOutputs) -> Tensor | tuple[Tensor, dict[str, Tensor]]:
        """Return each token's loss and, if the class lists `metrics`, each token's value of those.

        deepy averages them over the unmasked tokens of the global batch. Treat each token on its
        own: which tokens arrive together depends on the layout.
        """

    @property
    def metric_names(self) -> tuple[str, ...]:
        return ("cross_entropy", *self.metrics)

    def loss(self, head: LanguageModelHead, hidden: Tensor, batch: Context) -> Loss:
        tokens = head.token_outputs(hidden, batch)

        def summed(values: Tensor, name: str) -> Tensor:
            if getattr(values, "shape", None) != tokens.mask.shape:
                raise UserError(
                    f"task: {self.type} must return its {name} as a tensor with one value for each "
                    "token. Do not sum or average it."
                )
            return torch.where(tokens.mask, values.float(), 0).sum()

        result = self.token_losses(tokens)
        losses, metrics = result if isinstance(result, tuple) else (result, {})
        metrics = {"cross_entropy": -tokens.log_prob, **metrics}
        total = summed(losses, "loss")
        penalty = head.z_loss * summed(tokens.logsumexp.square(), "z-loss") if head.z_loss else 0
        return Loss(total + penalty, {n: summed(v, n) for n, v in metrics.items()}, logged=total)
