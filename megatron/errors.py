"""Errors that the user can fix, and that end in one message instead of a traceback."""

import importlib
import os
import select
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from megatron.installation import install_command

USER_ERROR_STATUS = 2
PREEMPTED_STATUS = 75
"""The exit status `EX_TEMPFAIL`: the run is saved, and the same command resumes it."""
SAVING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)


class UserError(Exception):
    """Bad input. The message names the file, key or line, and the remedy."""


class Preempted(SystemExit):
    """Training was told to stop. A script must not go on as if it had finished."""


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Wrap a command's body: bad input prints one message and exits non-zero."""
    try:
        yield
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(USER_ERROR_STATUS) from None


@contextmanager
def exit_on_closed_pipe() -> Iterator[None]:
    """Exit quietly, as Unix tools do, when a reader such as `head` has closed standard output."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        poll = select.poll()
        poll.register(sys.stdout, select.POLLERR)
        if not poll.poll(0):
            raise  # another pipe broke
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit
        sys.exit(128 + signal.SIGPIPE)


def import_optional(module: str, needed_for: str, extra: str) -> ModuleType:
    """Import a module of an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{needed_for} needs {module}, which does not import ({error}). "
            f"To add the extra [{extra}], run: {install_command(extra)}"
        ) from None
