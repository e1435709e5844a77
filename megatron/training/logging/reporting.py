"""Sending a run's news to the console, `log_dir` and the trackers, without waiting for any."""

import socket
from collections.abc import Callable, Mapping
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any, Literal

import torch.distributed as dist

from megatron.checkpoint.object_collectives import failing_together
from megatron.engines import ShardedModel
from megatron.errors import UserError
from megatron.training.callbacks.saving import Saver
from megatron.training.logging.async_logger import AsyncLogger
from megatron.training.logging.console import Console
from megatron.training.logging.records import Evaluation, Interval
from megatron.training.logging.run_log import RunLog
from megatron.training.logging.trackers import Trackers
from megatron.training.run import Run
from megatron.training.summary import opening_lines

_TIMEOUT_SECONDS = 10


class Reporter:
    """Every rank calls it alike, and rank 0 speaks."""

    def __init__(self, run: Run, model: ShardedModel, saver: Saver) -> None:
        ranks, step = model.mesh.host, run.start.counters.step
        self._consoles: list[AsyncLogger[Console]] = []
        self._log: RunLog | None = None
        self._saver = saver
        with failing_together(ranks, UserError):
            if ranks.rank == 0:
                self._open_logs(run)
                self.say(*opening_lines(run, model))
        lacks_validation = False
        if run.is_saved or run.is_rerun:
            self.event(step, "resumed", f"on {run.layout.world_size} ranks")
            self.flush()
            metrics = self._log and self._log.file
            lacks_validation = bool(
                metrics and metrics.is_open and not metrics.has_validation(step)
            )
        parcel = [(run.lineage.run_id, lacks_validation)]
        dist.broadcast_object_list(parcel, group=ranks.group, group_src=0)
        run_id, self.lacks_validation = parcel[0]
        """The run was cut off between its checkpoint and that step's validation, if one was due."""
        self._trackers = Trackers(run.config, run_id, step + 1, ranks.rank, self.say, run.is_saved)

    def say(self, *lines: str) -> None:
        for line in lines:
            for console in self._consoles:
                console.send(methodcaller("say", line))

    def values(self, step: int, values: Mapping[str, float | None]) -> None:
        self._trackers.log(step, values)

    def interval(self, interval: Interval) -> None:
        self._to_logs(methodcaller("interval", interval))
        self.values(interval.step, interval.dashboard())

    def evaluation(self, evaluation: Evaluation) -> None:
        self._to_logs(methodcaller("evaluation", evaluation))
        self.values(evaluation.step, evaluation.dashboard())

    def event(
        self,
        step: int,
        event: Literal["resumed", "rolled_back", "skipped", "diverged"],
        detail: str,
    ) -> None:
        if self._log:
            self._log.add(methodcaller("event", step, event, detail))

    def note_saves(self) -> None:
        """Record in `log_dir` that the run has saved, once it has."""
        if self._log and self._saver.has_saved:
            self._log.note_saved()

    def note_finished(self) -> None:
        if self._log:
            self._log.note_finished()

    def flush(self) -> None:
        """Before a save: a resume does not log the checkpoint's steps again."""
        if self._log:
            self._log.flush(_TIMEOUT_SECONDS)

    def close(self, has_failed: bool) -> None:
        self.note_saves()
        self._trackers.close(has_failed)
        if self._log:
            self._log.close()
        for console in self._consoles:
            console.close()

    def _to_logs(self, call: Callable[[Any], object]) -> None:
        if self._log:
            self._log.add(call)
        for console in self._consoles:
            console.send(call)

    def _open_logs(self, run: Run) -> None:
        console = partial(Console, run.start.counters.step, run.train_iters)
        self._consoles.append(AsyncLogger("the console", console, self.say))
        if log_dir := run.config.reporting.log_dir:
            self._log = RunLog(run, self._saver.lock, self.say)
            copy = Path(log_dir, f"{socket.gethostname()}_stdout.txt")
            self._consoles.append(AsyncLogger(str(copy), partial(console, copy), self.say))
