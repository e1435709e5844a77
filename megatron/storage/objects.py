"""Reading many byte ranges of objects in a store, all from one version of each object."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from megatron.errors import UserError
from megatron.runtime import heartbeat
from megatron.runtime.threads import in_background, map_in_threads
from megatron.storage.paths import RemotePath, locate
from megatron.storage.retries import retrying, wait_for

REQUESTS_AT_ONCE = 64
REQUEST_BYTES = 1 << 22
GAP_BYTES = 1 << 17
"""Ranges this close share a request: fetching the bytes between them is cheaper than another."""
_HASH_FIELDS = ("md5hash", "etag", "blob_id")
_TIME_FIELDS = (
    *("lastmodified", "last_modified", "last-modified", "mtime", "modificationtime", "modify"),
    *("updated", "created"),
)
_T = TypeVar("_T")


@dataclass(unsafe_hash=True)
class RemoteObject:
    """One version of an object."""

    url: str
    size: int
    version: str
    modified: str = field(compare=False)
    """When it was last written. Uploading the same content again changes only this."""


class Ranges(NamedTuple):
    """Byte ranges. Each row of `table` has an index into `objects`, a start and a stop."""

    objects: Sequence[RemoteObject]
    table: np.ndarray

    @property
    def sizes(self) -> np.ndarray:
        return self.table[:, 2] - self.table[:, 1]

    def requests(self) -> tuple[np.ndarray, np.ndarray]:
        """A table of the requests that cover the ranges, and each range's row in that table."""
        order = np.lexsort((self.table[:, 1], self.table[:, 0]))
        owners, starts, stops = self.table[order].T
        shift = owners << 44  # puts the objects on one axis, 16 TiB apart
        reached = np.maximum.accumulate(stops + shift) - shift
        is_first = np.ones(len(order), bool)
        is_first[1:] = starts[1:] - reached[:-1] > GAP_BYTES
        is_first[1:] |= np.diff((starts + shift) // REQUEST_BYTES) > 0
        first, rows = np.flatnonzero(is_first), np.empty_like(order)
        rows[order] = is_first.cumsum() - 1
        return np.stack([owners[first], starts[first], np.maximum.reduceat(stops, first)], 1), rows

    def costs(self) -> np.ndarray:
        """The cost of the requests to each object, in bytes. A request counts as `GAP_BYTES`."""
        owners, starts, stops = self.requests()[0].T
        return np.bincount(owners, stops - starts + GAP_BYTES, len(self.objects))


Fetched = tuple[bytearray, list[RemoteObject]]
"""The ranges' bytes end to end, and the state of each object after the last request."""


def version_of(info: Mapping[str, Any]) -> str:
    """What identifies the content in an fsspec `info`: its ETag or hash, or else its time."""
    return _first_of(info, _HASH_FIELDS) or _first_of(info, _TIME_FIELDS)


def _first_of(info: Mapping[str, Any], names: Sequence[str]) -> str:
    fields = {name.lower(): str(value or "").strip('"') for name, value in info.items()}
    return next(filter(None, map(fields.get, names)), "")


def open_store(url: str) -> tuple[Any, str]:
    """The fsspec client for many requests at once, and the URL's key in it."""
    path = locate(url)
    assert isinstance(path, RemotePath)
    store = path.store
    if "s3" in store.protocol:  # its client has only 10 connections by default
        client = {"max_pool_connections": REQUESTS_AT_ONCE, **store.config_kwargs}
        options = {**store.storage_options, "config_kwargs": client, "use_listings_cache": False}
        store = type(store)(*store.storage_args, **options)
    return store, path.key


def ask(url: str, call: Callable[[Any, str], _T]) -> _T:
    """Call `call(client, key)` with retries, and say so if the store is slow to answer."""
    return wait_for(url, in_background(retrying, url, partial(call, *open_store(url))))


def find_object(url: str) -> RemoteObject | None:
    try:
        return ask(url, partial(_describe, url))
    except FileNotFoundError:
        return None


def _describe(url: str, store: Any, key: str) -> RemoteObject:
    store.invalidate_cache(key)
    info = store.info(key)
    if info["type"] != "file":
        raise FileNotFoundError(url)
    if info["size"] is None:
        raise UserError(f"the server of {url} does not give its size. Copy it to a disk")
    if not (version := version_of(info)):
        raise UserError(
            f"the server of {url} does not give an ETag or a time, so a change to the file would "
            "go unnoticed. Copy it to a disk"
        )
    return RemoteObject(url, info["size"], version, _first_of(info, _TIME_FIELDS))


def read_ranges(
    ranges: Ranges,
    outlasts_outages: bool = False,
    fetcher: Callable[[Ranges, bool], Fetched] | None = None,
) -> bytearray:
    """The bytes of the ranges, end to end. No range may be empty.

    Not every store can make a request conditional. So each object is looked up after its ranges
    have arrived, and they count only if it has not been written since the look-up before.
    """
    while True:
        before = [each.modified for each in ranges.objects]
        content, after = (fetcher or fetch)(ranges, outlasts_outages)
        for known, now in zip(ranges.objects, after, strict=True):
            known.modified = now.modified
        if before == [now.modified for now in after]:
            return content


def fetch(ranges: Ranges, outlasts_outages: bool) -> Fetched:
    stores = [open_store(each.url) for each in ranges.objects]
    (requests, rows), sizes = ranges.requests(), ranges.sizes
    content = bytearray(int(sizes.sum()))
    # For each request: where its ranges start in the answer and in `content`, and their sizes.
    moves = np.stack([ranges.table[:, 1] - requests[rows, 1], sizes.cumsum() - sizes, sizes], 1)
    groups = np.split(moves[rows.argsort()], np.bincount(rows).cumsum()[:-1])

    def look_up(owner: int) -> RemoteObject:
        known = ranges.objects[owner]
        if (now := _describe(known.url, *stores[owner])) != known:
            raise UserError(
                f"{known.url} was replaced while it was being read. Restore it, and leave the "
                "token files unchanged during a run"
            )
        return now

    def get(row: int) -> None:
        owner, start, stop = requests[row].tolist()
        store, key = stores[owner]
        try:
            answer = memoryview(store.cat_file(key, start=start, end=stop))
            if len(answer) != stop - start:
                raise OSError(f"it sent {len(answer):,} bytes for a range of {stop - start:,}")
        except Exception:
            look_up(owner)  # no retry helps if a shorter object has taken its place
            raise
        heartbeat.add_remote_bytes(len(answer))
        for source, target, size in groups[row].tolist():
            content[target : target + size] = answer[source : source + size]

    def each(call: Callable[[int], _T], owners: Sequence[int]) -> list[_T]:
        def attempt(number: int) -> _T:
            url = ranges.objects[owners[number]].url
            try:
                return retrying(url, partial(call, number), outlasts_outages)
            except FileNotFoundError:
                raise UserError(f"{url} was removed while it was being read. Restore it") from None

        return map_in_threads(attempt, range(len(owners)), REQUESTS_AT_ONCE)

    each(get, requests[:, 0].tolist())
    return content, each(look_up, range(len(stores)))


def contiguous(source: RemoteObject, start: int, stop: int) -> Ranges:
    """One stretch of an object, as ranges that can be fetched side by side."""
    starts = np.arange(start, stop, REQUEST_BYTES)
    stops = np.minimum(starts + REQUEST_BYTES, stop)
    return Ranges([source], np.stack([np.zeros_like(starts), starts, stops], 1))


def read_now(ranges: Ranges) -> bytearray:
    """`read_ranges` for a caller that waits, as start-up and the commands do."""
    if not len(ranges.table):
        return bytearray()
    return wait_for(ranges.objects[0].url, in_background(read_ranges, ranges))
