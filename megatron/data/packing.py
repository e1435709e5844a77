"""The three values of `pack_impl`: how documents become samples, in GPT-NeoX's order.

The order is defined by the calls made on a `RandomState`, whose stream NumPy never changes.
"""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np
from numpy.random import RandomState

from megatron.config.data import PackImpl
from megatron.data.cache import Arrays
from megatron.data.token_file import TokenFile


class Packing(ABC):
    """Makes samples of up to `seq_length` + 1 tokens from a run of a file's documents."""

    def __init__(
        self, file: TokenFile, documents: range, seq_length: int, allow_chopped: bool
    ) -> None:
        self.file = file
        self.documents = documents
        self.seq_length = seq_length
        self.allow_chopped = allow_chopped
        self.lengths = file.lengths[documents.start : documents.stop]

    @cached_property
    def tokens(self) -> int:
        return int(self.lengths.sum(dtype=np.int64))

    @property
    @abstractmethod
    def epoch_samples(self) -> int:
        """How many samples one pass over the documents is sure to give."""

    @abstractmethod
    def build_order(self, samples: int, random: RandomState) -> Arrays:
        """An order of whole epochs. Its `shuffle` has an entry for each of `samples` or more."""

    @abstractmethod
    def read(self, order: Arrays, number: int) -> np.ndarray:
        """The tokens of a sample of that order."""

    def _document_ids(self) -> np.ndarray:
        return np.arange(self.documents.start, self.documents.stop, dtype=np.int32)


class Packed(Packing):
    """Windows on one stream of shuffled documents. Neighbours share a token."""

    @property
    def epoch_samples(self) -> int:
        return max(self.tokens - 1, 0) // self.seq_length

    def build_order(self, samples: int, random: RandomState) -> Arrays:
        epochs = samples * self.seq_length // self.tokens + 1
        documents = np.tile(self._document_ids(), epochs)
        random.shuffle(documents)
        ends = self.file.lengths[documents].astype(np.int64)
        np.cumsum(ends, out=ends)
        windows = (epochs * self.tokens - 1) // self.seq_length
        return {"doc": documents, "end": ends, "shuffle": _shuffled(0, windows, random)}

    def read(self, order: Arrays, number: int) -> np.ndarray:
        ends = order["end"]
        start = order["shuffle"].item(number) * self.seq_length
        stop = start + self.seq_length + 1
        place = int(ends.searchsorted(start, side="right"))
        pieces = []
        while start < stop:
            document, end = self.file[order["doc"].item(place)], ends.item(place)
            begin = end - len(document)
            pieces.append(document[start - begin : stop - begin])
            start, place = end, place + 1
        return np.concatenate(pieces)


class WholeDocuments(Packing):
    """Sample i is the documents from `first[i]` up to `first[i + 1]`, cut if one is too long."""

    def read(self, order: Arrays, number: int) -> np.ndarray:
        sample = order["shuffle"].item(number)
        documents = order["doc"][order["first"][sample] : order["first"][sample + 1]]
        return np.concatenate([self.file[i][: self.seq_length + 1] for i in documents.tolist()])

    def _used_lengths(self, lengths: np.ndarray) -> np.ndarray:
        """How many tokens of each document a sample takes: 0 for one that is skipped."""
        room = self.seq_length + 1
        return np.where(lengths <= room, lengths, room if self.allow_chopped else 0)

    def _usable(self, documents: np.ndarray) -> np.ndarray:
        return documents[self._used_lengths(self.file.lengths[documents]) > 0]

    @staticmethod
    def _order(
        documents: np.ndarray, first: np.ndarray, shuffle: np.ndarray, random: RandomState
    ) -> Arrays:
        """GPT-NeoX stops at the planned samples. The rest of the last epoch follows them here."""
        rest = _shuffled(len(shuffle), len(first) - 1, random)
        return {"doc": documents, "first": first, "shuffle": np.concatenate([shuffle, rest])}


class Unpacked(WholeDocuments):
    """One document a sample."""

    @cached_property
    def epoch_samples(self) -> int:
        return int(np.count_nonzero(self._used_lengths(self.lengths)))

    def build_order(self, samples: int, random: RandomState) -> Arrays:
        shuffle = _shuffled(0, samples, random)
        epochs = -(-samples // self.epoch_samples)
        documents = np.tile(self._usable(self._document_ids()), epochs)
        return self._order(documents, np.arange(len(documents) + 1), shuffle, random)


class PackedUntilOverflow(WholeDocuments):
    """Shuffled documents fill a sample until the next would not fit."""

    @cached_property
    def _used_tokens(self) -> int:
        return int(self._used_lengths(self.lengths).sum(dtype=np.int64))

    @property
    def epoch_samples(self) -> int:
        return -(-self._used_tokens // (self.seq_length + 1))

    def build_order(self, samples: int, random: RandomState) -> Arrays:
        room = self.seq_length + 1
        shuffle = _shuffled(0, samples, random)
        ids, epochs = self._document_ids(), []
        for _ in range(samples * room // self._used_tokens + 1):
            random.shuffle(ids)
            epochs.append(self._usable(ids))
        documents = np.concatenate(epochs)
        starts = np.zeros(len(documents) + 1, np.int64)
        np.cumsum(self._used_lengths(self.file.lengths[documents]), out=starts[1:])
        # A sample that opens with document i is followed by one that opens with `jump[i]`.
        # Squaring the jumps doubles the known part of that chain, with no loop over samples.
        jump = starts.searchsorted(starts + room, side="right") - 1
        first = np.zeros(1, np.int64)
        while first[-1] < len(documents):
            first, jump = np.concatenate([first, jump[first]]), jump[jump]
        first = first[: first.searchsorted(len(documents)) + 1]
        return self._order(documents, first, shuffle, random)


PACKINGS: dict[PackImpl, type[Packing]] = {
    "packed": Packed,
    "unpacked": Unpacked,
    "pack_until_overflow": PackedUntilOverflow,
}


def _shuffled(start: int, stop: int, random: RandomState) -> np.ndarray:
    numbers = np.arange(start, stop, dtype=np.uint32 if stop < 2**32 else np.int64)
    random.shuffle(numbers)
    return numbers
