"""One data rank's part of a step of examples, and the losses that its passes end in."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron.backends.host_to_device import Indices, to_device
from megatron.engines.sharded_model import ShardedModel
from megatron.model import Context
from megatron.model.packing import Packed
from megatron.mpu import Axis
from megatron.tasks import SequenceTask


class MicroBatch(NamedTuple):
    packed: Packed
    targets: np.ndarray
    slots: Indices
    """The places of its examples in the global batch."""


@dataclass(frozen=True)
class PackedBatch:
    task: SequenceTask
    parts: list[MicroBatch]
    length: float
    device: torch.device | None = None

    def to(self, device: torch.device) -> "PackedBatch":
        return replace(self, device=device)

    def loss_tokens(self) -> Tensor:
        return torch.full((), sum(len(part.slots) for part in self.parts), device=self.device)

    def training_contexts(self, model: ShardedModel, gradient_scale: Tensor) -> list[Context]:
        contexts = [packed_context(model, part.packed) for part in self.parts]
        targets = [to_device(part.targets, model.device) for part in self.parts]
        objectives = [partial(_own_losses, self.task, own) for own in targets]
        if self.task.compares_examples:
            slots = [to_device(part.slots, model.device) for part in self.parts]
            later = model.p2p.forward(contexts[1:]) if contexts[1:] else []
            model.release()
            joint = _JointLoss(self.task, model.mesh.data, slots, targets, later)
            objectives = [partial(joint.objective, index) for index in range(len(contexts))]
        for context, objective in zip(contexts, objectives, strict=True):
            context.objective, context.gradient_scale = objective, gradient_scale
        return contexts


def packed_context(model: ShardedModel, packed: Packed, select: Indices | None = None) -> Context:
    """By default the head sees each sequence's last token."""
    select = packed.last_tokens if select is None else select
    return packed.context(model.device, model.module.parallel, model.mesh.context, select)


def _own_losses(task: SequenceTask, targets: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
    loss = task.losses(outputs.unflatten(0, (len(targets), -1)), targets, slice(None)).sum()
    return loss, loss


class _JointLoss:
    """A loss over the whole global batch, in the memory of one micro-batch.

    Passes without gradients give the outputs of all micro-batches but the first. When that one
    reaches the head, the data ranks take the loss, and its gradient for every output. Each pass
    then only has to hand its outputs their gradient.
    """

    def __init__(
        self,
        task: SequenceTask,
        data: Axis,
        slots: list[Tensor],
        targets: list[Tensor],
        later_outputs: list[Tensor],
    ) -> None:
        self._task, self._data = task, data
        self._slots, self._targets = slots, targets
        self._later_outputs = later_outputs

    def objective(self, index: int, outputs: Tensor) -> tuple[Tensor, Tensor]:
        if index == 0:
            self._settle(torch.cat([outputs.detach(), *self._later_outputs]))
        gradient = self._gradient[self._slots[index]].view_as(outputs)
        return (outputs * gradient).sum(), self._losses[index]

    def _settle(self, outputs: Tensor) -> None:
        own = torch.cat(self._slots)
        outputs = outputs.unflatten(0, (len(own), -1))
        whole = outputs.new_zeros(len(own) * self._data.size, *outputs.shape[1:])
        whole = self._data.sum_(whole.index_copy_(0, own, outputs)).requires_grad_()
        losses = self._task.losses(whole, torch.cat(self._targets), own)
        [gradient] = torch.autograd.grad(losses.sum(), whole)
        self._gradient = self._data.sum_(gradient.contiguous())
        self._losses = losses.detach().view(len(self._slots), -1).sum(1)
