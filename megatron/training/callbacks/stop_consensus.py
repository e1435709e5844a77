"""Agreement among the ranks on the step after which they all save or stop.

A background thread on each rank runs the collectives, so a step waits for none.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

import torch

from megatron.mpu.mesh import Axis, new_host_axis
from megatron.runtime.launcher_events import BACKGROUND_GROUP

_ROUND_SECONDS = 0.25
# A rank's thread cannot run while a long native call holds the interpreter.
_TIMEOUT = timedelta(days=1)


class Decision(NamedTuple):
    stop: int = 0
    """The number of a reason. The highest wins."""
    save: bool = False


class StopConsensus:
    """Combines the ranks' votes. Every rank creates one, and calls `after_step` at each step."""

    def __init__(self, vote: Callable[[], Decision]) -> None:
        self.ranks = new_host_axis(_TIMEOUT, BACKGROUND_GROUP)
        """Gloo group for the background thread only."""
        self._vote = vote
        self._condition = threading.Condition()
        self._wake = threading.Event()
        self._steps = 0
        self._decisions: dict[int, Decision] = {}
        self._will_stop = self._is_closing = self._has_closed = False
        self._thread: threading.Thread | None = None

    def start(self, is_due: Callable[[], bool], task: Callable[[Axis], None]) -> None:
        """Start the thread. All ranks' threads run `task` together whenever it is due on any."""
        self._thread = threading.Thread(
            target=self._run, args=(is_due, task), name="stop consensus", daemon=True
        )
        self._thread.start()

    def after_step(self, wants_to_stop: bool) -> Decision:
        """Return this step's decision. A rank that wants to stop first waits for agreement."""
        with self._condition:
            if wants_to_stop:
                self._wake.set()
                self._condition.wait_for(lambda: self._will_stop or self._has_closed)
            self._steps += 1
            return self._decisions.pop(self._steps, Decision())

    def close(self, seconds: float | None) -> None:
        self._is_closing = True
        self._wake.set()
        if self._thread:
            self._thread.join(seconds)

    def wait_for_all(self) -> None:
        """A barrier, for use after `close`."""
        with suppress(RuntimeError):
            self._all_reduce_max(0)

    def _run(self, is_due: Callable[[], bool], task: Callable[[Axis], None]) -> None:
        try:
            with suppress(RuntimeError):  # a rank has gone, which training finds out by itself
                while True:
                    self._wake.wait(_ROUND_SECONDS)
                    self._wake.clear()
                    own = Decision() if self._will_stop else self._vote()
                    close, stop, save, due = self._all_reduce_max(self._is_closing, *own, is_due())
                    if close:
                        return
                    if stop or save:
                        self._schedule(Decision(stop, bool(save)))
                    if due:
                        task(self.ranks)
        finally:
            with self._condition:
                self._has_closed = True
                self._condition.notify_all()

    def _schedule(self, decision: Decision) -> None:
        """Attach a decision to the first step that no rank has finished, holding them there."""
        with self._condition:
            [step] = self._all_reduce_max(self._steps + 1)
            self._decisions[step] = max(decision, self._decisions.get(step, Decision()))
            self._will_stop |= bool(decision.stop)
            self._condition.notify_all()

    def _all_reduce_max(self, *numbers: int) -> list[int]:
        return self.ranks.max_(torch.tensor(numbers, dtype=torch.int64, device="cpu")).tolist()
