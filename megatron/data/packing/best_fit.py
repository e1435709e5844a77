"""`pack_impl: best_fit`."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from functools import cached_property

import numpy as np
from numpy.random import RandomState

from megatron.data.cache import Arrays
from megatron.data.packing.base import Order
from megatron.data.packing.whole_documents import WholeDocuments
from megatron.data.shuffle import shuffle, shuffled_range


class BestFit(WholeDocuments):
    """Each sample takes the longest document that still fits, until none does.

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
