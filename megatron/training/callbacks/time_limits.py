"""The callback that tracks the limits on a job's time and steps."""

import math
import time

from megatron.runtime import launch_arguments, slurm
from megatron.training.trainer import Callback, Trainer

_LONGEST_DEFAULT_MARGIN = 600
_FIRST_UNSCHEDULED_SAVE_SECONDS = 3600


class TimeLimits(Callback):
    """Stops at `exit_interval`, and keeps the timers that `Preemption` polls on rank 0."""

    def __init__(self) -> None:
        self._began = math.inf
        self._longest_step = 0.0
        self._ask_at, self._leave_at = -math.inf, math.inf

    def on_start(self, trainer: Trainer) -> None:
        self._launch, self._saving = trainer.config.launch, trainer.config.checkpoint
        self._slurm_job = slurm.job_id() if self._saving.save else None
        self._began = min(self._began, time.monotonic())
        self.restart_save_timer()

    def between_steps(self, trainer: Trainer) -> None:
        if trainer.step > trainer.run.start.counters.step + 1:
            self._longest_step = max(self._longest_step, time.monotonic() - trainer.step_began)
        if trainer.save_requested:
            self.restart_save_timer()
        if trainer.config.training.exits_after(trainer.step):
            trainer.request_stop("exit_interval")

    def restart_save_timer(self) -> None:
        now, seconds = time.monotonic(), math.inf
        if minutes := self._launch.checkpoint_interval_in_mins:
            seconds = 60 * minutes
        elif self._saving.save and not self._saving.has_interval:
            # Ever less often, since nothing may delete these checkpoints.
            seconds = max(now - self._began, _FIRST_UNSCHEDULED_SAVE_SECONDS)
        self._save_at = now + seconds

    def take_save(self) -> bool:
        """Return true once when the save timer has run out."""
        if time.monotonic() < self._save_at:
            return False
        self._save_at = math.inf
        return True

    def budget_is_spent(self) -> bool:
        given = launch_arguments.received
        began = given.began if given else launch_arguments.IMPORTED_AT
        return time.time() - began >= 60 * (self._launch.exit_duration_in_mins or math.inf)

    def limit_is_near(self) -> bool:
        """Check Slurm's time limit. Slurm is asked again before a yes, since limits can change."""
        now = time.monotonic()
        if self._slurm_job and now >= min(self._ask_at, self._leave_at - self._longest_step):
            self._ask_at = now + slurm.SECONDS_BETWEEN_QUESTIONS
            if times := slurm.time_left_and_limit(self._slurm_job):
                left, limit = times
                margin = 60 * (self._launch.slurm_margin_in_mins or 0)
                self._leave_at = now + left - (margin or min(limit / 10, _LONGEST_DEFAULT_MARGIN))
        return now >= self._leave_at - self._longest_step
