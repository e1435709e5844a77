"""A rank's side of staying alive: signs of life, saving by the clock, and stopping together."""

import math
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from types import TracebackType
from typing import Any

from megatron import print_rank_0
from megatron.engines import ShardedModel
from megatron.engines.batch import StepBatch
from megatron.errors import PREEMPTED_STATUS, SAVING_SIGNALS, Preempted, UserError
from megatron.runtime import heartbeat, launch_arguments, launcher_events, slurm
from megatron.training.callbacks.stop_consensus import Decision, StopConsensus
from megatron.training.callbacks.stragglers import Stragglers
from megatron.training.callbacks.time_limits import TimeLimits
from megatron.training.run import Run

# Reasons to stop. The others are signals, whose numbers are lower.
_BUDGET, _TIME_LIMIT = 100, 101
_REASONS = {_BUDGET: "exit_duration_in_mins", _TIME_LIMIT: "Slurm's time limit"}
_SECONDS_TO_LEAVE_AFTER_A_FAULT = 2


def announce(run: Run) -> None:
    """As soon as it is planned: from here on the launcher can restart it, on other hosts too."""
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
    """A mount that is missing looks like an empty folder."""
    given = launch_arguments.received
    if not given:
        return
    if not run.is_saved and run.start.counters.step < given.saved_step:
        raise UserError(
            f"save: this run has saved step {given.saved_step}, but {run.config.checkpoint.save} "
            "holds no checkpoint. Mount the file system that has it, or name that folder."
        )
    launch_arguments.received = replace(given, saved_step=0)  # a script may go on to another run


class Preemption:
    """One for each process, around all of training. It ends in `Preempted` if `must_stop`."""

    def __init__(self) -> None:
        self.must_save = self.must_stop = False
        self._consensus: StopConsensus | None = None
        self._handlers: dict[int, Any] = {}
        self._signal = self._reason = 0
        self._step: int | None = None
        self._step_began = 0.0
        self._began = time.monotonic()
        self._longest_step = 0.0

    def __enter__(self) -> "Preemption":
        self._was_watched, launcher_events.activity.is_watched = (
            launcher_events.activity.is_watched,
            True,
        )
        return self

    def pace(
        self, run: Run, model: ShardedModel, batches: Iterable[StepBatch]
    ) -> Iterator[tuple[int, StepBatch]]:
        """Each batch with the number of its step, which lasts until `after_step`."""
        self._run = run
        if not self._consensus:
            self._begin(model)
        self._time_limits.note_save()
        asked_at = time.monotonic()
        first = run.start.counters.step + 1
        # Nothing is known of the first step yet, so it is measured against the start-up.
        heartbeat.expect_every(asked_at - self._began)
        for step, batch in enumerate(batches, first):
            self._step_began, launcher_events.activity.step = time.monotonic(), step
            heartbeat.beat()
            self._stragglers.begin_step(model, self._step_began - asked_at)
            yield step, batch
            asked_at = time.monotonic()
            if step > first:
                self._longest_step = max(self._longest_step, asked_at - self._step_began)
            if self.must_save:
                self._time_limits.note_save()

    def after_step(self, step: int) -> list[str]:
        """Settle `must_save` and `must_stop`, alike on all ranks. Returns lines to show."""
        assert self._consensus is not None
        heartbeat.expect_every(time.monotonic() - self._step_began)
        self._step = step
        self._stragglers.end_step()
        order = self._consensus.after_step(wants_to_stop=bool(self._signal))
        self._reason = self._reason or order.stop
        self.must_stop = bool(self._reason) and step < self._run.train_iters
        self.must_save = order.save or self._run.config.checkpoint.is_due(step)
        warnings = self._stragglers.warnings
        lines = [warnings.popleft() for _ in range(len(warnings))]
        return [*lines, f"stopping after step {step} ({self._cause})"] if self.must_stop else lines

    def __exit__(
        self, kind: type | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        heartbeat.expect_every(math.inf)
        if self._consensus:
            self._consensus.close(_SECONDS_TO_LEAVE_AFTER_A_FAULT if error else None)
        launcher_events.activity.is_watched = self._was_watched
        is_preempted = self.must_stop and not error
        for number, handler in self._handlers.items():
            # One that comes late must not cut short what is left, or change the status.
            signal.signal(number, signal.SIG_IGN if is_preempted else handler)
        if error:
            return
        if is_preempted:
            raise Preempted(self._halt())
        if self._step is not None and self._step < self._run.train_iters:
            launcher_events.tell(
                launcher_events.Halted(0, f"stopped by exit_interval after step {self._step}")
            )
        launcher_events.tell(launcher_events.Stepping(False))

    @property
    def _cause(self) -> str:
        return _REASONS.get(self._reason) or signal.Signals(self._reason).name

    def _halt(self) -> int:
        saves = bool(self._run.config.checkpoint.save)
        status = PREEMPTED_STATUS if saves else 128 + self._reason
        outcome = "which is saved" if saves else "which is lost, since save is not set"
        text = f"stopped by {self._cause} after step {self._step}, {outcome}"
        may_requeue = saves and self._run.config.launch.requeue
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

    def _begin(self, model: ShardedModel) -> None:
        model.module.register_forward_hook(heartbeat.beat)  # in evaluations too
        self._consensus = StopConsensus(self._wishes)
        self._stragglers = Stragglers(self._consensus.ranks, model.mesh.pipe.rank)
        config = self._run.config
        saving = config.checkpoint
        self._time_limits = TimeLimits(config.launch, bool(saving.save), saving.has_interval)
        self._consensus.start(self._stragglers.is_due, self._stragglers.compare)
        if threading.current_thread() is threading.main_thread():
            heeded = [n for n in SAVING_SIGNALS if signal.getsignal(n) != signal.SIG_IGN]
            self._handlers = {number: signal.signal(number, self._hear) for number in heeded}
        launcher_events.tell(launcher_events.Stepping(True))

    def _hear(self, number: int, _: object) -> None:
        self._signal = self._signal or number
        if number == signal.SIGINT and not launcher_events.listener:
            signal.signal(number, signal.SIG_DFL)  # the second ends the process

    def _wishes(self) -> Decision:
        assert self._consensus is not None
        if self._signal or self._consensus.ranks.rank:
            return Decision(self._signal)
        if self._time_limits.budget_is_spent():
            return Decision(_BUDGET)
        if self._time_limits.limit_is_near(self._longest_step):
            return Decision(_TIME_LIMIT)
        return Decision(save=self._time_limits.take_save())
