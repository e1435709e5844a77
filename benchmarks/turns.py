"""Jobs that start and compile side by side, and are then timed one at a time.

Starting takes far longer than timing, and needs the host rather than the GPU. So jobs run in waves
that fit the GPU's memory. Each waits after its warm-up until the whole wave is idle.
"""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_READY_FILE = "DEEPY_BENCH_READY_FILE"


def wait_for_turn() -> None:
    """A job calls this before what it times. Outside a wave it returns at once."""
    if _READY_FILE in os.environ:
        Path(os.environ[_READY_FILE]).touch()
        sys.stdin.read()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def thread_limits(threads: int) -> dict[str, str]:
    return dict.fromkeys(["OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"], str(threads))


@dataclass
class Job:
    command: list[Any]
    result: Path
    """What the job writes when it is done. Its log lies beside it."""
    gib: float
    start_seconds: float
    turn_seconds: float
    environment: dict[str, str] = field(default_factory=dict)
    failure: str | None = None

    @property
    def log(self) -> Path:
        return self.result.with_suffix(".log")

    @property
    def ready(self) -> Path:
        return self.result.with_suffix(".ready")


def run_jobs(jobs: list[Job], gib: float, cores: int, deadline: float) -> Iterator[Job]:
    """Yield each job as it ends. A wave gets its share of the time left, and no more."""
    waves = _pack(jobs, gib, cores)
    budgets = [max(j.start_seconds for j in w) + sum(j.turn_seconds for j in w) for w in waves]
    for number, wave in enumerate(waves):
        stretch = (deadline - time.monotonic()) / sum(budgets[number:])
        _run_wave(wave, cores, time.monotonic() + stretch * budgets[number], stretch)
        yield from wave


def _pack(jobs: list[Job], gib: float, cores: int) -> list[list[Job]]:
    waves: list[list[Job]] = []
    for job in jobs:
        roomy = (w for w in waves if len(w) < cores and sum(j.gib for j in [*w, job]) <= gib)
        if wave := next(roomy, None):
            wave.append(job)
        else:
            waves.append([job])
    return waves


def _run_wave(wave: list[Job], cores: int, deadline: float, stretch: float) -> None:
    with ExitStack() as running:
        threads = max(cores // len(wave), 1)
        started = [(job, running.enter_context(_Process(job, threads))) for job in wave]
        reserved = stretch * sum(job.turn_seconds for job in wave)
        for job, process in started:
            process.wait_for(job.ready.exists, deadline - reserved)
        for job, process in started:
            reserved -= stretch * job.turn_seconds
            process.give_turn()
            process.wait_for(job.result.exists, deadline - reserved)
            process.stop()
            if not job.result.exists():
                job.failure = job.failure or "failed"


class _Process(subprocess.Popen[bytes]):
    def __init__(self, job: Job, threads: int) -> None:
        self.job = job
        shares = thread_limits(threads)
        with job.log.open("wb") as log:
            super().__init__(
                list(map(str, job.command)),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=os.environ | job.environment | shares | {_READY_FILE: str(job.ready)},
                start_new_session=True,
            )

    def __exit__(self, *_: object) -> None:
        self.stop()

    def wait_for(self, happened: Callable[[], bool], deadline: float) -> None:
        while not happened() and self.poll() is None:
            if time.monotonic() > deadline:
                self.job.failure = "out of time"
                self.stop()
            time.sleep(0.05)

    def give_turn(self) -> None:
        assert self.stdin is not None
        self.stdin.close()

    def stop(self) -> None:
        """Its compile workers too."""
        self.give_turn()
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self.wait()
