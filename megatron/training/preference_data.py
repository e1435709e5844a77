"""The `preference_files` data source, and its data loader."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from megatron.config import Config, Settings
from megatron.config.data import SPLITS, SplitName
from megatron.data import DataPlan
from megatron.data.corpora import blaming
from megatron.data.files.labels import scored_runs
from megatron.data.files.token_record import check_token_file
from megatron.engines.answer_batch import BOTH, AnswerBatch, AnswerPart, PackedAnswers
from megatron.engines.batch import MicroBatch, PackedBatch
from megatron.errors import UserError
from megatron.model.packing import Packed
from megatron.preprocessing.remote import Source
from megatron.runtime import heartbeat
from megatron.tasks import SequenceTask, task_of
from megatron.tasks.examples import ExampleOrder
from megatron.tasks.preferences import AnswerTask
from megatron.tasks.preferences.examples import Preference, Preferences, read_preferences
from megatron.tasks.preferences.records import AnswerEncoder
from megatron.tasks.preferences.token_files import names_token_files, token_files
from megatron.tasks.reading import example_files
from megatron.tokenizer import Tokenizer
from megatron.training.data_loader import DataLoader, balance_by_length
from megatron.training.example_data import ExampleData, check_example_keys, with_head
from megatron.training.run_data import Shown


class PreferenceBatches(DataLoader[ExampleOrder, AnswerBatch | PackedBatch]):
    """The loader of preferences. An example's sequences are in one micro-batch."""

    def _read(self, first_sample: int, length: int, stop: int | None) -> AnswerBatch | PackedBatch:
        examples, task = self.samples.examples, self.samples.task
        assert isinstance(examples, Preferences)
        numbers = first_sample + np.arange(self._batching.size)
        picked = self.samples.locate(numbers)
        is_paired = len(task.text_keys) == 2
        trained = BOTH if is_paired else slice(0, 1)
        lengths = examples.lengths[picked, trained].sum(1)
        groups = balance_by_length(lengths, self._batching.micro)[
            self._data.rank :: self._data.size
        ]
        mean = float(lengths.mean())
        if isinstance(task, SequenceTask):
            packs = []
            for slots in groups:
                sequences, targets = (
                    examples.sequences(picked[slots]),
                    examples.targets[picked[slots]],
                )
                packed = Packed(sequences, numbers[slots].repeat(2), examples.shares_prompts)
                packs.append(MicroBatch(packed, targets, slots))
            return PackedBatch(task, packs, mean)
        assert isinstance(task, AnswerTask)
        parts = [
            AnswerPart(
                slots,
                PackedAnswers(examples, picked[slots], trained, numbers[slots]),
                None if is_paired else PackedAnswers(examples, picked[slots], slice(1, 2)),
            )
            for slots in groups
        ]
        reference = None if examples.reference is None else examples.reference[picked]
        answer_lengths, targets = examples.answer_lengths[picked], examples.targets[picked]
        return AnswerBatch(task, parts, answer_lengths, targets, reference, mean)


@dataclass(frozen=True)
class PreferenceData(ExampleData):
    """Preference records or GPT-NeoX's token files, read into memory."""

    loader = PreferenceBatches  # type: ignore[assignment]

    sets: dict[SplitName, Preferences]  # type: ignore[assignment]

    @classmethod
    def open(
        cls,
        config: Config,
        tokenizer: Tokenizer,
        vocab_size: int,
        stated: Settings,
        stored: DataPlan | None,
    ) -> "PreferenceData":
        has_token_files = names_token_files(config)
        check_example_keys(config)
        config = _with_frozen_balancing_bias(with_head([[]], config, stated), stated)
        task, encoder = task_of(config.task), AnswerEncoder(tokenizer, config.task)
        rows = vocab_size or tokenizer.vocab_size
        check = partial(check_token_file, tokenizer=tokenizer, vocab_size=rows)
        # As in GPT-NeoX, a row of a token file has one more token, which is only a label.
        limit = config.seq_length + (has_token_files and config.task.objective.has_lm_head)
        sets, key = {}, "pos_{}_data_paths" if config.task.pos_train_data_paths else "{}_data_paths"
        for split in SPLITS if config.training.eval_iters else SPLITS[:1]:
            files: Iterable[tuple[Source, Iterable[Preference]]] = []
            with blaming(key.format(split)), heartbeat.phase("preparing"):
                if has_token_files:
                    files = token_files(config, split, check)
                elif any(config.task.paired_paths(split)) or config.task.reward_paths(split):
                    raise UserError(
                        "it names token files, and the training data does not. Use one kind"
                    )
                elif paths := config.data.paths(split):
                    listed = example_files(paths, None)
                    files = [(path, read_preferences(path, task, encoder)) for path in listed]
                if files:
                    sets[split] = Preferences(files, task, config, limit)
        return cls(config, tokenizer, vocab_size, task, sets)

    def show(self, plan: DataPlan, numbers: np.ndarray, length: int) -> Shown:
        examples, indices = self.sets["train"], self.samples(plan, "train").locate(numbers)
        trained = len(self.task.text_keys)
        for index, shown in zip(indices, super().show(plan, numbers, length), strict=True):
            tokens = shown["tokens"][:trained]
            pairs = zip(tokens, examples.scored(index[None]), strict=False)
            runs = [run for ids, on in pairs for run in scored_runs(np.where(on, ids, -1).tolist())]
            text = "\n".join(map(self.tokenizer.detokenize, tokens))
            answers = list(map(self.tokenizer.detokenize, runs))
            yield shown | {"text": text, "tokens": tokens, "answers": answers}

    def describe(self, plan: DataPlan) -> Iterator[str]:
        task, *lines = super().describe(plan)
        yield task
        for line, examples in zip(lines, self.sets.values(), strict=True):
            yield line + examples.describe_skipped()


def _with_frozen_balancing_bias(config: Config, stated: Settings) -> Config:
    """Freeze the routers' bias for DPO and KTO, unless `stated` gives it a rate.

    It would move the model away from its reference at any learning rate, whatever the loss says.
    """
    moves = config.model.moe_balancing_bias and config.task.objective.has_lm_head
    if moves and stated.values.get("moe_balancing_rate") is None:
        return config.updated(moe_balancing_rate=0.0)
    return config
