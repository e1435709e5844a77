"""Input files behind a URL: listing them, and reading them in ranges that are fetched ahead."""

import glob
import io
import stat
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from multiprocessing.pool import AsyncResult, ThreadPool
from pathlib import Path
from typing import IO, Any, NamedTuple

from megatron.errors import UserError
from megatron.preprocessing.formats import format_of
from megatron.storage.objects import open_store, version_of
from megatron.storage.outputs import file_checksum
from megatron.storage.paths import RemotePath
from megatron.storage.retries import retrying

RANGE_BYTES = 4 << 20
AHEAD_BYTES = 24 << 20
AHEAD_REQUESTS = 32
KEPT_RANGES = 24
"""The ranges of the open file that stay in memory. Parquet reads several columns by turns."""
_BUFFER_BYTES = 1 << 16


@dataclass(frozen=True)
class RemoteFile:
    """A file as a store listed it. It has the part of `Path` that inputs use."""

    path: RemotePath
    size: int = field(compare=False)
    version: str = field(compare=False)
    _versions_read: set[str] = field(default_factory=set, compare=False)

    def __str__(self) -> str:
        return self.path.url

    @property
    def name(self) -> str:
        return self.path.name

    def is_file(self) -> bool:
        return True

    def is_absolute(self) -> bool:
        return True

    def read_range(self, number: int) -> bytes:
        try:
            return retrying(str(self), partial(self._read_range, number * RANGE_BYTES))
        except FileNotFoundError:
            raise self._changed() from None

    def _read_range(self, start: int) -> bytes:
        store, size = self.path.store, min(RANGE_BYTES, self.size - start)
        if size == self.size:  # one request, where opening the file would take two
            if len(content := store.cat_file(self.path.key, start=0, end=size + 1)) != size:
                raise self._changed()
            return content
        with store.open(self.path.key, "rb", cache_type="none") as file:
            if getattr(file, "size", self.size) != self.size:
                raise self._changed()
            try:
                file.seek(start)
                content = file.read(size)
            except ValueError:
                raise UserError(f"{self}: the server sends no byte ranges. Download it") from None
            version = version_of(getattr(file, "details", {}))
        if self.version and not version:  # fsspec's HTTP files do not keep their ETag
            version = version_of(store.info(self.path.key))
        self._versions_read.add(version)
        if len(self._versions_read) > 1:
            raise self._changed()
        if len(content) != size:
            raise OSError(f"it sent {len(content):,} bytes for a range of {size:,}")
        return content

    def _changed(self) -> UserError:
        return UserError(f"{self} changed while it was being read. Run the command again")


Source = Path | RemoteFile


class Status(NamedTuple):
    size: int
    version: int | str
    """The modification time, or what the store has for it."""
    is_regular: bool
    """False for a pipe, which can be read only once."""
    identity: Hashable
    """What all names of one file share."""


def status_of(file: Source) -> Status:
    if isinstance(file, RemoteFile):
        return Status(file.size, file.version, True, file)
    found = file.stat()
    # Some file systems that are mounted over a network number every file 0.
    identity = (found.st_dev, found.st_ino) if found.st_ino else file.resolve()
    return Status(found.st_size, found.st_mtime_ns, stat.S_ISREG(found.st_mode), identity)


def on_disk(files: Sequence[Source]) -> list[Path]:
    return [file for file in files if isinstance(file, Path)]


def content_identity(file: Source) -> str:
    """A local file's checksum. A remote file is not downloaded for that: its version stands in."""
    return file_checksum(file) if isinstance(file, Path) else f"{file.size} {file.version}"


