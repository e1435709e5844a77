"""The agents of a job, as the launcher talks to them."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import TypeVar

from megatron.launch.cluster.agent_listener import JobFailed, Link
from megatron.launch.ipc.messages import Failure, Message, Output, Stop, Stopped
from megatron.launch.ipc.output import Outlet, write_all
from megatron.launch.ipc.signals import GRACE_SECONDS

_Answer = TypeVar("_Answer", bound=Message)
Event = tuple[Link | None, Message]
"""Without a link, it is a signal to the launcher itself."""


class AgentPool:
    def __init__(
        self, links: list[Link], console: Outlet, overhear: Callable[[Message], None]
    ) -> None:
        self.links = links
        self.lost: list[Link] = []
        self._console = console
        self._overhear = overhear
        self._events: SimpleQueue[tuple[Link | None, Message | None]] = SimpleQueue()
        for link in links:
            link.channel.deliver_to(partial(self._hear, link))

    def interrupt(self, failure: Failure) -> None:
        self._events.put((None, failure))

    def send(self, message: Message, links: Iterable[Link]) -> None:
        for link in links:
            link.channel.send(message)

    def next(self, deadline: float) -> Event | None:
        """None at the deadline, which is by `time.monotonic`."""
        try:
            seconds = None if deadline == math.inf else max(deadline - time.monotonic(), 0)
            link, message = self._events.get(timeout=seconds)
        except Empty:
            return None
        if message is None:
            assert link is not None
            return link, self.give_up(link)
        if link and isinstance(message, Failure):
            message = replace(message, host=self.links.index(link))
        self._overhear(message)
        return link, message

    def answers(
        self, kind: type[_Answer], links: Sequence[Link], seconds: float
    ) -> dict[Link, _Answer]:
        """Those that come in time. Raises `JobFailed` if a failure comes first."""
        deadline = time.monotonic() + seconds
        answers: dict[Link | None, _Answer] = {}
        while len(answers) < len(links) and (event := self.next(deadline)):
            link, message = event
            if isinstance(message, Failure):
                raise JobFailed(message)
            if isinstance(message, kind):
                answers[link] = message
        return {link: answers[link] for link in links if link in answers}

    def stop_ranks(self, at_once: bool) -> list[Failure]:
        """And hear of the other failures. A signal now ends the wait."""
        waiting = [link for link in self.links if link not in self.lost]
        self.send(Stop(at_once), waiting)
        failures: list[Failure] = []
        unheard, deadline = set(waiting), time.monotonic() + 3 * GRACE_SECONDS
        while unheard:
            if not (event := self.next(deadline)):
                return failures + [self.give_up(link) for link in waiting if link in unheard]
            link, message = event
            if isinstance(message, Failure):
                failures.append(message)
            if link is None:
                break
            if message == Stopped() or link in self.lost:
                unheard.discard(link)
        return failures

    def give_up(self, link: Link) -> Failure:
        if link not in self.lost:
            self.lost.append(link)
            link.channel.shut()
        text = f"lost the host {link.host.name}: it is down or cut off, or its agent was killed"
        return Failure(text, 1)

    def _hear(self, link: Link, message: Message | None) -> None:
        if isinstance(message, Output):
            self._console.put(partial(write_all, message.stream), message.text.encode("latin-1"))
        else:
            self._events.put((link, message))
