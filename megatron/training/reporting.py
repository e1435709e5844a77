"""Sending a run's news to the console, `metrics.jsonl` and the trackers."""

import socket
from collections.abc import Iterator, Mapping
from pathlib import Path

from megatron.config import ReportingConfig
from megatron.engines import ShardedModel
from megatron.errors import UserError
from megatron.training.console import Console
from megatron.training.metrics_file import MetricsFile
from megatron.training.records import Evaluation, Interval
from megatron.training.run import Run
from megatron.training.summary import describe
from megatron.training.trackers import open_trackers


def log_file(config: ReportingConfig, stream: str) -> Path | None:
    """This host's copy of `stdout` or `stderr`, in a `log_dir` that now exists."""
    if not config.log_dir:
        return None
    try:
        Path(config.log_dir).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"log_dir: cannot create {config.log_dir}: {error.strerror}") from None
    return Path(config.log_dir, f"{socket.gethostname()}_{stream}.txt")


class Reporter:
    """Every rank calls it alike, and rank 0 speaks."""

    def __init__(self, run: Run, model: ShardedModel) -> None:
        ranks, step = model.mesh.host, run.start.counters.step
        self._console = self._metrics = None
        if ranks.rank == 0:
            copy = log_file(run.config.reporting, "stdout")
            self._metrics = MetricsFile(copy.parent, step) if copy else None
            self._console = Console(step, run.train_iters, copy)
            for line in _opening_lines(run, model):
                self.say(line)
        lacks_validation = bool(
            run.is_saved and self._metrics and not self._metrics.has_validation(step)
        )
        run_id, self.lacks_validation = ranks.gather_objects(
            (run.lineage.run_id, lacks_validation)
        )[0]
        """The run was cut off between its checkpoint and that step's validation, if one was due."""
        self._trackers = list(open_trackers(run.config, run_id, step + 1, ranks.rank))

    def say(self, line: str) -> None:
        if self._console:
            self._console.say(line)

    def values(self, step: int, values: Mapping[str, float | None]) -> None:
        known = {name: value for name, value in values.items() if value is not None}
        for tracker in list(self._trackers) if known else ():
            try:
                tracker.log(step, known)
            except Exception as error:  # no logger is worth a run
                self._trackers.remove(tracker)
                self.say(f"warning: a logger failed, and training goes on without it: {error}")

    def interval(self, interval: Interval) -> None:
        for sink in filter(None, [self._metrics, self._console]):
            sink.interval(interval)
        self.values(interval.step, interval.dashboard())

    def evaluation(self, evaluation: Evaluation) -> None:
        for sink in filter(None, [self._metrics, self._console]):
            sink.evaluation(evaluation)
        self.values(evaluation.step, evaluation.dashboard())

    def close(self) -> None:
        for sink in filter(None, [self._console, *self._trackers]):
            sink.close()


def _opening_lines(run: Run, model: ShardedModel) -> Iterator[str]:
    yield from describe(run.config, run.vocab_size, run.layout, run.batching)
    yield f"device: {model.description}"
    yield from run.data_plan.describe()
    step = run.start.counters.step
    if run.source is None:
        yield "starting from scratch"
    elif step == 0:
        yield f"starting from the weights of {run.source.location}"
    else:
        fresh = "" if run.start.optimizer_steps else ", with a fresh optimizer"
        yield f"resuming from {run.source.location} at step {step}{fresh}"
    asked = run.config.training.gradient_accumulation_steps
    if asked not in (None, run.batching.accumulation):
        yield (
            f"gradient_accumulation_steps is {run.batching.accumulation} instead of {asked}, "
            f"to keep the run's batch of {run.batching.size}"
        )
    if not run.config.checkpoint.save:
        yield "warning: save is not set, so nothing that this run learns will be kept"
