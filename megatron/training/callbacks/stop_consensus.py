"""Turning any rank's wish to save or stop into an order that all ranks get after the same step.

A thread of each rank does the talking, so a step waits for no collective.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

import torch

from megatron.mpu.mesh import new_host_axis
from megatron.runtime.launcher_events import BACKGROUND_GROUP

_ROUND_SECONDS = 0.25
# A rank's thread cannot run while a long native call holds the interpreter.
_TIMEOUT = timedelta(days=1)


class Decision(NamedTuple):
    stop: int = 0
    """The number of a reason. The highest wins."""
    save: bool = False


class StopConsensus:
    """Every rank makes one, and calls `after_step` alike."""

    def __init__(self, wishes: Callable[[], Decision]) -> None:
        self.ranks = new_host_axis(_TIMEOUT, BACKGROUND_GROUP)
        """For chores alone."""
        self._wishes = wishes
        self._turn = threading.Condition()
        self._wake = threading.Event()
        self._steps = 0
        self._orders: dict[int, Decision] = {}
        self._will_stop = self._is_leaving = self._has_left = False
        self._thread: threading.Thread | None = None

    def start(self, chore_is_due: Callable[[], bool], chore: Callable[[], None]) -> None:
        """All ranks' threads run `chore` together, whenever one finds it due."""
        self._thread = threading.Thread(
            target=self._run, args=(chore_is_due, chore), name="accord", daemon=True
        )
        self._thread.start()

    def after_step(self, wants_to_stop: bool) -> Decision:
        """A rank that wants to stop waits for the others' word, which is this step or the next."""
        with self._turn:
            if wants_to_stop:
                self._wake.set()
                self._turn.wait_for(lambda: self._will_stop or self._has_left)
            self._steps += 1
            return self._orders.pop(self._steps, Decision())

    def close(self, seconds: float | None) -> None:
        self._is_leaving = True
        self._wake.set()
        if self._thread:
            self._thread.join(seconds)

    def wait_for_all(self) -> None:
        """After `close`."""
        with suppress(RuntimeError):
            self._highest(0)

    def _run(self, chore_is_due: Callable[[], bool], chore: Callable[[], None]) -> None:
        try:
            with suppress(RuntimeError):  # a rank has gone, which training finds out by itself
                while True:
                    self._wake.wait(_ROUND_SECONDS)
                    self._wake.clear()
                    wish = Decision() if self._will_stop else self._wishes()
                    leave, stop, save, is_due = self._highest(
                        self._is_leaving, *wish, chore_is_due()
                    )
                    if leave:
                        return
                    if stop or save:
                        self._schedule(Decision(stop, bool(save)))
                    if is_due:
                        chore()
        finally:
            with self._turn:
                self._has_left = True
                self._turn.notify_all()

    def _schedule(self, order: Decision) -> None:
        """For the first step that no rank has finished. Meanwhile none can finish another."""
        with self._turn:
            [step] = self._highest(self._steps + 1)
            self._orders[step] = max(order, self._orders.get(step, Decision()))
            self._will_stop |= bool(order.stop)
            self._turn.notify_all()

    def _highest(self, *numbers: int) -> list[int]:
        return self.ranks.max_(torch.tensor(numbers, dtype=torch.int64, device="cpu")).tolist()
