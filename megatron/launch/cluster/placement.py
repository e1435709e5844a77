"""The placement of ranks on hosts, at the start and after hosts are lost."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from megatron.config import LaunchConfig, ParallelConfig
from megatron.config.training import divisors
from megatron.errors import UserError
from megatron.launch.cluster.agent_listener import JobFailed
from megatron.launch.cluster.hosts import Host, assign_slots
from megatron.launch.ipc.messages import Failure
from megatron.runtime.launcher_events import Planned

_Slots = list[list[int]]


class RankPlacement:
    def __init__(self, launch: LaunchConfig, parallel: ParallelConfig, cpu_ranks: int) -> None:
        self._launch, self._parallel, self._cpu_ranks = launch, parallel, cpu_ranks
        self._first: tuple[int, int] | None = None

    def assign(
        self, hosts: Sequence[Host], devices: Sequence[int | None], plan: Planned | None
    ) -> tuple[_Slots, dict[str, Any]]:
        """The slots on as many of the first hosts as can run the batch, and keys to change."""
        if self._first is None:
            slots = self._slots(hosts, devices)
            self._first = _size(slots)
            return slots, {}
        for count in range(len(hosts), 0, -1):
            with suppress(UserError):
                slots = self._slots(hosts[:count], devices[:count])
                if _size(slots) == self._first:
                    return slots, {}
                data_ranks = self._parallel.layout(_size(slots)[1]).data
                if plan and plan.batch_factor % data_ranks == 0:
                    return slots, _same_batch(plan, data_ranks) | {"num_nodes": count}
        why = "cannot run the layout and the batch"
        if not plan:
            why = "might train on another batch, since the run had not yet determined it"
        raise JobFailed(Failure(f"the {len(hosts)} hosts that are left {why}", 1, is_final=True))

    def _slots(self, hosts: Sequence[Host], devices: Sequence[int | None]) -> _Slots:
        return assign_slots(hosts, devices, self._launch, self._parallel, self._cpu_ranks)


def _size(slots: _Slots) -> tuple[int, int]:
    return len(slots), sum(map(len, slots))


def _same_batch(plan: Planned, data_ranks: int) -> dict[str, Any]:
    """The keys that keep the batch size, which without a checkpoint follows the rank count."""
    changes: dict[str, Any] = {"node_rank": None, "gradient_accumulation_steps": None}
    if plan.micro_batch:
        share = plan.batch_factor // data_ranks or plan.micro_batch
        fitting = max(size for size in divisors(share) if size <= plan.micro_batch)
        changes["train_micro_batch_size_per_gpu"] = fitting
    return changes | {"train_batch_size": plan.batch_size}
