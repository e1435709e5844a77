"""ZeRO 0 and 1 on XLA.

`ResidentZero`'s views of shared buffers would each be a copy in a traced graph, and the compiler
schedules the collectives itself. So here every weight, gradient and master is a tensor of its own.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron.backends import xla_backend
from megatron.backends.xla_collectives import DeviceCollectives
from megatron.config import Config
from megatron.engines.zero.base import Zero, rows_per_rank
from megatron.model import Context, Transformer
from megatron.model.head import Loss
from megatron.mpu import ALONE, Axis, Mesh, Shard, declared_parameters


class XlaZero(Zero):
    """ZeRO whose masters are padded to equal rows, so that all replicas run the same graphs."""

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
        self._masters: Masters | Zero1Masters
        if self._totals and isinstance(within.collectives, DeviceCollectives):
            self._masters = Zero1Masters(self._totals, within.collectives.rank_lists)
        else:
            self._masters = Masters(self._totals, within)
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
        reduced = [self._across.sum_(part).float() for part in self._masters.own_gradients()]
        return dict(zip(shards, reduced, strict=True))

    def after_update(self) -> None:
        self._masters.all_gather_weights()

    def _copy_masters(self) -> None:
        self._backend.cut_graph()  # what has been traced so far differs from rank to rank
        self._masters.all_gather_weights()
        self._backend.cut_graph()


def _add_gradient(total: Tensor, weight: Tensor) -> None:
    assert weight.grad is not None
    total.add_(weight.grad)
    weight.grad = None


Totals = dict[nn.Parameter, Tensor]
"""Each trained weight, and its accumulated gradient on this rank."""


class Masters:
    """A rank's rows of the fp32 masters, at stage 0 or with staged collectives."""

    def __init__(self, totals: Totals, within: Axis) -> None:
        self._totals = totals
        self._within = within
        self.tensors = [
            total.new_zeros((-(-len(total) // within.size), *total.shape[1:]), dtype=torch.float32)
            for total in totals.values()
        ]

    def own_gradients(self) -> list[Tensor]:
        """This rank's rows of the reduce-scattered gradients."""
        return [self._within.reduce_scatter(self._padded(t)) for t in self._totals.values()]

    @torch.no_grad()
    def all_gather_weights(self) -> None:
        for weight, master in zip(self._totals, self.tensors, strict=True):
            whole = self._within.all_gather(master.to(weight.dtype))
            weight.copy_(whole if len(whole) == len(weight) else whole[: len(weight)])

    def _padded(self, total: Tensor) -> Tensor:
        missing = -len(total) % self._within.size
        return F.pad(total, (0, 0) * (total.ndim - 1) + (0, missing)) if missing else total


class Zero1Masters:
    """The masters of torch-xla's ZeRO-1 optimizer, or of `neuronx-distributed`'s subclass of it.

    Only its reduction and its all-gather are used, not its clipping and update: its norm
    counts a weight once for each tensor rank that holds it, and it cannot skip a step.
    """

    def __init__(self, totals: Totals, rank_lists: list[list[int]]) -> None:
        optimizer: Any = xla_backend().zero1_optimizer()
        self._optimizer = optimizer(
            list(totals),
            torch.optim.SGD,
            lr=0.0,
            optimizer_dtype=torch.float32,
            grad_clipping=False,
            pin_layout=False,
            sharding_groups=rank_lists,
            use_grad_acc_hook=True,
            save_master_weights=True,
        )
        self._optimizer.remove_hooks()  # ours add to the same `main_grad`
        (group,) = self._optimizer.base_optimizer.param_groups
        self.tensors = [master.requires_grad_(False) for master in group["params"]]
        for master, total in zip(self.tensors, totals.values(), strict=True):
            master.main_grad = total
        size = len(rank_lists[0])
        # It would average, and the loss has been divided by the global token count already.
        self._sum = [{"scale_factor": size, "group_size": size, "sharding_group": rank_lists}]

    def own_gradients(self) -> list[Tensor]:
        self._optimizer._reduce_gradients(sharding_scheme=self._sum)
        return [master.grad for master in self.tensors]

    @torch.no_grad()
    def all_gather_weights(self) -> None:
        self._optimizer.allgather_weights_and_update_full_parameter()
