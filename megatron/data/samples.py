"""A split's token files, blended, as the numbered samples that a model trains on."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from megatron.config.data import DataConfig, SplitName
from megatron.data.blend import Blend
from megatron.data.cache import cache_beside
from megatron.data.files.content import RemoteArray
from megatron.data.files.joined import StalePart
from megatron.data.files.labels import IGNORED_LABEL, LabelledFile
from megatron.data.files.token_record import check_ids
from megatron.data.mapping import prefetch
from megatron.data.packing import Passage
from megatron.data.plan import (
    CorpusKey,
    DataPlan,
    Stage,
    corpus_keys,
    last_stages,
    replay_length,
    stage_of_sample,
)
from megatron.data.read_ahead import ReadAhead
from megatron.data.source import SamplePosition, Source
from megatron.storage.atomic import user_cache
from megatron.storage.object_cache import ObjectCache
from megatron.storage.paths import is_url

Positions = dict[CorpusKey, SamplePosition]
_T = TypeVar("_T")


class BlendedSources:
    """A blend and its sources, each of which continues where earlier blends left it."""

    def __init__(self, plan: DataPlan, stage: Stage, earlier: Positions, replayed: bool) -> None:
        self._earlier = earlier
        self._positions: Positions = {}
        weights = []
        for key, planned in zip(corpus_keys(stage.sources), stage.sources, strict=True):
            # In GPT-NeoX's blend, a source without weight can win a tie.
            if planned.weight or (stage.blend == 0 and plan.sample_order == "neox"):
                place = earlier.get(key)
                if place is None or place.source.seq_length != stage.seq_length:
                    place = SamplePosition(Source(plan, planned, stage.seq_length, place), 0)
                self._positions[key] = place
                weights.append(planned.weight)
        self._sources = [place.source for place in self._positions.values()]
        self._given = np.array([place.given for place in self._positions.values()])
        self._blend = Blend(weights, cache_beside(stage.sources[0].prefix, plan.data_cache_path))
        self._replay_lengths = None
        if replayed:
            self._replay_lengths = np.array([replay_length(s.epoch_samples) for s in stage.sources])

    def locate(self, positions: np.ndarray) -> list[SamplePosition]:
        if self._replay_lengths is None:
            chosen, numbers = self._blend.locate(positions)
        else:
            chosen, numbers = self._blend.locate(positions % self._replay_lengths.sum())
            numbers = numbers % self._replay_lengths[chosen]
        sources = [self._sources[index] for index in chosen.tolist()]
        return list(map(SamplePosition, sources, (self._given[chosen] + numbers).tolist()))

    def positions_at(self, position: int) -> Positions:
        """The position of every corpus so far, once the blend has reached `position`."""
        if self._replay_lengths is None:
            counts = self._blend.counts_before(position)
        else:
            position %= int(self._replay_lengths.sum())
            counts = self._blend.counts_before(position) % self._replay_lengths
        places = map(SamplePosition, self._sources, (self._given + counts).tolist())
        return self._earlier | dict(zip(self._positions, places, strict=True))

    def prepare(self) -> None:
        """Build or load the orders. Ranks take them in random order, and so share the work."""
        for source in random.SystemRandom().sample(self._sources, len(self._sources)):
            source.locate(0)

    def remote_bytes(self) -> int:
        """The size of the blend's objects in a store."""
        files = [source.file for source in self._sources]
        files += [file.labels for file in files if isinstance(file, LabelledFile)]
        files += [file.mask for file in files if file.mask is not None]
        parts = {part.data_path: part for file in files for part in file.parts if part.is_remote}
        return sum(part.tokens.nbytes for part in parts.values())


class Pieces(NamedTuple):
    """A batch's samples as passages. Only some rows have `labels` or `masks`."""

    places: list[SamplePosition]
    tokens: list[list[Passage]]
    labels: dict[int, list[Passage]]
    masks: dict[int, list[Passage]]

    @classmethod
    def at(cls, places: list[SamplePosition]) -> "Pieces":
        pieces = cls(places, [], {}, {})
        for row, (source, number) in enumerate(places):
            file = source.file
            pieces.tokens.append(source.read(number, file))
            if isinstance(file, LabelledFile):
                pieces.labels[row] = source.read(number, file.labels)
            if file.mask is not None:
                pieces.masks[row] = source.read(number, file.mask)
        passages = pieces.passages()
        prefetch(each for part in passages for each in part if isinstance(each, np.ndarray))
        return pieces

    def passages(self) -> list[Passage]:
        samples = (*self.tokens, *self.labels.values(), *self.masks.values())
        return [passage for sample in samples for passage in sample]


class Rows(NamedTuple):
    """Samples as int64 arrays of [samples, seq_length]."""

    tokens: np.ndarray
    labels: np.ndarray
    positions: np.ndarray | None = None
    """Position ids, which restart at each document and at the padding."""


