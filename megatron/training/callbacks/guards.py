"""Telling bad steps from good, and what a run does after too many.

Every verdict is a function of the losses and of counters that checkpoints store. So all ranks
reach it at the same step, and a resume reaches it again.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from megatron.checkpoint import Counters, Progress
from megatron.config import GuardConfig
from megatron.config.data import DataPhase
from megatron.errors import UserError
from megatron.training.callbacks import health
from megatron.training.callbacks.saving import Saver
from megatron.training.logging.reporting import Reporter
from megatron.training.rerun import changes_since
from megatron.training.run import Run

_NEWEST_LOSS_WEIGHT = 0.05
_KEYS_THAT_SHIFT_THE_LOSS = ("embedding_temperature", "hidden_dropout", "attention_dropout")
_LOWER_RATE = "a lower learning rate, with spike_threshold, or in bf16 if this is fp16"


class BadSteps(Exception):
    """Too many in a row, up to the step of `counters`."""

    def __init__(self, counters: Counters) -> None:
        self.counters = counters


class BadEnd(BadSteps):
    """The run has no step left, and its last weights are not sound."""

    def __init__(self, counters: Counters, cause: str, remedy: str = _LOWER_RATE) -> None:
        super().__init__(counters)
        self.cause, self.remedy = cause, remedy


class RolledBack(Exception):
    """The progress in `save` is now an earlier step, from which the run is to start again."""


def judge(run: Run, before: Counters, loss: float, skipped: bool) -> dict[str, Any]:
    """The guards' counters after one more step."""
    stage = run.stage_at(before.step + 1)
    has_new_data = stage.blend != run.stage_at(max(before.step, 1)).blend
    usual = None if has_new_data else before.usual_loss
    highest = math.inf if usual is None else usual + (run.config.guards.spike_threshold or math.inf)
    is_good = math.isfinite(loss) and loss <= highest
    if is_good:
        usual = loss if usual is None else usual + _NEWEST_LOSS_WEIGHT * (loss - usual)
    is_new_loss = has_new_data or _is_first_step_of_changed_loss(run, before)
    return {
        "skips_in_a_row": before.skips_in_a_row + 1 if skipped else 0,
        "bad_losses_in_a_row": 0 if is_good else before.bad_losses_in_a_row + 1,
        "usual_loss": usual,
        "health": _rules(run).after_step(before, loss, stage.batch_size, is_new_loss),
    }


def report_divergence(run: Run, before: Counters, after: Counters, reporter: Reporter) -> None:
    """Training goes on, since a loss may come down again. The verdict is at the end."""
    rules = _rules(run)
    if rules.has_diverged(after.health) and not rules.has_diverged(before.health):
        assert after.health is not None
        detail = health.describe(after.health)
        reporter.event(after.step, "diverged", detail)
        reporter.say(f"warning: the run has diverged by step {after.step}: {detail}")


def check(counters: Counters, config: GuardConfig) -> None:
    if _is_spike(counters, config) or counters.skips_in_a_row >= config.max_skipped_steps:
        raise BadSteps(counters)


def check_last_steps(run: Run, counters: Counters, tolerated: int) -> None:
    """At the end of the run. In fp16, overflowing gradients only lower the loss scale."""
    is_scaled = run.config.precision.compute == "fp16"
    count = counters.non_finite_losses_in_a_row if is_scaled else counters.skips_in_a_row
    if count > tolerated:
        first = counters.step - count + 1
        detail = f"the loss or the gradients were not finite from step {first} to its end"
        raise BadEnd(counters, f"the run has diverged: {detail}.")


def check_end(run: Run, counters: Counters, valid_loss: float | None) -> None:
    """Only a validation shows what the last update did, and can vouch for one bad last step."""
    if valid_loss is not None and not math.isfinite(valid_loss):
        raise BadEnd(counters, f"the validation loss is not finite after step {counters.step}.")
    check_last_steps(run, counters, tolerated=int(valid_loss is not None))
    if counters.health and _rules(run).has_diverged(counters.health):
        cause = f"the run has diverged: {health.describe(counters.health)}."
        remedy = "a lower learning rate, or with divergence_threshold: 0 if the rise is meant"
        raise BadEnd(counters, cause, remedy)


def is_worth_saving(counters: Counters) -> bool:
    """One bad loss may be its batch's fault. More point to the weights."""
    return counters.bad_losses_in_a_row < 2


def healthy_steps(counters: Counters, has_ended: bool) -> tuple[int, ...]:
    """The last steps from before the loss rose, and before it diverged. Rotation spares both."""
    record = counters.health
    if record is None or (has_ended and record.before_rise + 1 == counters.step):
        return ()
    return (record.before_rise,) if has_ended else (record.before_rise, record.before_limit)


