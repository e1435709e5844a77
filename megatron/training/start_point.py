"""Where a run starts: from scratch, from a checkpoint's weights, or from a resumed step."""

import math
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from megatron.checkpoint import (
    Checkpoint,
    CorruptCheckpoints,
    Lineage,
    NativeCheckpoint,
    Progress,
    check_same_model,
    own_progress,
    starting_point,
)
from megatron.checkpoint.compatibility import changed_entries, describe_differences
from megatron.checkpoint.lora import stored_lora
from megatron.checkpoint.mtp import missing_mtp_layers
from megatron.checkpoint.native.lookup import as_own_upload, is_inside
from megatron.checkpoint.new_head import WithNewHead, with_head_for
from megatron.checkpoint.origin import origin_of, stored_origin
from megatron.checkpoint.vocabulary import fit_vocabulary
from megatron.config import CheckpointConfig, Config, OptimConfig, Schedule, Settings
from megatron.errors import UserError
from megatron.optim.optimizer import learning_rate
from megatron.training.example_data import check_same_head
from megatron.training.rerun import (
    ADJUSTABLE_KEYS,
    check_fixed_keys,
    check_load,
    check_optimizer_was_saved,
    check_steps_are_left,
    values_now_and_stored,
)
from megatron.training.run_data import RunData, open_data


def find_start_point(saving: CheckpointConfig, faults: CorruptCheckpoints) -> "StartPoint":
    """Choose the start. Progress in `save` wins over `load`, even with `finetune`."""
    if own := own_progress(saving, faults):
        check_load(own, saving)
        return Resume(own, follows_data=True, is_saved=True, earlier=own, is_own=True)
    checkpoint = starting_point(saving, faults)
    if checkpoint is None:
        return StartPoint(None)
    if saving.finetune or checkpoint.progress is None:
        return FromWeights(checkpoint, follows_data=not saving.finetune)
    is_saved, earlier = is_inside(checkpoint, saving.save), as_own_upload(saving, checkpoint)
    return Resume(checkpoint, follows_data=True, is_saved=is_saved, earlier=earlier)


@dataclass(frozen=True)
class StartPoint:
    """A start from scratch. The subclasses start from a checkpoint."""

    checkpoint: Checkpoint | None
    follows_data: bool = False
    """Whether the run follows the checkpoint's sample order."""
    is_saved: bool = False
    """Whether the starting state is already a checkpoint in `save`."""
    earlier: NativeCheckpoint | None = None
    """The checkpoint, if an earlier job of this run wrote it, to `save` or `s3_path`."""

    @property
    def batch_size(self) -> int | None:
        """The global batch size that the run must keep, if any."""
        return None

    def fit(self, config: Config, settings: Settings) -> tuple["StartPoint", RunData]:
        """Open the data, and fit the checkpoint to the vocabulary and head that the data needs."""
        config, tokenizer, _ = fit_vocabulary(config, None, resumes=False)
        vocab_size = config.model.padded_vocab_size(tokenizer.vocab_size)
        return self, open_data(config, tokenizer, vocab_size, settings)

    def progress(self, fresh: Progress, config: Config, train_iters: int) -> Progress:
        """The starting counters, schedule and optimizer. `fresh` has those of step 0."""
        return fresh

    def lineage(self, config: Config, saving: CheckpointConfig) -> Lineage:
        checkpoint = self.checkpoint
        return Lineage(
            run_id=uuid.uuid4().hex,
            branched_at=saving.iteration,
            inherited=checkpoint.inherited(config.model) if checkpoint else {},
            generation=dict(checkpoint.generation) if checkpoint else {},
            origin=origin_of(saving, checkpoint),
        )

    def describe(self, config: Config, start: Progress) -> Iterator[str]:
        yield "starting from scratch"
        if config.lora.lora_rank:
            yield "warning: load is not set, so lora_rank freezes a model of random weights"


@dataclass(frozen=True)
class FromWeights(StartPoint):
    """A start at step 0 from a checkpoint's weights, with a fresh optimizer."""

    checkpoint: Checkpoint
    remarks: tuple[str, ...] = ()
    """How the weights that are read differ from what the files hold."""

    def fit(self, config: Config, settings: Settings) -> tuple[StartPoint, RunData]:
        config, tokenizer, checkpoint = fit_vocabulary(config, self.checkpoint, resumes=False)
        assert checkpoint
        data = open_data(config, tokenizer, checkpoint.vocab_size, settings)
        checkpoint = with_head_for(data.config, checkpoint)
        check_same_model(data.config, checkpoint, tokenizer.vocab_size, weights_only=True)
        return replace(self, checkpoint=checkpoint, remarks=(*self.checkpoint.remarks(),)), data

    def describe(self, config: Config, start: Progress) -> Iterator[str]:
        head = ["with a new head"] * isinstance(self.checkpoint, WithNewHead)
        source = ", ".join([self.checkpoint.location, *self.remarks, *head])
        yield f"starting from the weights of {source}"
        if new := missing_mtp_layers(config, self.checkpoint):
            yield f"it lacks {new} of the mtp_num_layers, which start from their initial values"


