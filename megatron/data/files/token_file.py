"""Token files: the ids end to end in one file, and where each document lies in another."""

import copy
import os
import threading
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import xxhash

from megatron.data.cache import Arrays, cache_beside
from megatron.data.files.content import (
    Content,
    exists,
    load_all,
    open_content,
    remote_object,
    resolved,
    small_file,
)
from megatron.data.files.formats import Index, format_of
from megatron.data.files.formats.base import LENGTH, OFFSET, IndexFile, corrupt_at
from megatron.data.files.formats.indexed import DTYPES, HEADER, MAGIC, VERSION
from megatron.errors import UserError
from megatron.storage.atomic import replacing, scratch_folder, sync
from megatron.storage.paths import is_url

PROBES, PROBE_TOKENS = 16, 2048
WRITE_CHUNK = 1 << 18
CACHED_INDEX_BYTES = 1 << 18  # a smaller index is quicker to convert than to look up
OPENED_AT_ONCE = 32  # files in a store
RECORD_ENDING = ".meta.json"

Integers = Sequence[int] | np.ndarray
_openings = threading.Semaphore(OPENED_AT_ONCE)


class Documents(ABC):
    """The documents of one token file or of several. `documents[i]` is document i's tokens."""

    prefix: str
    lengths: np.ndarray
    mask: "Documents | None" = None
    """For each token, 0 if it is not scored."""

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, document: int) -> np.ndarray:
        return np.asarray(self.piece(document))

    @abstractmethod
    def piece(self, document: int) -> Content:
        """A document's tokens, not yet read from the disk or the store."""

    @property
    @abstractmethod
    def parts(self) -> Sequence["TokenFile"]:
        """The files that hold the tokens."""

    @abstractmethod
    def has_new_stamp(self) -> bool:
        """Whether a mapped file may have been written to. A file that has moved stays mapped."""

    @property
    @abstractmethod
    def sampled_hash(self) -> str:
        """A hash of every document's length and of tokens from all over the file."""

    @property
    def fingerprint(self) -> str:
        """The documents' identity in data plans and cached orders."""
        return self.sampled_hash


