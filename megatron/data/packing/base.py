"""The base class of packings, and the corpora and orders that they work on."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.random import RandomState

from megatron.config.data import SampleOrder
from megatron.data.cache import Arrays
from megatron.data.files.content import Content
from megatron.data.files.token_file import Documents

WHOLE_EPOCHS = 3
REVISIONS: dict[SampleOrder, int] = {"neox": 2, "whole_epochs": WHOLE_EPOCHS}
"""Versions of the orders and their caches. Runs that the first release began keep 1."""

Passage = list[Content]
"""Tokens that follow each other, as one piece for each document."""


@dataclass(frozen=True)
class Corpus:
    """A range of a token file's documents."""

    file: Documents
    documents: range

    @cached_property
    def tokens(self) -> int:
        return int(self.lengths.sum(dtype=np.int64))

    @property
    def lengths(self) -> np.ndarray:
        return self.file.lengths[self.documents.start : self.documents.stop]

    def lengths_of(self, documents: np.ndarray) -> np.ndarray:
        """The documents' lengths, gathered as bytes: unaligned numbers triple NumPy's time."""
        lengths = self.file.lengths
        return lengths.view(f"V{lengths.itemsize}").take(documents).view(lengths.dtype)

    def document_ids(self) -> np.ndarray:
        dtype = np.int32 if self.documents.stop < 2**31 else np.int64
        return np.arange(self.documents.start, self.documents.stop, dtype=dtype)


@dataclass(frozen=True)
class Order:
    """A sample order: whole epochs, or the unread part of a `parent` of another length."""

    arrays: Arrays
    seq_length: int
    inputs: list[object]
    """All that the arrays depend on."""
    parent: "Order | None" = None
    given: int = 0
    """The number of the parent's samples that were read."""

    def __len__(self) -> int:
        return len(self.arrays["shuffle"])


class DocumentLosses(NamedTuple):
    """The counts of documents that are cut or skipped."""

    cut: int = 0
    too_long: int = 0
    """Skipped under `allow_chopped: false`, or because the cut would leave no answer."""
    unanswered: int = 0
    """Skipped, as they have no scored label."""


class Packing(ABC):
    """A rule that makes samples of up to `seq_length` + 1 tokens from a corpus."""

    epochs_vary = False
    """An epoch may have more than `epoch_samples`."""

    def __init__(self, corpus: Corpus, seq_length: int, allow_chopped: bool, revision: int) -> None:
        self.corpus = corpus
        self.seq_length = seq_length
        self.allow_chopped = allow_chopped
        self.revision = revision

    @property
    @abstractmethod
    def epoch_samples(self) -> int:
        """The least number of samples that one pass over the documents gives."""

    @property
    def mean_epoch_samples(self) -> float:
        """The mean number of samples in a pass, which may be an estimate."""
        return self.epoch_samples

    @property
    def default_weight(self) -> float:
        """The corpus's relative share of a blend that has no weights."""
        return 1.0

    @property
    def losses(self) -> DocumentLosses:
        return DocumentLosses()

    @abstractmethod
    def build_order(self, samples: int, random: RandomState) -> Arrays:
        """An order of whole epochs. Its `shuffle` has an entry for each of `samples` or more."""

    def build_epoch(self, skip: int, random: RandomState) -> Arrays:
        """An order of one epoch, whose first `skip` tokens ended the sample before it."""
        return self.build_order(0 if self.epochs_vary else self.epoch_samples, random)

    @abstractmethod
    def build_rest(self, parent: Order, given: int, random: RandomState) -> Arrays:
        """An order of what follows the first `given` samples of `parent`."""

    @abstractmethod
    def read(self, order: Order, number: int, file: Documents) -> list[Passage]:
        """A sample. The last token of each passage but the last is only a label."""
