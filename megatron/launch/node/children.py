"""An agent's children: its ranks, and the helpers that need PyTorch."""

import os
import signal
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from megatron.errors import USER_ERROR_STATUS
from megatron.launch.ipc.channel import Channel
from megatron.launch.ipc.messages import (
    OUT_OF_MEMORY,
    CollectiveRecord,
    ConsoleOutput,
    DumpCollectives,
    Failure,
    Heartbeat,
    Message,
    RequestHeartbeat,
    hardware_error,
)
from megatron.launch.ipc.output import OutputReader, RankLog
from megatron.launch.ipc.signals import GRACE_SECONDS, signal_group, signal_name
from megatron.launch.node.fork_server import ForkServer
from megatron.launch.node.process_monitor import STACK_SIGNAL, ProcessMonitor, out_of_memory_kills
from megatron.runtime.launcher_events import Stepping

_STDERR_TAIL_BYTES = 2000
_SECONDS_FOR_STACKS, _SECONDS_TO_WRITE_THEM = 3, 0.3
_MEMORY_ADVICE = (
    ", since the host ran out of memory. Lower train_micro_batch_size_per_gpu, or set "
    "checkpoint_activations; deepy plan lists the layouts that fit."
)


@dataclass(frozen=True)
class ChildRole:
    name: str
    """The name in messages, such as `rank 3 on node2`."""
    among_hosts: bool = False
    rank: int | None = None
    log: RankLog | None = None
    shown: tuple[str, ...] = ()
    """The streams that reach the console."""
    terminal: list[int] | None = None


