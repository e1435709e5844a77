"""The callback that detects bad steps, and rolls back or stops after too many.

Every decision is a function of the losses and of counters that checkpoints store. So all ranks
make it at the same step, and a resume makes it again.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

from megatron.checkpoint import Counters, NativeCheckpoint, Progress
from megatron.checkpoint.native.run_store import Amendment
from megatron.config.data import DataPhase
from megatron.errors import UserError
from megatron.training.callbacks import health
from megatron.training.logging.records import Evaluation
from megatron.training.rerun import ADJUSTABLE_KEYS, changes_since
from megatron.training.run import Run
from megatron.training.trainer import Callback, Rollback, Trainer

_NEWEST_LOSS_WEIGHT = 0.05
_MOST_SKIPS_AT_A_STEP = 2
_KEYS_THAT_SHIFT_THE_LOSS = ("embedding_temperature", "hidden_dropout", "attention_dropout")
_LOWER_RATE = "a lower learning rate, with spike_threshold, or in bf16 if this is fp16"


class Guards(Callback):
    """Rolls back after a loss spike. Fails the run if it diverges, or skips too many steps."""

    def __init__(self) -> None:
        self._valid_loss: float | None = None

    def on_loss(self, trainer: Trainer, step: int, loss: float, skipped: bool) -> None:
        run, config, meter = trainer.run, trainer.config.guards, trainer.meter
        before = meter.last_read.model_copy(update={"step": step - 1})
        counters = meter.last_read.model_copy(update=judge(run, before, loss, skipped))
        meter.last_read, rules = counters, _rules(run)
        if rules.has_diverged(counters.health) and not rules.has_diverged(before.health):
            # Training continues, since the loss may come down again. `on_exit` decides.
            assert counters.health is not None
            detail = health.describe(counters.health)
            trainer.reporter.event(step, "diverged", detail)
            trainer.reporter.print(f"warning: the run has diverged by step {step}: {detail}")
        if config.spike_threshold and counters.bad_losses_in_a_row >= config.spike_steps:
            _roll_back(trainer, range(step - counters.bad_losses_in_a_row + 1, step + 1))
        if counters.skips_in_a_row >= config.max_skipped_steps:
            _fail(
                trainer,
                f"the loss or the gradients were not finite in {counters.skips_in_a_row} steps in "
                f"a row, up to step {step}. None of them was applied.",
            )

    def on_evaluation(self, trainer: Trainer, evaluation: Evaluation) -> None:
        if evaluation.final and evaluation.split == "valid":
            self._valid_loss = evaluation.loss

    def on_end(self, trainer: Trainer) -> None:
        _check_last_steps(trainer, tolerated=1)

    def on_exit(self, trainer: Trainer) -> None:
        """Check the final weights. Only a validation shows what the last update did to them."""
        if not trainer.has_ended:
            return
        if self._valid_loss is not None and not math.isfinite(self._valid_loss):
            _fail(trainer, f"the validation loss is not finite after step {trainer.step}.")
        _check_last_steps(trainer, tolerated=int(self._valid_loss is not None))
        record = trainer.counters().health
        if record and _rules(trainer.run).has_diverged(record):
            remedy = "a lower learning rate, or with divergence_threshold: 0 if the rise is meant"
            _fail(trainer, f"the run has diverged: {health.describe(record)}.", remedy)


def judge(run: Run, before: Counters, loss: float, skipped: bool) -> dict[str, Any]:
    """Return the guards' counters after one more step."""
    stage = run.stage_at(before.step + 1)
    has_new_data = stage.blend != run.stage_at(max(before.step, 1)).blend
    is_new_loss = has_new_data or _is_first_step_of_changed_loss(run, before)
    usual = None if is_new_loss else before.usual_loss
    highest = math.inf if usual is None else usual + (run.config.guards.spike_threshold or math.inf)
    is_good = math.isfinite(loss) and loss <= highest
    if is_good:
        usual = loss if usual is None else usual + _NEWEST_LOSS_WEIGHT * (loss - usual)
    return {
        "skips_in_a_row": before.skips_in_a_row + 1 if skipped else 0,
        "bad_losses_in_a_row": 0 if is_good else before.bad_losses_in_a_row + 1,
        "usual_loss": usual,
        "health": _rules(run).after_step(before, loss, stage.batch_size, is_new_loss),
    }


def is_worth_saving(counters: Counters) -> bool:
    """False after two bad losses in a row. One may come from its batch, not from the weights."""
    return counters.bad_losses_in_a_row < 2


def healthy_steps(counters: Counters, has_ended: bool) -> tuple[int, ...]:
    """The last steps from before the loss rose, and before it diverged. Rotation keeps both."""
    record = counters.health
    if record is None or (has_ended and record.before_rise + 1 == counters.step):
        return ()
    return (record.before_rise,) if has_ended else (record.before_rise, record.before_limit)


def trusted_step(run: Run, counters: Counters, has_ended: bool = False) -> int:
    """The last step that no later rollback can undo.

    A step's loss tests the weights of the step before.
    """
    config = run.config.guards
    if has_ended and not counters.bad_losses_in_a_row:
        return counters.step
    margin = config.spike_margin if config.spike_threshold else 1
    return max(counters.step - counters.bad_losses_in_a_row - margin, 0)


def _check_last_steps(trainer: Trainer, tolerated: int) -> None:
    """Fail if the run ends on bad steps. In fp16, an overflow only lowers the loss scale."""
    counters, is_scaled = trainer.counters(), trainer.config.precision.compute == "fp16"
    count = counters.non_finite_losses_in_a_row if is_scaled else counters.skips_in_a_row
    if count > tolerated:
        first = counters.step - count + 1
        detail = f"the loss or the gradients were not finite from step {first} to its end"
        _fail(trainer, f"the run has diverged: {detail}.")


