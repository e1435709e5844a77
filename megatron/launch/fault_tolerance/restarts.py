"""The restart policy: which failures are retried, which hosts are excluded, and Slurm requeues."""

import os
import signal
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from megatron.errors import USER_ERROR_STATUS
from megatron.launch.cluster.agent_pool import JobFailed
from megatron.launch.ipc.channel import in_background
from megatron.launch.ipc.messages import OUT_OF_MEMORY, Failure, JobResult, Message, hardware_error
from megatron.runtime import launcher_events, slurm
from megatron.storage.atomic import replacing, user_cache

_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 5, 60
_FAILURES_ALLOWED = 2
_LAST_SECONDS, _LAST_SHARE = 30, 0.05


class Restarts:
    def __init__(self, limit: int, saves: bool | None) -> None:
        """`saves` is None for a command that may not train at all, such as a user's script."""
        self.plan: launcher_events.Planned | None = None
        self.has_saved = False
        self.saved_step = 0
        """The step of the checkpoint that the run last wrote, or started from."""
        self.pause = 0.0
        """Seconds to wait before the next start."""
        self._limit = limit
        self._saves = saves
        self._is_script = saves is None
        self._has_trained = self._is_stepping = False
        self._count = self._counted_from = 0
        self._fingerprint = ""

    def on_message(self, message: Message) -> None:
        match message:
            case launcher_events.Planned(saves, step):
                self.plan, self._saves, self.saved_step = message, saves, step
                if step > self._counted_from:  # a kill may fall between a save and its event
                    self._begin_count(step)
            case launcher_events.Saved(step):
                self.has_saved, self.saved_step = True, step
                if step != self._counted_from:  # or one that never loads could be saved for ever
                    self._begin_count(step)
            case launcher_events.Stepping(is_on):
                self._has_trained = self._is_stepping = is_on
                if self._is_script and not is_on:
                    self._saves = None

    def allow(self, failure: Failure, is_elsewhere: bool = False) -> str:
        """Count a restart and describe it, or raise `JobFailed` with why there is none.

        A restart that `is_elsewhere` excludes the failing host, so the error may not recur.
        """
        if is_elsewhere:
            self._fingerprint = ""
        was_starting, self._is_stepping = not self._is_stepping, False
        # A run that has trained has a valid config. Its mount, lock or network may come back.
        may_be_transient = was_starting and self._has_trained
        is_user_error = failure.status == USER_ERROR_STATUS
        is_final = failure.is_final or (is_user_error and not may_be_transient)
        if is_final or self._saves is None or not self._limit:
            raise JobFailed(failure)
        if reason := self._reason_not_to(failure):
            raise JobFailed(replace(failure, text=f"{failure.text}\nNot restarted: {reason}."))
        self._count += 1
        waits = was_starting and (failure.may_be_secondary or is_user_error)
        self.pause = min(_PAUSE_SECONDS * self._count**2, _MAX_PAUSE_SECONDS) if waits else 0
        self._fingerprint = "" if waits and may_be_transient else failure.fingerprint
        source = f"step {self.saved_step}" if self.saved_step else "the newest checkpoint, if any"
        return f"{failure.text}\nRestart {self._count} of {self._limit}, from {source}."

    def _reason_not_to(self, failure: Failure) -> str | None:
        if not self._saves:
            return "save is not set, so there is no checkpoint to resume from"
        if failure.fingerprint and failure.fingerprint == self._fingerprint:
            return "the previous attempt failed in the same way"
        if self._count >= self._limit:
            return f"max_restarts ({self._limit}) was reached with no new checkpoint"
        return None

    def _begin_count(self, step: int) -> None:
        self._counted_from, self._count, self._fingerprint = step, 0, ""


class HostFailures:
    """Counts each host's failures over the whole job."""

    def __init__(self) -> None:
        self._failures: Counter[str] = Counter()

    def note(self, host: str, failure: Failure) -> str | None:
        """Count a failure, and return the reason to exclude the host, if there is one."""
        is_the_jobs = failure.status == USER_ERROR_STATUS or failure.fingerprint == OUT_OF_MEMORY
        if is_the_jobs or failure.is_final:
            return None
        if words := hardware_error(failure.text):
            return f"its GPU reports a hardware error ({words})"
        self._failures[host] += 1
        if self._failures[host] >= _FAILURES_ALLOWED:
            return f"its ranks have failed {self._failures[host]} times"
        return None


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
