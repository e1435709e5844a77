"""Fetching the tokens of coming batches from an object store.

A shuffled epoch reads each document once, from a random place. Caching blocks would thus fetch a
whole block for each document, unless the corpus fits in the cache. But the order is known, so the
exact bytes of many batches, a window, are fetched together. That takes at most one request for
each piece of a document, however large the corpus is, and fewer where pieces lie close together.

A window is a cache entry, which ranks with the same samples and repeated validations share. If
the corpus does fit in the cache, each file is copied whole once its ranges have cost as much.
"""

import json
import math
import os
import threading
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Generic, TypeVar

import numpy as np
import xxhash

from megatron.data.files.content import STREAMED_BYTES, RemoteArray, ranges_of
from megatron.data.packing import Passage
from megatron.errors import UserError
from megatron.runtime.threads import in_background
from megatron.storage.fetcher import fetch_in_helper
from megatron.storage.object_cache import ObjectCache
from megatron.storage.objects import GAP_BYTES, Ranges, RemoteObject, contiguous, read_ranges
from megatron.storage.retries import wait_for

WINDOWS_AHEAD = 4
BATCHES_PLANNED_AT_ONCE = 8  # so that planning a large window does not hold up one step
FIRST_WINDOW_BYTES, LARGEST_WINDOW_BYTES = 1 << 16, 1 << 26
BYTES_OF_A_PIECE = 256  # its Python objects, which count towards a window's size
SHARE_FOR_COPIES = 0.75  # of the cache

_BatchT = TypeVar("_BatchT")

_read = partial(read_ranges, outlasts_outages=True, fetcher=fetch_in_helper)
_copying = threading.Lock()


class _Window(Generic[_BatchT]):
    """Consecutive batches, and their pieces that are in a store."""

    def __init__(self) -> None:
        self.batches: deque[tuple[_BatchT, Sequence[Passage]]] = deque()
        self.pieces: list[RemoteArray] = []
        self.size = 0
        self.loaded: Future[Iterator[tuple[memoryview, int]]] | None = None

    def add(self, batch: _BatchT, passages: Sequence[Passage]) -> None:
        for passage in passages:
            for piece in passage:
                self.size += piece.nbytes + BYTES_OF_A_PIECE
                if isinstance(piece, RemoteArray):
                    self.pieces.append(piece)
        self.batches.append((batch, passages))


