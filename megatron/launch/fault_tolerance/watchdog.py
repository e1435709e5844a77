"""Watching the running ranks, for failures, stop signals and hangs.

The job hangs if no rank has done any work for `hang_timeout`, or one is stopped.
If a rank is waiting for storage, the job has stalled instead. A restart would wait for the same
file system and lose the steps since the last save, so the user is alerted and the job stays.
"""

import math
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

from megatron.errors import SAVING_SIGNALS
from megatron.launch.cluster.agent_pool import AgentLink, AgentPool, JobFailed
from megatron.launch.fault_tolerance.alerts import Alerts
from megatron.launch.fault_tolerance.flight_recorder import stuck_collectives
from megatron.launch.ipc import messages
from megatron.launch.ipc.messages import (
    CollectiveRecord,
    DumpCollectives,
    DumpStacks,
    Failure,
    HostHeartbeat,
    Message,
    RequestHeartbeat,
    Stacks,
)
from megatron.launch.ipc.signals import GRACE_SECONDS
from megatron.runtime import launcher_events

_MIN_ROUNDS, _MAX_ROUND_SECONDS = 10, 10.0
_MAX_SILENCE_SECONDS = 120
# Read early: a thread's collectives would soon push the stuck one out of gloo's recorder.
_ROUNDS_BEFORE_RECORDERS = 8
_FRAMES_SHOWN, _STACKS_SHOWN = 15, 16
# `timeout` sends each signal twice.
_SAME_KEYPRESS_SECONDS = 0.05


class Watchdog:
    """Polls the agents' heartbeats. It counts rounds, so a suspended job has not hung."""

    def __init__(
        self,
        agents: AgentPool,
        links: Sequence[AgentLink],
        timeout: float,
        alert: Callable[[str], None],
    ) -> None:
        self.stall: str | None = None
        """A description of the current stall on storage, if there is one."""
        self._alert = alert
        self._agents, self._links, self._timeout = agents, links, timeout
        self._interval = min(timeout / _MIN_ROUNDS, _MAX_ROUND_SECONDS)
        self.due_at = time.monotonic() + self._interval if timeout else math.inf
        self._heartbeats: dict[AgentLink, HostHeartbeat] | None = None
        self._silent_rounds = self._idle_rounds = self._stopped_rounds = self._storage_rounds = 0

    def on_message(self, link: AgentLink, heartbeat: HostHeartbeat) -> None:
        if self._heartbeats is not None:
            self._heartbeats[link] = heartbeat

    def check(self) -> None:
        """Run a round of heartbeats if one is due. Raises `JobFailed` on a hang."""
        if time.monotonic() < self.due_at:
            return
        self.due_at = time.monotonic() + self._interval
        if self._heartbeats is not None:
            if silent := [link for link in self._links if link not in self._heartbeats]:
                self._silent_rounds += 1
                limit = min(self._timeout + GRACE_SECONDS, _MAX_SILENCE_SECONDS)
                if self._silent_rounds * self._interval >= limit:
                    losses = [self._agents.mark_lost(link) for link in silent]
                    raise JobFailed(losses[0])
                return
            self._evaluate_round(list(self._heartbeats.values()))
        self._heartbeats, self._silent_rounds = {}, 0
        self._agents.send(RequestHeartbeat(), self._links)

    def _evaluate_round(self, heartbeats: list[HostHeartbeat]) -> None:
        stopped = [name for heartbeat in heartbeats for name in heartbeat.stopped]
        waiting = [name for heartbeat in heartbeats for name in heartbeat.waiting_for_storage]
        self._stopped_rounds = self._stopped_rounds + 1 if stopped else 0
        if any(heartbeat.has_worked for heartbeat in heartbeats):
            self._idle_rounds, self._storage_rounds, self.stall = 0, 0, None
        elif waiting:
            self._storage_rounds += 1
        else:
            self._idle_rounds += 1
        limit = round(self._timeout / self._interval)
        rounds = max(self._idle_rounds, self._stopped_rounds)
        if rounds == _ROUNDS_BEFORE_RECORDERS and not waiting:
            self._agents.send(DumpCollectives(), self._links)
        if rounds >= limit:
            raise JobFailed(self._hang(stopped))
        if self._storage_rounds >= limit and not self.stall:
            self.stall = (
                f"{waiting[0]} has waited for a file system or an object store for hang_timeout "
                f"({self._timeout:g} s)"
            )
            self._alert(f"{self.stall}. Check the mounts. Training continues once it answers")

    def _hang(self, stopped: list[str]) -> Failure:
        self._agents.send(DumpStacks(), self._links)
        dumps, records, hosts = {}, {}, {}
        for link, answer in self._agents.answers(Stacks, self._links, GRACE_SECONDS).items():
            for rank, name, stacks, record in answer.ranks:
                dumps[rank], hosts[rank] = (name, stacks), self._agents.links.index(link)
                if record:
                    records[rank] = CollectiveRecord(**record)
        text, suspects = describe_hang(self._timeout, stopped, dumps, records)
        blamed = {hosts[rank] for rank in suspects}
        return Failure(text, 1, host=blamed.pop() if len(blamed) == 1 else None)


