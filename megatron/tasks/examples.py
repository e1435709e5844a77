"""A set of examples as token ids and targets, and the order in which a run reads it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import xxhash

from megatron.data.plan import DataPlan, SourcePlan, stage_of_sample
from megatron.data.shuffle import shuffled_range
from megatron.errors import UserError
from megatron.preprocessing.remote import Source
from megatron.tasks import ExampleTask, Record
from megatron.tasks.reading import TextEncoder, example_files, records_in
from megatron.tokenizer import Tokenizer


class Texts(NamedTuple):
    """A set's files, tokenized. The labels are still as the files have them."""

    tokens: np.ndarray
    """All texts concatenated, example by example."""
    lengths: np.ndarray
    """[examples, texts]."""
    records: list[Record]
    files: list[tuple[Source, int]]
    """Each file, and its number of examples."""
    cut: int
    """The number of truncated texts."""

    @classmethod
    def read(
        cls,
        paths: Sequence[str],
        task: ExampleTask,
        encoder: TextEncoder,
        stored: Sequence[SourcePlan],
    ) -> "Texts":
        """Read and tokenize the files. `stored` lists them as a resumed run's data plan does."""
        keys = list(dict.fromkeys(task.text_keys + task.target_keys))
        tokens, lengths, files = [], [], []
        records: list[Record] = []
        counts = (source.epoch_samples for source in stored)
        for path in example_files(paths, len(stored) or None):
            before = len(records)
            for block in records_in(path, keys, next(counts, None), task.target_keys):
                columns = [encoder.encode(block, key) for key in task.text_keys]
                sequences = list(chain.from_iterable(zip(*columns, strict=True)))
                tokens.append(np.fromiter(chain.from_iterable(sequences), np.uint32))
                lengths.append(np.reshape(list(map(len, sequences)), (len(block), -1)))
                records += [
                    Record(place, {key: values[key] for key in task.target_keys})
                    for place, values in block
                ]
            if len(records) == before:
                raise UserError(f"{path} holds no examples. Leave it out")
            files.append((path, len(records) - before))
        return cls(np.concatenate(tokens), np.concatenate(lengths), records, files, encoder.cut)


class Examples:
    """A set's token ids and targets."""

    def __init__(self, texts: Texts, task: ExampleTask) -> None:
        self._tokens, self._files = texts.tokens, texts.files
        self._edges = np.concatenate([[0], texts.lengths.cumsum()])
        self.lengths = texts.lengths
        self.targets = task.targets(texts.records)
        self.cut = texts.cut

    def __len__(self) -> int:
        return len(self.lengths)

    def sequences(self, indices: np.ndarray) -> list[np.ndarray]:
        """Return the token ids of all texts of these examples, in order."""
        return self._of_sequences(self._tokens, indices)

    def sources(self) -> Iterator[SourcePlan]:
        """Describe each file. Its fingerprint covers tokens and targets, not name or format."""
        first, edges = 0, self._edges[:: self.lengths.shape[1]]
        for path, count in self._files:
            own = slice(first, first + count)
            tokens = slice(int(edges[own.start]), int(edges[own.stop]))
            digest = xxhash.xxh3_128()
            for part in self._identifying(own, tokens):
                digest.update(part.tobytes())
            yield SourcePlan(
                prefix=str(path),
                fingerprint=digest.hexdigest(),
                documents=(0, count),
                tokens=tokens.stop - tokens.start,
                epoch_samples=count,
                weight=count / len(self),
                ordered_samples=0,
            )
            first += count

    def _identifying(self, examples: slice, tokens: slice) -> list[np.ndarray]:
        return [self._tokens[tokens], self.lengths[examples], self.targets[examples]]

    def _of_sequences(self, by_token: np.ndarray, indices: np.ndarray) -> list[np.ndarray]:
        texts, edges = self.lengths.shape[1], self._edges
        numbers = (indices[:, None] * texts + np.arange(texts)).ravel()
        return [by_token[edges[number] : edges[number + 1]] for number in numbers]


@dataclass(frozen=True)
class ExampleOrder:
    """An endless order of examples, reshuffled for each epoch. A batch may span two epochs."""

    examples: Examples
    task: ExampleTask
    plan: DataPlan

    def prepare(self, index: int) -> None:
        self.locate(np.array([index]))

    def locate(self, numbers: np.ndarray) -> np.ndarray:
        """Return the example index of each of one step's sample numbers."""
        stages, count = self.plan.stages(), len(self.examples)
        stage = stage_of_sample(stages, numbers.min())
        epochs, indices = np.divmod(numbers - stage.first_sample + stage.position, count)
        for epoch in np.unique(epochs).tolist():
            within = epochs == epoch
            indices[within] = _epoch_order(self.plan.seed, epoch, count)[indices[within]]
        return indices

    def shown(self, numbers: np.ndarray, tokenizer: Tokenizer) -> Iterator[dict[str, Any]]:
        """Describe one step's samples, for `deepy text`."""
        sources = self.plan.sets["train"].sources
        ends = np.cumsum([source.epoch_samples for source in sources])
        for index in self.locate(numbers):
            tokens = [ids.tolist() for ids in self.examples.sequences(index[None])]
            yield {
                "prefix": sources[ends.searchsorted(index, "right")].prefix,
                "text": "\n".join(map(tokenizer.detokenize, tokens)),
                "tokens": tokens,
                "targets": self.examples.targets[index].tolist(),
            }


@lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, count: int) -> np.ndarray:
    return shuffled_range(0, count, np.random.RandomState([seed, epoch]))
