"""The agent pool: the launcher's connections to a job's agents, with one queue of events."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import TypeVar

from megatron.launch.cluster.agent_listener import AgentLink, JobFailed
from megatron.launch.ipc.messages import ConsoleOutput, Failure, Message, Stopped, StopRanks
from megatron.launch.ipc.output import AsyncWriter, write_all
from megatron.launch.ipc.signals import GRACE_SECONDS

_Answer = TypeVar("_Answer", bound=Message)
Event = tuple[AgentLink | None, Message]
"""A message and its sender. No sender means a signal to the launcher itself."""


class AgentPool:
    def __init__(
        self, links: list[AgentLink], console: AsyncWriter, observer: Callable[[Message], None]
    ) -> None:
        self.links = links
        self.lost: list[AgentLink] = []
        self._console = console
        self._observer = observer
        self._events: SimpleQueue[tuple[AgentLink | None, Message | None]] = SimpleQueue()
        for link in links:
            link.channel.deliver_to(partial(self._on_message, link))

    def interrupt(self, failure: Failure) -> None:
        self._events.put((None, failure))

    def send(self, message: Message, links: Iterable[AgentLink]) -> None:
        for link in links:
            link.channel.send(message)

    def next(self, deadline: float) -> Event | None:
        """The next event, or None at the deadline, which is a `time.monotonic` value."""
        try:
            seconds = None if deadline == math.inf else max(deadline - time.monotonic(), 0)
            link, message = self._events.get(timeout=seconds)
        except Empty:
            return None
        if message is None:
            assert link is not None
            return link, self.mark_lost(link)
        if link and isinstance(message, Failure):
            message = replace(message, host=self.links.index(link))
        self._observer(message)
        return link, message

    def answers(
        self, kind: type[_Answer], links: Sequence[AgentLink], seconds: float
    ) -> dict[AgentLink, _Answer]:
        """The answers that arrive in time. Raises `JobFailed` if a failure comes first."""
        deadline = time.monotonic() + seconds
        answers: dict[AgentLink | None, _Answer] = {}
        while len(answers) < len(links) and (event := self.next(deadline)):
            link, message = event
            if isinstance(message, Failure):
                raise JobFailed(message)
            if isinstance(message, kind):
                answers[link] = message
        return {link: answers[link] for link in links if link in answers}

    def stop_ranks(self, at_once: bool) -> list[Failure]:
        """Stop the ranks, and return the failures reported meanwhile. A signal ends the wait."""
        waiting = [link for link in self.links if link not in self.lost]
        self.send(StopRanks(at_once), waiting)
        failures: list[Failure] = []
        unanswered, deadline = set(waiting), time.monotonic() + 3 * GRACE_SECONDS
        while unanswered:
            if not (event := self.next(deadline)):
                return failures + [self.mark_lost(link) for link in waiting if link in unanswered]
            link, message = event
            if isinstance(message, Failure):
                failures.append(message)
            if link is None:
                break
            if message == Stopped() or link in self.lost:
                unanswered.discard(link)
        return failures

    def mark_lost(self, link: AgentLink) -> Failure:
        if link not in self.lost:
            self.lost.append(link)
            link.channel.shut()
        text = f"lost the host {link.host.name}: it is down or cut off, or its agent was killed"
        return Failure(text, 1)

    def _on_message(self, link: AgentLink, message: Message | None) -> None:
        if isinstance(message, ConsoleOutput):
            self._console.put(partial(write_all, message.stream), message.text.encode("latin-1"))
        else:
            self._events.put((link, message))
