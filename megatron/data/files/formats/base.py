"""The base class of token file formats: ids end to end in one file, and an index in another."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from megatron.data.cache import Arrays
from megatron.data.files.content import chunks
from megatron.errors import UserError

LENGTH, OFFSET = np.dtype("<i4"), np.dtype("<i8")


class Index(NamedTuple):
    """Where each document lies in the file of ids."""

    dtype: np.dtype
    lengths: np.ndarray
    """In tokens."""
    offsets: np.ndarray
    """In bytes."""
    sequences: int
    """More than the documents, if the file stores these as sentences."""


class IndexFile(NamedTuple):
    """An index file that is to be read."""

    prefix: str
    path: str
    content: np.ndarray
    data_bytes: int
    """The size of the file of ids."""
    by_sequence: bool
    """Whether each sequence is to be a document."""
    cached: Callable[[Callable[[], Arrays]], Arrays]
    """Calls a function that derives arrays from `content`, or loads its earlier result."""


class TokenFormat(ABC):
    """A way to store token files. The endings, added to a prefix, name its files."""

    prefix_ending = ""
    """How the prefixes of this format end."""
    data_ending: str
    index_ending: str
    mask_ending: str | None = None
    """An optional file with a byte for each token, which is 0 where the token is not scored."""

    @abstractmethod
    def read_index(self, file: IndexFile) -> Index:
        """Read the index, or raise `UserError`."""

    def tokenizer_name(self, prefix: str) -> str | None:
        """The Hugging Face tokenizer that the files name as their maker, if any."""
        return None


def check_offsets(index: Index, path: str) -> None:
    """Check that each document starts where the one before it ends."""
    documents = end = 0
    for lengths, offsets in zip(chunks(index.lengths), chunks(index.offsets), strict=True):
        sizes = lengths.astype(OFFSET) * index.dtype.itemsize
        wrong = (sizes < 0) | (offsets != end + sizes.cumsum() - sizes)
        if wrong.any():
            raise corrupt_at(path, documents + int(wrong.argmax()))
        documents, end = documents + len(sizes), end + int(sizes.sum())


def documents_between(edges: np.ndarray, token_bytes: int, path: str) -> Arrays:
    """The `lengths` and `offsets` of the documents from each edge, in tokens, to the next."""
    lengths = np.diff(edges)
    if (wrong := (lengths < 0) | (lengths > np.iinfo(LENGTH).max)).any():
        raise corrupt_at(path, int(wrong.argmax()))
    return {"lengths": lengths.astype(LENGTH), "offsets": edges[:-1] * token_bytes}


def corrupt_at(path: str, document: int) -> UserError:
    return UserError(f"{path} is corrupt at document {document}. Copy or preprocess it again")
