"""The training step on XLA, cut into graphs that never change.

One splits the batch, one runs every micro-batch, one reduces the gradients, and one updates.
Values that differ between ranks are tensors, so that all of a stage's ranks share these graphs.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from megatron.backends import xla_backend
from megatron.config import Schedule
from megatron.engines.batch import Batch, StepBatch
from megatron.engines.sharded_model import ShardedModel
from megatron.engines.torch_engine import StepResult, TorchEngine
from megatron.engines.zero.xla import XlaZero
from megatron.mpu import Shard


class XlaEngine(TorchEngine):
    """A `TorchEngine` that ends a graph after each part of the step."""

    _zero: XlaZero

    def __init__(self, model: ShardedModel, schedule: Schedule) -> None:
        super().__init__(model, schedule)
        self._backend = xla_backend()
        self._owned = {s: _owned_mask(s).to(model.device) for s in model.trained_shards}
        self._is_first_tensor_rank = torch.tensor([self.mesh.tensor.rank == 0]).to(model.device)

    def accumulate(self, batch: StepBatch) -> None:
        self._zero.await_weights()
        super().accumulate(batch)
        self._backend.cut_graph()

    def update(self) -> StepResult:
        result = super().update()
        self._backend.cut_graph()
        return result

    def evaluate_metrics(self, batches: Iterable[Batch]) -> dict[str, float]:
        self._zero.await_weights()
        result = super().evaluate_metrics(batches)
        self._backend.cut_graph()  # or the next collective would wait for this one, run again
        return result

    def _owned_squares(self) -> Tensor:
        squares = [(g * g * self._owned[shard]).sum() for shard, g in self._gradients.items()]
        return torch.stack(squares).double().sum() if squares else super()._owned_squares()

    def _own_sums(self, losses: list[list[Tensor]]) -> Tensor:
        if not self.mesh.is_last_stage:
            return super()._own_sums(losses)
        return torch.where(self._is_first_tensor_rank, self._summed(losses), 0)


def _owned_mask(shard: Shard) -> Tensor:
    """Return a mask that is 1 in the owned regions, and broadcasts to the shard's values."""
    dim, shape = shard.spec.dim, shard.values.shape
    mask = torch.zeros(shape[dim])
    for region in shard.owned_regions:
        mask[region.local[dim]] = 1
    return mask.view([-1 if index == dim else 1 for index in range(len(shape))])
