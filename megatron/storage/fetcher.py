"""Helper processes that fetch byte ranges.

A request costs about a millisecond of Python. At thousands a second, in the rank's own process,
that would keep the interpreter's lock from the thread that launches the GPU's kernels.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
from contextlib import nullcontext, suppress
from typing import IO

from megatron.errors import SAVING_SIGNALS, UserError
from megatron.runtime import heartbeat
from megatron.runtime.threads import in_background
from megatron.storage.objects import Fetched, Ranges, fetch, open_store

HELPER_COST = 1 << 23
"""Work below this `Ranges.costs` is not worth a helper's start."""
PARALLEL_COST = 1 << 25
"""Work below this is done one job at a time, so that a slow consumer needs only one helper."""
# It imports from where the rank does, which need not be the working directory.
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_idle: list[subprocess.Popen[bytes]] = []
_one_at_a_time = threading.Lock()
os.register_at_fork(after_in_child=_idle.clear)


def fetch_in_helper(ranges: Ranges, outlasts_outages: bool) -> Fetched:
    """`fetch`, in an idle helper or a new one. Small jobs stay in this process."""
    # Stores without an asynchronous client, such as memory://, may live in this process.
    stores = (open_store(each.url)[0] for each in ranges.objects)
    cost = ranges.costs().sum()
    if cost < HELPER_COST or not all(store.async_impl for store in stores):
        return fetch(ranges, outlasts_outages)
    with _one_at_a_time if cost < PARALLEL_COST else nullcontext():
        return _delegate(ranges, outlasts_outages)


def _delegate(ranges: Ranges, outlasts_outages: bool) -> Fetched:
    from fsspec import config

    try:
        helper = _idle.pop()
    except IndexError:
        command = [sys.executable, "-c", _START, *sys.path]
        helper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert helper.stdin and helper.stdout
    try:
        _send(helper.stdin, (config.conf, ranges, outlasts_outages))
        answer = pickle.load(helper.stdout)
    except (OSError, EOFError, pickle.UnpicklingError):  # it was killed, or could not start
        helper.kill()
        helper.communicate()
        return fetch(ranges, outlasts_outages)
    _idle.append(helper)
    if isinstance(answer, UserError):
        raise answer
    heartbeat.add_remote_bytes(len(answer[0]))
    return answer


def _send(pipe: IO[bytes], message: object) -> None:
    pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def serve() -> None:
    """Answer the jobs on standard input. When the rank closes it, exit even within a job."""
    from fsspec import config

    for number in SAVING_SIGNALS:  # the rank may need one more batch before it saves
        signal.signal(number, signal.SIG_IGN)
    answers, sys.stdout = sys.stdout.buffer, sys.stderr

    def answer(ranges: Ranges, outlasts_outages: bool) -> None:
        try:
            _send(answers, fetch(ranges, outlasts_outages))
        except UserError as error:
            _send(answers, error)
        except Exception:  # the rank repeats the job itself, and reports what happens then
            os._exit(1)

    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            settings, *job = pickle.load(sys.stdin.buffer)
            config.conf.update(settings)
            in_background(answer, *job)
    os._exit(0)
