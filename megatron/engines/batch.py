"""One data rank's part of a step."""

from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from megatron.engines.sharded_model import ShardedModel
from megatron.model import Context
from megatron.model.context_parallel.zigzag import zigzag_split
from megatron.mpu import Axis

_Self = TypeVar("_Self")


class StepBatch(Protocol):
    """All that the step and the loop ask of a batch, whatever the task."""

    @property
    def length(self) -> float:
        """The tokens of a sample, as a mean over the global batch."""

    def to(self: _Self, device: torch.device) -> _Self: ...

    def loss_tokens(self) -> Tensor:
        """How many of the terms that the step's loss is the mean of are this rank's."""

    def training_contexts(self, model: ShardedModel, gradient_scale: Tensor) -> list[Context]:
        """The micro-batches. With these the model returns their summed losses."""


@dataclass(frozen=True)
class Batch:
    """Rows of one length, for a language model."""

    tokens: Tensor
    """[micro-batches, rows, length]."""
    labels: Tensor
    """The same shape. Negative labels are not scored."""
    first_samples: list[int]
    """The number of each micro-batch's first row among all the samples of the run."""
    positions: Tensor | None = None
    """Shaped like `tokens`, and 0 at each document's start, where attention restarts too.

    They stay on the host, where the attention masks are planned.
    """

    @property
    def length(self) -> int:
        return self.tokens.shape[-1]

    def loss_tokens(self) -> Tensor:
        return (self.labels >= 0).sum()

    def training_contexts(self, model: ShardedModel, gradient_scale: Tensor) -> list[Context]:
        return self.contexts(model.mesh.context, gradient_scale)

    def to(self, device: torch.device) -> "Batch":
        tokens, labels = (t.to(device, non_blocking=True) for t in (self.tokens, self.labels))
        return replace(self, tokens=tokens, labels=labels)

    def contexts(self, axis: Axis, gradient_scale: Tensor | None = None) -> list[Context]:
        """The micro-batches, as this rank of the context `axis` takes them."""
        tokens, labels = zigzag_split(self.tokens, axis), zigzag_split(self.labels, axis)
        return [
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
