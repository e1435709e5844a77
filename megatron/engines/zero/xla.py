"""ZeRO 0 and 1 on XLA.

`ResidentZero`'s views of shared buffers would each be a copy in a traced graph, and the compiler
schedules the collectives itself. So here every weight, gradient and master is a tensor of its own.
"""

from functools import partial

import torch
from torch import Tensor, nn

from megatron.backends import xla_backend
from megatron.config import Config
from megatron.engines.zero.base import Zero, rows_per_rank
from megatron.engines.zero.xla_masters import masters_of
from megatron.model import Context, Transformer
from megatron.model.head import Loss
from megatron.mpu import ALONE, Mesh, Shard, declared_parameters


class XlaZero(Zero):
    """Masters are padded to the same rows on every replica, so that all run the same graphs."""

    def __init__(
        self, model: Transformer, config: Config, mesh: Mesh, device: torch.device
    ) -> None:
        super().__init__(config, device)
        self._backend = xla_backend()
        within, self._across = mesh.replicas.within, mesh.replicas.across
        if config.parallel.zero_optimization.stage == 0:
            within, self._across = ALONE, mesh.replicas.all
        dtype = torch.float32 if config.precision.xla_autocast else self._compute_dtype
        declared = list(declared_parameters(model))
        self._totals: dict[nn.Parameter, Tensor] = {}
        for _, owner, attribute, spec in declared:
            zeros = torch.zeros(spec.local_shape, dtype=dtype, device=device)
            weight = nn.Parameter(zeros, getattr(owner, attribute).requires_grad)
            owner.register_parameter(attribute, weight)
            if weight.requires_grad:
                self._totals[weight] = total = torch.zeros_like(zeros, dtype=self._gradient_dtype)
                weight.register_post_accumulate_grad_hook(partial(_add_gradient, total))
        self._masters = masters_of(self._totals, within)
        own = dict(zip(self._totals, self._masters.tensors, strict=True))
        for name, owner, attribute, spec in declared:
            weight = getattr(owner, attribute)
            shard = Shard(name, spec, weight, 0, mesh.replicas.all)  # frozen: whole, no master
            if weight.requires_grad:
                first_row = rows_per_rank(spec, within) * within.rank
                shard = Shard(name, spec, own[weight], first_row, self._across)
            self.parameters[shard] = weight

    def begin_step(self) -> None:
        self.await_weights()
        for total in self._totals.values():
            total.zero_()
        self._backend.cut_graph()

    def await_weights(self) -> None:
        self._copy_first_masters()

    def run_micro_batch(self, model: nn.Module, context: Context, is_last: bool) -> Loss:
        loss = super().run_micro_batch(model, context, is_last)
        self._backend.cut_graph()
        return loss

    def finish_backward(self) -> dict[Shard, Tensor]:
        shards = [shard for shard, weight in self.parameters.items() if weight.requires_grad]
        sums = [self._across.sum_(part).float() for part in self._masters.own_gradients()]
        return dict(zip(shards, sums, strict=True))

    def after_update(self) -> None:
        self._masters.hand_out()

    def _copy_masters(self) -> None:
        self._backend.cut_graph()  # what has been traced so far differs from rank to rank
        self._masters.hand_out()
        self._backend.cut_graph()


def _add_gradient(total: Tensor, weight: Tensor) -> None:
    assert weight.grad is not None
    total.add_(weight.grad)
    weight.grad = None
