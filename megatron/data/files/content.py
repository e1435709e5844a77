"""The content of a file on a disk, which is mapped, or in an object store, which is fetched."""

import glob
import os
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from megatron.data.mapping import map_file, prefetch
from megatron.storage.objects import Ranges, RemoteObject, ask, contiguous, find_object, read_now
from megatron.storage.paths import is_url, locate

CHUNK = 1 << 16  # a multiple of the windows' `STRIDE`
STREAMED_BYTES = 1 << 26
BYTE = np.dtype("u1")


class RemoteArray:
    """Consecutive values in an object. Slicing fetches nothing, and `np.asarray` fetches all."""

    __slots__ = ("dtype", "length", "source", "start")

    def __init__(self, source: RemoteObject, dtype: np.dtype, start: int, length: int) -> None:
        """`start` counts bytes, and `length` values."""
        self.source, self.dtype, self.start, self.length = source, dtype, start, length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, part: slice) -> "RemoteArray":
        first, stop, _ = part.indices(self.length)
        start = self.start + first * self.dtype.itemsize
        return RemoteArray(self.source, self.dtype, start, max(stop - first, 0))

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        content = read_now(contiguous(self.source, self.start, self.start + self.nbytes))
        return np.asarray(np.frombuffer(content, self.dtype), dtype)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.length * self.dtype.itemsize

    def view(self, dtype: np.dtype) -> "RemoteArray":
        return RemoteArray(self.source, dtype, self.start, self.nbytes // dtype.itemsize)


Content = np.ndarray | RemoteArray


def ranges_of(arrays: Sequence[RemoteArray]) -> Ranges:
    """The byte ranges of the arrays that are not empty."""
    owners: dict[RemoteObject, int] = {}
    rows = [
        (owners.setdefault(each.source, len(owners)), each.start, each.start + each.nbytes)
        for each in arrays
        if each.length
    ]
    return Ranges(list(owners), np.array(rows, np.int64).reshape(-1, 3))


def load_all(pieces: Sequence[Content]) -> list[np.ndarray]:
    """The pieces' values. The disk or the store is asked for all of them at once."""
    prefetch(piece for piece in pieces if isinstance(piece, np.ndarray))
    content = read_now(ranges_of([piece for piece in pieces if isinstance(piece, RemoteArray)]))
    loaded, at = [], 0
    for piece in pieces:
        if isinstance(piece, RemoteArray):
            piece, at = np.frombuffer(content, piece.dtype, len(piece), at), at + piece.nbytes
        loaded.append(piece)
    return loaded


def chunks(values: Content) -> Iterator[np.ndarray]:
    step = STREAMED_BYTES // values.itemsize
    for first in range(0, len(values), step):
        block = np.asarray(values[first : first + step])
        yield from (block[start : start + CHUNK] for start in range(0, len(block), CHUNK))


def resolved(name: str | Path) -> str:
    """The name, with a `file://` URL as a path. A URL with a credential is refused."""
    if isinstance(name, str) and is_url(name):
        return str(locate(name)) + "/" * name.endswith("/")  # a folder, never a prefix
    return str(name)


def exists(name: str) -> bool:
    return bool(remote_object(name)) if is_url(name) else os.access(name, os.F_OK)


def open_content(name: str, may_copy: bool = False) -> Content:
    """A file's bytes. Raises `OSError` if it is missing."""
    if not is_url(name):
        return map_file(name, may_copy)
    if source := remote_object(name):
        return RemoteArray(source, BYTE, 0, source.size)
    raise FileNotFoundError(2, "No such object")


def small_file(name: str) -> bytes:
    return _small_object(name) if is_url(name) else Path(name).read_bytes()


def names_matching(pattern: str) -> list[str]:
    return _urls_matching(pattern) if is_url(pattern) else glob.glob(pattern, recursive=True)  # noqa: PTH207


# A run opens each file several times, and asks the store once.
remote_object = cache(find_object)


@cache
def _small_object(url: str) -> bytes:
    return np.asarray(open_content(url)).tobytes()


@cache
def _urls_matching(pattern: str) -> list[str]:
    # A client's keys may lack the URL's host, so only what follows the fixed folder is theirs.
    parts = pattern.split("/")
    folder = "/".join(parts[: next(at for at, part in enumerate(parts) if glob.has_magic(part))])
    base = ask(folder, lambda _, key: key)
    try:
        keys = ask(pattern, lambda store, key: store.invalidate_cache() or store.glob(key))
    except FileNotFoundError:
        return []
    return [f"{folder}/{key.removeprefix(base).lstrip('/')}" for key in keys]


def forget_objects() -> None:
    """Make the next opening of each URL ask the store again."""
    for remembered in (remote_object, _small_object, _urls_matching):
        remembered.cache_clear()
