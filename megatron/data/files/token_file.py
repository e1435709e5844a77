"""GPT-NeoX's token files: PREFIX.bin holds the ids end to end, PREFIX.idx where documents lie."""

import ctypes
import mmap
import os
import resource
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import xxhash

from megatron.errors import UserError
from megatron.storage.atomic import replacing, scratch_folder, sync

MAGIC = b"MMIDIDX\0\0"
OLD_MAGIC = b"TNTIDX\0\0"
VERSION = 1
HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, documents, boundaries
DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f4", 7: "<f8", 8: "<u2"}
LENGTH, OFFSET = np.dtype("<i4"), np.dtype("<i8")
PROBES, PROBE_TOKENS = 16, 2048
WRITE_CHUNK = 1 << 18
OPEN_FILES = 1 << 16

Integers = Sequence[int] | np.ndarray
# `mmap.madvise` needs the mapping instead of a view on it, and holds the interpreter's lock.
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
CHUNK = 1 << 16  # a multiple of the windows' `STRIDE`


class TokenFile:
    """A memory-mapped .bin/.idx pair, checked on opening. `file[i]` is document i's tokens."""

    def __init__(self, prefix: str | Path) -> None:
        _allow_many_open_files()
        self.prefix = str(prefix)
        self.stamp = _stamp(self.prefix)  # first, so that it is never newer than what is mapped
        index = _map(f"{prefix}.idx")
        dtype, documents = _read_header(index, f"{prefix}.idx")
        self.lengths = np.frombuffer(index, LENGTH, documents, HEADER.size)
        self.offsets = np.frombuffer(index, OFFSET, documents, HEADER.size + self.lengths.nbytes)
        content = _map(f"{prefix}.bin")
        expected = int(self.lengths.sum(dtype=np.int64)) * dtype.itemsize
        if len(content) != expected:
            problem = "is cut short" if len(content) < expected else "does not belong to its index"
            raise UserError(
                f"{prefix}.bin {problem}: it has {len(content):,} bytes, and {prefix}.idx "
                f"describes {expected:,}. Copy or preprocess the pair again"
            )
        self.tokens = np.frombuffer(content, dtype)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, document: int) -> np.ndarray:
        start = self.offsets.item(document) // self.tokens.itemsize
        length = self.lengths.item(document)
        tokens = self.tokens[start : start + length]
        # Every document but the empty ones at the front starts past byte 0.
        if len(tokens) != length or (start == 0 and self.lengths[:document].any()):
            raise UserError(
                f"{self.prefix}.idx is corrupt at document {document}. Copy or preprocess it again"
            )
        return tokens

    def has_new_stamp(self) -> bool:
        """Whether the pair may have been written to. One that has moved away is still mapped."""
        return _stamp(self.prefix) not in (self.stamp, None)

    @property
    def fingerprint(self) -> str:
        """The file's identity in data plans and cached orders."""
        return self.sampled_hash

    @cached_property
    def sampled_hash(self) -> str:
        """A hash of every document's length and of tokens from all over the file."""
        digest = xxhash.xxh3_128(self.lengths.data)
        digest.update(self.probe().astype("<i8").data)
        return digest.hexdigest()

    def probe(self) -> np.ndarray:
        """Tokens from all over the file, few enough to read at once from a slow disk."""
        starts = (len(self.tokens) * probe // PROBES for probe in range(PROBES))
        runs = [self.tokens[start : start + PROBE_TOKENS] for start in starts]
        prefetch(runs)
        return np.concatenate(runs)


def _allow_many_open_files() -> None:
    """Raise the soft limit. Each source maps five files, so 1,024 is too few for a big blend."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < OPEN_FILES:
        with suppress(ValueError, OSError):
            wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _stamp(prefix: str) -> list[tuple[int, int, int]] | None:
    """The pair's sizes and times. A tool can set the mtime back, but not the ctime."""
    try:
        # pathlib would triple the time, and this runs at every step.
        stats = os.stat(f"{prefix}.bin"), os.stat(f"{prefix}.idx")  # noqa: PTH116
    except OSError:
        return None
    return [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]


def _map(path: str) -> mmap.mmap | bytes:
    try:
        with Path(path).open("rb") as file:
            # An empty file cannot be mapped.
            return file.read(1) and mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise UserError(
            f"cannot read {path}: {error.strerror}. A data path is the prefix of a .bin/.idx "
            "pair from deepy preprocess, without the extension"
        ) from None


def _read_header(index: mmap.mmap | bytes, path: str) -> tuple[np.dtype, int]:
    """The tokens' type and the number of documents."""
    if index[: len(OLD_MAGIC)] == OLD_MAGIC:
        raise UserError(
            f"{path} is in the old TNTIDX format (data_impl lazy or cached), which is not "
            "supported. Preprocess the text again with deepy preprocess"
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


def token_dtype(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size < 65500 else "<i4")


def record_path(prefix: str | Path) -> Path:
    return Path(f"{prefix}.meta.json")


class TokenCounts(NamedTuple):
    """A writer's totals so far, from which another writer can resume."""

    documents: int = 0
    tokens: int = 0
    largest_id: int = 0
    crc32: int = 0


class TokenWriter:
    """A writer that appends documents to two scratch files in `folder`, and buffers none."""

    def __init__(self, folder: Path, dtype: np.dtype, counts: TokenCounts | None = None) -> None:
        """Open the files. Given `counts`, resume there and drop what was written later."""
        self.counts = counts or TokenCounts()
        self._dtype = dtype
        folder.mkdir(parents=True, exist_ok=True)
        self._content, self._index = (
            _open_at(path, size) for path, size in scratch_sizes(folder, dtype, self.counts).items()
        )

    def append(self, tokens: Integers, lengths: Integers) -> None:
        """Add the documents of these lengths, whose tokens are given end to end."""
        ids = np.ascontiguousarray(tokens, self._dtype)
        self._content.write(ids.data)
        self._index.write(np.array(lengths, LENGTH).data)
        self.counts = TokenCounts(
            self.counts.documents + len(lengths),
            self.counts.tokens + len(ids),
            int(ids.max(initial=self.counts.largest_id)),
            zlib.crc32(ids.data, self.counts.crc32),
        )

    def sync(self) -> None:
        for file in (self._content, self._index):
            file.flush()
            os.fsync(file.fileno())

    def close(self) -> None:
        with self._content:
            self._index.close()

    def finish(self) -> None:
        """Follow the lengths with the byte offsets and boundaries that they imply."""
        index, documents, offset = self._index, self.counts.documents, 0
        for first in range(0, documents, WRITE_CHUNK):
            end = index.tell()
            index.seek(HEADER.size + first * LENGTH.itemsize)
            count = min(WRITE_CHUNK, documents - first)
            lengths = np.frombuffer(index.read(count * LENGTH.itemsize), LENGTH)
            sizes = lengths.astype(OFFSET) * self._dtype.itemsize
            index.seek(end)
            index.write((offset + sizes.cumsum() - sizes).data)
            offset += int(sizes.sum())
        boundaries = documents + 1
        for first in range(0, boundaries, WRITE_CHUNK):
            index.write(np.arange(first, min(first + WRITE_CHUNK, boundaries), dtype=OFFSET).data)
        code = next(code for code, name in DTYPES.items() if name == self._dtype)
        index.seek(0)
        index.write(HEADER.pack(MAGIC, VERSION, code, documents, boundaries))
        self.sync()

    def publish(self, prefix: str | Path, record: str | None) -> None:
        """Rename the finished files. The index goes last, since nothing opens them without it."""
        index_path = Path(f"{prefix}.idx")
        for old in (index_path, record_path(prefix), Path(f"{prefix}.bin")):
            old.unlink(missing_ok=True)
        if record is not None:
            with replacing(record_path(prefix)) as scratch:
                scratch.write_text(record, encoding="utf-8")
        Path(self._content.name).replace(f"{prefix}.bin")
        Path(self._index.name).replace(index_path)
        sync(index_path.parent)


def scratch_sizes(folder: Path, dtype: np.dtype, counts: TokenCounts) -> dict[Path, int]:
    """A writer's two files, and the bytes that each has at `counts`."""
    return {
        folder / "tokens": counts.tokens * dtype.itemsize,
        folder / "index": HEADER.size + counts.documents * LENGTH.itemsize,
    }


def _open_at(path: Path, size: int) -> BinaryIO:
    path.touch()
    os.truncate(path, size)
    file = path.open("r+b")
    file.seek(size)
    return file


@contextmanager
def writing_token_file(prefix: str | Path, vocab_size: int) -> Iterator[TokenWriter]:
    """Write a pair without a record. It appears only if the block succeeds."""
    with (
        scratch_folder(Path(f"{prefix}.bin")) as folder,
        closing(TokenWriter(folder, token_dtype(vocab_size))) as writer,
    ):
        yield writer
        writer.finish()
        writer.publish(prefix, record=None)


def write_token_file(prefix: str | Path, documents: Iterable[Integers], vocab_size: int) -> None:
    with writing_token_file(prefix, vocab_size) as writer:
        for document in documents:
            writer.append(document, [len(document)])


def prefetch(views: Iterable[np.ndarray]) -> None:
    """Ask for just these pages, all at once.

    Left to page faults, they come one at a time, each with a hundred times as much around it.
    """
    for view in views:
        address = view.ctypes.data
        into_page = address % mmap.PAGESIZE
        _madvise(address - into_page, into_page + view.nbytes, mmap.MADV_WILLNEED)


def chunks(values: np.ndarray) -> Iterator[np.ndarray]:
    return (values[start : start + CHUNK] for start in range(0, len(values), CHUNK))
