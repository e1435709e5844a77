"""A logger on a thread of its own, so that training continues whether it fails or stalls."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from megatron.config.parsing.secrets import without_secrets

BACKLOG = 10_000
"""The most records that wait for a logger. Later ones are dropped."""
_FIRST_PAUSE_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 600.0
_CLOSING_SECONDS = 60.0


class Closable(Protocol):
    def close(self) -> None: ...


_Logger = TypeVar("_Logger", bound=Closable)


class AsyncLogger(Generic[_Logger]):
    """Queues calls to a logger, and makes them in order.

    Opening is retried until it works, and so is a call that fails with an `OSError`, such as a
    full disk. Any other failure loses one record.
    """

    def __init__(
        self, name: str, open_logger: Callable[[], _Logger], warn: Callable[[str], None]
    ) -> None:
        self.logger: _Logger | None = None
        self._name = name
        self._open_logger = open_logger
        self._warn = warn
        self._calls: deque[Callable[[_Logger], object]] = deque([lambda _: None])
        self._changed = threading.Condition()
        self._is_closing = threading.Event()
        self._is_behind = False
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._thread.start()

    def send(self, call: Callable[[_Logger], object]) -> None:
        if len(self._calls) >= BACKLOG:
            self._fall_behind(f"has {BACKLOG:,} records waiting, so later ones are dropped")
            return
        with self._changed:
            self._calls.append(call)
            self._changed.notify_all()

    def send_unless_waiting(self, call: Callable[[_Logger], object]) -> None:
        """Queue a call that writes everything pending, unless the queue already has it."""
        with self._changed:
            if len(self._calls) < 2 or self._calls[-1] is not call:  # the first may have begun
                self.send(call)

    def flush(self, seconds: float) -> None:
        """Wait for the calls so far, unless the logger is known to be failing."""
        with self._changed:
            is_over = self._changed.wait_for(lambda: self._is_behind or not self._calls, seconds)
        if not is_over:
            self._fall_behind(f"has stalled for {seconds:.0f} s")

    def close(self) -> bool:
        """Close the logger. Returns false if it hangs, and was abandoned."""
        self._is_closing.set()
        self.send(lambda _: None)
        self._thread.join(_CLOSING_SECONDS)
        return not self._thread.is_alive()

    def _work(self) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while self._calls or not self._is_closing.is_set():
            with self._changed:
                self._changed.wait_for(lambda: self._calls)
            is_last_try = self._is_closing.is_set()
            if self._deliver(self._calls[0]):
                pause = _FIRST_PAUSE_SECONDS
                with self._changed:
                    self._calls.popleft()
                    self._changed.notify_all()
            elif is_last_try:
                break
            else:
                self._is_closing.wait(pause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        if self.logger:
            self._deliver(lambda logger: logger.close())

    def _deliver(self, call: Callable[[_Logger], object]) -> bool:
        """Make one call. Returns false if it should be retried."""
        try:
            self.logger = self.logger or self._open_logger()
            call(self.logger)
        except Exception as error:  # each library has errors of its own
            self._fall_behind(f"failed: {without_secrets(str(error))}")
            return self.logger is not None and not isinstance(error, OSError)
        self._is_behind &= len(self._calls) > 1
        return True

    def _fall_behind(self, reason: str) -> None:
        with self._changed:
            is_first, self._is_behind = not self._is_behind, True
            self._changed.notify_all()
        if is_first:
            self._warn(f"warning: training continues, but the logger for {self._name} {reason}")
