"""Sending messages and metrics to the console, `log_dir` and the trackers, without waiting."""

import socket
import time
from collections.abc import Callable, Mapping
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any, Literal

import torch.distributed as dist

from megatron.checkpoint import Counters
from megatron.checkpoint.object_collectives import failing_together
from megatron.engines import ShardedModel
from megatron.errors import UserError
from megatron.training.logging.async_logger import AsyncLogger
from megatron.training.logging.console import Console, duration
from megatron.training.logging.log_folder import RunLog
from megatron.training.logging.records import Evaluation, Interval
from megatron.training.logging.trackers import Trackers
from megatron.training.run import Run
from megatron.training.saver import Saver
from megatron.training.summary import opening_lines

_TIMEOUT_SECONDS = 10
_Call = Callable[[Any], object]


class Reporter:
    """A run's output. Every rank calls it, and rank 0 writes."""

    def __init__(self, run: Run, model: ShardedModel, saver: Saver) -> None:
        ranks, step = model.mesh.host, run.start.counters.step
        self._consoles: list[AsyncLogger[Console]] = []
        self._log: RunLog | None = None
        self._saver = saver
        self._start_step, self._began = step, time.monotonic()
        self.mutes_metrics = False
        """True while a resume repeats an evaluation that the log already has."""
        with failing_together(ranks, UserError):
            if ranks.rank == 0:
                self._open_logs(run)
                self.print(*opening_lines(run, model))
        has_validation = None
        if run.is_saved or run.is_rerun:
            self.event(step, "resumed", f"on {run.layout.world_size} ranks")
            self.flush()
            if self._log and self._log.file.is_open:
                has_validation = self._log.file.validated_step == step
        shared = [(run.lineage.run_id, has_validation)]
        dist.broadcast_object_list(shared, group=ranks.group, group_src=0)
        run_id, self.has_start_validation = shared[0]
        """Whether the log has a validation of the step resumed from. None if that is unknown."""
        self._trackers = Trackers(
            run.config, run_id, step + 1, ranks.rank, self.print, run.is_saved
        )

    def print(self, *lines: str) -> None:
        for line in lines:
            for console in self._consoles:
                console.send(methodcaller("write", line))

    def values(self, step: int, values: Mapping[str, float | None]) -> None:
        if not self.mutes_metrics:
            self._trackers.log(step, values)

    def extra_metrics(self, step: int, values: dict[str, float], final: bool) -> None:
        if self._log and not self.mutes_metrics:
            self._log.add(methodcaller("extra_metrics", step, values, final))
        self.values(step, values)

    def interval(self, interval: Interval, seconds_left: float | None) -> None:
        to_console = methodcaller("interval", interval, seconds_left)
        self._to_logs(methodcaller("interval", interval), to_console)
        self.values(interval.step, interval.dashboard())

    def evaluation(self, evaluation: Evaluation) -> None:
        call = methodcaller("evaluation", evaluation)
        self._to_logs(call, call)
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

    def note_finished(self, counters: Counters) -> None:
        steps, took = counters.step - self._start_step, duration(time.monotonic() - self._began)
        line = f"finished: {counters.step:,} steps, {counters.tokens:,} tokens"
        if not steps:
            line += "; there was nothing left to train"
        else:
            line += f"; {steps:,} of them took {took}" if self._start_step else f" in {took}"
        self.print(line)
        if self._log:
            self._log.note_finished()

    def flush(self) -> None:
        """Write the log out before a save, since a resume does not log those steps again."""
        if self._log:
            self._log.flush(_TIMEOUT_SECONDS)

    def close(self, has_failed: bool) -> None:
        self.note_saves()
        self._trackers.close(has_failed)
        if self._log:
            self._log.close()
        for console in self._consoles:
            console.close()

    def _to_logs(self, to_file: _Call, to_console: _Call) -> None:
        if self.mutes_metrics:
            return
        if self._log:
            self._log.add(to_file)
        for console in self._consoles:
            console.send(to_console)

    def _open_logs(self, run: Run) -> None:
        console = partial(Console, run.config.reporting, run.start.counters.step, run.train_iters)
        self._consoles.append(AsyncLogger("the console", console, self.print))
        if log_dir := run.config.reporting.log_dir:
            store = self._saver.store
            self._log = RunLog(run, store.lock if store else None, self.print)
            copy = Path(log_dir, f"{socket.gethostname()}_stdout.txt")
            self._consoles.append(AsyncLogger(str(copy), partial(console, copy), self.print))