@dataclass(frozen=True)
class Resume(FromWeights):
    """A start from a checkpoint's step, with its optimizer, schedule and data position."""

    is_own: bool = False
    """Whether the checkpoint was found in `save`, and not through `load`."""

    @property
    def stored(self) -> Progress:
        assert self.checkpoint.progress
        return self.checkpoint.progress

    @property
    def batch_size(self) -> int | None:
        return self.stored.batch_size

    def fit(self, config: Config, settings: Settings) -> tuple[StartPoint, RunData]:
        checkpoint = self.checkpoint
        config, tokenizer, _ = fit_vocabulary(config, checkpoint, resumes=True)
        check_same_head(config, checkpoint, self.is_own)
        stored_plan = self.stored.data_plan
        data = open_data(config, tokenizer, checkpoint.vocab_size, config.settings, stored_plan)
        checkpoint = with_head_for(data.config, checkpoint)
        check_same_model(data.config, checkpoint, tokenizer.vocab_size, weights_only=False)
        return replace(self, checkpoint=checkpoint), data

    def progress(self, fresh: Progress, config: Config, train_iters: int) -> Progress:
        start = self._continued(fresh, config)
        check_fixed_keys(self.checkpoint, config, is_rerun=self.earlier is not None)
        self._check_resumable(start, config, train_iters)
        if self.earlier:
            check_steps_are_left(self.earlier, config, train_iters)
            check_optimizer_was_saved(self.earlier, config, train_iters)
        return start

    def lineage(self, config: Config, saving: CheckpointConfig) -> Lineage:
        if self.earlier is None:
            return super().lineage(config, saving)
        origin = stored_origin(self.earlier)
        return self.earlier.manifest.lineage.model_copy(update={"origin": origin})

    def describe(self, config: Config, start: Progress) -> Iterator[str]:
        if start.counters.step == 0:
            yield from super().describe(config, start)
            return
        fresh = "" if start.optimizer_steps else ", with a fresh optimizer"
        yield f"resuming from {self.checkpoint.location} at step {start.counters.step}{fresh}"
        values = values_now_and_stored(self.checkpoint, config, ADJUSTABLE_KEYS)
        for key, new, old in changed_entries(*values):
            yield f"{key} changed from {old} to {new}"

    def _continued(self, fresh: Progress, config: Config) -> Progress:
        stored, location = self.stored, self.checkpoint.location
        # Like `finetune`, this applies to `load`: a restart must not drop the run's own state.
        if config.checkpoint.no_load_optim and not self.is_own:
            counters = stored.counters.model_copy(update={"updates": 0})
            return fresh.model_copy(update={"counters": counters})
        if stored.optimizer_steps and stored.optimizer != fresh.optimizer:
            raise UserError(
                f"optimizer.type is {fresh.optimizer}, but {location} has the state of "
                f"{stored.optimizer}. Restore it, or load with no_load_optim: true into a new "
                "save folder."
            )
        wanted = fresh.schedule
        if config.training.cooldown_from:
            if not self.is_own:
                _check_at_peak(stored, wanted, location)
            # A schedule counts updates, which trail the steps after skipped ones or no_load_optim.
            end = stored.counters.updates + round(wanted.wsd_decay_iters)
            end = stored.schedule.lr_decay_iters if self.is_own else end
            wanted = wanted.model_copy(update={"lr_decay_iters": end})
        share = self.checkpoint.settings.get("warmup", OptimConfig().warmup)
        if share == config.optim.warmup and config.optim.warmup_steps is None:
            wanted = _without_second_warmup(wanted, stored)
        schedule = _schedule(stored.schedule, wanted, config, location)
        return stored.model_copy(update={"schedule": schedule, "optimizer": fresh.optimizer})

    def _check_resumable(self, start: Progress, config: Config, train_iters: int) -> None:
        source, model = self.checkpoint, config.model
        if changes := describe_differences(
            config.lora.fingerprint(model), stored_lora(source).fingerprint(model)
        ):
            raise UserError(
                f"the adapters differ from those in {source.location}: {'; '.join(changes)}. "
                "Restore that, or start a new run from those weights with finetune and a new "
                "save folder."
            )
        if missing_mtp_layers(config, source):
            raise UserError(
                f"{source.location} was trained without mtp_num_layers. Remove that, or start a "
                "new run from those weights with finetune and a new save folder."
            )
        if not self.is_own and start.counters.step > train_iters:
            raise UserError(
                f"load: {source.location} is at step {start.counters.step}, past train_iters "
                f"({train_iters}). Raise that, or start at step 0 with finetune."
            )
        if start.optimizer_steps:
            source.tensors_with_optimizer(model)  # raises now, before the model is built


def _check_at_peak(stored: Progress, cooldown: Schedule, location: str) -> None:
    """Refuse a cool-down that would begin with a jump in the learning rate."""
    rate = learning_rate(stored.schedule, torch.tensor(stored.counters.updates)).item()
    if not math.isclose(rate, cooldown.lr):
        raise UserError(
            f"cooldown_from: the learning rate at {location} is {rate:g}, but a cool-down falls "
            f"from the config's peak, {cooldown.lr:g}. Take a step at which the rate is constant: "
            "after the warm-up, with lr_decay_style constant or wsd."
        )


def _without_second_warmup(wanted: Schedule, stored: Progress) -> Schedule:
    """Keep a finished warm-up's length. `warmup` is a share, so an extended run would repeat it."""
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