def _fail(
    trainer: Trainer,
    cause: str,
    remedy: str = _LOWER_RATE,
    suspects: Sequence[int] = (),
    amend: Amendment | None = None,
) -> NoReturn:
    """Make the last good checkpoint the one to resume from, and stop the run.

    After a spike, it is from before the first of the steps `suspects` that has one before it.
    """
    run, saver, counters = trainer.run, trainer.saver, trainer.meter.last_read
    lasts = [step - 1 for step in suspects]
    last = lasts[0] if lasts else max(counters.step - counters.bad_losses_in_a_row - 1, 0)
    if counters.health:
        last = min(last, counters.health.before_limit)
    found = (saver.rewind(step, amend) for step in (last, *lasts))
    good = next((step for step in found if step is not None), None)
    trainer.reporter.print(*saver.messages())
    if good is None:
        where = " in a new save and log_dir," * (run.is_saved or saver.has_saved)
        raise UserError(
            f"{cause} No checkpoint is from before that. Start again{where} with {remedy}."
        )
    raise UserError(f"{cause} Resume from step {good}, the last good checkpoint, with {remedy}.")


def _rules(run: Run) -> health.Rules:
    # The choices of a language model, of a contrastive loss and of a classifier.
    classes = max(run.vocab_size, run.start.batch_size, len(run.config.task.label_names or ()))
    chance = None if run.config.task.problem_type == "regression" else math.log(classes)
    return health.Rules(run.config.guards.divergence_threshold, chance)


def _is_first_step_of_changed_loss(run: Run, before: Counters) -> bool:
    if run.source is None or before.step != run.start.counters.step:
        return False
    return bool(changes_since(run.source, run.config, _KEYS_THAT_SHIFT_THE_LOSS))


def _roll_back(trainer: Trainer, spike: range) -> NoReturn:
    """Rewind `save` to before the spike, and mark the batches around the spike as skipped.

    Which batches are skipped does not depend on which checkpoint the run goes back to.
    """
    run, config = trainer.run, trainer.config.guards
    cause = f"the loss spiked in steps {spike.start} to {spike[-1]}"
    last = spike[-1] + config.spike_margin
    # A run that was just given spike_threshold may have no checkpoint older than its start.
    firsts = (_first_suspect_step(trainer, spike), min(run.start.counters.step + 1, spike.start))
    skips = run.data_plan.rollbacks
    if (tries := sum(skip.step == firsts[0] for skip in skips)) >= _MOST_SKIPS_AT_A_STEP:
        _fail(
            trainer,
            f"{cause}. Skipping batches at step {firsts[0]} has failed {tries} times.",
            "a lower learning rate, or a higher spike_margin if a long stretch of the data is bad",
            firsts,
            partial(_without_skips_at, firsts[0]),
        )
    if len(skips) >= config.max_rollbacks:
        _fail(
            trainer,
            f"{cause}. The run has rolled back {len(skips)} times (max_rollbacks).",
            "a lower learning rate, or a higher spike_margin and max_rollbacks",
            firsts,
        )
    # An override applies again, and without it the checkpoint keeps the schedule that was good.
    schedule = {} if run.config.optim.override_lr_scheduler else {"schedule": run.start.schedule}
    for first in firsts:
        skip = DataPhase(step=first, skip_steps=last + 1 - first)
        plan = run.data_plan.model_copy(update={"rollbacks": (*skips, skip)})
        amend = partial(Progress.model_copy, update={"data_plan": plan, **schedule})
        if (step := trainer.saver.rewind(first - 1, amend)) is not None:
            batches = f"the batches of steps {first} to {last}"
            if tries:
                batches = f"{skip.skip_steps} more batches from step {first}"
            detail = f"{cause}: back to step {step}, and on without {batches}"
            trainer.reporter.event(first, "rolled_back", detail)
            trainer.reporter.print(f"warning: {detail}", *trainer.saver.messages())
            raise Rollback
    raise UserError(
        f"{cause}, and save has no intact checkpoint from before them to roll back to. Remove "
        "spike_threshold to continue as it is."
    )


def _first_suspect_step(trainer: Trainer, spike: range) -> int:
    """The first step that a rollback undoes."""
    run = trainer.run

    def was_trained_otherwise(saved: NativeCheckpoint) -> bool:
        has_other_schedule = saved.manifest.progress.schedule != run.start.schedule
        return has_other_schedule or bool(changes_since(saved, run.config, ADJUSTABLE_KEYS))

    # Across a phase or an earlier skip, steps and batches no longer count alike.
    first = max(spike.start - run.config.guards.spike_margin, run.stage_at(spike.start).steps[0])
    # The steps before a change of config cannot be repeated as they were. They stay, if the next
    # loss showed their weights to be good. Rotation keeps every checkpoint within the margin.
    changed = trainer.saver.newest_step(first, was_trained_otherwise)
    return changed + 1 if changed is not None and changed + 1 < spike.start else first


def _without_skips_at(step: int, progress: Progress) -> Progress:
    """Give back the batches that were skipped in vain, unless the checkpoint is past that step."""
    if progress.data_plan is None or progress.counters.step >= step:
        return progress
    skips = tuple(skip for skip in progress.data_plan.rollbacks if skip.step != step)
    plan = progress.data_plan.model_copy(update={"rollbacks": skips})
    return progress.model_copy(update={"data_plan": plan})
