"""The estimate of a run's remaining time, from its recent steps, evaluations and saves."""

from collections import defaultdict, deque
from statistics import median_low
from typing import Literal

from megatron.checkpoint import Counters
from megatron.training.run import Run

Pause = Literal["evaluation", "save"]
_WINDOW = 15


class TimeLeft:
    """Estimates the time to `train_iters`.

    It keeps medians of recent times, so a recompilation or a stall does not move the estimate.
    It counts work in tokens, because later steps may have larger batches or longer samples.
    """

    def __init__(self, run: Run, is_compiled: bool) -> None:
        self._run = run
        self._evaluation_will_compile = is_compiled
        self._counts_samples = run.config.task.objective.reads_examples  # of unknown lengths
        self._seconds_per_unit: deque[float] = deque(maxlen=_WINDOW)
        self._pauses: dict[Pause, deque[float]] = defaultdict(lambda: deque(maxlen=_WINDOW))

    def add_steps(self, before: Counters, after: Counters, seconds: float) -> None:
        """Record the time of the steps between two counts, without evaluations and saves."""
        samples, tokens = after.samples - before.samples, after.tokens - before.tokens
        if work := samples if self._counts_samples else tokens:
            self._seconds_per_unit.append(seconds / work)

    def add_pause(self, kind: Pause, seconds: float) -> None:
        if kind == "evaluation" and self._evaluation_will_compile:
            self._evaluation_will_compile = False
        else:
            self._pauses[kind].append(seconds)

    def seconds_after(self, step: int) -> float | None:
        """The time left once `step` has been trained. None until a step has been timed."""
        if not self._seconds_per_unit:
            return None
        work = sum(
            len(range(max(step + 1, stage.steps.start), stage.steps.stop))
            * stage.batch_size
            * (1 if self._counts_samples else stage.seq_length)
            for stage in self._run.stages
        )
        pauses = (
            self._pauses_from(step, kind) * median_low(seconds)
            for kind, seconds in self._pauses.items()
        )
        return work * median_low(self._seconds_per_unit) + sum(pauses)

    def _pauses_from(self, step: int, kind: Pause) -> int:
        """The regular pauses still to come, including this step's. Irregular ones are few."""
        config, saving = self._run.config, self._run.config.checkpoint
        is_linear = saving.checkpoint_scale == "linear"
        every = (is_linear and saving.checkpoint_factor) or saving.milestone_factor
        if kind == "evaluation":
            every = config.training.eval_interval
        return int(self._run.train_iters // every - (step - 1) // every) if every else 0
