"""A rank's current phase and progress, by which the watchdog tells long work from a hang."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

Phase = Literal["preparing", "evaluating", "storage"]
"""`preparing` is CPU work that may take any time, such as building a data index.
`evaluating` is an evaluation harness, which may run Python for any time between forward passes.
`storage` is a call to a file system or an object store, which may block and show no activity."""

_OVERDUE_FACTOR = 10
_open_phases: list[Phase] = []
remote_bytes = 0
_last_beat = time.monotonic()
_allowed_seconds = math.inf


@contextmanager
def phase(name: Phase) -> Iterator[None]:
    """Mark a block or a function as a phase. Any thread may."""
    _open_phases.append(name)
    try:
        yield
    finally:
        _open_phases.remove(name)


def is_in(name: Phase) -> bool:
    return name in _open_phases


def add_remote_bytes(count: int) -> None:
    """Count bytes moved to or from object storage, which Linux does not count as file I/O."""
    global remote_bytes
    remote_bytes += count


def expect_every(seconds: float) -> None:
    """Record a heartbeat, and expect the next ones about this often. Infinity expects none."""
    global _last_beat, _allowed_seconds
    _last_beat, _allowed_seconds = time.monotonic(), _OVERDUE_FACTOR * seconds


def beat(*_: object) -> None:
    """Record progress within a step or an evaluation. A late beat extends the next deadline."""
    expect_every(max(time.monotonic() - _last_beat, _allowed_seconds / _OVERDUE_FACTOR))


def is_overdue() -> bool:
    return time.monotonic() - _last_beat > _allowed_seconds
