"""GPT-NeoX's token files: PREFIX.bin holds the ids end to end, PREFIX.idx where documents lie."""

import mmap
import resource
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from megatron.errors import UserError
from megatron.files import replacing

MAGIC = b"MMIDIDX\0\0"
OLD_MAGIC = b"TNTIDX\0\0"
VERSION = 1
HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, documents, boundaries
DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f4", 7: "<f8", 8: "<u2"}
LENGTH, OFFSET = np.dtype("<i4"), np.dtype("<i8")
FINGERPRINT_PROBES, PROBE_TOKENS = 16, 2048
WRITE_CHUNK = 1 << 18
OPEN_FILES = 1 << 16

Integers = Sequence[int] | np.ndarray


class TokenFile:
    """A memory-mapped .bin/.idx pair, checked on opening. `file[i]` is document i's tokens."""

    def __init__(self, prefix: str | Path) -> None:
        _allow_many_open_files()
        self.prefix = str(prefix)
        index = _map(f"{prefix}.idx")
        dtype, documents = _read_header(index, f"{prefix}.idx")
        self.lengths = np.frombuffer(index, LENGTH, documents, HEADER.size)
        self._offsets = np.frombuffer(index, OFFSET, documents, HEADER.size + self.lengths.nbytes)
        content = _map(f"{prefix}.bin")
        expected = int(self.lengths.sum(dtype=np.int64)) * dtype.itemsize
        if len(content) != expected:
            fault = "is cut short" if len(content) < expected else "does not belong to its index"
            raise UserError(
                f"{prefix}.bin {fault}: it has {len(content):,} bytes, and {prefix}.idx "
                f"describes {expected:,}. Copy or preprocess the pair again"
            )
        self._tokens = np.frombuffer(content, dtype)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, document: int) -> np.ndarray:
        start = self._offsets.item(document) // self._tokens.itemsize
        length = self.lengths.item(document)
        tokens = self._tokens[start : start + length]
        # Every document but the empty ones at the front starts past byte 0.
        if len(tokens) != length or (start == 0 and self.lengths[:document].any()):
            raise UserError(
                f"{self.prefix}.idx is damaged at document {document}. Copy or preprocess it again"
            )
        return tokens

    @cached_property
    def fingerprint(self) -> str:
        """A hash of every document's length and of tokens from all over the file."""
        digest = xxhash.xxh3_128(self.lengths.data)
        for probe in range(FINGERPRINT_PROBES):
            start = len(self._tokens) * probe // FINGERPRINT_PROBES
            digest.update(self._tokens[start : start + PROBE_TOKENS].astype("<i8").data)
        return digest.hexdigest()


def _allow_many_open_files() -> None:
    """Each source maps five files, and the usual soft limit of 1,024 is too low for a big blend."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < OPEN_FILES:
        with suppress(ValueError, OSError):
            wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _map(path: str) -> mmap.mmap | bytes:
    try:
        with Path(path).open("rb") as file:
            # An empty file cannot be mapped.
            return file.read(1) and mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise UserError(
            f"cannot read {path}: {error.strerror}. A data path is the prefix of a .bin/.idx "
            "pair from tools/datasets/preprocess_data.py, without the extension"
        ) from None


def _read_header(index: mmap.mmap | bytes, path: str) -> tuple[np.dtype, int]:
    """The tokens' type and the number of documents."""
    if index[: len(OLD_MAGIC)] == OLD_MAGIC:
        raise UserError(
            f"{path} is in the old TNTIDX format (data_impl lazy or cached), which is not "
            "supported. Preprocess the text again with tools/datasets/preprocess_data.py"
        )
    if len(index) < HEADER.size or index[: len(MAGIC)] != MAGIC:
        raise UserError(f"{path} is not a token index: it lacks the MMIDIDX header")
    _, version, code, documents, boundaries = HEADER.unpack_from(index)
    if version != VERSION or code not in DTYPES:
        raise UserError(f"{path} has version {version} and token type {code}, an unknown format")
    expected = HEADER.size + documents * LENGTH.itemsize
    expected += (documents + boundaries) * OFFSET.itemsize
    if len(index) < expected:
        raise UserError(
            f"{path} is cut short: it has {len(index):,} of {expected:,} bytes. "
            "Copy or preprocess it again"
        )
    return np.dtype(DTYPES[code]), documents


class TokenWriter:
    """Appends documents, and holds none of them in memory. `writing_token_file` makes one."""

    def __init__(self, content: BinaryIO, index: BinaryIO, vocab_size: int) -> None:
        self._content, self._index = content, index
        self._code = 8 if vocab_size < 65500 else 4
        self._dtype = np.dtype(DTYPES[self._code])
        self.documents = 0
        self.tokens = 0
        index.seek(HEADER.size)

    def append(self, tokens: Integers, lengths: Integers) -> None:
        """Add the documents of these lengths, whose tokens are given end to end."""
        self._content.write(np.ascontiguousarray(tokens, self._dtype).data)
        self._index.write(np.array(lengths, LENGTH).data)
        self.documents += len(lengths)
        self.tokens += len(tokens)

    def finish_index(self) -> None:
        """Follow the lengths with the byte offsets and boundaries that they imply."""
        index, offset = self._index, 0
        for first in range(0, self.documents, WRITE_CHUNK):
            end = index.tell()
            index.seek(HEADER.size + first * LENGTH.itemsize)
            count = min(WRITE_CHUNK, self.documents - first)
            lengths = np.frombuffer(index.read(count * LENGTH.itemsize), LENGTH)
            sizes = lengths.astype(OFFSET) * self._dtype.itemsize
            index.seek(end)
            index.write((offset + sizes.cumsum() - sizes).data)
            offset += int(sizes.sum())
        boundaries = self.documents + 1
        for first in range(0, boundaries, WRITE_CHUNK):
            index.write(np.arange(first, min(first + WRITE_CHUNK, boundaries), dtype=OFFSET).data)
        index.seek(0)
        index.write(HEADER.pack(MAGIC, VERSION, self._code, self.documents, boundaries))


@contextmanager
def writing_token_file(prefix: str | Path, vocab_size: int) -> Iterator[TokenWriter]:
    """The pair appears only if the block succeeds, the index last."""
    index_path = Path(f"{prefix}.idx")
    index_path.parent.mkdir(parents=True, exist_ok=True)
    with (
        replacing(index_path) as index_scratch,
        replacing(Path(f"{prefix}.bin")) as content_scratch,
        index_scratch.open("w+b") as index,
        content_scratch.open("wb") as content,
    ):
        writer = TokenWriter(content, index, vocab_size)
        yield writer
        writer.finish_index()
        # A kill between the two renames must not leave an old index beside new tokens.
        index_path.unlink(missing_ok=True)


def write_token_file(prefix: str | Path, documents: Iterable[Integers], vocab_size: int) -> None:
    with writing_token_file(prefix, vocab_size) as writer:
        for document in documents:
            writer.append(document, [len(document)])
