"""The callbacks that save and stop all ranks together, on a signal or a time limit."""

import math
import signal
import threading
import time
from dataclasses import replace
from types import TracebackType
from typing import Any

from megatron import print_rank_0
from megatron.errors import PREEMPTED_STATUS, SAVING_SIGNALS, Preempted, UserError
from megatron.runtime import heartbeat, launch_arguments, launcher_events, slurm
from megatron.training.callbacks.stop_consensus import Decision, StopConsensus
from megatron.training.callbacks.stragglers import Stragglers
from megatron.training.run import Run
from megatron.training.trainer import Callback, Trainer

_LONGEST_DEFAULT_MARGIN = 600
_FIRST_UNSCHEDULED_SAVE_SECONDS = 3600
# Reasons to stop. The others are signals, whose numbers are lower.
_BUDGET, _TIME_LIMIT = 100, 101
_REASONS = {_BUDGET: "exit_duration_in_mins", _TIME_LIMIT: "Slurm's time limit"}
_SECONDS_TO_EXIT_AFTER_AN_ERROR = 2


class TimeLimits(Callback):
    """Stops at `exit_interval`, and keeps the timers that `Preemption` polls on rank 0."""

    def __init__(self) -> None:
        self._began = math.inf
        self._longest_step = 0.0
        self._query_at, self._stop_at = -math.inf, math.inf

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
        if self._slurm_job and now >= min(self._query_at, self._stop_at - self._longest_step):
            self._query_at = now + slurm.SECONDS_BETWEEN_QUESTIONS
            if times := slurm.time_left_and_limit(self._slurm_job):
                left, limit = times
                margin = 60 * (self._launch.slurm_margin_in_mins or 0)
                self._stop_at = now + left - (margin or min(limit / 10, _LONGEST_DEFAULT_MARGIN))
        return now >= self._stop_at - self._longest_step


def announce(run: Run) -> None:
    """Tell the launcher about a planned run, so that it can restart it, on other hosts too."""
    heartbeat.expect_every(math.inf)  # after a rollback, the run is loaded again
    config, start = run.config, run.start
    saves = bool(config.checkpoint.save)
    for key in ("exit_duration_in_mins", "checkpoint_interval_in_mins"):
        if getattr(config.launch, key) and not saves:
            raise UserError(f"{key} needs save, the folder to save to")
    if saves:
        _check_progress_is_there(run)
    factor = math.gcd(*(stage.batch_size for stage, _ in run.stages_ahead()))
    micro = None if config.training.train_micro_batch_size_per_gpu == "auto" else run.batching.micro
    launcher_events.tell(
        launcher_events.Planned(saves, start.counters.step, start.batch_size, factor, micro)
    )


def _check_progress_is_there(run: Run) -> None:
    """Refuse a restart that finds no checkpoint: a missing mount looks like an empty folder."""
    given = launch_arguments.received
    if not given:
        return
    if not run.is_saved and run.start.counters.step < given.saved_step:
        raise UserError(
            f"save: this run has saved step {given.saved_step}, but {run.config.checkpoint.save} "
            "holds no checkpoint. Mount the file system that has it, or name that folder."
        )
    launch_arguments.received = replace(given, saved_step=0)  # a script may go on to another run