class Samples:
    """A split as an endless sequence. `read` is a pure function; call it from one thread.

    With `eod`, what follows that token gets no label. `cache` is for files in an object store.
    """

    def __init__(
        self,
        plan: DataPlan,
        split: SplitName,
        vocab_size: int,
        eod: int | None = None,
        with_positions: bool = False,
        cache: ObjectCache | None = None,
    ) -> None:
        self._vocab_size, self._eod, self._with_positions = vocab_size, eod, with_positions
        self._plan, self._stages = plan, plan.stages(split)
        self._blends = [BlendedSources(plan, self._stages[0], {}, plan.sets[split].replayed)]
        sources = (source for stage in self._stages for source in stage.sources)
        self._read_ahead = None
        if any(is_url(source.prefix) or is_url(source.labels or "") for source in sources):
            self._read_ahead = ReadAhead(cache or object_cache(DataConfig()))

    def prepare(self, index: int) -> None:
        """Build or load the orders that are needed to read from sample `index` on."""
        blend = self._blend_of(stage_of_sample(self._stages, index))
        blend.prepare()
        if self._read_ahead:
            self._read_ahead.corpus_bytes = blend.remote_bytes()

    def locate(self, indices: np.ndarray) -> list[SamplePosition]:
        """Each sample's source and number there. All must be in one stage, as a step's are."""
        indices = np.asarray(indices, np.int64)
        stage = stage_of_sample(self._stages, indices.min())
        assert stage is stage_of_sample(self._stages, indices.max())
        return self._blend_of(stage).locate(indices - stage.first_sample + stage.position)

    def read(self, indices: np.ndarray) -> Rows:
        [rows] = self.read_each([indices])
        return rows

    def read_each(self, batches: Iterable[np.ndarray]) -> Iterator[Rows]:
        """Read batches in turn. For an object store, `batches` is consumed far ahead."""
        if not self._read_ahead:
            return (self._from_files(indices, self._rows) for indices in batches)
        coming = (self._from_files(indices, _detached) for indices in batches)
        return map(self._rows, self._read_ahead.fill((each, each.passages()) for each in coming))

    def _from_files(self, indices: np.ndarray, use: Callable[[Pieces], _T]) -> _T:
        """Use a batch's pieces, and check that their mapped files are as they were planned."""
        places = self.locate(indices)
        sources = {source for source, _ in places}
        while True:
            for source in sources:  # reading a mapped file that has shrunk would kill the process
                source.check_unchanged()
            with suppress(StalePart):
                result = use(Pieces.at(places))
                break
        for source in sources:  # no step may train on what was written meanwhile
            source.check_unchanged()
        return result

    def _rows(self, batch: Pieces) -> Rows:
        places, samples, answers, masks = batch
        length = places[0].source.seq_length
        # Spare columns take a sample's last token, and the start of what would follow it.
        tokens = np.zeros((len(places), length + 1), np.int64)
        labels = np.full((len(places), length), IGNORED_LABEL)
        starts = np.zeros((len(places), length + 2), np.int64) if self._with_positions else None
        for row, (source, _) in enumerate(places):
            at = 0
            for pieces in samples[row]:
                passage = np.concatenate(pieces)
                check_ids(source.file, passage.min().item(), passage.max().item(), self._vocab_size)
                tokens[row, at : at + len(passage)] = passage
                labels[row, at : at + len(passage) - 1] = passage[1:]
                if starts is not None:
                    starts[row, at:] = 0  # the passage before reached one token too far
                    edges = np.cumsum([at, *map(len, pieces)])
                    starts[row, edges] = edges
                at += len(passage) - 1
            if isinstance(source.file, LabelledFile):
                labels[row, :at] = self._targets(answers[row], source.file)
            if row in masks:
                is_scored = np.concatenate([np.concatenate(pieces)[1:] for pieces in masks[row]])
                labels[row, :at][is_scored == 0] = IGNORED_LABEL
        tokens = tokens[:, :length]
        if self._eod is not None:
            labels[tokens == self._eod] = IGNORED_LABEL
        if starts is None:
            return Rows(tokens, labels)
        positions = np.arange(length) - np.maximum.accumulate(starts, 1)[:, :length]
        return Rows(tokens, labels, positions)

    def _targets(self, passages: list[Passage], file: LabelledFile) -> np.ndarray:
        parts = []
        for pieces in passages:
            labels = np.concatenate(pieces).astype(np.int64)
            if self._with_positions:  # one example must not be asked to predict the next
                starts = np.cumsum([0, *map(len, pieces)])
                labels[starts[starts < len(labels)]] = IGNORED_LABEL
            parts.append(labels[1:])
        targets = np.concatenate(parts)
        check_ids(file.labels, 0, targets.max(initial=0).item(), self._vocab_size)
        return np.where(targets < 0, IGNORED_LABEL, targets)

    def _blend_of(self, stage: Stage) -> BlendedSources:
        while (known := len(self._blends)) <= stage.blend:
            ended, following = last_stages(self._stages)[known - 1 : known + 1]
            places = self._blends[-1].positions_at(ended.stop_position)
            self._blends.append(BlendedSources(self._plan, following, places, replayed=False))
        return self._blends[stage.blend]


def _detached(pieces: Pieces) -> Pieces:
    """Copy the pieces that are in mapped files, which may change before the batch is due."""
    for passage in pieces.passages():
        passage[:] = [each if isinstance(each, RemoteArray) else each.copy() for each in passage]
    return pieces


def object_cache(data: DataConfig) -> ObjectCache:
    folder = Path(data.object_cache_path or user_cache() / "objects")
    return ObjectCache(folder, int(data.object_cache_gib * 2**30))
