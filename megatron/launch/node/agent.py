"""The agent: one on each host, however it was started. It runs that host's ranks.

It needs only Python's standard library, since it starts before the job's environment arrives.
"""

import os
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue

from megatron.errors import USER_ERROR_STATUS, UserError
from megatron.launch.environment import host_environment, rank_environments
from megatron.launch.ipc import handshake, messages
from megatron.launch.ipc.channel import Channel, read_sized
from megatron.launch.ipc.messages import Failure, JobRequest, JobResult, Message
from megatron.launch.ipc.output import RankLog
from megatron.launch.ipc.signals import forward_signals
from megatron.launch.node.children import Child, ChildRole, describe_end, dump_stacks, stop_all
from megatron.launch.node.fork_server import ForkServer
from megatron.launch.node.process_monitor import ticks_by_session
from megatron.runtime import network

_POLL_SECONDS = 0.05


def main(host: str = "", descriptor: str = "0") -> None:
    """Run an agent. The launcher writes its address and the job to `descriptor`."""
    info, job = read_sized(int(descriptor)), read_sized(int(descriptor))
    if not (isinstance(info, messages.ConnectInfo) and isinstance(job, JobRequest)):
        sys.exit(
            "no job was received: ssh, srun or mpirun must forward standard input to this host"
        )
    host = host or os.environ["SLURMD_NODENAME"]
    where = f"{info.address}, port {info.port}"
    try:
        channel = handshake.connect(info.address, info.port, info.key, host)
    except OSError as error:
        sys.exit(f"cannot connect back to the launcher at {where}: {error}")
    except handshake.HandshakeRefused:
        sys.exit(f"the program at {where} is not the launcher that started this agent")
    Agent(channel, job).serve()