def describe_hang(
    seconds: float,
    stopped: list[str],
    dumps: Mapping[int, tuple[str, str]],
    records: Mapping[int, CollectiveRecord],
) -> tuple[str, list[int]]:
    """The message, and the ranks that seem to be the cause.

    `dumps` has each rank's name and stacks. Ranks with the same stack are shown once.
    """
    places = defaultdict(list)
    for rank, (_, dump) in sorted(dumps.items()):
        main_thread = dump.strip().rpartition("\n\n")[2].splitlines()[1:]
        places["\n".join(main_thread[:_FRAMES_SHOWN]) or "  (no stack trace)"].append(rank)

    found = stuck_collectives(records)
    # A rank that is missing because it waits in another group is not the cause.
    missing = {rank for each in found for rank in each.missing if not records[rank].pending}
    silent = dumps.keys() - records.keys() if records else set()

    def suspicion(place: str) -> tuple[bool, bool, int]:
        in_collective = any(rank in records and records[rank].pending for rank in places[place])
        waits = in_collective or "torch/distributed/" in place.partition("\n")[0]
        return (silent or missing).isdisjoint(places[place]), waits, len(places[place])

    ranked = sorted(places, key=suspicion)
    text, suspects = f"no rank has done any work for hang_timeout ({seconds:g} s)", []
    if stopped:
        text = f"{stopped[0]} has been stopped, as by SIGSTOP, for hang_timeout ({seconds:g} s)"
        suspects = [rank for rank, (name, _) in dumps.items() if name in stopped]
    elif len(ranked) > 1 and suspicion(ranked[0]) < suspicion(ranked[1]):
        suspects = sorted((silent or missing).intersection(places[ranked[0]])) or places[ranked[0]]
        text = f"{dumps[suspects[0]][0]} seems to hang: {text}"
    evidence = [
        f"missing from {each.operation} number {each.number}: {_spans(each.missing)}; "
        f"waiting in it: {_spans(each.waiting)}"
        for each in sorted(found, key=lambda each: missing.isdisjoint(each.missing))
    ]
    if silent and not stopped:
        evidence.insert(0, f"stuck in native code that holds the GIL: {_spans(sorted(silent))}")
    stacks = [f"{_spans(places[place])}, innermost call first:\n{place}" for place in ranked]
    more = [f"and {len(stacks) - _STACKS_SHOWN} more stacks"] * (len(stacks) > _STACKS_SHOWN)
    return "\n".join([text, *evidence[:_STACKS_SHOWN], *stacks[:_STACKS_SHOWN], *more]), suspects


def _spans(ranks: list[int]) -> str:
    runs = [
        [rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda p: p[1] - p[0])
    ]
    spans = (f"{run[0]}" + f"-{run[-1]}" * (len(run) > 1) for run in runs)
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(spans)}"


class Attempt:
    """One start of the ranks, until they finish, fail or are stopped."""

    def __init__(self, alerts: Alerts) -> None:
        self.is_stepping = False
        self.halted: launcher_events.Halted | None = None
        self.signalled: Failure | None = None
        """The signal that the ranks were given time to save for."""
        self._alerts = alerts
        self._give_up_at = math.inf
        self._interrupted_at: dict[AgentLink | None, float] = {}

    def on_message(self, message: Message) -> None:
        if isinstance(message, launcher_events.Halted):
            self.halted = message
        elif isinstance(message, launcher_events.Stepping):
            self.is_stepping = message.is_on
            if self.is_stepping:  # a script may train more than once
                self.halted = None
            if self.signalled and not self.is_stepping:  # a script may go on to other work
                self._give_up_at = time.monotonic() + GRACE_SECONDS

    def follow(self, agents: AgentPool, hosts: Sequence[AgentLink], hang_timeout: float) -> None:
        """Handle events until every rank has exited. Raises `JobFailed`."""
        watchdog = Watchdog(agents, hosts, hang_timeout, partial(self._alerts.warn, "stalled", 0))
        links, running = set(hosts), set(hosts)
        while running:
            match agents.next(min(watchdog.due_at, self._give_up_at)):
                case AgentLink() as link, _ if link not in links:
                    pass  # a spare host
                case link, Failure() as failure:
                    if not self._can_save_first(link, failure):
                        raise JobFailed(failure)
                    if not self.signalled:
                        agents.send(messages.Signal(failure.signal), links)
                        again = "; a second Ctrl-C exits at once" * (
                            failure.signal == signal.SIGINT
                        )
                        self._alerts.log(f"stopping after this step{again}")
                    if not (self.signalled and link):
                        self.signalled = failure
                case AgentLink() as link, messages.Finished():
                    running.discard(link)
                case AgentLink() as link, messages.HostHeartbeat() as heartbeat:
                    watchdog.on_message(link, heartbeat)
            if self.signalled and time.monotonic() >= self._give_up_at:
                raise JobFailed(self.signalled)
            if self.signalled and watchdog.stall:
                text = f"{self.signalled.text}, but not saved: {watchdog.stall}"
                raise JobFailed(replace(self.signalled, text=text))
            watchdog.check()

    def _can_save_first(self, source: AgentLink | None, failure: Failure) -> bool:
        """Whether to let the ranks save. Slurm signals every agent, so only SIGINT is counted."""
        if failure.signal == signal.SIGINT:
            now = time.monotonic()
            if now - self._interrupted_at.setdefault(source, now) > _SAME_KEYPRESS_SECONDS:
                return False
        return failure.signal in SAVING_SIGNALS and (self.is_stepping or bool(self.signalled))
