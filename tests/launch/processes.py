"""Launchers on this machine, and scripts that stand in for training without PyTorch."""

import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil

from tests.support.harness import ROOT

_ACT = """
import os, signal, subprocess, sys, time
from megatron.runtime import launcher_events
from megatron.errors import UserError
rank = int(os.environ["RANK"])
with open(f"starts{{rank}}", "a") as file:
    start = file.tell()
    file.write("x")
# A rank that was ended before it had counted its first start would take the second for it.
counts = [f"starts{{peer}}" for peer in range(int(os.environ["WORLD_SIZE"]))]
while not (start or all(os.path.exists(count) and os.path.getsize(count) for count in counts)):
    time.sleep(0.01)
saved = lambda step: launcher_events.tell(launcher_events.Saved(step))
stay = lambda: time.sleep(1000)
if {saves} is not None:
    launcher_events.activity.is_watched = True
    launcher_events.tell(launcher_events.Planned({saves}, 0, 12, 12, 3))
    launcher_events.tell(launcher_events.Stepping(True))
{code}
"""


def acting(code, saves=True):
    """A script that tells the launcher what training would. With None it tells nothing."""
    return _ACT.format(code=code, saves=saves)


def _heed_interrupts():
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


@contextmanager
def launched(arguments, folder, program=(ROOT / "deepy.py",), **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, *program, *arguments]
    with subprocess.Popen(
        command, cwd=folder, preexec_fn=_heed_interrupts, **pipes | options
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def family_of(launcher):
    return [psutil.Process(launcher.pid), *psutil.Process(launcher.pid).children(recursive=True)]


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True
