"""The `example_files` data source: its examples, the head that they need, and its data plan."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

import numpy as np

from megatron.checkpoint import Checkpoint
from megatron.checkpoint.compatibility import describe_differences
from megatron.config import Config, Settings
from megatron.config.data import SPLITS, SplitName
from megatron.config.task import HEAD_KEYS, stored_head
from megatron.data import DataPlan
from megatron.data.corpora import blaming
from megatron.data.plan import SetPlan
from megatron.data.summary import SPLIT_TITLES
from megatron.errors import UserError
from megatron.tasks import ExampleTask, Record, task_of
from megatron.tasks.examples import ExampleOrder, Examples, Texts
from megatron.tasks.reading import TextEncoder
from megatron.tokenizer import Tokenizer
from megatron.training.data_loader import PackedBatches
from megatron.training.run_data import RunData, Shown

_KEYS_OF_LANGUAGE_MODELS = (
    "data_path",
    "weight_by_num_documents",
    "logit_z_loss",
    "moe_aux_loss_coeff",
    "moe_z_loss_coeff",
    "eval_iters_per_dataset",
    "valid_tokens",
    "valid_data_names",
    "eval_tasks",
    "char_level_ppl",
    "checkpoint_validation_with_forward_pass",
    "cuda_graphs",
)


@dataclass(frozen=True)
class ExampleData(RunData):
    """Example files, tokenized. `config` has all the keys of the head set."""

    loader = PackedBatches

    task: ExampleTask
    sets: dict[SplitName, Examples]

    @classmethod
    def open(
        cls,
        config: Config,
        tokenizer: Tokenizer,
        vocab_size: int,
        stated: Settings,
        stored: DataPlan | None,
    ) -> "ExampleData":
        """Read the files. Keys of the head that are not `stated` may be inferred again."""
        check_example_keys(config)
        texts: dict[SplitName, Texts] = {}
        for split in SPLITS if config.training.eval_iters else SPLITS[:1]:
            if paths := config.data.paths(split):
                with blaming(f"{split}_data_paths"):
                    before = stored.sets[split].sources if stored and split in stored.sets else ()
                    encoder = TextEncoder(tokenizer, config)
                    texts[split] = Texts.read(paths, task_of(config.task), encoder, before)
        config = with_head([each.records for each in texts.values()], config, stated)
        task = task_of(config.task)
        sets = {split: Examples(each, task) for split, each in texts.items()}
        return cls(config, tokenizer, vocab_size, task, sets)

    def plan(self, batch_size: int, resumed: Checkpoint | None) -> DataPlan:
        training, phases = self.config.training, self._phases(resumed)
        if not (training.train_iters or training.train_epochs):
            raise UserError("set train_iters or train_epochs")
        if training.train_epochs and not all(phase.only_skips for phase in phases):
            raise UserError("data_phases: with train_epochs a phase can only skip. Set train_iters")
        if self.task.compares_examples and batch_size < 2:
            name = self.config.task.objective.label
            raise UserError(f"{name} needs a train_batch_size of 2 or more")
        samples = (training.train_epochs or 0) * len(self.sets["train"])
        train_iters = training.train_iters or -(-samples // batch_size)
        sets = {split: _plan_set(split, examples) for split, examples in self.sets.items()}
        return self._plan_in_turn(sets, batch_size, train_iters, resumed)

    def show(self, plan: DataPlan, numbers: np.ndarray, length: int) -> Shown:
        return self.samples(plan, "train").shown(numbers, self.tokenizer)

    def samples(self, plan: DataPlan, split: SplitName) -> ExampleOrder:
        return ExampleOrder(self.sets[split], self.task, plan)

    def describe(self, plan: DataPlan) -> Iterator[str]:
        yield f"task: {self.task.description}"
        for split, examples in self.sets.items():
            line = (
                f"{SPLIT_TITLES[split]} data: {len(examples):,} examples, "
                f"{examples.lengths.sum():,} tokens; "
                f"{examples.cut:,} cut to seq_length ({plan.seq_length:,})"
            )
            epochs = plan.stages()[-1].stop_position / len(examples)
            yield line + f"; {epochs:,.2f} epochs" * (split == "train")


def check_same_head(config: Config, resumed: Checkpoint, is_own: bool) -> None:
    if changes := describe_differences(config.task.head, stored_head(resumed.settings)):
        remedy = "Restore it, or use another save folder" if is_own else "Set finetune: true"
        raise UserError(f"the task is not that of {resumed.location}: {changes[0]}. {remedy}.")


def with_head(sets: list[list[Record]], config: Config, stated: Settings) -> Config:
    """Infer the head's keys, but keep a checkpoint's head if the labels are its own."""
    training, *held_out = sets
    unstated = {key: None for key in HEAD_KEYS if key != "task" and not stated.values.get(key)}
    head = task_of(config.task.model_copy(update=unstated)).infer(training, list(chain(*held_out)))
    head = {key: value for key, value in head.items() if key != "task"}
    inferred = Config.from_settings(config.settings.updated(head, "the training labels"))
    kinds = {(c.task.problem_type, len(c.task.label_names or ())) for c in (config, inferred)}
    if len(kinds) == 1:
        with suppress(UserError):
            task_of(config.task).targets(training)
            return config
    return inferred


def _plan_set(split: SplitName, examples: Examples) -> SetPlan:
    sources = tuple(examples.sources())
    return SetPlan(
        key=f"{split}_data_paths", sources=sources, samples=len(examples), replayed=False
    )


def check_example_keys(config: Config) -> None:
    """Refuse the keys of language models' data, and a config that names no examples."""
    resolved, task = config.resolved(), config.task.objective.type
    labels = [
        f"{split}_label_data_paths" for split in SPLITS if not config.task.reward_paths(split)
    ]
    clashes = [key for key in (*_KEYS_OF_LANGUAGE_MODELS, *labels) if resolved.get(key)]
    clashes += [f"{split}_data_weights" for split in SPLITS if config.data.weights(split)[1:]]
    if config.data.sample_order == "neox":
        clashes.append("sample_order: neox")
    if config.training.curriculum_learning.enabled:
        clashes.append("curriculum_learning")
    for phase in config.data.data_phases or ():
        keys = ("train_data_paths", "train_data_weights", "seq_length")
        clashes += [f"{key} in data_phases" for key in keys if getattr(phase, key)]
    if clashes:
        raise UserError(f"task: {task} does not work with {', '.join(clashes)}. Switch that off.")
    if not (config.data.train_data_paths or config.task.pos_train_data_paths):
        raise UserError(f"task: {task} needs files of examples in train_data_paths")