class ReadAhead:
    """Replaces each `RemoteArray` in the passages of batches by its values."""

    def __init__(self, cache: ObjectCache) -> None:
        self._cache = cache
        self.corpus_bytes: int | None = None
        """The size of all the objects that are being read, once that is known."""
        self._costs: Counter[RemoteObject] = Counter()

    def fill(self, batches: Iterable[tuple[_BatchT, Sequence[Passage]]]) -> Iterator[_BatchT]:
        """Yield the batches, filled. The first windows are small, so that training starts soon."""
        windows: deque[_Window[_BatchT]] = deque([_Window()])
        batches, size, pieces, has_ended = iter(batches), 0, 0, False
        while True:
            for planned in count():
                is_enough = len(windows) > WINDOWS_AHEAD or planned >= BATCHES_PLANNED_AT_ONCE
                if has_ended or (is_enough and len(windows) > 1):
                    break
                last, coming = windows[-1], next(batches, None)
                if coming:
                    last.add(*coming)
                has_ended = coming is None
                if has_ended or last.size >= self._window_size(size, pieces):
                    last.loaded = in_background(self._load, last.pieces) if last.pieces else None
                    size, pieces = size + last.size, pieces + len(last.pieces)
                    windows.append(_Window())
            if not (first := windows[0]).batches:
                return
            batch, passages = first.batches.popleft()
            if first.loaded:
                _replace_pieces(passages, wait_for(first.pieces[0].source.url, first.loaded))
            if not first.batches:
                windows.popleft()
            yield batch

    def _window_size(self, size: int, pieces: int) -> int:
        """The next window's size, after windows of this size with this many pieces in all."""
        # Once the requests have cost as much as reading the corpus through, no window can cost
        # more than they did. Large windows then share each request among more pieces.
        has_paid_for_scan = pieces * GAP_BYTES >= (self.corpus_bytes or math.inf)
        grown = size * 2 if has_paid_for_scan and not self._copies_fit else size // WINDOWS_AHEAD
        return min(max(grown, FIRST_WINDOW_BYTES), LARGEST_WINDOW_BYTES, self._cache.limit // 2)

    def _load(self, pieces: Sequence[RemoteArray]) -> Iterator[tuple[memoryview, int]]:
        """For each piece that is not empty, a buffer and the piece's offset in it."""
        ranges = ranges_of(pieces)
        copied, is_copied = self._from_copies(ranges)
        owners, table = np.unique(ranges.table[~is_copied, 0], return_inverse=True)
        rest = Ranges(
            [ranges.objects[owner] for owner in owners],
            np.column_stack([table, ranges.table[~is_copied, 1:]]),
        )
        buffers = [self._from_store(rest) if rest.objects else memoryview(b""), copied]
        sizes = ranges.sizes
        ends = np.where(is_copied, sizes.cumsum(), (sizes * ~is_copied).cumsum())
        return zip(
            map(buffers.__getitem__, is_copied.tolist()), (ends - sizes).tolist(), strict=True
        )

    def _from_store(self, ranges: Ranges) -> memoryview:
        key = _key(ranges.objects, ranges.table.tobytes())
        return self._cache.get(key, int(ranges.sizes.sum()), partial(self._fetch, ranges))

    def _fetch(self, ranges: Ranges) -> bytearray:
        content = _read(ranges)
        if self._copies_fit:
            self._costs.update(dict(zip(ranges.objects, map(int, ranges.costs()), strict=True)))
            if due := [each for each in ranges.objects if self._costs[each] >= each.size]:
                in_background(self._copy, due)
        return content

    @property
    def _copies_fit(self) -> bool:
        size = self.corpus_bytes
        return size is not None and size <= SHARE_FOR_COPIES * self._cache.limit

    def _copy(self, objects: Sequence[RemoteObject]) -> None:
        """Copy objects into the cache. If that fails, their ranges are still read."""
        if not _copying.acquire(blocking=False):
            return
        try:
            for each in objects:
                blocks = (
                    _read(contiguous(each, start, min(start + STREAMED_BYTES, each.size)))
                    for start in range(0, each.size, STREAMED_BYTES)
                )
                with suppress(UserError):
                    self._cache.put(_key([each]), each.size, blocks)
                self._costs[each] = 0
        finally:
            _copying.release()

    def _from_copies(self, ranges: Ranges) -> tuple[memoryview, np.ndarray]:
        """A buffer with room for all ranges, and which of them whole copies have put there."""
        sizes, is_copied = ranges.sizes, np.zeros(len(ranges.table), bool)
        content, ends = np.empty(sizes.sum(), np.uint8).data, sizes.cumsum()
        owners = ranges.table[:, 0]
        groups = np.split(owners.argsort(), np.bincount(owners).cumsum()[:-1])
        for each, rows in zip(ranges.objects, groups, strict=False):
            if file := self._cache.open(_key([each]), each.size):
                places = np.stack([ranges.table[rows, 1], ends[rows] - sizes[rows], ends[rows]], 1)
                with file, suppress(OSError):
                    read = sum(
                        os.preadv(file.fileno(), [content[first:last]], start)
                        for start, first, last in places.tolist()
                    )
                    is_copied[rows] = read == sizes[rows].sum()
        return content, is_copied


def _key(objects: Sequence[RemoteObject], ranges: bytes = b"") -> str:
    versions = json.dumps([[each.url, each.size, each.version] for each in objects])
    return xxhash.xxh3_128_hexdigest(versions.encode() + ranges)


def _replace_pieces(passages: Sequence[Passage], loaded: Iterator[tuple[memoryview, int]]) -> None:
    for passage in passages:
        for at, piece in enumerate(passage):
            if isinstance(piece, RemoteArray):
                buffer, offset = next(loaded) if piece.length else (b"", 0)
                passage[at] = np.frombuffer(buffer, piece.dtype, piece.length, offset)
