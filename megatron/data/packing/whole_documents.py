"""The packings that never divide a document between samples."""

from abc import abstractmethod
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from functools import cached_property

import numpy as np
from numpy.random import RandomState

from megatron.data.cache import Arrays
from megatron.data.files.content import CHUNK, chunks
from megatron.data.files.labels import NO_ANSWER, LabelledFile
from megatron.data.files.token_file import Documents
from megatron.data.packing.base import WHOLE_EPOCHS, DocumentLosses, Order, Packing, Passage
from megatron.data.shuffle import shuffle, shuffled_range

ESTIMATED_FROM = 8192  # documents


class WholeDocuments(Packing):
    """A packing in which sample i is the documents `first[i] : first[i + 1]`, cut if too long."""

    @property
    def losses(self) -> DocumentLosses:
        file, cut, skipped, unanswered = self.corpus.file, 0, 0, 0
        for documents in self._all_documents():
            lengths, used = self.corpus.lengths_of(documents), self._used_lengths(documents)
            cut += int(np.count_nonzero((used > 0) & (used < lengths)))
            if isinstance(file, LabelledFile):
                unanswered += int(np.count_nonzero(file.answer_starts[documents] == NO_ANSWER))
                skipped += int(np.count_nonzero(used == 0))
            else:
                skipped += int(np.count_nonzero((used == 0) & (lengths > 0)))
        return DocumentLosses(cut, skipped - unanswered, unanswered)

    def read(self, order: Order, number: int, file: Documents) -> list[Passage]:
        sample, first = order.arrays["shuffle"].item(number), order.arrays["first"]
        documents = order.arrays["doc"][first[sample] : first[sample + 1]]
        return [[file.piece(i)[: self.seq_length + 1] for i in documents.tolist()]]

    def _all_documents(self) -> Iterator[np.ndarray]:
        stop = self.corpus.documents.stop
        return (np.arange(at, min(at + CHUNK, stop)) for at in self.corpus.documents[::CHUNK])

    def _used_lengths(self, documents: np.ndarray) -> np.ndarray:
        """The tokens of each document that a sample takes, or 0 if it is skipped."""
        file, lengths = self.corpus.file, self.corpus.lengths_of(documents)
        room = self.seq_length + 1
        used = np.where(lengths <= room, lengths, room if self.allow_chopped else 0)
        if isinstance(file, LabelledFile):
            used[file.answer_starts[documents] >= used] = 0
        return used

    def _usable(self, documents: np.ndarray) -> np.ndarray:
        parts = [chunk[self._used_lengths(chunk) > 0] for chunk in chunks(documents)]
        return np.concatenate([documents[:0], *parts])

    def _unread(self, parent: Order, given: int, random: RandomState) -> np.ndarray:
        """The usable documents that follow the first `given` samples."""
        if self.revision < WHOLE_EPOCHS:
            return self._usable(_documents_in(parent, slice(given, None)))
        # Also those that the epoch has skipped so far, as too long for its samples.
        is_unread = np.ones(len(self.corpus.file), bool)
        order: Order | None = parent
        while order is not None:
            is_unread[_documents_in(order, slice(given))] = False
            given, order = order.given, order.parent
        documents = self.corpus.document_ids()
        documents = self._usable(documents[is_unread[documents]])
        shuffle(documents, random)
        return documents


class SequentialPacking(WholeDocuments):
    """A packing that puts documents into samples in the order in which they come."""

    @abstractmethod
    def _firsts(self, documents: np.ndarray) -> np.ndarray:
        """The index of each sample's first document, and the end of the last sample."""

    def build_rest(self, parent: Order, given: int, random: RandomState) -> Arrays:
        documents = self._unread(parent, given, random)
        return self._order(documents, self._firsts(documents), shuffled_range(0, 0, random), random)

    @staticmethod
    def _order(
        documents: np.ndarray, first: np.ndarray, planned: np.ndarray, random: RandomState
    ) -> Arrays:
        """The planned samples, where GPT-NeoX stops, and then the rest of the last epoch."""
        rest = shuffled_range(len(planned), len(first) - 1, random)
        return {"doc": documents, "first": first, "shuffle": np.concatenate([planned, rest])}


