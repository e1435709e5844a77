"""The launcher's side of the agents: starting them, admitting them, and talking to them."""

import math
import os
import re
import signal
import socket
import subprocess
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import NamedTuple, TypeVar

from megatron.errors import USER_ERROR_STATUS, UserError
from megatron.launch.cluster.hosts import Host
from megatron.launch.cluster.starters import Starter
from megatron.launch.ipc import handshake
from megatron.launch.ipc.channel import Channel, in_background, sized
from megatron.launch.ipc.messages import (
    ConnectInfo,
    ConsoleOutput,
    Failure,
    Hello,
    JobRequest,
    JobResult,
    Message,
    Stopped,
    StopRanks,
)
from megatron.launch.ipc.output import AsyncWriter, write_all
from megatron.launch.ipc.signals import GRACE_SECONDS, signal_group

_LINES_KEPT, _NAMES_SHOWN = 25, 10
_INPUT_CHUNK = 2**16
_Answer = TypeVar("_Answer", bound=Message)


@dataclass(frozen=True, eq=False)
class AgentLink:
    """The connection to one host's agent."""

    host: Host
    hello: Hello
    channel: Channel


class _AgentConnected(NamedTuple):
    hello: Hello
    channel: Channel


class _StarterExited(NamedTuple):
    hosts: Sequence[Host]
    account: str


class JobFailed(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class HostsMissing(UserError):
    def __init__(self, text: str, hosts: Sequence[Host]) -> None:
        super().__init__(text)
        self.hosts = hosts


class AgentListener:
    """Starts and admits the agents. Peers, a rendezvous's other hosts, start by themselves."""

    def __init__(
        self, listener: socket.socket, address: str, job: JobRequest, peer_keys: Sequence[str]
    ) -> None:
        self.events: SimpleQueue[_AgentConnected | _StarterExited | Failure] = SimpleQueue()
        self._listener = listener
        self._key, self._peer_keys = handshake.new_key(), peer_keys
        self._input = sized(ConnectInfo(address, listener.getsockname()[1], self._key)) + sized(job)
        self._processes: list[subprocess.Popen[bytes]] = []
        self._started: dict[Host, AgentLink] = {}
        self._peers: list[AgentLink] = []
        self._is_complete = False
        in_background(self._accept)

    def start(self, starter: Starter, reads_input: bool) -> None:
        """Run a starter in a session of its own, so that a Ctrl-C reaches the launcher alone.

        The job goes to its standard input. A local agent keeps ours, which may be a terminal.
        """
        source, sink = os.pipe()
        try:
            process = subprocess.Popen(
                starter.command + [str(source)] * starter.is_local,
                env=starter.environment,
                stdin=None if starter.is_local else source,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[source] * starter.is_local,
                start_new_session=True,
            )
        finally:
            os.close(source)
        self._processes.append(process)
        in_background(self._write_input, sink, reads_input and not starter.is_local)
        in_background(self._await_exit, starter, process)

    def gather(
        self, hosts: Sequence[Host], peers: int, seconds: float, needs_all_peers: bool
    ) -> list[AgentLink]:
        """Wait for the agents, and return their links in rank order."""
        deadline = time.monotonic() + seconds
        by_name = {host.machine.lower(): host for host in hosts}
        while len(self._started) < len(hosts) or len(self._peers) < peers:
            try:
                event = self.events.get(timeout=max(deadline - time.monotonic(), 0))
            except Empty:
                missing = [host for host in hosts if host not in self._started]
                if missing or needs_all_peers:
                    text = self._describe_missing(missing, peers, seconds)
                    raise HostsMissing(text, missing) from None
                break
            match event:
                case Failure():
                    raise JobFailed(event)
                case _StarterExited() if not self._started.keys() >= set(event.hosts):
                    raise HostsMissing(event.account, event.hosts)
                case _AgentConnected(Hello(host=None)):
                    self._admit_peer(event, peers)
                case _AgentConnected(hello, channel):
                    if host := by_name.get(str(hello.host).lower()):
                        self._started.setdefault(host, AgentLink(host, hello, channel))
        self._is_complete = True
        self._stop_listening()
        return [self._started[host] for host in hosts] + sorted(self._peers, key=_peer_order)

    def close(self, result: JobResult) -> None:
        self._stop_listening()
        for link in [*self._started.values(), *self._peers]:
            link.channel.send(result)
            link.channel.shut(socket.SHUT_WR)
        # A starter ends with its agents, unless it is still trying to reach one.
        for number in [None] * self._is_complete + [signal.SIGTERM, signal.SIGKILL]:
            deadline = time.monotonic() + GRACE_SECONDS
            for process in self._processes:
                if number and process.poll() is None:
                    signal_group(process.pid, number)
            for process in self._processes:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(max(deadline - time.monotonic(), 0))

    def _admit_peer(self, event: _AgentConnected, peers: int) -> None:
        if len(self._peers) < peers:
            self._peers.append(AgentLink(Host(event.hello.name), event.hello, event.channel))
        else:
            event.channel.send(JobResult(USER_ERROR_STATUS, "that job already has num_nodes hosts"))

    def _describe_missing(self, missing: Sequence[Host], peers: int, seconds: float) -> str:
        if peers:
            names = [link.host.name for link in [*self._started.values(), *self._peers]]
            problem = f"only {len(names)} of num_nodes ({peers + 1}) hosts joined"
        else:
            names = [host.name for host in missing]
            problem = "some hosts did not join"
        listing = ", ".join(names[:_NAMES_SHOWN]) + ", ..." * (len(names) > _NAMES_SHOWN)
        return (
            f"{problem} within launch_timeout ({seconds:g} s): {listing}. Check that every host is "
            f"up and can reach port {self._listener.getsockname()[1]} here, or raise the timeout."
        )

    def _stop_listening(self) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes the thread in `accept`
        self._listener.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                with suppress(ConnectionError):
                    in_background(self._handshake, self._listener.accept()[0])

    def _handshake(self, connection: socket.socket) -> None:
        with suppress(OSError):
            channel = Channel(connection)
            if hello := handshake.accept(channel, self._key, self._peer_keys):
                self.events.put(_AgentConnected(hello, channel))
            else:
                channel.close()

    def _write_input(self, descriptor: int, reads_input: bool) -> None:
        with suppress(OSError), open(descriptor, "wb") as pipe:
            data = self._input
            while data:
                pipe.write(data)
                pipe.flush()
                data = os.read(0, _INPUT_CHUNK) if reads_input else b""

    def _await_exit(self, starter: Starter, process: subprocess.Popen[bytes]) -> None:
        lines = (raw.decode(errors="replace").strip() for raw in process.stdout or ())
        last_lines = deque((line for line in lines if line.strip("-")), _LINES_KEPT)
        where = starter.hosts[0].name if len(starter.hosts) == 1 else "every host"
        account = (
            f"{Path(starter.command[0]).name} could not start deepy on {where}. Each host "
            "needs a login without a prompt, and Python and deepy at this host's paths."
        )
        self.events.put(_StarterExited(starter.hosts, "\n  ".join([account, *last_lines])))


def _peer_order(link: AgentLink) -> tuple[bool, int, str]:
    """Sort key: `node_rank`, then the name, with node10 after node9."""
    padded = re.sub(r"\d+", lambda digits: digits[0].zfill(20), link.hello.name)
    return link.hello.node_rank is None, link.hello.node_rank or 0, padded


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

    def next(self, deadline: float) -> tuple[AgentLink | None, Message] | None:
        """The next sender and message, or None at the deadline. Our own signals have no sender."""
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
