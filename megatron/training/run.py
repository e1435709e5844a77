"""Everything that can be settled about a run before any process starts."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from megatron.checkpoint import (
    Checkpoint,
    Counters,
    Faults,
    Lineage,
    Progress,
    check_same_model,
    config_with,
    own_progress,
    starting_point,
)
from megatron.checkpoint.locate import check_room_to_save, is_inside
from megatron.checkpoint.native.upload import as_own_upload
from megatron.checkpoint.new_head import with_head_for
from megatron.checkpoint.origin import origin_of, stored_origin
from megatron.checkpoint.vocabulary import fit_vocabulary
from megatron.config import (
    Batching,
    CheckpointConfig,
    Config,
    Layout,
    Settings,
    build_section,
)
from megatron.config.data import SplitName
from megatron.data import DataPlan, Samples, Stage
from megatron.data.plan import stage_at
from megatron.tasks.examples import ExampleOrder
from megatron.tokenizer import Tokenizer
from megatron.training.example_data import ExampleData, check_same_head
from megatron.training.rerun import (
    check_fixed_keys,
    check_load,
    check_optimizer_was_saved,
    check_steps_are_left,
)
from megatron.training.resuming import carry_on, check_resumable
from megatron.training.run_data import TokenData, batching_of


@dataclass(frozen=True)
class Run:
    config: Config
    layout: Layout
    batching: Batching
    """At the config's `seq_length`. Each stage derives its own from it."""
    tokenizer: Tokenizer
    vocab_size: int
    data: TokenData | ExampleData
    data_plan: DataPlan
    lineage: Lineage
    start: Progress
    source: Checkpoint | None
    """Where the weights come from, and the optimizer state that `start` counts steps of."""
    is_saved: bool
    """The starting state is already a checkpoint in `save`."""
    is_rerun: bool
    """An earlier job of this run wrote that state, to `save` or to `s3_path`."""
    faults: Faults
    """What was passed over on the way to `source`."""

    @property
    def train_iters(self) -> int:
        return self.data_plan.train_iters

    @cached_property
    def stages(self) -> list[Stage]:
        return self.data_plan.stages()

    def stage_at(self, step: int) -> Stage:
        return stage_at(self.stages, step)

    def stages_ahead(self) -> Iterator[tuple[Stage, range]]:
        """Each with those of its steps that are left."""
        for stage in self.stages:
            if steps := stage.steps[max(self.start.counters.step + 1 - stage.steps.start, 0) :]:
                yield stage, steps

    def batching_of(self, stage: Stage) -> Batching:
        return batching_of(stage, self.config, self.batching)

    def samples(self, split: SplitName, plan: DataPlan | None = None) -> Samples | ExampleOrder:
        return self.data.samples(plan or self.data_plan, split)


def plan_run(settings: Settings, world_size: int, faults: Faults | None = None) -> Run:
    """Check the config against the tokenizer, the data and the checkpoint."""
    saving = build_section(CheckpointConfig, settings)
    faults = {} if faults is None else faults
    own = own_progress(saving, faults)
    source = own or starting_point(saving, faults)
    earlier = own or as_own_upload(saving, source)
    origin = stored_origin(earlier) if earlier else origin_of(saving, source)
    if own:
        check_load(own, saving)
    config = config_with(settings, source)
    resumed = source.progress if source and (own or not saving.finetune) else None
    layout = config.parallel.layout(world_size)
    kept_size = resumed.batch_size if resumed else None
    batch_size = kept_size or config.training.batching(layout.data).size
    config, tokenizer, source = fit_vocabulary(config, source, resumes=bool(resumed))
    vocab_size = config.model.padded_vocab_size(tokenizer.vocab_size)
    if source:
        vocab_size = source.vocab_size
    if source and resumed:
        check_same_head(config, source, is_own=own is not None)

    data: TokenData | ExampleData = TokenData(config, tokenizer, vocab_size)
    if not config.task.is_lm:
        stated, stored = (config.settings, resumed.data_plan) if resumed else (settings, None)
        data = ExampleData.read(config, tokenizer, stated, stored)
    config = data.config
    if source:
        source = with_head_for(config, source)
        check_same_model(config, source, tokenizer.vocab_size, weights_only=not resumed)
    data_plan = data.plan(batch_size, source if own or not saving.finetune else None)
    start = Progress(
        counters=Counters(),
        batch_size=batch_size,
        schedule=config.optim.schedule(data_plan.train_iters),
        optimizer=config.optim.state_kind,
        optimizer_steps=0,
    )
    if source and resumed:
        start = carry_on(source, start, config, is_own=own is not None)
        check_fixed_keys(source, config, is_rerun=earlier is not None)
        check_resumable(source, start, config, data_plan.train_iters, is_own=own is not None)
    if earlier:
        check_steps_are_left(earlier, config, data_plan.train_iters)
        check_optimizer_was_saved(earlier, config, data_plan.train_iters)
    present = stage_at(data_plan.stages(), start.counters.step + 1)
    batching = config.training.batching(layout.data, kept_size, present.batch_size)

    lineage = Lineage(
        run_id=uuid.uuid4().hex,
        branched_at=saving.iteration,
        inherited=source.inherited(config.model) if source else {},
        generation=dict(source.generation) if source else {},
        origin=origin,
    )
    if earlier:
        lineage = earlier.manifest.lineage.model_copy(update={"origin": origin})
    run = Run(
        config=config,
        layout=layout,
        batching=batching,
        tokenizer=tokenizer,
        vocab_size=vocab_size,
        data=data,
        data_plan=data_plan,
        lineage=lineage,
        start=start,
        source=source,
        is_saved=bool(own or (resumed and source and is_inside(source, saving.save))),
        is_rerun=earlier is not None,
        faults=faults,
    )
    for stage, _ in run.stages_ahead():
        run.batching_of(stage)
    check_room_to_save(saving, range(start.counters.step + run.is_saved, run.train_iters + 1))
    return run
