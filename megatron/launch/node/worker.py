"""The main function of an agent's child: a rank, the TCP store, or the device count."""

import os
import signal
import socket
import threading
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path

from megatron.errors import Preempted
from megatron.launch import rank
from megatron.launch.environment import usable_devices
from megatron.launch.fault_tolerance import flight_recorder
from megatron.launch.ipc import messages
from megatron.launch.ipc.channel import Channel, in_background
from megatron.launch.ipc.signals import STOP_SIGNALS
from megatron.launch.node.process_monitor import HeartbeatResponder
from megatron.runtime import launch_arguments, launcher_events, network


def main(*descriptors: str) -> None:
    """Run the agent's task. File descriptors: stack dumps, the agent, and a store's listener."""
    stacks, agent_fd, *listener = map(int, descriptors)
    for descriptor in (stacks, agent_fd):
        os.set_inheritable(descriptor, False)
    agent = rank.agent = Channel(socket.socket(fileno=agent_fd))
    responder = HeartbeatResponder(stacks)
    task = agent.receive()
    agent.deliver_to(partial(_answer, agent, responder))
    try:
        with suppress(Preempted), rank.as_rank():  # the launcher has been told
            match task:
                case messages.CountDevices():
                    from megatron.backends import select_backend

                    count = select_backend(task.device).device_count()
                    agent.send(messages.Ready(usable_devices(count)))
                case messages.ServeStore():
                    _serve_store(socket.socket(fileno=listener[0]), task.ranks)
                case messages.JobRequest():
                    launcher_events.listener = agent.send
                    _run_job(task)
    finally:
        agent.shut(socket.SHUT_WR)  # ahead of the connections to the other ranks


def _answer(
    agent: Channel, responder: HeartbeatResponder, request: messages.Message | None
) -> None:
    if request is None:
        os.killpg(0, signal.SIGKILL)
    if isinstance(request, messages.DumpCollectives):
        in_background(flight_recorder.report, agent.send, int(os.environ["RANK"]), request.log_dir)
    else:
        agent.send(responder.take())


def _name_process(name: str) -> None:
    """Name this process for `top` and `ps`, since a fork has its parent's command line."""
    with suppress(OSError):
        Path("/proc/self/comm").write_text(f"deepy-{name}")


def _run_job(job: messages.JobRequest) -> None:
    _name_process(f"rank{os.environ['RANK']}")
    launcher_events.activity.is_watched = job.command == "train"
    given = launch_arguments.LaunchArguments(**job.launch_arguments)
    if job.changes:
        from megatron.config import Settings

        settings = Settings(given.values, given.origins)
        settings = settings.updated(job.changes, "the restart on other hosts")
        given = replace(given, values=settings.values, origins=settings.origins, forced=job.changes)
    if Path(job.command).is_absolute():  # a user's script starts without our libraries
        rank.run_script(job.command, given)
    else:
        from megatron.launch.commands import run_command

        run_command(job.command, given, job.options)


def _serve_store(listener: socket.socket, ranks: int) -> None:
    _name_process("store")
    network.allow_open_files(ranks, f"a job of {ranks} ranks")
    for number in STOP_SIGNALS:  # the ranks may need it while they save
        signal.signal(number, signal.SIG_IGN)
    wait([listener])  # one rank alone never calls
    from torch.distributed import TCPStore

    port = listener.getsockname()[1]
    _store = TCPStore(
        network.LOOPBACK,
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    threading.Event().wait()