class Agent:
    def __init__(self, channel: Channel, job: JobRequest) -> None:
        self._channel = channel
        self._job = job
        self._name = socket.gethostname()
        self._environment = host_environment(job.environment)
        self._helpers: list[Child] = []
        self._ranks: list[Child] = []
        self._logs: dict[int, RankLog] = {}
        self._fork_server: ForkServer | None = None
        self._listener: socket.socket | None = None
        self._waiting: JobRequest | messages.StartRanks | None = None
        """The request to handle once the fork server is ready."""

    def serve(self) -> JobResult | None:
        """Run to the job's result, or None if the launcher is lost. No child outlives this."""
        requests: SimpleQueue[Message | None] = SimpleQueue()
        requests.put(self._job)
        self._channel.deliver_to(requests.put)
        with forward_signals(requests.put, self._name):
            try:
                while True:
                    with suppress(Empty):
                        request = requests.get(timeout=_POLL_SECONDS)
                        if request is None or isinstance(request, JobResult):
                            return request
                        if isinstance(request, Failure) and not self._ranks:
                            self._channel.send(request)  # the launcher may not be listening yet
                            return request.result()
                        self._reporting_errors(partial(self._handle, request))
                    self._reporting_errors(self._watch)
            finally:
                self._stop(at_once=False)
                self._close_fork_server()
                for log in self._logs.values():
                    log.writer.flush()

    def _reporting_errors(self, action: Callable[[], None]) -> None:
        try:
            action()
        except UserError as error:
            self._channel.send(Failure(str(error), USER_ERROR_STATUS))
        except Exception:
            text = f"the agent on {self._name} failed:\n{traceback.format_exc().rstrip()}"
            self._channel.send(Failure(text, 1))

    def _handle(self, request: Message) -> None:
        match request:
            case JobRequest():
                self._prepare()
            case messages.OpenStore(address, port):  # PyTorch would listen on every interface
                self._listener = network.listen_or_explain(address, port)
                self._channel.send(messages.StoreIsOpen(self._listener.getsockname()[1]))
            case messages.StartRanks():
                environment = rank_environments(self._environment, request)[0]
                self._once_ready(request, environment, self._job.modules, request.first_rank == 0)
            case messages.RequestHeartbeat():
                self._report_heartbeat()
            case messages.DumpCollectives():
                for rank in self._ranks:
                    rank.ask_for_collectives(self._job.log_dir)
            case messages.DumpStacks():
                self._dump_stacks()
            case messages.Signal(number):
                for rank in self._ranks:
                    rank.send_signals(number)
            case messages.StopRanks(at_once):
                self._stop(at_once)
                self._channel.send(messages.Stopped())
            case Failure():  # a signal: the launcher decides for the whole job
                self._channel.send(request)

    def _prepare(self) -> None:
        try:
            os.chdir(self._job.folder)
        except OSError as error:
            raise UserError(
                f"{self._name} cannot enter {self._job.folder}: {error.strerror}. Start the job "
                "from a folder that every host has."
            ) from None
        if self._job.device == "cpu":
            self._channel.send(messages.Ready(None))
        else:
            self._once_ready(self._job, self._environment, [], is_shown=True)

    def _once_ready(
        self,
        request: JobRequest | messages.StartRanks,
        environment: dict[str, str],
        modules: list[str],
        is_shown: bool,
    ) -> None:
        """Queue a request for a fork server. Ranks need their own: imports read variables."""

        def show(data: bytes) -> None:
            if is_shown:
                self._channel.send(messages.ConsoleOutput("stderr", data.decode("latin-1")))

        if self._fork_server and self._fork_server.modules != modules:
            stop_all(self._helpers, at_once=True)
            self._close_fork_server()
        self._fork_server = self._fork_server or ForkServer(environment, modules, show)
        self._waiting = request

    def _start_helper(
        self, task: Message, name: str, listener: socket.socket | None = None
    ) -> None:
        assert self._fork_server is not None
        role, send = ChildRole(f"{name} on {self._name}", among_hosts=True), self._channel.send
        self._helpers.append(
            Child(task, role, self._environment, self._fork_server, send, listener)
        )

    def _start(self, start: messages.StartRanks, fork_server: ForkServer) -> None:
        if self._listener:
            task = messages.ServeStore(start.world_size)
            with self._listener:
                self._start_helper(task, "the ranks' store", self._listener)
            self._listener = None
        given = self._job.launch_arguments | {"saved_step": start.saved_step}
        job = replace(self._job, changes=start.changes, launch_arguments=given)
        among_hosts = start.host_count > 1
        environments = rank_environments(self._environment, start)
        for rank, environment in enumerate(environments, start.first_rank):
            if job.log_dir and rank not in self._logs:
                self._logs[rank] = RankLog(Path(job.log_dir, f"rank{rank}.log"))
            role = ChildRole(
                f"rank {rank}" + f" on {start.host_name}" * among_hosts,
                among_hosts,
                rank,
                self._logs.get(rank),
                # Every rank tends to print the same warnings.
                shown=("stdout",) if job.log_dir and rank else ("stdout", "stderr"),
                terminal=None if rank else job.terminal,
            )
            self._ranks.append(Child(job, role, environment, fork_server, self._channel.send))

    def _report_heartbeat(self) -> None:
        ticks, ranks = ticks_by_session(), [rank for rank in self._ranks if not rank.has_ended]
        is_working = [rank.monitor.has_worked(ticks[rank.pid]) for rank in ranks]
        stopped = [rank.role.name for rank in ranks if rank.monitor.is_stopped]
        has_worked = any(is_working) or bool(self._waiting)
        waiting = [r.role.name for r in ranks if not has_worked and r.monitor.waits_for_storage]
        self._channel.send(messages.HostHeartbeat(has_worked, stopped, waiting))
        for rank in ranks:
            rank.request_heartbeat()

    def _dump_stacks(self) -> None:
        ranks = [rank for rank in self._ranks if not rank.has_ended]
        dump_stacks(ranks)
        dumps = [
            (
                rank.role.rank or 0,
                rank.role.name,
                rank.stacks.decode(errors="replace"),
                vars(rank.collectives) if rank.collectives else None,
            )
            for rank in ranks
        ]
        self._channel.send(messages.Stacks(dumps))

    def _watch(self) -> None:
        if self._fork_server and self._fork_server.is_gone:
            end = describe_end(self._close_fork_server())
            self._channel.send(Failure(f"the fork server on {self._name} {end}", 1))
        if self._fork_server and self._fork_server.is_ready and (request := self._waiting):
            self._waiting = None
            if isinstance(request, JobRequest):
                task = messages.CountDevices(request.device)
                self._start_helper(task, "the count of the devices")
            else:
                self._start(request, self._fork_server)
        for child in self._helpers + self._ranks:
            child.poll()
        if self._ranks and all(rank.has_ended for rank in self._ranks):
            self._ranks = []
            self._channel.send(messages.Finished())

    def _stop(self, at_once: bool) -> None:
        stop_all(self._ranks, at_once)
        stop_all(self._helpers, at_once=True)
        if self._listener:
            self._listener.close()
        self._ranks, self._helpers, self._listener, self._waiting = [], [], None, None

    def _close_fork_server(self) -> int:
        fork_server, self._fork_server = self._fork_server, None
        return fork_server.close() if fork_server else 0