def list_remote(url: str) -> RemoteFile | list[tuple[list[str], RemoteFile]]:
    """The file at a URL, or the files of a folder or glob, each with its path's unnamed parts."""
    named = RemotePath(*open_store(url), url)

    def listed(store: Any) -> dict[str, dict[str, Any]]:
        store.invalidate_cache()
        with suppress(FileNotFoundError):
            if (info := retrying(url, partial(store.info, named.key)))["type"] == "file":
                return {named.key: info}
            return store.find(named.key, detail=True)
        found: dict[str, dict[str, Any]] = {}
        with suppress(FileNotFoundError):
            matches = store.glob(named.key, detail=True) if glob.has_magic(named.key) else {}
            for key, info in matches.items():
                if info["type"] == "file":
                    # A web server's index gives no sizes.
                    found[key] = store.info(key) if info.get("size") is None else info
                elif key.rpartition("/")[0] not in matches:  # `**` matches all below a folder too
                    found |= store.find(key, detail=True)
        return found

    infos = retrying(url, partial(listed, named.store))
    if list(infos) == [named.key]:
        return _file_of(named, infos[named.key])
    parts = named.key.split("/")
    depth = next((at for at, part in enumerate(parts) if glob.has_magic(part)), len(parts))
    files = []
    for key, info in infos.items():
        if info["type"] == "file" and not key.endswith("/"):  # which marks a folder
            path = replace(named, key=key, url=named.store.unstrip_protocol(key))
            files.append((key.split("/")[depth:], _file_of(path, info)))
    return sorted(files, key=lambda each: each[0])


def _file_of(path: RemotePath, info: dict[str, Any]) -> RemoteFile:
    is_named_as_file = format_of(path.name) or path.name.lower().endswith((".html", ".htm"))
    if info.get("mimetype") == "text/html" and not is_named_as_file:  # such as a folder's index
        raise UserError(f"{path} is a web page. Name a file, or a glob such as {path}/*.jsonl")
    if info.get("size") is None:
        raise UserError(f"{path}: the server does not give the file's size. Download the file")
    return RemoteFile(path, info["size"], version_of(info))


class ReadAhead:
    """An opener of files that are read in order. It fetches remote ones ahead of the reader."""

    def __init__(self, files: Sequence[Source]) -> None:
        self._files = files
        self._ranges: dict[int, OrderedDict[int, AsyncResult[bytes]]] = {}
        self._threads: ThreadPool | None = None

    def open(self, number: int) -> IO[bytes]:
        self._ranges.pop(number - 1, None)
        file = self._files[number]
        if isinstance(file, Path):
            return file.open("rb", buffering=_BUFFER_BYTES)
        return io.BufferedReader(_RangedFile(self, number, file), _BUFFER_BYTES)

    def close(self) -> None:
        if self._threads:  # they are daemons, so a stalled request does not delay Ctrl-C
            self._threads.terminate()

    def get(self, file: int, number: int) -> bytes:
        wanted, ranges = self._fetch(file, number), self._ranges[file]
        if number == 0 or number - 1 in ranges:
            for upcoming in islice(self._after(file, number), AHEAD_REQUESTS - 1):
                self._fetch(*upcoming)
        while len(ranges) > KEPT_RANGES:
            ranges.popitem(last=False)
        return wanted.get()

    def _fetch(self, file: int, number: int) -> "AsyncResult[bytes]":
        ranges = self._ranges.setdefault(file, OrderedDict())
        if number not in ranges:
            self._threads = self._threads or ThreadPool(AHEAD_REQUESTS)
            source: Any = self._files[file]
            ranges[number] = self._threads.apply_async(source.read_range, [number])
        ranges.move_to_end(number)
        return ranges[number]

    def _after(self, first_file: int, number: int) -> Iterator[tuple[int, int]]:
        """The ranges in the next `AHEAD_BYTES`, which may be of many small files."""
        budget, start = AHEAD_BYTES, (number + 1) * RANGE_BYTES
        for file in range(first_file, len(self._files)):
            if isinstance(source := self._files[file], Path):
                return
            for at in range(start, source.size, RANGE_BYTES):
                if (budget := budget - min(RANGE_BYTES, source.size - at)) < 0:
                    return
                yield file, at // RANGE_BYTES
            start = 0


class _RangedFile(io.RawIOBase):
    def __init__(self, ahead: ReadAhead, number: int, file: RemoteFile) -> None:
        self._ahead, self._number, self._file = ahead, number, file
        self._position, self._range, self._content = 0, -1, memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._file.size)[whence]) < 0:
            raise OSError("the file is too short")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._file.size:
            return 0
        number, offset = divmod(self._position, RANGE_BYTES)
        if number != self._range:
            self._range, self._content = number, memoryview(self._ahead.get(self._number, number))
        part = self._content[offset : offset + len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)


@contextmanager
def open_source(file: Source) -> Iterator[IO[bytes]]:
    try:
        with closing(ReadAhead([file])) as ahead, ahead.open(0) as content:
            yield content
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror}") from None
