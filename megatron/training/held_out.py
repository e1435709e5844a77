"""Scoring a model on its validation or test set."""

import os
from itertools import repeat
from pathlib import Path

import numpy as np
import torch

from megatron.config.data import SplitName
from megatron.engines import TorchEngine
from megatron.engines.outputs import sequence_outputs
from megatron.training.data_loader import DataLoader
from megatron.training.logging.records import Evaluation
from megatron.training.run import Run

_SAMPLES_FOR_CHARACTER_RATE = 256


class TokenSet:
    """A held-out set of tokens. Each evaluation continues where the `earlier` ones stopped."""

    def __init__(self, run: Run, engine: TorchEngine, split: SplitName) -> None:
        self._run, self._engine, self._split = run, engine, split
        self._batches = run.loader(split, engine.model)
        self._datasets = self._open_datasets()

    def evaluate(self, step: int, earlier: int, final: bool) -> Evaluation:
        config = self._run.config
        count = config.training.eval_iters * self._run.data_plan.batch_size
        numbers = range(earlier * count, (earlier + 1) * count)
        metrics = self._means(self._batches, numbers)
        loss = metrics.pop("loss")
        cross_entropy = metrics.get("cross_entropy", loss)
        per_character = None
        if config.reporting.char_level_ppl:
            per_character = cross_entropy * self._tokens_per_character(numbers)
        by_dataset = {
            name: self._means(*dataset)["loss"] for name, dataset in self._datasets.items()
        }
        return Evaluation(
            step, self._split, final, loss, per_character, by_dataset, metrics, cross_entropy
        )

    def _means(self, batches: DataLoader, numbers: range) -> dict[str, float]:
        run = self._run
        lengths = repeat(run.config.seq_length, -(-len(numbers) // run.batching.size))
        return self._engine.evaluate_metrics(batches.stream(numbers.start, lengths, numbers.stop))

    def _open_datasets(self) -> dict[str, tuple[DataLoader, range]]:
        """Return a loader for each source of the set, and the samples to evaluate it on."""
        run, model, plan, split = self._run, self._engine.model, self._run.data_plan, self._split
        count = run.config.training.eval_iters_per_dataset * plan.batch_size
        sources = plan.sets[split].sources if count else ()
        names = _short_names([source.prefix for source in sources])
        return {
            name: (
                run.loader(split, model, plan.alone(split, source)),
                range(min(count, source.epoch_samples)),
            )
            for name, source in zip(names, sources, strict=True)
        }

    def _tokens_per_character(self, numbers: range) -> float:
        rows = self._batches.samples.read(np.array(numbers[:_SAMPLES_FOR_CHARACTER_RATE]))
        scored = [row[row >= 0].tolist() for row in rows.labels]
        characters = sum(len(self._run.tokenizer.detokenize(ids)) for ids in scored)
        return sum(map(len, scored)) / max(characters, 1)


class ExampleSet:
    """A held-out set of examples. Each evaluation scores every example once."""

    def __init__(self, run: Run, engine: TorchEngine, split: SplitName) -> None:
        samples = run.samples(split)
        self._task, self._examples = samples.task, samples.examples
        self._model, self._split = engine.model, split

    def evaluate(self, step: int, earlier: int, final: bool) -> Evaluation:
        examples = self._examples
        outputs = sequence_outputs(self._model, examples.sequences(np.arange(len(examples))))
        targets = torch.from_numpy(examples.targets)
        metrics = self._task.metrics(outputs.unflatten(0, examples.lengths.shape), targets)
        loss = metrics.pop("loss")
        metrics["examples"] = len(examples)
        return Evaluation(step, self._split, final, loss, None, {}, metrics)


def held_out_set(run: Run, engine: TorchEngine, split: SplitName) -> TokenSet | ExampleSet:
    kind = ExampleSet if run.config.task.objective.reads_examples else TokenSet
    return kind(run, engine, split)


def _short_names(prefixes: list[str]) -> list[str]:
    """Strip the folders that all prefixes share, so that the names survive moving the data."""
    paths = [os.path.abspath(prefix) for prefix in prefixes]  # noqa: PTH100  (links stay as named)
    shared = os.path.commonpath([Path(path).parent for path in paths]) if paths else ""
    return [os.path.relpath(path, shared) for path in paths]