class Child:
    """A rank or helper process. Its process group dies with it, and it dies with the agent."""

    def __init__(
        self,
        task: Message,
        role: ChildRole,
        environment: dict[str, str],
        fork_server: ForkServer,
        send: Callable[[Message], None],
        listener: socket.socket | None = None,
    ) -> None:
        self.role = role
        self.has_ended = False
        self.stacks = b""
        self.collectives: CollectiveRecord | None = None
        self._hardware_error: str | None = None
        self._fork_server = fork_server
        self._send = send
        self._unshown_errors = b""
        self._is_leaving = self._has_reported = self._was_stopped = False
        self._earlier_kills = out_of_memory_kills()
        self._readers = [
            OutputReader(partial(self._forward, "stdout"), role.terminal),
            OutputReader(partial(self._forward, "stderr"), None),
            OutputReader(self._keep_stacks, None),
        ]
        ours, theirs = socket.socketpair()
        write_fds = [reader.write_fd for reader in self._readers]
        try:
            sockets = [end.fileno() for end in (theirs, listener) if end]
            self.pid = fork_server.spawn(environment, write_fds + sockets)
        finally:
            theirs.close()
            for write_fd in write_fds:
                os.close(write_fd)
        self.monitor = ProcessMonitor(self.pid)
        started = f"{time.strftime('%F %T')}: {role.name} is process {self.pid}\n"
        self._log(started.encode(errors="replace"))
        self._channel = Channel(ours)
        self._listener = self._channel.deliver_to(self._on_message)
        self._channel.send(task)

    def poll(self) -> None:
        if not self.has_ended and (status := self._fork_server.take_status(self.pid)) is not None:
            self._finish(status)

    def send_signals(self, *numbers: int) -> None:
        """Signal the process alone, and not its group."""
        for number in numbers if not self.has_ended else ():
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def request_heartbeat(self) -> None:
        if not self.monitor.is_asked:  # or a stopped rank's socket would fill up
            self.monitor.is_asked = True
            self._channel.send(RequestHeartbeat())

    def ask_for_collectives(self, log_dir: str | None) -> None:
        if not self.has_ended:
            self.collectives = None
            self._channel.send(DumpCollectives(log_dir))

    def ask_to_stop(self, at_once: bool) -> None:
        """Signal it to stop, unless it is exiting: its status may be why the job failed."""
        self.poll()
        if self.has_ended or self._is_leaving:
            return
        self._was_stopped = True
        signal_group(self.pid, signal.SIGKILL if at_once or self._has_reported else signal.SIGTERM)
        signal_group(self.pid, signal.SIGCONT)

    def kill(self) -> None:
        if not self.has_ended:
            self._was_stopped = True
            signal_group(self.pid, signal.SIGKILL)

    def abandon(self) -> None:
        """Stop waiting for a process that SIGKILL did not end, as one stuck in a driver."""
        if not self.has_ended:
            self._finish(0)

    def _finish(self, status: int) -> None:
        self.has_ended = True
        signal_group(self.pid, signal.SIGKILL)
        self._channel.shut(socket.SHUT_RD)
        self._listener.join()
        self._channel.shut()
        self._channel.close()
        for reader in self._readers:
            reader.drain()
        if status and not (self._was_stopped or self._has_reported):
            self._fail(self._explain(status))

    def _explain(self, status: int) -> Failure:
        text, fingerprint = f"{self.role.name} {describe_end(status)}", ""
        if status == -signal.SIGKILL and out_of_memory_kills() > self._earlier_kills:
            text, fingerprint = text + _MEMORY_ADVICE, OUT_OF_MEMORY
        if self._hardware_error:  # NCCL's watchdog thread prints it, and aborts the process
            text += f", after it had printed: {self._hardware_error}"
        if stderr_tail := self._unshown_errors.decode(errors="replace").strip():
            text += f"\nThe end of its standard error:\n{stderr_tail}"
        return Failure(text, max(status, 1), fingerprint=fingerprint)

    def _on_message(self, message: Message | None) -> None:
        if message is None:
            self._is_leaving = True
        elif isinstance(message, Heartbeat):
            self.monitor.on_message(message)
        elif isinstance(message, CollectiveRecord):
            self.collectives = message
        elif not isinstance(message, Failure):
            if isinstance(message, Stepping):
                self.monitor.is_stepping = message.is_on
            if not self.role.rank:  # all ranks send the same events
                self._send(message)
        elif not self._was_stopped:
            self._has_reported = True
            text = f"{self.role.name} failed:\n{message.text}"
            if message.status == USER_ERROR_STATUS:
                text = message.text + f" [{self.role.name}]" * self.role.among_hosts
            self._fail(replace(message, text=text))

    def _fail(self, failure: Failure) -> None:
        self._log(f"error: {failure.text}\n".encode(errors="replace"))
        self._send(failure)

    def _keep_stacks(self, data: bytes) -> None:
        self.stacks += data
        self._log(data)

    def _log(self, data: bytes) -> None:
        if self.role.log:
            self.role.log.write(data)

    def _forward(self, stream: str, data: bytes) -> None:
        self._log(data)
        if stream == "stderr" and not self._hardware_error:
            self._hardware_error = hardware_error(data.decode("latin-1"))
        if stream in self.role.shown:
            self._send(ConsoleOutput(stream, data.decode("latin-1")))
        elif stream == "stderr":
            self._unshown_errors = (self._unshown_errors + data)[-_STDERR_TAIL_BYTES:]


def describe_end(status: int) -> str:
    return f"was killed by {signal_name(-status)}" if status < 0 else f"exited with status {status}"


def dump_stacks(ranks: Sequence[Child]) -> None:
    """Have each rank dump its stacks. A stopped rank is continued, and dumps them first."""
    for rank in ranks:
        rank.stacks = b""
        rank.send_signals(STACK_SIGNAL, signal.SIGCONT)
    _wait(ranks, lambda rank: bool(rank.stacks and rank.collectives), _SECONDS_FOR_STACKS)
    time.sleep(_SECONDS_TO_WRITE_THEM)


def stop_all(children: Sequence[Child], at_once: bool) -> None:
    for child in children:
        child.ask_to_stop(at_once)
    _wait(children, lambda child: child.has_ended, GRACE_SECONDS)
    for child in children:
        child.kill()
    _wait(children, lambda child: child.has_ended, GRACE_SECONDS)
    for child in children:
        child.abandon()


def _wait(children: Sequence[Child], is_done: Callable[[Child], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not all(map(is_done, children)) and time.monotonic() < deadline:
        time.sleep(0.01)
        for child in children:
            child.poll()
