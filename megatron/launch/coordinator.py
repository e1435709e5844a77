"""The coordinator: it drives the agents through a job and its restarts, to one result."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from typing import Any, TypeVar

from megatron.config import LaunchConfig, ParallelConfig
from megatron.config.training import divisors
from megatron.errors import USER_ERROR_STATUS, UserError
from megatron.launch.cluster.agent_pool import AgentLink, AgentPool, JobFailed
from megatron.launch.cluster.hosts import Host, assign_slots
from megatron.launch.fault_tolerance.alerts import Alerts
from megatron.launch.fault_tolerance.restarts import HostFailures, Restarts
from megatron.launch.fault_tolerance.watchdog import Attempt
from megatron.launch.ipc import messages
from megatron.launch.ipc.messages import Failure, JobResult, Message, hardware_error
from megatron.launch.ipc.signals import forward_signals
from megatron.runtime import network
from megatron.runtime.launcher_events import Planned

_Slots = list[list[int]]
_Answer = TypeVar("_Answer", bound=Message)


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
            why = "might change the global batch size, which the run had not yet fixed"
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


class Regroup(Exception):
    """Raised when the job must continue with a new set of agents."""

    def __init__(self, lost: list[Host], bad: Host | None = None) -> None:
        self.lost = lost
        self.bad = bad
        """A host that answers, but is to be left out."""


class Coordinator:
    def __init__(
        self, launch: LaunchConfig, placement: RankPlacement, restarts: Restarts, alerts: Alerts
    ) -> None:
        self._launch = launch
        self._placement = placement
        self._restarts = restarts
        self._alerts = alerts
        self.active_hosts = 0
        """The number of hosts that ranks were last started on, or 0 before the first start."""
        self._host_failures = HostFailures()

    def run(self, links: list[AgentLink], hang_timeout: float, spares: int) -> JobResult:
        """Run the job, and leave no rank on a reachable host. Raises `JobFailed` or `Regroup`."""
        self._agents = agents = AgentPool(links, self._alerts.console, self._on_message)
        self._devices: list[int | None] = []
        with forward_signals(agents.interrupt):
            while True:
                self._attempt = attempt = Attempt(self._alerts)
                failure = self._run_ranks(hang_timeout)
                if (halted := attempt.halted) and (halted.status or not failure):
                    return JobResult(halted.status, halted.text, True, halted.wants_requeue)
                if not failure:
                    return JobResult()
                if halted:
                    raise JobFailed(failure)
                bad, why = self._bad_host(failure, spares) or (None, "")
                text = self._restarts.allow(failure, is_elsewhere=bool(bad))
                if bad:
                    why = f"{bad.host.name} is left out: {why}"
                    self._alerts.warn("restarted", failure.status, f"{text}\n{why}.")
                    bad.channel.send(JobResult(1, why))
                    raise Regroup([link.host for link in agents.lost], bad.host)
                self._alerts.warn("restarted", failure.status, text)
                if agents.lost or not self._devices:
                    raise Regroup([link.host for link in agents.lost])

    def _bad_host(self, failure: Failure, spares: int) -> tuple[AgentLink, str] | None:
        """The host to leave out and the reason, if the job can go on without it."""
        links = self._agents.links
        if failure.host is None or self._agents.lost or not self._devices:
            return None
        link = links[failure.host]
        why = self._host_failures.note(link.host.name, failure)
        # The first host of a rendezvous is where the others meet.
        if not why or (failure.host == 0 and links[-1].hello.host is None):
            return None
        if not spares:
            others = [index for index in range(len(links)) if index != failure.host]
            hosts, devices = [links[i].host for i in others], [self._devices[i] for i in others]
            try:
                self._placement.assign(hosts, devices, self._restarts.plan)
            except JobFailed:
                return None
        return link, why

    def _run_ranks(self, hang_timeout: float) -> Failure | None:
        agents, attempt = self._agents, self._attempt
        try:
            if not self._devices:
                ready = self._answers(messages.Ready, agents.links)
                self._devices = [each.devices for each in ready]
            self._wait(self._restarts.pause)
            attempt.follow(agents, self._start_ranks(), hang_timeout)
        except JobFailed as first:
            return self._cause([first.failure, *agents.stop_ranks(at_once=attempt.is_stepping)])
        agents.stop_ranks(at_once=False)
        return None

    def _answers(self, kind: type[_Answer], links: list[AgentLink]) -> list[_Answer]:
        """Each agent's answer, with a timeout: no watchdog runs yet, and a GPU driver can hang."""
        seconds = max(self._launch.launch_timeout, self._launch.hang_timeout)
        answers = self._agents.answers(kind, links, seconds)
        if silent := [link.host.name for link in links if link not in answers]:
            text = f"{silent[0]} is not ready after {seconds:g} s: a device or a disk is stuck"
            raise JobFailed(Failure(text, 1))
        return list(answers.values())

    def _wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while event := self._agents.next(deadline):
            if isinstance(event[1], Failure):
                raise JobFailed(event[1])

    def _cause(self, failures: list[Failure]) -> Failure:
        if own := [failure for failure in failures if failure.signal and not failure.is_relayed]:
            return own[0]
        cause, asked = min(failures, key=_cause_rank), self._attempt.signalled
        if not cause.signal and (broken := [f for f in failures if hardware_error(f.text)]):
            cause = broken[0]
        elif any(
            each.host != cause.host and _cause_rank(each) <= _cause_rank(cause) for each in failures
        ):
            cause = replace(cause, host=None)  # several hosts failed alike: blame none
        if self._agents.lost:  # it may have taken the others' agents with it, by a signal
            cause = self._agents.mark_lost(self._agents.lost[0])
        if not asked or cause.signal or (asked.is_relayed and self._agents.lost):
            return cause
        text = f"{asked.text}, but not saved: {cause.text}"
        return replace(cause, text=text, is_final=True, signal=asked.signal)

    def _on_message(self, message: Message) -> None:
        self._restarts.on_message(message)
        self._attempt.on_message(message)

    def _start_ranks(self) -> list[AgentLink]:
        """Start the ranks, and return the agents that have any."""
        hosts = [link.host for link in self._agents.links]
        slots, changes = self._placement.assign(hosts, self._devices, self._restarts.plan)
        links = self._agents.links[: len(slots)]
        first_ranks = list(accumulate(map(len, slots), initial=0))
        if self.active_hosts not in (0, len(links)):
            self._alerts.log(f"continuing with {first_ranks[-1]} ranks on {len(links)} hosts")
        self.active_hosts = len(links)
        address = self._store_address(links)
        only_address = address if address == network.LOOPBACK else None
        links[0].channel.send(messages.OpenStore(only_address, self._launch.master_port or 0))
        [store] = self._answers(messages.StoreIsOpen, links[:1])
        for index, link in enumerate(links):
            start = messages.StartRanks(
                slots=slots[index],
                on_gpus=self._devices[index] is not None,
                first_rank=first_ranks[index],
                world_size=first_ranks[-1],
                host_name=link.host.name,
                host_index=index,
                host_count=len(links),
                store_address=address,
                store_port=store.port,
                changes=changes,
                saved_step=self._restarts.saved_step,
            )
            link.channel.send(start)
        return links

    def _store_address(self, links: list[AgentLink]) -> str:
        """The first host's, as the others reach it. Loopback if all ranks share one machine."""
        first = links[0]
        distant = [link for link in links if not network.is_loopback(link.hello.address)]
        if len(links) == 1 or not distant:
            return network.LOOPBACK
        launcher_address = network.local_address(distant[0].channel.socket)
        own = first.hello.address if first in distant else launcher_address
        return self._launch.master_addr or own

    def forget_master_addr(self) -> None:
        """Stop using `master_addr`, once the host that it names has left the job."""
        self._launch = self._launch.model_copy(update={"master_addr": None})


def _cause_rank(failure: Failure) -> tuple[bool, ...]:
    """Sort key, root cause first. A rank's death makes others raise, or fail to save."""
    return not failure.signal, failure.may_be_secondary, failure.status == USER_ERROR_STATUS
