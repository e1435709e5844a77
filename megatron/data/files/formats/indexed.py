"""The .bin/.idx pairs of GPT-NeoX, Megatron-LM and deepy.

After its header, an index has each sequence's length, each sequence's offset, and the boundaries:
the number of each document's first sequence. Megatron-LM may add a mode for each sequence, which
a language model does not use.
"""

import struct

import numpy as np

from megatron.data.cache import Arrays
from megatron.data.files.formats.base import (
    LENGTH,
    OFFSET,
    Index,
    IndexFile,
    TokenFormat,
    check_offsets,
    documents_between,
)
from megatron.errors import UserError

MAGIC = b"MMIDIDX\0\0"
OLD_MAGIC = b"TNTIDX\0\0"
VERSION = 1
HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, boundaries
SHORT_HEADER = struct.Struct("<9sQBQ")  # fairseq's, whose indexes have no boundaries
DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f4", 7: "<f8", 8: "<u2"}
_COMPARED_RUNS, _RUN_LENGTH = 16, 512


class IndexedDataset(TokenFormat):
    data_ending, index_ending = ".bin", ".idx"

    def read_index(self, file: IndexFile) -> Index:
        dtype, count, start, boundary_count = _read_header(file.content, file.path)
        lengths = np.frombuffer(file.content, LENGTH, count, start)
        offsets = np.frombuffer(file.content, OFFSET, count, start := start + lengths.nbytes)
        boundaries = np.frombuffer(file.content, OFFSET, boundary_count, start + offsets.nbytes)
        if dtype.kind == "f":  # Megatron-LM and GPT-NeoX give the two float codes to other widths
            other = np.dtype("<f8" if dtype.itemsize == 4 else "<f4")
            if lengths.sum(dtype=np.int64) * other.itemsize == file.data_bytes:
                dtype = other
        index = Index(dtype, lengths, offsets, count)
        if file.by_sequence or not _may_group_sequences(boundaries, count):
            return index
        joined = file.cached(lambda: _join_sequences(index, boundaries, file.path))
        return index._replace(lengths=joined["lengths"], offsets=joined["offsets"])


def _read_header(content: np.ndarray, path: str) -> tuple[np.dtype, int, int, int]:
    """The tokens' type, the number of sequences, the header's size and the number of boundaries."""
    head = content[: HEADER.size].tobytes()
    if head.startswith(OLD_MAGIC):
        raise UserError(
            f"{path} is in the old TNTIDX format (data_impl lazy or cached), which is not "
            "supported. Preprocess the text again with deepy preprocess"
        )
    if len(head) < HEADER.size or not head.startswith(MAGIC):
        raise UserError(f"{path} is not a token index: it lacks the MMIDIDX header")
    _, version, code, count, boundaries = HEADER.unpack(head)
    if version != VERSION or code not in DTYPES:
        raise UserError(f"{path} has version {version} and token type {code}, an unknown format")
    arrays = count * (LENGTH.itemsize + OFFSET.itemsize)
    if len(content) == SHORT_HEADER.size + arrays:
        return np.dtype(DTYPES[code]), count, SHORT_HEADER.size, 0
    expected = HEADER.size + arrays + boundaries * OFFSET.itemsize
    if len(content) < expected:
        raise UserError(
            f"{path} is cut short: it has {len(content):,} of {expected:,} bytes. "
            "Copy or preprocess it again"
        )
    return np.dtype(DTYPES[code]), count, HEADER.size, boundaries


def _may_group_sequences(boundaries: np.ndarray, count: int) -> bool:
    """Whether the boundaries may put several sequences in a document, without reading them all.

    Scripts for GPT-NeoX, which ignores the boundaries, often end no document or only the last.
    """
    if len(boundaries) <= 2 or (boundaries[0], boundaries[-1]) != (0, count):
        return False
    starts = np.arange(_COMPARED_RUNS) * count // _COMPARED_RUNS
    places = np.minimum(np.add.outer(starts, np.arange(_RUN_LENGTH)), count)
    return len(boundaries) != count + 1 or bool((boundaries[places] != places).any())


def _join_sequences(index: Index, boundaries: np.ndarray, path: str) -> Arrays:
    check_offsets(index, path)
    starts = np.zeros(len(index.lengths) + 1, OFFSET)
    np.cumsum(index.lengths, dtype=OFFSET, out=starts[1:])
    is_edge = np.zeros(len(starts), bool)  # an empty document repeats a boundary
    is_edge[boundaries.clip(0, len(index.lengths))] = True
    return documents_between(starts[is_edge], index.dtype.itemsize, path)
