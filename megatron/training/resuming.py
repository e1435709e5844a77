"""What a run that carries on takes from its checkpoint, and what it may not contradict."""

from megatron.checkpoint import Checkpoint, Progress
from megatron.checkpoint.compatibility import describe_differences
from megatron.checkpoint.lora import stored_lora
from megatron.config import Config, OptimConfig, Schedule
from megatron.errors import UserError


def carry_on(source: Checkpoint, fresh: Progress, config: Config, is_own: bool) -> Progress:
    stored, location = source.progress, source.location
    assert stored is not None
    # Like `finetune`, this is about `load`: a restart must not throw the run's own state away.
    if config.checkpoint.no_load_optim and not is_own:
        return fresh.model_copy(
            update={"counters": stored.counters.model_copy(update={"updates": 0})}
        )
    if stored.optimizer_steps and stored.optimizer != fresh.optimizer:
        raise UserError(
            f"optimizer.type is {fresh.optimizer}, but {location} has the state of "
            f"{stored.optimizer}. Restore it, or load with no_load_optim: true into a new "
            "save folder."
        )
    wanted = fresh.schedule
    if source.settings.get("warmup", OptimConfig().warmup) == config.optim.warmup:
        wanted = _without_second_warmup(wanted, stored)
    schedule = _schedule(stored.schedule, wanted, config, location)
    return stored.model_copy(update={"schedule": schedule, "optimizer": fresh.optimizer})


def check_resumable(
    source: Checkpoint, start: Progress, config: Config, train_iters: int, is_own: bool
) -> None:
    model = config.model
    if changes := describe_differences(
        config.lora.function(model), stored_lora(source).function(model)
    ):
        raise UserError(
            f"the adapters differ from those in {source.location}: {'; '.join(changes)}. Restore "
            "that, or start a new run from those weights with finetune and a new save folder."
        )
    if not is_own and start.counters.step > train_iters:
        raise UserError(
            f"load: {source.location} is at step {start.counters.step}, past train_iters "
            f"({train_iters}). Raise that, or start at step 0 with finetune."
        )
    if start.optimizer_steps:
        source.tensors_with_optimizer(config.model)  # refused here, before the model is built


def _without_second_warmup(wanted: Schedule, stored: Progress) -> Schedule:
    """`warmup` is a share of the schedule, so it would begin again in a run that is extended."""
    steps = stored.schedule.warmup_iters
    kept = wanted.model_copy(update={"warmup_iters": steps})
    has_ended = steps <= stored.counters.updates
    would_begin_again = stored.counters.updates < wanted.warmup_iters
    was_kept_before = kept == stored.schedule
    return kept if has_ended and (would_begin_again or was_kept_before) else wanted


def _schedule(stored: Schedule, wanted: Schedule, config: Config, location: str) -> Schedule:
    if config.optim.use_checkpoint_lr_scheduler:
        return stored
    differences = describe_differences(wanted.model_dump(), stored.model_dump())
    if differences and not config.optim.override_lr_scheduler:
        raise UserError(
            f"the learning-rate schedule differs from that in {location}: "
            f"{'; '.join(differences)}. Set override_lr_scheduler: true to follow the config, or "
            "use_checkpoint_lr_scheduler: true to follow the checkpoint."
        )
    return wanted
