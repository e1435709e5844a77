"""When the time has come to save, or to stop."""

import math
import time

from megatron.config import LaunchConfig
from megatron.runtime import launch_arguments, slurm

_LONGEST_DEFAULT_MARGIN = 600
_FIRST_UNSCHEDULED_SAVE_SECONDS = 3600


class TimeLimits:
    """One rank's count for the whole job."""

    def __init__(self, launch: LaunchConfig, saves: bool, has_save_interval: bool) -> None:
        self._launch = launch
        self._saves_unasked = saves and not has_save_interval
        self._began = time.monotonic()
        self._slurm_job = slurm.job_id() if saves else None
        self._ask_at, self._leave_at = -math.inf, math.inf
        self.note_save()

    def note_save(self) -> None:
        now, seconds = time.monotonic(), math.inf
        if minutes := self._launch.checkpoint_interval_in_mins:
            seconds = 60 * minutes
        elif self._saves_unasked:  # ever less often, since nothing may delete these checkpoints
            seconds = max(now - self._began, _FIRST_UNSCHEDULED_SAVE_SECONDS)
        self._save_at = now + seconds

    def take_save(self) -> bool:
        """True once, until the next `note_save`."""
        if time.monotonic() < self._save_at:
            return False
        self._save_at = math.inf
        return True

    def budget_is_spent(self) -> bool:
        began = (
            launch_arguments.received.began
            if launch_arguments.received
            else launch_arguments.IMPORTED_AT
        )
        return time.time() - began >= 60 * (self._launch.exit_duration_in_mins or math.inf)

    def limit_is_near(self, longest_step: float) -> bool:
        """Slurm is asked again before the answer is yes, since a limit can be changed."""
        now = time.monotonic()
        if self._slurm_job and now >= min(self._ask_at, self._leave_at - longest_step):
            self._ask_at = now + slurm.SECONDS_BETWEEN_QUESTIONS
            if times := slurm.time_left_and_limit(self._slurm_job):
                left, limit = times
                margin = 60 * (self._launch.slurm_margin_in_mins or 0)
                self._leave_at = now + left - (margin or min(limit / 10, _LONGEST_DEFAULT_MARGIN))
        return now >= self._leave_at - longest_step
