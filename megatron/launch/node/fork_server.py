"""The process that an agent's children are forked from, and that ends them if the agent dies.

It imports PyTorch once for all the ranks of a host, and for all their restarts.
"""

import atexit
import gc
import importlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from queue import SimpleQueue

from megatron.launch import entry
from megatron.launch.ipc.channel import Channel, in_background
from megatron.launch.ipc.messages import Exited, Message, Spawn, Spawned
from megatron.launch.ipc.output import OutputReader
from megatron.launch.ipc.signals import STOP_SIGNALS, signal_group
from megatron.launch.node import worker

_POLL_SECONDS = 0.05
_SECONDS_BETWEEN_SIGCONTS = 1
_MAX_DESCRIPTORS = 8
_HARMLESS_DEVICES = ("/dev/null", "/dev/pts/", "/dev/tty", "/dev/console", "/dev/urandom")


class ForkServer:
    """The agent's handle on its fork server process."""

    def __init__(
        self, environment: dict[str, str], modules: Sequence[str], show: Callable[[bytes], None]
    ) -> None:
        self.is_ready = self.is_gone = False
        self.modules = modules
        self._environment = environment
        self._pids: SimpleQueue[int | None] = SimpleQueue()
        self._statuses: dict[int, int] = {}
        self._output = OutputReader(show, None)
        ours, theirs = socket.socketpair()
        self._fd_socket, their_fd_socket = socket.socketpair(type=socket.SOCK_DGRAM)
        with theirs, their_fd_socket:
            descriptors = [theirs.fileno(), their_fd_socket.fileno()]
            self._process = subprocess.Popen(
                entry.command("fork_server", *map(str, descriptors), *modules),
                env=environment,
                stdout=self._output.write_fd,
                stderr=self._output.write_fd,
                pass_fds=descriptors,
                start_new_session=True,
            )
        os.close(self._output.write_fd)
        self._channel = Channel(ours)
        self._channel.deliver_to(self._on_message)
        in_background(self._keep_running)

    def spawn(self, environment: dict[str, str], descriptors: Sequence[int]) -> int:
        """Fork a worker and return its id. `descriptors`: stdout, stderr, `worker.main`'s."""
        changes = {k: v for k, v in environment.items() if self._environment.get(k) != v}
        with suppress(OSError):
            socket.send_fds(self._fd_socket, [b"."], descriptors)
        self._channel.send(Spawn(changes))
        if self.is_gone or (pid := self._pids.get()) is None:
            raise ChildProcessError("the fork server has ended")
        return pid

    def take_status(self, pid: int) -> int | None:
        """A child's exit status, or None while it runs. An orphan counts as killed."""
        is_gone = self.is_gone
        return self._statuses.pop(pid, -signal.SIGKILL if is_gone else None)

    def close(self) -> int:
        """Kill the fork server, and return its exit status."""
        self._process.kill()
        self._channel.shut()
        self._fd_socket.close()
        self._output.drain()
        return self._process.wait()

    def _keep_running(self) -> None:
        """Send SIGCONT regularly: a stopped fork server would start and report no ranks."""
        while not self.is_gone:
            self._process.send_signal(signal.SIGCONT)
            time.sleep(_SECONDS_BETWEEN_SIGCONTS)

    def _on_message(self, message: Message | None) -> None:
        match message:
            case Spawned(None):
                self.is_ready = True
            case Spawned(pid):
                self._pids.put(pid)
            case Exited(pid, status):
                self._statuses[pid] = status
            case None:
                self.is_gone = True
                self._pids.put(None)


def main(channel_descriptor: str, fd_socket_descriptor: str, *modules: str) -> None:
    # Slurm signals every process of a job, and the ranks need their parent while they save.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    can_fork = bool(modules) and _import_for_forking(modules)
    agent = Channel(socket.socket(fileno=int(channel_descriptor)))
    with socket.socket(fileno=int(fd_socket_descriptor)) as fd_socket:
        request, descriptors = _serve(agent, fd_socket)
    agent.close()

    os.environ.update(request.environment)
    for stream, descriptor in enumerate(descriptors[:2], 1):
        os.dup2(descriptor, stream)
        os.close(descriptor)
    arguments = [str(descriptor) for descriptor in descriptors[2:]]
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if can_fork:
        worker.main(*arguments)
        return
    for descriptor in descriptors[2:]:
        os.set_inheritable(descriptor, True)
    os.execv(sys.executable, entry.command("worker", *arguments))


def _serve(agent: Channel, fd_socket: socket.socket) -> tuple[Spawn, list[int]]:
    """Fork children on request. Returns in each child, and never in the server."""
    agent.send(Spawned(None))
    children: set[int] = set()
    while True:
        while children and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            children.discard(ended[0])
            agent.send(Exited(ended[0], os.waitstatus_to_exitcode(ended[1])))
        if not wait([agent.socket], _POLL_SECONDS):  # `select` refuses descriptors above 1023
            continue
        if not isinstance(request := agent.receive(), Spawn):
            for pid in children:
                signal_group(pid, signal.SIGKILL)
            os._exit(0)
        descriptors = socket.recv_fds(fd_socket, 1, _MAX_DESCRIPTORS)[1]
        if not (pid := _fork_session()):
            return request, descriptors
        children.add(pid)
        for descriptor in descriptors:
            os.close(descriptor)
        agent.send(Spawned(pid))


def _fork_session() -> int:
    """`os.fork`, but by the time that it returns, the child leads a group that can be signalled."""
    read_fd, write_fd = os.pipe()
    if not (pid := os.fork()):
        os.setsid()
    os.close(write_fd)
    os.read(read_fd, 1)
    os.close(read_fd)
    return pid


def _import_for_forking(modules: Sequence[str]) -> bool:
    """Import the modules, and say if forking is safe: threads and devices do not survive it."""
    gc.disable()
    try:
        for module in modules:
            importlib.import_module(module)
    except Exception:  # each rank meets it again, and reports it
        return False
    finally:
        gc.freeze()  # a collection would make every rank copy these pages
        atexit.register(_thaw_for_triton)
        gc.enable()
    if sys.platform != "linux" or "torch_xla" in sys.modules:  # it reads a rank's own variables
        return False
    if not (pid := os.fork()):  # a fork makes OpenBLAS stop its threads
        os._exit(0)
    os.waitpid(pid, 0)
    files = [str(link.resolve()) for link in Path("/proc/self/fd").iterdir()]
    devices = [f for f in files if f.startswith("/dev/") and not f.startswith(_HARMLESS_DEVICES)]
    return not devices and len(list(Path("/proc/self/task").iterdir())) == 1


def _thaw_for_triton() -> None:
    """Triton reports frozen objects as leaked. Collecting them all delays each rank's exit."""
    if "triton" in sys.modules:
        gc.unfreeze()
