"""A rank's rows of the fp32 masters on XLA, and the collectives to and from them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron.backends import xla_backend
from megatron.backends.xla_collectives import DeviceCollectives
from megatron.mpu import Axis

Totals = dict[nn.Parameter, Tensor]
"""Each trained weight, and the sum of its gradients on this rank."""


class Masters:
    """Where the backend's optimizer cannot serve: without a split, and with staged collectives."""

    def __init__(self, totals: Totals, within: Axis) -> None:
        self._totals = totals
        self._within = within
        self.tensors = [
            total.new_zeros((-(-len(total) // within.size), *total.shape[1:]), dtype=torch.float32)
            for total in totals.values()
        ]

    def own_gradients(self) -> list[Tensor]:
        """Summed over the ranks among which the masters are split."""
        return [self._within.reduce_scatter(self._padded(t)) for t in self._totals.values()]

    @torch.no_grad()
    def hand_out(self) -> None:
        for weight, master in zip(self._totals, self.tensors, strict=True):
            whole = self._within.all_gather(master.to(weight.dtype))
            weight.copy_(whole if len(whole) == len(weight) else whole[: len(weight)])

    def _padded(self, total: Tensor) -> Tensor:
        missing = -len(total) % self._within.size
        return F.pad(total, (0, 0) * (total.ndim - 1) + (0, missing)) if missing else total


class OptimizersMasters:
    """Those of torch-xla's ZeRO-1 optimizer, or of `neuronx-distributed`'s subclass of it.

    Its `step` sums, clips, updates and gathers. Only the first and the last part are used: its norm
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
    def hand_out(self) -> None:
        self._optimizer.allgather_weights_and_update_full_parameter()


def masters_of(totals: Totals, within: Axis) -> Masters | OptimizersMasters:
    if totals and isinstance(within.collectives, DeviceCollectives):
        return OptimizersMasters(totals, within.collectives.rank_lists)
    return Masters(totals, within)
