"""A training step, on any layout."""

from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron.backends import backend_of
from megatron.config import Schedule
from megatron.engines.batch import Batch, StepBatch
from megatron.engines.cuda_graph import CudaGraph
from megatron.engines.gradients import sum_of_squares, sum_over_copies
from megatron.engines.outputs import evaluating
from megatron.engines.pipeline.passes import Pipeline
from megatron.engines.sharded_model import ShardedModel
from megatron.engines.zero import ResidentZero, Zero
from megatron.model import Context
from megatron.model.utils import get_params_for_weight_decay_optimization
from megatron.optim import LossScaler, Optimizer
from megatron.optim.muon import Muon, is_block_matrix

_NORM_EPSILON = 1e-6


class StepResult(NamedTuple):
    """Scalars on the device, equal on all ranks. Reading one waits for the step."""

    loss: Tensor
    grad_norm: Tensor
    skipped: Tensor
    loss_scale: Tensor
    updates: Tensor


class TorchEngine:
    """A step is `accumulate`, then `update`. Neither reads a value back from the device."""

    def __init__(self, model: ShardedModel, schedule: Schedule) -> None:
        assert model.zero is not None
        self.model = model
        self._zero = model.zero
        self.mesh = model.mesh
        self.scaler = LossScaler(model.config.precision, model.device)
        self.optimizer = _build_optimizer(model, model.zero, schedule)
        self.reader: Future[Any] | None = None
        """A thread's work on the weights and the optimizer's state, which `update` waits for."""
        self._pipeline = Pipeline(model) if self.mesh.pipe.size > 1 else None
        self._run_micro_batch = model.zero.run_micro_batch
        if model.config.parallel.cuda_graphs:
            assert isinstance(model.zero, ResidentZero)
            self._run_micro_batch = CudaGraph(model.zero, model.fp8_weights).run_micro_batch

    @property
    def gradient_scale(self) -> Tensor:
        """What `accumulate` multiplies the gradients by.

        A loss scale is meant for one data rank's mean. Applied to the mean of a large job's whole
        batch, it would let the gradients of unlikely tokens underflow.
        """
        is_fp16 = self.model.dtype == torch.float16
        return self.scaler.scale * (self.mesh.data.size if is_fp16 else 1)

    def accumulate(self, batch: StepBatch) -> None:
        """Leave on each shard the gradient of the step's mean loss, times `gradient_scale`."""
        scored = self.mesh.data.sum_(batch.loss_tokens()).clamp(min=1)
        with self.model.fp8_weights.unchanged() if self.model.fp8_weights else nullcontext():
            contexts = batch.training_contexts(self.model, self.gradient_scale / scored)
            self._zero.begin_step()
            if self._pipeline:
                self._pipeline.run(contexts)
            else:
                for context in contexts:
                    self._run_micro_batch(self.model.module, context, context is contexts[-1])
        self._loss_share = self._own_loss(contexts) / scored
        self._gradients = self._zero.finish_backward()
        sum_over_copies(self._gradients)
        for shard, gradient in self._gradients.items():
            shard.values.grad = self._zero.beside_master(shard, gradient)
        if self._zero.master_device != self.model.device:
            backend_of(self.model.device.type).synchronize()

    def update(self) -> StepResult:
        """Clip and apply the gradients, or skip the step on all ranks if any is not finite."""
        scale = self.gradient_scale
        shares = torch.stack([self._owned_squares(), self._loss_share])
        squares, loss = self.mesh.world.sum_(shares)
        norm = (squares.sqrt() / scale).float()
        skipped = ~(norm.isfinite() & loss.isfinite())
        divisor = scale
        if limit := self.model.config.optim.gradient_clipping:
            divisor = scale * ((norm + _NORM_EPSILON) / limit).clamp(min=1)
        if self.reader:
            self.reader.result()
        self.optimizer.step(divisor, skipped)
        self.scaler.update(skipped)
        self._gradients = {}
        for shard in self.model.shards:
            shard.values.grad = None
        self._zero.after_update()
        updates = self.optimizer.updates.to(self.model.device)  # on the host, under offload
        return StepResult(loss, norm, skipped, self.scaler.scale, updates)

    def evaluate(self, batches: Iterable[Batch]) -> float:
        """The mean loss over the scored tokens of all data ranks' batches."""
        totals = torch.zeros(2, dtype=torch.float64, device=self.model.device)
        with evaluating(self.model):
            for batch in batches:
                contexts = batch.contexts(self.mesh.context)
                self.model.p2p.forward(contexts)
                totals[0] += self._own_loss(contexts)
                if self._reports_loss and self.mesh.context.rank == 0:
                    totals[1] += batch.loss_tokens()
        loss, scored = self.mesh.world.sum_(totals).tolist()
        return loss / max(scored, 1)

    def _owned_squares(self) -> Tensor:
        """Over all ranks, each gradient value counts once."""
        owned = [part for s, whole in self._gradients.items() for part in s.owned_parts(whole)]
        return sum_of_squares(owned, self.model.device)

    @property
    def _reports_loss(self) -> bool:
        """True on one rank of each copy of the model."""
        return self.mesh.is_last_stage and self.mesh.tensor.rank == 0

    def _own_loss(self, contexts: list[Context]) -> Tensor:
        if not self._reports_loss:
            return torch.zeros((), dtype=torch.float64, device=self.model.device)
        return torch.stack([loss for c in contexts for loss in c.cross_entropies]).double().sum()


def _build_optimizer(model: ShardedModel, zero: Zero, schedule: Schedule) -> Optimizer:
    config, muon, matrices = model.config, None, []
    if config.optim.optimizer_name == "muon":
        matrices = list(filter(is_block_matrix, model.shards))
        dtype = torch.float32 if model.dtype == torch.float32 else torch.bfloat16
        muon = Muon(config.optim, matrices, model.mesh, dtype)
    groups = get_params_for_weight_decay_optimization(model.module, config.optim)
    for group in groups:
        weights = set(group["params"])
        shards = (shard for shard, weight in model.parameters.items() if weight in weights)
        group["params"] = [
            shard.values for shard in shards if shard.regions and shard not in matrices
        ]
    split = config.parallel.splits_weights(model.mesh.layout)
    return Optimizer(config.optim, schedule, groups, zero.master_device, split, muon, zero.copies)