class TokenFile(Documents):
    """A token file in any format, on a disk or in an object store. It is checked on opening.

    `cache_path` is `data_cache_path`. With `by_sequence`, sentences are not joined into documents.
    """

    mask: "TokenFile | None"

    def __init__(
        self, prefix: str | Path, cache_path: str | None = None, by_sequence: bool = False
    ) -> None:
        self.prefix = resolved(prefix)
        self.is_remote, self.format = is_url(self.prefix), format_of(self.prefix)
        self.data_path = self.prefix + self.format.data_ending
        self.index_path = self.prefix + self.format.index_ending
        mask_path = self.format.mask_ending and self.prefix + self.format.mask_ending
        masks = [mask_path] if mask_path and exists(mask_path) else []
        self._paths = [self.data_path, self.index_path, *masks]
        self.stamp = self._stamp()  # first, so that it is never newer than what is mapped
        self._cache_path, self._by_sequence = cache_path, by_sequence
        index, data = _open(self.index_path, may_copy=True), _open(self.data_path)
        self._fetched_probe: np.ndarray | None = None
        self.index = (self._download_index if self.is_remote else self._read_index)(index, data)
        self.lengths, self.offsets = self.index.lengths, self.index.offsets
        self.tokens = self._values(data, self.data_path, self.index)
        self.mask = self._open_mask(*masks) if masks else None

    def piece(self, document: int) -> Content:
        start = self.offsets.item(document) // self.index.dtype.itemsize
        length = self.lengths.item(document)
        tokens = self.tokens[start : start + length]
        # Every document but the empty ones at the front starts past byte 0.
        if len(tokens) != length or (start == 0 and self.lengths[:document].any()):
            raise corrupt_at(self.index_path, document)
        return tokens

    @property
    def parts(self) -> Sequence["TokenFile"]:
        return [self]

    def has_new_stamp(self) -> bool:
        return not self.is_remote and self._stamp() not in (self.stamp, None)

    @cached_property
    def sampled_hash(self) -> str:
        digest = xxhash.xxh3_128(self.lengths.data)
        for file in (self, self.mask):
            digest.update(b"" if file is None else file.probe().astype("<i8").data)
        return digest.hexdigest()

    def probe(self) -> np.ndarray:
        """Runs of tokens from all over the file."""
        return _probe(self.tokens) if self._fetched_probe is None else self._fetched_probe

    def first_tokens(self, count: int) -> np.ndarray:
        """Up to `PROBE_TOKENS` tokens. They cost no request to a store."""
        start = self.probe() if self.is_remote else self.tokens
        return np.asarray(start[: min(count, len(self.tokens))])

    def _stamp(self) -> list[tuple[object, ...]] | None:
        """The files' sizes, and versions or times. A tool can reset the mtime but not the ctime."""
        if self.is_remote:
            return [(each.size, each.version) for each in map(remote_object, self._paths) if each]
        try:
            # pathlib would triple the time, and this runs at every step.
            stats = list(map(os.stat, self._paths))
        except OSError:
            return None
        return [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]

    def _cached(self, label: str, build: Callable[[], Arrays]) -> Arrays:
        name = self.prefix if self.is_remote else Path(self.prefix).name
        inputs = [name, self.stamp, self._by_sequence]
        return cache_beside(self.prefix, self._cache_path).get(label, inputs, build)

    def _read_index(self, index: Content, data: Content) -> Index:
        is_cached = not self.is_remote and len(index) >= CACHED_INDEX_BYTES
        cached = partial(self._cached, "index") if is_cached else lambda build: build()
        content, size = np.asarray(index), len(data)
        file = IndexFile(self.prefix, self.index_path, content, size, self._by_sequence, cached)
        return self.format.read_index(file)

    def _download_index(self, index: Content, data: Content) -> Index:
        """The index from the cache. One process fetches it, with the tokens of `probe`."""

        def download() -> Arrays:
            found = self._read_index(index, data)
            probe = _probe(self._values(data, self.data_path, found))
            arrays = {"lengths": found.lengths, "offsets": found.offsets, "probe": probe}
            return arrays | {"sequences": np.array([found.sequences])}

        with _openings:
            with suppress(FileNotFoundError):  # its readers come later, and one after another
                small_file(self.prefix + RECORD_ENDING)
            stored = self._cached("index", download)
        self._fetched_probe = probe = stored["probe"]
        return Index(probe.dtype, stored["lengths"], stored["offsets"], stored["sequences"].item())

    def _values(self, data: Content, path: str, index: Index) -> Content:
        expected = int(index.lengths.sum(dtype=np.int64)) * index.dtype.itemsize
        if len(data) != expected:
            problem = "is cut short" if len(data) < expected else "does not belong to its index"
            raise UserError(
                f"{path} {problem}: it has {len(data):,} bytes, and {self.index_path} "
                f"describes {expected:,}. Copy or preprocess the pair again"
            )
        return data.view(index.dtype)

    def _open_mask(self, path: str) -> "TokenFile":
        """The mask as a file with the same documents."""
        mask = copy.copy(self)
        mask.data_path, mask.mask = path, None
        mask.tokens = self._values(_open(path), path, self.index._replace(dtype=np.dtype("u1")))
        if self.is_remote:
            mask._fetched_probe = self._cached("mask", lambda: {"p": _probe(mask.tokens)})["p"]
        return mask


def _open(path: str, may_copy: bool = False) -> Content:
    try:
        return open_content(path, may_copy)
    except OSError as error:
        raise UserError(
            f"cannot read {path}: {error.strerror}. A data path is the prefix of a .bin/.idx "
            "pair without the extension, a .ds file with its .ds.index, or a folder of those"
        ) from None


def _probe(tokens: Content) -> np.ndarray:
    starts = (len(tokens) * probe // PROBES for probe in range(PROBES))
    return np.concatenate(load_all([tokens[start : start + PROBE_TOKENS] for start in starts]))


def token_dtype(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size < 65500 else "<i4")


def record_path(prefix: str | Path) -> Path:
    return Path(f"{prefix}{RECORD_ENDING}")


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
