"""A run: its config, checked against the tokenizer, the data and the checkpoint."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from megatron.checkpoint import (
    Checkpoint,
    CorruptCheckpoints,
    Counters,
    Lineage,
    Progress,
    config_with,
)
from megatron.checkpoint.locate import check_room_to_save
from megatron.config import Batching, CheckpointConfig, Config, Layout, Settings, build_section
from megatron.config.data import SplitName
from megatron.data import DataPlan, Stage
from megatron.data.corpora import blaming
from megatron.data.plan import stage_at
from megatron.data.validation import with_validation_size
from megatron.engines import ShardedModel
from megatron.engines.batch import StepBatch
from megatron.errors import UserError
from megatron.tokenizer import Tokenizer
from megatron.training.budget import in_steps
from megatron.training.data_loader import DataLoader
from megatron.training.run_data import RunData, Shown, stored_plan
from megatron.training.start_point import StartPoint, find_start_point


@dataclass(frozen=True)
class Run:
    """Everything about a run that is known before the model is built."""

    config: Config
    layout: Layout
    batching: Batching
    """The batching at the config's `seq_length`. Each stage derives its own from it."""
    tokenizer: Tokenizer
    vocab_size: int
    data: RunData
    data_plan: DataPlan
    lineage: Lineage
    start_point: StartPoint
    start: Progress
    faults: CorruptCheckpoints
    """The corrupt checkpoints that were skipped."""
    callback_states: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The callbacks' saved state, once `start_run` has read it. Each callback takes its own out."""
    follows_rollback: bool = False
    """Whether this process has trained the same model already."""

    @property
    def source(self) -> Checkpoint | None:
        """The checkpoint with the starting weights and, on resume, the optimizer state."""
        return self.start_point.checkpoint

    @property
    def is_saved(self) -> bool:
        return self.start_point.is_saved

    @property
    def is_rerun(self) -> bool:
        return self.start_point.earlier is not None

    @property
    def train_iters(self) -> int:
        return self.data_plan.train_iters

    @cached_property
    def stages(self) -> list[Stage]:
        return self.data_plan.stages()

    @property
    def tokens(self) -> int:
        """The whole run's tokens, counting every sample at its full length."""
        return sum(len(stage.steps) * stage.batch_size * stage.seq_length for stage in self.stages)

    def stage_at(self, step: int) -> Stage:
        return stage_at(self.stages, step)

    def stages_ahead(self) -> Iterator[tuple[Stage, range]]:
        """Each stage that has steps left, with those steps."""
        for stage in self.stages:
            if steps := stage.steps[max(self.start.counters.step + 1 - stage.steps.start, 0) :]:
                yield stage, steps

    def batching_of(self, stage: Stage) -> Batching:
        """A stage's batching. A stage that does not suit the model or the layout is refused."""
        config = self.config
        with blaming(f"data_phases, step {stage.steps.start}"):
            if stage.seq_length != config.seq_length:
                config.updated(seq_length=stage.seq_length)
            return self.batching.resized(stage.batch_size, stage.seq_length / config.seq_length)

    def samples(self, split: SplitName, plan: DataPlan | None = None) -> Any:
        return self.data.samples(plan or self.data_plan, split)

    def loader(
        self,
        split: SplitName,
        model: ShardedModel,
        plan: DataPlan | None = None,
        batching: Batching | None = None,
    ) -> DataLoader:
        """This rank's data loader for a split, by default with the run's plan and batching."""
        samples = self.samples(split, plan)
        samples.prepare(0)
        return self._loader(split, samples, batching or self.batching, model)

    def _loader(
        self, split: SplitName, samples: Any, batching: Batching, model: ShardedModel
    ) -> DataLoader:
        loader = self.data.loader(samples, batching, model.mesh.data, model.device)
        loader.teacher = model.teacher if split == "train" else None
        return loader

    def training_batches(self, model: ShardedModel) -> Iterator[StepBatch]:
        """The batch of every step that is left. The sample order is built before this returns."""
        samples, curriculum = self.samples("train"), self.config.training.curriculum_learning
        samples.prepare(self.start.counters.samples)

        def stream() -> Iterator[StepBatch]:
            for stage, steps in self.stages_ahead():
                loader = self._loader("train", samples, self.batching_of(stage), model)
                lengths = (curriculum.length(step, stage.seq_length) for step in steps)
                yield from loader.stream(stage.first_sample_of(steps.start), lengths)

        return stream()

    def show_step(self, step: int) -> Shown:
        """The samples that a step trains on, for `deepy text`."""
        if not 1 <= step <= self.train_iters:
            raise UserError(f"--step is {step}, and the run has the steps 1 to {self.train_iters}")
        stage = self.stage_at(step)
        length = self.config.training.curriculum_learning.length(step, stage.seq_length)
        numbers = stage.first_sample_of(step) + np.arange(stage.batch_size)
        return self.data.show(self.data_plan, numbers, length)


def plan_run(settings: Settings, world_size: int, faults: CorruptCheckpoints | None = None) -> Run:
    """Check the config against the tokenizer, the data and the checkpoint."""
    saving = build_section(CheckpointConfig, settings)
    faults = {} if faults is None else faults
    with blaming("cooldown_from") if settings.values.get("cooldown_from") else nullcontext():
        found = find_start_point(saving, faults)
    config = config_with(settings, found.checkpoint)
    layout = config.parallel.layout(world_size)
    batch_size = found.batch_size or config.training.batching(layout.data).size
    point, data = found.fit(config, settings)
    config = data.config
    data_plan = _plan_data(data, batch_size, point.checkpoint if point.follows_data else None)
    fresh = Progress(
        counters=Counters(),
        batch_size=batch_size,
        schedule=config.optim.schedule(data_plan.train_iters),
        optimizer=config.optim.state_kind,
        optimizer_steps=0,
    )
    start = point.progress(fresh, config, data_plan.train_iters)
    present = stage_at(data_plan.stages(), start.counters.step + 1)
    run = Run(
        config=config,
        layout=layout,
        batching=config.training.batching(layout.data, point.batch_size, present.batch_size),
        tokenizer=data.tokenizer,
        vocab_size=data.vocab_size,
        data=data,
        data_plan=data_plan,
        lineage=found.lineage(config, saving),  # of the stored checkpoint, not the fitted one
        start_point=point,
        start=start,
        faults=faults,
    )
    for stage, _ in run.stages_ahead():
        run.batching_of(stage)
    check_room_to_save(saving, range(start.counters.step + run.is_saved, run.train_iters + 1))
    return run


def _plan_data(data: RunData, batch_size: int, resumed: Checkpoint | None) -> DataPlan:
    stored, step = stored_plan(resumed)
    config = in_steps(data.config, batch_size, data.vocab_size, stored, step)
    plan = replace(data, config=config).plan(batch_size, resumed)
    return with_validation_size(plan, config.training, stored, step)
