"""The life of one rank: `python -m megatron.launch.worker COMMAND_OR_SCRIPT ARGUMENTS`."""

import json
import os
import runpy
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megatron.errors import USER_ERROR_STATUS, UserError
from megatron.files import replacing

LAUNCHER_PID = "DEEPY_LAUNCHER_PID"
REPORT_FILE = "DEEPY_REPORT_FILE"
_SECONDS_FOR_FIRST_RANK = 15


def main(arguments: list[str]) -> None:
    if LAUNCHER_PID in os.environ:
        threading.Thread(target=_end_with_launcher, daemon=True).start()
    script = arguments[0]
    sys.argv = arguments
    with as_rank():
        if Path(script).is_absolute():
            sys.path.insert(0, str(Path(script).parent))
            runpy.run_path(script, run_name="__main__")
        else:
            from megatron.launch.commands import COMMANDS

            COMMANDS[script].main()


@contextmanager
def as_rank() -> Iterator[None]:
    """Report a failure once for the whole job, and leave the job in good order."""
    try:
        yield
    except Exception as error:
        if REPORT_FILE in os.environ:
            _report_to_launcher(error)
        if not isinstance(error, UserError):
            raise
        _print_unless_first_rank_has(error)
        raise SystemExit(USER_ERROR_STATUS) from None
    from megatron.mpu.startup import leave_job

    leave_job()


def _report_to_launcher(error: Exception) -> None:
    is_user_error = isinstance(error, UserError)
    message = str(error) if is_user_error else "".join(traceback.format_exception(error)).rstrip()
    report = {"time": time.time(), "is_user_error": is_user_error, "message": message}
    with replacing(Path(os.environ[REPORT_FILE])) as scratch:
        scratch.write_text(json.dumps(report))
    sys.stdout.flush()
    os._exit(1)  # an orderly exit would wait for the other ranks


def _print_unless_first_rank_has(error: UserError) -> None:
    """Most errors strike every rank. `torchrun` stops the rest once the first has spoken."""
    from megatron.mpu.startup import Place

    if Place.from_environment().local_rank:
        time.sleep(_SECONDS_FOR_FIRST_RANK)
    print(f"error: {error}", file=sys.stderr)


def _end_with_launcher() -> None:
    while os.getppid() == int(os.environ[LAUNCHER_PID]):
        time.sleep(0.5)
    os._exit(1)


if __name__ == "__main__":
    main(sys.argv[1:])
