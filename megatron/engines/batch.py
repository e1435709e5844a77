"""One data rank's part of a step's global batch."""

from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from megatron.config.task import Objective
from megatron.engines.sharded_model import ShardedModel
from megatron.model import Context
from megatron.model.context_parallel.zigzag import zigzag_split
from megatron.mpu import Axis

_Self = TypeVar("_Self")


class StepBatch(Protocol):
    """The interface of a batch that the engine and the training loop use, for any objective."""

    @property
    def length(self) -> float:
        """The mean number of tokens in a sample of the global batch."""

    def to(self: _Self, device: torch.device) -> _Self: ...

    def loss_tokens(self) -> Tensor:
        """Return the number of this data rank's tokens or examples that count in the loss."""

    def training_contexts(self, model: ShardedModel, gradient_scale: Tensor) -> list[Context]:
        """Return the micro-batches, for each of which the model returns a `Loss`."""


@dataclass(frozen=True)
class Batch:
    """Rows of tokens, all of one length, for a language model."""

    tokens: Tensor
    """[micro-batches, rows, length]."""
    labels: Tensor
    """Shaped like `tokens`. Negative labels are masked."""
    first_samples: list[int]
    """The number of each micro-batch's first row among all the samples of the run."""
    positions: Tensor | None = None
    """Positions shaped like `tokens`: 0 at each document's start, where attention restarts.

    They stay on the host, where the attention masks are built.
    """

    @property
    def length(self) -> int:
        return self.tokens.shape[-1]

    def loss_tokens(self) -> Tensor:
        return (self.labels >= 0).sum()

    def training_contexts(self, model: ShardedModel, gradient_scale: Tensor) -> list[Context]:
        return self.contexts(model.mesh.context, gradient_scale, model.config.task.objective)

    def to(self, device: torch.device) -> "Batch":
        tokens, labels = (t.to(device, non_blocking=True) for t in (self.tokens, self.labels))
        return replace(self, tokens=tokens, labels=labels)

    def contexts(
        self, axis: Axis, gradient_scale: Tensor | None = None, objective: Objective | None = None
    ) -> list[Context]:
        """Return this rank's share of each micro-batch, on the context-parallel `axis`."""
        tokens, labels = zigzag_split(self.tokens, axis), zigzag_split(self.labels, axis)
        contexts = [
            Context(
                tokens[index],
                labels[index],
                first_sample=first_sample,
                gradient_scale=gradient_scale,
                documents=None if self.positions is None else self.positions[index],
                cut_over=axis,
            )
            for index, first_sample in enumerate(self.first_samples)
        ]
        for context in contexts:
            context.objective = objective
        return contexts
