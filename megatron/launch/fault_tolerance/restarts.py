"""The restart policy: which failures are retried, and how often."""

from dataclasses import replace

from megatron.errors import USER_ERROR_STATUS
from megatron.launch.cluster.agent_listener import JobFailed
from megatron.launch.ipc.messages import Failure, Message
from megatron.runtime import launcher_events

_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 5, 60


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
            return "it failed in just this way the last time"
        if self._count >= self._limit:
            return f"max_restarts ({self._limit}) restarts have led to no new checkpoint"
        return None

    def _begin_count(self, step: int) -> None:
        self._counted_from, self._count, self._fingerprint = step, 0, ""
