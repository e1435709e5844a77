"""Everything that can be settled about a run before any process starts."""

import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from megatron.checkpoint import (
    Checkpoint,
    Counters,
    Lineage,
    NativeCheckpoint,
    Progress,
    check_same_model,
    check_same_tokenizer,
    config_with,
    own_progress,
    starting_point,
)
from megatron.checkpoint.compatibility import describe_differences
from megatron.checkpoint.format import is_ours, step_folders
from megatron.config import (
    Batching,
    CheckpointConfig,
    Config,
    Layout,
    Schedule,
    Settings,
    build_section,
)
from megatron.data import DataPlan, plan_data, resume_plan
from megatron.errors import UserError
from megatron.tokenizer import Tokenizer, build_tokenizer

# They change what a step trains on, and the data plan does not hold them.
_DATA_KEYS = ("eod_mask_loss", "curriculum_learning")


@dataclass(frozen=True)
class Run:
    config: Config
    layout: Layout
    batching: Batching
    tokenizer: Tokenizer
    vocab_size: int
    data_plan: DataPlan
    lineage: Lineage
    start: Progress
    source: Checkpoint | None
    """Where the weights come from, and the optimizer state that `start` counts steps of."""
    is_saved: bool
    """The starting state is already a checkpoint in `save`."""

    @property
    def train_iters(self) -> int:
        return self.data_plan.train_iters


def plan_run(settings: Settings, world_size: int) -> Run:
    """Check the config against the tokenizer, the token files and the checkpoint."""
    saving = build_section(CheckpointConfig, settings)
    own = own_progress(saving)
    source = own or starting_point(saving)
    config = config_with(settings, source)
    resumed = source.progress if source and (own or not saving.finetune) else None
    layout = config.parallel.layout(world_size)
    batching = config.training.batching(layout.data, resumed.batch_size if resumed else None)
    tokenizer = build_tokenizer(config.tokenizer)
    vocab_size = config.model.padded_vocab_size(tokenizer.vocab_size)
    if source:
        check_same_model(config, source, tokenizer.vocab_size, weights_only=not resumed)
        check_same_tokenizer(tokenizer, config, source)
        vocab_size = source.vocab_size

    data_plan = _plan_data(config, batching, config.training.train_iters)
    start = Progress(
        counters=Counters(),
        batch_size=batching.size,
        schedule=config.optim.schedule(data_plan.train_iters),
        optimizer=config.optim.state_kind,
        optimizer_steps=0,
    )
    if source and resumed:
        # GPT-NeoX stores no plan, but its order follows from the length of the run.
        ordered_for = source.settings.get("train_iters") or config.training.train_iters
        stored_plan = resumed.data_plan or _plan_data(config, batching, ordered_for)
        data_plan = resume_plan(stored_plan, data_plan)
        start = _carry_on(resumed, start, config, source.location, is_own=own is not None)
        if changes := changes_since(source, config, _DATA_KEYS):
            raise UserError(
                f"the training data differs from that in {source.location}: {'; '.join(changes)}. "
                "Restore it, or start a new run from those weights with finetune."
            )
        if not own and start.counters.step > data_plan.train_iters:
            raise UserError(
                f"load: {source.location} is at step {start.counters.step}, past train_iters "
                f"({data_plan.train_iters}). Raise that, or start at step 0 with finetune."
            )
        if start.optimizer_steps:
            source.tensors_with_optimizer(config.model)  # refused here, before any rank starts

    lineage = Lineage(
        run_id=uuid.uuid4().hex,
        branched_at=saving.iteration,
        inherited=source.inherited(config.model) if source else {},
    )
    run = Run(
        config=config,
        layout=layout,
        batching=batching,
        tokenizer=tokenizer,
        vocab_size=vocab_size,
        data_plan=data_plan,
        lineage=own.manifest.lineage if own else lineage,
        start=start,
        source=source,
        is_saved=bool(own or (resumed and source and _is_inside(source, saving.save))),
    )
    _check_room_to_save(run)
    return run


def changes_since(checkpoint: Checkpoint, config: Config, keys: Iterable[str]) -> list[str]:
    """Only our own checkpoints store every key's resolved value."""
    if not isinstance(checkpoint, NativeCheckpoint):
        return []
    resolved = config.resolved()
    return describe_differences({key: resolved[key] for key in keys}, checkpoint.settings)


def _plan_data(config: Config, batching: Batching, train_iters: int | None) -> DataPlan:
    training = config.training
    return plan_data(
        config.data,
        seed=training.seed,
        seq_length=config.seq_length,
        batch_size=batching.size,
        train_iters=train_iters,
        train_epochs=training.train_epochs,
        eval_interval=training.eval_interval,
        eval_iters=training.eval_iters,
    )


def _carry_on(
    stored: Progress, fresh: Progress, config: Config, location: str, is_own: bool
) -> Progress:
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
    schedule = _schedule(stored.schedule, fresh.schedule, config, location)
    return stored.model_copy(update={"schedule": schedule, "optimizer": fresh.optimizer})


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


def _is_inside(checkpoint: Checkpoint, folder: str | None) -> bool:
    return bool(folder and Path(checkpoint.location).resolve().parent == Path(folder).resolve())


def _check_room_to_save(run: Run) -> None:
    saving = run.config.checkpoint
    first = run.start.counters.step + run.is_saved
    for step, folder in step_folders(Path(saving.save)).items() if saving.save else ():
        if first <= step <= run.train_iters and not is_ours(folder):
            raise UserError(
                f"save: {folder} was not written by deepy, and this run could need its name. "
                "Set save to a new folder."
            )
