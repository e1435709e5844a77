"""A rank's start and end: its arguments, and one report of a failure for the whole job."""

import runpy
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from megatron.errors import USER_ERROR_STATUS, Preempted, UserError
from megatron.launch.ipc import messages
from megatron.launch.ipc.channel import Channel
from megatron.runtime import launch_arguments, launcher_events

_SECONDS_FOR_FIRST_RANK = 15
# Errors in the code or the installation, which a restart would hit again.
_CODE_ERRORS = (SyntaxError, ImportError, NameError, AttributeError, TypeError, NotImplementedError)
agent: Channel | None = None
"""The channel to the agent that started this rank, if one did."""


def set_arguments(command: str, given: launch_arguments.LaunchArguments) -> None:
    launch_arguments.received = given
    sys.argv = [command, *given.arguments]
    sys.path.insert(1, str(Path.cwd()))  # a config may name a class of the user's


def run_script(path: str, given: launch_arguments.LaunchArguments) -> None:
    if not Path(path).is_file():
        raise UserError(f"there is no script {path}. Every host needs it at that path.")
    set_arguments(path, given)
    sys.path.insert(0, str(Path(path).parent))
    runpy.run_path(path, run_name="__main__")


@contextmanager
def as_rank() -> Iterator[None]:
    """Report a failure once for the whole job, and otherwise destroy the process groups."""
    try:
        yield
    except Preempted:
        _leave()
        raise
    except Exception as error:
        if agent:
            _report(agent, error)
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
    """Send the failure and wait to be killed. Exiting would make other ranks fail too, and no
    clock can tell which of two hosts failed first."""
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
    """Print an error once: local rank 0 prints first, and `torchrun` then stops the others."""
    from megatron.config.launch import RankInfo

    if RankInfo.from_environment().local_rank:
        time.sleep(_SECONDS_FOR_FIRST_RANK)
    print(f"error: {error}", file=sys.stderr)