class Preemption(Callback):
    """Turns signals and time limits into requests to save and stop, and sets the heartbeat's pace.

    A process has one, as a context manager around all of training. After such a stop, leaving the
    context raises `Preempted`.
    """

    def __init__(self, stragglers: Stragglers, time_limits: TimeLimits) -> None:
        self._stragglers, self._time_limits = stragglers, time_limits
        self._consensus: StopConsensus | None = None
        self._handlers: dict[int, Any] = {}
        self._signal = self._reason = 0
        self._stop_text: str | None = None
        self._began = time.monotonic()

    def __enter__(self) -> "Preemption":
        self._was_watched = launcher_events.activity.is_watched
        launcher_events.activity.is_watched = True
        return self

    def on_start(self, trainer: Trainer) -> None:
        self._config = trainer.config
        if not self._consensus:
            trainer.model.module.register_forward_hook(heartbeat.beat)  # in evaluations too
            self._consensus = StopConsensus(self._vote)
            self._consensus.start(self._stragglers.is_due, self._stragglers.compare)
            if threading.current_thread() is threading.main_thread():
                caught = [n for n in SAVING_SIGNALS if signal.getsignal(n) != signal.SIG_IGN]
                self._handlers = {number: signal.signal(number, self._catch) for number in caught}
            launcher_events.tell(launcher_events.Stepping(True))
        # Nothing is known of the first step yet, so it is measured against the start-up.
        heartbeat.expect_every(time.monotonic() - self._began)

    def after_step(self, trainer: Trainer) -> None:
        assert self._consensus is not None
        heartbeat.expect_every(time.monotonic() - trainer.step_began)
        decision = self._consensus.after_step(wants_to_stop=bool(self._signal))
        if decision.save:
            trainer.request_save()
        self._reason = self._reason or decision.stop  # kept through a rollback
        if self._reason:
            trainer.request_stop(self._cause, at_once=True)

    def on_exit(self, trainer: Trainer) -> None:
        if not trainer.has_ended:
            cause = self._cause if self._reason else trainer.stop_reason
            self._stop_text = f"stopped by {cause} after step {trainer.step}"

    def __exit__(
        self, kind: type | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        heartbeat.expect_every(math.inf)
        if self._consensus:
            self._consensus.close(_SECONDS_TO_EXIT_AFTER_AN_ERROR if error else None)
        launcher_events.activity.is_watched = self._was_watched
        is_preempted = self._reason and self._stop_text and not error
        for number, handler in self._handlers.items():
            # A late signal must not interrupt the exit, or change its status.
            signal.signal(number, signal.SIG_IGN if is_preempted else handler)
        if error:
            return
        if is_preempted:
            raise Preempted(self._halt())
        if self._stop_text:
            launcher_events.tell(launcher_events.Halted(0, self._stop_text))
        launcher_events.tell(launcher_events.Stepping(False))

    @property
    def _cause(self) -> str:
        return _REASONS.get(self._reason) or signal.Signals(self._reason).name

    def _halt(self) -> int:
        """Report the stop, requeue the job if it should be, and return the exit status."""
        saves = bool(self._config.checkpoint.save)
        status = PREEMPTED_STATUS if saves else 128 + self._reason
        outcome = "which is saved" if saves else "which is lost, since save is not set"
        text = f"{self._stop_text}, {outcome}"
        may_requeue = saves and self._config.launch.requeue
        requeues = may_requeue and self._reason in (_TIME_LIMIT, signal.SIGUSR1)
        launcher_events.tell(launcher_events.Halted(status, text, requeues))
        launcher_events.tell(launcher_events.Stepping(False))
        if not launcher_events.listener and self._consensus:
            if self._consensus.ranks.rank == 0:
                print_rank_0(text)
                job = slurm.job_id() if may_requeue else None
                if job and (requeues or slurm.is_being_preempted(job)):
                    slurm.requeue(job, print_rank_0)
            self._consensus.wait_for_all()  # another launcher may end all ranks once one has left
        return status

    def _catch(self, number: int, _: object) -> None:
        self._signal = self._signal or number
        if number == signal.SIGINT and not launcher_events.listener:
            signal.signal(number, signal.SIG_DFL)  # the second ends the process

    def _vote(self) -> Decision:
        assert self._consensus is not None
        if self._signal or self._consensus.ranks.rank:
            return Decision(self._signal)
        if self._time_limits.budget_is_spent():
            return Decision(_BUDGET)
        if self._time_limits.limit_is_near():
            return Decision(_TIME_LIMIT)
        return Decision(save=self._time_limits.take_save())
