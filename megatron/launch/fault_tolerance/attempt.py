"""One attempt at the job: the ranks from their start until they finish, fail or are stopped."""

import math
import signal
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from megatron.errors import SAVING_SIGNALS
from megatron.launch.cluster.agent_listener import AgentLink, JobFailed
from megatron.launch.cluster.agent_pool import AgentPool
from megatron.launch.fault_tolerance.alerts import Alerts
from megatron.launch.fault_tolerance.watchdog import Watchdog
from megatron.launch.ipc import messages
from megatron.launch.ipc.messages import Failure, Message
from megatron.launch.ipc.signals import GRACE_SECONDS
from megatron.runtime import launcher_events

# `timeout` sends each signal twice.
_SAME_KEYPRESS_SECONDS = 0.05


class Attempt:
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
                        self._alerts.log("stopping after this step; a second Ctrl-C exits at once")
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