def trusted_step(run: Run, counters: Counters, has_ended: bool = False) -> int:
    """The last step that no later verdict can go back behind.

    A step's loss vouches for the weights of the step before.
    """
    config = run.config.guards
    if has_ended and not counters.bad_losses_in_a_row:
        return counters.step
    margin = config.spike_margin if config.spike_threshold else 1
    return max(counters.step - counters.bad_losses_in_a_row - margin, 0)


@contextmanager
def recovering(run: Run, saver: Saver, reporter: Reporter) -> Iterator[None]:
    try:
        yield
    except BadSteps as bad:
        _recover(run, bad, saver, reporter)


def _recover(run: Run, bad: BadSteps, saver: Saver, reporter: Reporter) -> NoReturn:
    """Make a sound checkpoint the one to resume from. Then roll back to it, or stop."""
    config, counters = run.config.guards, bad.counters
    if isinstance(bad, BadEnd):
        cause, remedy = bad.cause, bad.remedy
    elif not _is_spike(counters, config):
        cause = (
            f"the loss or the gradients were not finite in {counters.skips_in_a_row} steps in a "
            f"row, up to step {counters.step}. None of them was applied."
        )
        remedy = _LOWER_RATE
    else:
        first = counters.step - counters.bad_losses_in_a_row + 1
        cause = f"the loss spiked in steps {first} to {counters.step}."
        if len(run.data_plan.rollbacks) < config.max_rollbacks:
            _roll_back(run, range(first, counters.step + 1), saver, reporter)
        cause += f" The run has rolled back {len(run.data_plan.rollbacks)} times (max_rollbacks)."
        remedy = "a lower learning rate, or a higher spike_margin and max_rollbacks"
    last = trusted_step(run, counters)
    sound = saver.rewind(min(last, counters.health.before_limit) if counters.health else last)
    reporter.say(*saver.news())
    if sound is None:
        where = " in a new save and log_dir," * (run.is_saved or saver.has_saved)
        raise UserError(
            f"{cause} No checkpoint is from before that. Start again{where} with {remedy}."
        )
    raise UserError(f"{cause} Resume from step {sound}, the last sound checkpoint, with {remedy}.")


def _rules(run: Run) -> health.Rules:
    # The choices of a language model, of a contrastive loss and of a classifier.
    classes = max(run.vocab_size, run.start.batch_size, len(run.config.task.label_names or ()))
    chance = None if run.config.task.problem_type == "regression" else math.log(classes)
    return health.Rules(run.config.guards.divergence_threshold, chance)


def _is_first_step_of_changed_loss(run: Run, before: Counters) -> bool:
    if run.source is None or before.step != run.start.counters.step:
        return False
    return bool(changes_since(run.source, run.config, _KEYS_THAT_SHIFT_THE_LOSS))


def _is_spike(counters: Counters, config: GuardConfig) -> bool:
    return bool(config.spike_threshold) and counters.bad_losses_in_a_row >= config.spike_steps


def _roll_back(run: Run, spike: range, saver: Saver, reporter: Reporter) -> None:
    """Which batches are skipped does not depend on which checkpoint the run goes back to."""
    margin = run.config.guards.spike_margin
    last = spike[-1] + margin
    # Across a phase or an earlier skip, steps and batches no longer count alike.
    wanted = max(spike.start - margin, run.stage_at(spike.start).steps[0])
    # A run that was just given spike_threshold may have no checkpoint older than its start.
    for first in (wanted, min(run.start.counters.step + 1, spike.start)):
        skip = DataPhase(step=first, skip_steps=last + 1 - first)
        plan = run.data_plan.model_copy(update={"rollbacks": (*run.data_plan.rollbacks, skip)})
        changes = {"data_plan": plan, "schedule": run.start.schedule}

        def amend(progress: Progress, changes: dict[str, Any] = changes) -> Progress:
            return progress.model_copy(update=changes)

        if (step := saver.rewind(first - 1, amend)) is not None:
            detail = (
                f"the loss spiked in steps {spike.start} to {spike[-1]}: back to step {step}, "
                f"and on without the batches of steps {first} to {last}"
            )
            reporter.event(first, "rolled_back", detail)
            reporter.say(f"warning: {detail}", *saver.news())
            raise RolledBack
    raise UserError(
        f"the loss spiked in steps {spike.start} to {spike[-1]}, and save has no whole checkpoint "
        "from before them to roll back to. Remove spike_threshold to carry on as it is."
    )