class Unpacked(SequentialPacking):
    """One document a sample."""

    @cached_property
    def epoch_samples(self) -> int:
        used = map(self._used_lengths, self._all_documents())
        return sum(int(np.count_nonzero(lengths)) for lengths in used)

    def build_order(self, samples: int, random: RandomState) -> Arrays:
        planned = shuffled_range(0, samples, random)
        epochs = -(-samples // self.epoch_samples)
        documents = np.tile(self._usable(self.corpus.document_ids()), epochs)
        return self._order(documents, self._firsts(documents), planned, random)

    def _firsts(self, documents: np.ndarray) -> np.ndarray:
        return np.arange(len(documents) + 1)


class PackedUntilOverflow(SequentialPacking):
    """A packing in which shuffled documents fill a sample until the next would not fit."""

    @property
    def epochs_vary(self) -> bool:  # type: ignore[override]
        return self.revision > 1  # revision 1 cuts a further epoch off at `epoch_samples`

    @cached_property
    def _used_tokens(self) -> int:
        used = map(self._used_lengths, self._all_documents())
        return sum(int(lengths.sum(dtype=np.int64)) for lengths in used)

    @property
    def epoch_samples(self) -> int:
        return -(-self._used_tokens // (self.seq_length + 1))

    @property
    def mean_epoch_samples(self) -> float:
        """An estimate that includes padding, from packing documents drawn at random."""
        documents = self.corpus.documents
        drawn = documents.start + RandomState(0).randint(len(documents), size=ESTIMATED_FROM)
        lengths = self._used_lengths(self._usable(drawn))
        samples = len(_fill(lengths, self.seq_length + 1)) - 1
        return max(samples * self._used_tokens / max(int(lengths.sum()), 1), self.epoch_samples)

    def build_order(self, samples: int, random: RandomState) -> Arrays:
        planned = shuffled_range(0, samples, random)
        ids, epochs = self.corpus.document_ids(), []
        for _ in range(samples * (self.seq_length + 1) // self._used_tokens + 1):
            shuffle(ids, random)
            epochs.append(self._usable(ids))
        documents, size = np.concatenate(epochs), len(epochs[0])
        first = self._firsts(documents)
        if self.epochs_vary:  # padding may have left whole epochs over
            stop = max(-(-first.item(samples) // size), 1) * size
            documents, first = documents[:stop], np.append(first[first < stop], stop)
        return self._order(documents, first, planned, random)

    def _firsts(self, documents: np.ndarray) -> np.ndarray:
        room, parts, at = self.seq_length + 1, [np.zeros(1, np.int64)], 0
        while at < len(documents):
            chunk = documents[at : at + CHUNK + room]  # more documents than any sample holds
            first = _fill(self._used_lengths(chunk), room)
            is_last = at + len(chunk) == len(documents)
            parts.append(at + first[1 : None if is_last else -1])
            at = parts[-1].item(-1)
        return np.concatenate(parts)


def _documents_in(order: Order, samples: slice) -> np.ndarray:
    is_chosen = np.zeros(len(order), bool)
    is_chosen[order.arrays["shuffle"][samples]] = True
    return order.arrays["doc"][is_chosen.repeat(np.diff(order.arrays["first"]))]


def _fill(lengths: np.ndarray, room: int) -> np.ndarray:
    """The first document of each sample, and the end."""
    starts = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=starts[1:])
    # A sample that opens with document i is followed by one that opens with `jump[i]`.
    # Squaring the jumps doubles the known part of that chain, with no loop over samples.
    jump = starts.searchsorted(starts + room, side="right") - 1
    first = np.zeros(1, np.int64)
    while first[-1] < len(lengths):
        first, jump = np.concatenate([first, jump[first]]), jump[jump]
    return first[: first.searchsorted(len(lengths)) + 1]


class BestFit(WholeDocuments):
    """A packing in which each sample takes the longest document that still fits, until none does.

    An order is one epoch. All epochs have the same lengths in their samples, and so as many
    samples. Which document of a length goes where, and the order of the samples, are drawn anew.
    """

    @cached_property
    def epoch_samples(self) -> int:
        lengths = self._used_lengths(self._usable(self.corpus.document_ids()))
        return sum(repeats for _, repeats in _patterns(lengths, self.seq_length + 1))

    @property
    def default_weight(self) -> float:
        return self.epoch_samples

    def build_order(self, samples: int, random: RandomState) -> Arrays:
        return self._arranged(self._usable(self.corpus.document_ids()), random)

    def build_rest(self, parent: Order, given: int, random: RandomState) -> Arrays:
        return self._arranged(self._unread(parent, given, random), random)

    def _arranged(self, documents: np.ndarray, random: RandomState) -> Arrays:
        shuffle(documents, random)
        lengths = self._used_lengths(documents)
        slots, sizes = [lengths[:0]], [np.zeros(1, np.int64)]
        for pattern, repeats in _patterns(lengths, self.seq_length + 1):
            slots.append(np.tile(pattern, repeats))
            sizes.append(np.full(repeats, len(pattern)))
        placed = np.empty_like(documents)
        by_length = documents[lengths.argsort(kind="stable")]
        placed[np.concatenate(slots).argsort(kind="stable")] = by_length
        first = np.concatenate(sizes).cumsum()
        return {"doc": placed, "first": first, "shuffle": shuffled_range(0, len(first) - 1, random)}


def _patterns(lengths: np.ndarray, room: int) -> Iterator[tuple[list[int], int]]:
    """The lengths in a sample, and how many samples are alike. No loop runs over the documents."""
    left = np.bincount(lengths).tolist()
    available = [length for length, count in enumerate(left) if count]
    while available:
        taken: Counter[int] = Counter()
        free, stop = room, len(available)
        while stop := bisect_right(available, free, hi=stop):
            stop -= 1
            length = available[stop]
            taken[length] = min(left[length], free // length)
            free -= length * taken[length]
        repeats = min(left[length] // count for length, count in taken.items())
        for length, count in taken.items():
            left[length] -= count * repeats
            if not left[length]:
                del available[bisect_right(available, length) - 1]
        yield list(taken.elements()), repeats
