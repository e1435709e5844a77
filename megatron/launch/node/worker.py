"""The life of an agent's child, which is most often a rank."""

import os
import runpy
import select
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from megatron.errors import USER_ERROR_STATUS, Preempted, UserError
from megatron.launch.environment import usable_devices
from megatron.launch.fault_tolerance import flight_recorder
from megatron.launch.ipc import messages
from megatron.launch.ipc.channel import Channel, in_background
from megatron.launch.ipc.signals import STOP_SIGNALS
from megatron.launch.node.heartbeat_responder import HeartbeatResponder
from megatron.runtime import launch_arguments, launcher_events, network

_SECONDS_FOR_FIRST_RANK = 15
# Faults in the code or the installation, which a restart would meet again.
_CODE_ERRORS = (SyntaxError, ImportError, NameError, AttributeError, TypeError, NotImplementedError)
_agent: Channel | None = None


def main(*descriptors: str) -> None:
    """They are for its stacks, its agent, and if it is the store, the ranks' calls."""
    global _agent
    stacks, agent, *listener = map(int, descriptors)
    for descriptor in (stacks, agent):
        os.set_inheritable(descriptor, False)
    _agent = Channel(socket.socket(fileno=agent))
    responder = HeartbeatResponder(stacks)
    task = _agent.receive()
    _agent.deliver_to(partial(_answer, _agent, responder))
    try:
        with suppress(Preempted), as_rank():  # the launcher has heard of it
            match task:
                case messages.CountDevices():
                    from megatron.backends import select_backend

                    count = select_backend(task.device).device_count()
                    _agent.send(messages.Ready(usable_devices(count)))
                case messages.ServeStore():
                    _serve_store(socket.socket(fileno=listener[0]), task.ranks)
                case messages.JobRequest():
                    _name_process(f"rank{os.environ['RANK']}")
                    launcher_events.listener = _agent.send
                    launcher_events.activity.is_watched = task.command == "train"
                    run(task.command, _launch_arguments_of(task), task.options)
    finally:
        _agent.shut(socket.SHUT_WR)  # ahead of the connections to the other ranks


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
    """For `top` and `ps`, where a forked process has its parent's command line."""
    with suppress(OSError):
        Path("/proc/self/comm").write_text(f"deepy-{name}")


def _launch_arguments_of(job: messages.JobRequest) -> launch_arguments.LaunchArguments:
    given = launch_arguments.LaunchArguments(**job.launch_arguments)
    if not job.changes:
        return given
    from megatron.config import Settings
    from megatron.config.root import lift_nested_aliases

    settings = lift_nested_aliases(Settings(given.values, given.origins))
    settings = settings.updated(job.changes, "the restart on other hosts")
    return replace(given, values=settings.values, origins=settings.origins, forced=job.changes)


def run(
    command: str, settings: launch_arguments.LaunchArguments, options: Mapping[str, Any]
) -> None:
    """A built-in command, or the script at an absolute path."""
    launch_arguments.received = settings
    sys.argv = [command, *settings.arguments]
    sys.path.insert(1, str(Path.cwd()))  # a config may name a class of the user's
    if not Path(command).is_absolute():
        from megatron.config import Settings
        from megatron.launch.commands import COMMANDS

        COMMANDS[command].run(Settings(settings.values, settings.origins), options)
    elif Path(command).is_file():
        sys.path.insert(0, str(Path(command).parent))
        runpy.run_path(command, run_name="__main__")
    else:
        raise UserError(f"there is no script {command}. Every host needs it at that path.")


def _serve_store(listener: socket.socket, ranks: int) -> None:
    _name_process("store")
    network.allow_open_files(ranks, f"a job of {ranks} ranks")
    for number in STOP_SIGNALS:  # the ranks may need it while they save
        signal.signal(number, signal.SIG_IGN)
    select.select([listener], [], [])  # one rank alone never calls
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


@contextmanager
def as_rank() -> Iterator[None]:
    """Report a failure once for the whole job, and leave the job in good order."""
    try:
        yield
    except Preempted:
        _leave()
        raise
    except Exception as error:
        if _agent:
            _report(_agent, error)
        if not isinstance(error, UserError):
            raise
        _print_unless_first_rank_has(error)
        raise SystemExit(USER_ERROR_STATUS) from None
    _leave()


def _leave() -> None:
    if "torch.distributed" in sys.modules:
        from megatron.mpu.startup import leave_job

        leave_job()


def _report(agent: Channel, error: Exception) -> None:
    """Then wait to be killed. Leaving would make other ranks fail too, and no clock can tell which
    of two hosts failed first."""
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    if isinstance(error, UserError):
        agent.send(messages.Failure(str(error), USER_ERROR_STATUS))
    else:
        text = "".join(traceback.format_exception(error)).rstrip()
        place = traceback.extract_tb(error.__traceback__)[-1]
        facts = [type(error), place.filename, place.lineno, launcher_events.activity.step]
        fingerprint = "" if isinstance(error, OSError) else repr(facts)
        is_code_error = isinstance(error, _CODE_ERRORS)
        agent.send(messages.Failure(text, 1, True, is_final=is_code_error, fingerprint=fingerprint))
    threading.Event().wait()


def _print_unless_first_rank_has(error: UserError) -> None:
    """Most errors strike every rank. `torchrun` stops the rest once the first has spoken."""
    from megatron.config.launch import RankInfo

    if RankInfo.from_environment().local_rank:
        time.sleep(_SECONDS_FOR_FIRST_RANK)
    print(f"error: {error}", file=sys.stderr)
