"""`pack_impl: packed`."""

import numpy as np
from numpy.random import RandomState

from megatron.data.cache import Arrays
from megatron.data.files.content import chunks
from megatron.data.files.token_file import Documents
from megatron.data.packing.base import Order, Packing, Passage
from megatron.data.shuffle import shuffle, shuffled_range

STRIDE = 16  # an order stores where each run of this many documents ends


class PackedWindows(Packing):
    """Windows on one stream of shuffled documents. Neighbours share a token."""

    @property
    def epoch_samples(self) -> int:
        return max(self.corpus.tokens - 1, 0) // self.seq_length

    @property
    def mean_epoch_samples(self) -> float:
        return self.corpus.tokens / self.seq_length

    @property
    def _stride(self) -> int:
        return STRIDE if self.revision > 1 else 1

    def build_order(self, samples: int, random: RandomState) -> Arrays:
        tokens = self.corpus.tokens
        epochs = samples * self.seq_length // tokens + 1
        windows = (epochs * tokens - 1) // self.seq_length
        return self._stream(epochs, random) | {"shuffle": shuffled_range(0, windows, random)}

    def _stream(self, epochs: int, random: RandomState) -> Arrays:
        documents = self.corpus.document_ids()
        if epochs > 1:
            documents = np.tile(documents, epochs)
        shuffle(documents, random)
        sums = [
            np.add.reduceat(lengths, np.arange(0, len(lengths), self._stride), dtype=np.int64)
            for lengths in map(self.corpus.lengths_of, chunks(documents))
        ]
        return {"doc": documents, "end": np.concatenate(sums).cumsum()}

    def build_rest(self, parent: Order, given: int, random: RandomState) -> Arrays:
        """An order over a new stream of the unread windows, with neighbours joined again."""
        unread = np.sort(parent.arrays["shuffle"][given:])
        windows = len(unread) * parent.seq_length // self.seq_length
        return {"unread": unread, "shuffle": shuffled_range(0, windows, random)}

    def read(self, order: Order, number: int, file: Documents) -> list[Passage]:
        start = order.arrays["shuffle"].item(number) * self.seq_length
        epochs, spans = _spans_in_epochs(order, start, start + self.seq_length)
        return [self._passage(file, epochs, start, stop + 1) for start, stop in spans]

    def _passage(self, file: Documents, arrays: Arrays, start: int, stop: int) -> Passage:
        documents, ends = arrays["doc"], arrays["end"]
        run = int(ends.searchsorted(start, side="right"))
        place, end = run * self._stride, ends.item(run - 1) if run else 0
        pieces = []
        while end < stop:
            document = documents.item(place)
            begin, end, place = end, end + file.lengths.item(document), place + 1
            if end > start:
                pieces.append(file.piece(document)[max(start - begin, 0) : stop - begin])
        return pieces


class PackedEpochs(PackedWindows):
    """Windows on an endless stream of epochs, shuffled within each epoch.

    An order's last window runs over into the next epoch and is read last. So no token is left
    out, and none comes again before all have come. `bounds` holds where the order's first window
    starts, and how many tokens are left from there.
    """

    def build_order(self, samples: int, random: RandomState) -> Arrays:
        return self.build_epoch(0, random)

    def build_epoch(self, skip: int, random: RandomState) -> Arrays:
        return self._stream(1, random) | self._windows(skip, self.corpus.tokens - skip, random)

    def build_rest(self, parent: Order, given: int, random: RandomState) -> Arrays:
        unread = np.sort(parent.arrays["shuffle"][given:])
        tokens = len(unread) * parent.seq_length - self.overrun(parent)
        return {"unread": unread} | self._windows(0, tokens, random)

    def read(self, order: Order, number: int, file: Documents) -> list[Passage]:
        """A sample. The last one stops at the end of the epoch, and `head` gives the rest."""
        start = order.arrays["shuffle"].item(number) * self.seq_length
        stop = min(start + self.seq_length, order.arrays["bounds"].item(1))
        epoch, spans = _spans_in_epochs(order, start, stop)
        skip, end = epoch["bounds"].item(0), self.corpus.tokens
        return [self._passage(file, epoch, skip + a, min(skip + b + 1, end)) for a, b in spans]

    def head(self, order: Order, file: Documents) -> Passage:
        """The first tokens of an epoch, which complete the last sample of the one before."""
        return self._passage(file, order.arrays, 0, order.arrays["bounds"].item(0) + 1)

    @staticmethod
    def overrun(order: Order) -> int:
        """The number of input tokens that the last sample takes from the next epoch."""
        return len(order) * order.seq_length - order.arrays["bounds"].item(1)

    def _windows(self, skip: int, tokens: int, random: RandomState) -> Arrays:
        last = (tokens - 1) // self.seq_length
        shuffled = shuffled_range(0, last, random)
        windows = np.append(shuffled, shuffled.dtype.type(last))
        return {"bounds": np.array([skip, tokens]), "shuffle": windows}


def _spans_in_epochs(order: Order, start: int, stop: int) -> tuple[Arrays, list[tuple[int, int]]]:
    """The order that holds the documents, and where a span of `order` lies in its stream."""
    spans = [(start, stop)]
    while order.parent is not None:
        spans = _spans_in_parent(spans, order.arrays["unread"], order.parent.seq_length)
        order = order.parent
    return order.arrays, spans


def _spans_in_parent(
    spans: list[tuple[int, int]], unread: np.ndarray, width: int
) -> list[tuple[int, int]]:
    """Map spans in the stream of `unread` windows to the stream that those were cut from."""
    found: list[tuple[int, int]] = []
    for start, stop in spans:
        for place in range(start // width, (stop - 1) // width + 1):
            shift = (unread.item(place) - place) * width
            begin, end = max(start, place * width) + shift, min(stop, (place + 1) * width) + shift
            if found and found[-1][1] == begin:
                begin = found.pop()[0]
            found.append((begin, end))
    return found
