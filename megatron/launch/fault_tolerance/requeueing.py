"""Requeueing of a Slurm job, also where the ranks cannot stop in time to ask for it."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from megatron.errors import USER_ERROR_STATUS
from megatron.launch.fault_tolerance.restarts import Restarts
from megatron.launch.ipc.channel import in_background
from megatron.launch.ipc.messages import JobResult
from megatron.runtime import slurm
from megatron.storage.atomic import replacing, user_cache

_LAST_SECONDS, _LAST_SHARE = 30, 0.05


class Requeuer:
    """Requeues on request, or at the time limit if this job has saved and so made progress."""

    def __init__(self, job: str, restarts: Restarts, log: Callable[[str], None]) -> None:
        self._job, self._restarts, self._log = job, restarts, log
        self._is_done = False
        # Tells the requeued job that `save` cannot be empty, so it is stored elsewhere.
        self._note = user_cache() / "slurm" / f"{os.environ.get('SLURM_CLUSTER_NAME')}-{job}"
        if int(os.environ.get("SLURM_RESTART_COUNT") or 0):
            with suppress(OSError, ValueError):
                restarts.saved_step = int(self._note.read_text())
        in_background(self._await_limit)

    def finish(self, result: JobResult) -> None:
        self._record_saved_step(self._restarts.saved_step if result.status else 0)
        was_warned = result.signal == signal.SIGUSR1 and result.status != USER_ERROR_STATUS
        was_stopped = result.status and (result.is_halt or result.signal)
        if (
            result.wants_requeue
            or (was_warned and self._restarts.has_saved)
            or (was_stopped and slurm.is_being_preempted(self._job))
        ):
            self._requeue()

    def _record_saved_step(self, step: int) -> None:
        with suppress(OSError):
            if not step:
                self._note.unlink()
                return
            self._note.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self._note) as scratch:
                scratch.write_text(str(step))

    def _await_limit(self) -> None:
        """Requeue just before the time limit, which may come during a hang or a restart."""
        while True:
            seconds: float = slurm.SECONDS_BETWEEN_QUESTIONS
            if times := slurm.time_left_and_limit(self._job):
                left, limit = times
                seconds = min(seconds, left - min(_LAST_SECONDS, _LAST_SHARE * limit))
            self._record_saved_step(self._restarts.saved_step)
            if seconds <= 0:
                break
            time.sleep(seconds)
        if self._restarts.has_saved:
            self._requeue()

    def _requeue(self) -> None:
        if not self._is_done:
            self._is_done = True
            slurm.requeue(self._job, self._log)
