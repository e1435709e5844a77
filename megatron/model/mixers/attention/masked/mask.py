"""Which keys a query sees, token by token and tile by tile."""

import hashlib
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron.backends.host_to_device import Indices, to_device
from megatron.model.mixers.attention.sparse_layout import Flags, SparsePattern


class Queries:
    """Where a micro-batch's queries are among its keys.

    Rows have `length` keys, and a query at each of the ascending indices `places`, or at all.
    `positions` is [batch, length], and 0 where a document starts. Without it a row is one document.
    """

    def __init__(
        self,
        length: int,
        device: torch.device,
        places: tuple[int, ...] | None = None,
        positions: Indices | None = None,
    ) -> None:
        self.length = length
        self.device = device
        self.host_places = np.arange(length) if places is None else np.array(places)
        self.host_starts: Indices | None = None
        """[batch, queries]: the index at which each query's document starts."""
        if positions is not None:
            starts = np.maximum.accumulate(np.where(positions == 0, np.arange(length), 0), axis=1)
            self.host_starts = starts[:, self.host_places]
        self.places = None if places is None else self._send(self.host_places)
        self.starts = None if self.host_starts is None else self._send(self.host_starts)

    @property
    def are_plain(self) -> bool:
        """Whether query i sees keys 0 to i."""
        return self.places is None and self.starts is None

    def locate(self, row: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        """The query's and the key's positions within the query's document, elementwise."""
        place = self.place_of(query)
        if self.starts is None:
            return place, key
        start = self.starts[row, query.clamp(max=self.starts.shape[1] - 1)]
        return place - start, key - start

    def place_of(self, query: Tensor) -> Tensor:
        # A kernel's last tile may overhang the queries.
        places = self.places
        return query if places is None else places[query.clamp(max=places.shape[0] - 1)]

    def _send(self, indices: Indices) -> Tensor:
        return to_device(indices.astype(np.int32), self.device)


class Mask:
    """The causal mask, a window of `window` earlier keys and a layout of blocks, all at once.

    It restarts with each document.
    """

    def __init__(
        self, pattern: SparsePattern | None, window: int | None, device: torch.device
    ) -> None:
        self.host_layout = pattern.layout() if pattern else None
        self.block = pattern.config.block if pattern else 1
        self.has_spread_globals = pattern is not None and pattern.kind == "sparse_fixed"
        self.window = window
        self.device = device
        self.layout = None if self.host_layout is None else to_device(self.host_layout, device)

    @property
    def heads(self) -> int:
        """The number of masks: 1 where all heads share one."""
        return 1 if self.layout is None else self.layout.shape[0]

    def allows(self, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        """Whether a query sees a key, elementwise. Earlier documents' positions are negative."""
        first = 0 if self.window is None else (query - self.window).clamp(min=0)
        allowed = (key <= query) & (key >= first)
        if self.layout is None:
            return allowed
        # Kernels and caches pad, and so ask about positions past the layout's end.
        last = self.layout.shape[1] - 1
        row, column = (query // self.block).clamp(max=last), (key // self.block).clamp(0, last)
        return allowed & self.layout[head if self.heads > 1 else 0, row, column]

    def tiles(self, queries: Queries, height: int, width: int) -> tuple[Flags, Flags]:
        """The tiles that may be needed, and those that hide nothing.

        Both are [batch or 1, heads or 1, tiles of queries, tiles of keys].
        """
        places, starts = queries.host_places, queries.host_starts
        ends = _spans(len(places), height)
        (top, bottom), (left, right) = (
            (places[e, None] for e in ends),
            _spans(queries.length, width),
        )
        # Where the documents of each tile's first and last query start.
        earliest = latest = np.zeros((1, 1, 1, 1), int)
        if starts is not None:
            earliest, latest = (starts[:, None, end, None] for end in ends)
        reach = queries.length if self.window is None else self.window
        touched = (left <= bottom) & (right >= np.maximum(top - reach, earliest))
        full = (right <= top) & (left >= np.maximum(bottom - reach, latest))
        full[:, :, len(places) // height :] = False  # These overhang the input.
        if self.host_layout is None:
            return touched, full

        last = self.host_layout.shape[1] - 1  # A packed row may be longer than any document.
        top_row, bottom_row, *columns = (
            np.clip((place - earliest) // self.block, 0, last)
            for place in (top, bottom, left, right)
        )
        rows = np.minimum(top_row + np.arange((bottom_row - top_row).max() + 1), bottom_row)
        seen = self.host_layout[np.arange(self.heads)[:, None, None], rows]
        # Documents that start inside a tile of queries are not looked up.
        in_later_documents = (latest > earliest) & (right > top)
        return (
            touched & (_any_within(seen.any(3), *columns) | in_later_documents),
            full & ~_any_within(~seen.all(3), *columns),
        )

    def seen_by_all_later(self, length: int) -> Flags:
        """Whether each position's block is global in some head's layout."""
        assert self.host_layout is not None
        hidden = np.logical_or.reduce(np.tril(~self.host_layout.any(0)))
        return ~hidden[np.arange(length) // self.block]


_masks: weakref.WeakValueDictionary[tuple[Any, ...], Mask] = weakref.WeakValueDictionary()


def shared_mask(pattern: SparsePattern | None, window: int | None, device: torch.device) -> Mask:
    """Return one object for all equal masks, so that layers share its metadata."""
    mask = Mask(pattern, window, device)
    layout = mask.host_layout
    content = None if layout is None else (layout.shape, hashlib.sha256(layout.data).digest())
    return _masks.setdefault((content, mask.block, window, device), mask)


def flagged_first(flags: Flags) -> Indices:
    """The columns of each row: the flagged ones in order, then the others."""
    return np.argsort(~flags, axis=-1, kind="stable")


def _spans(length: int, size: int) -> tuple[Indices, Indices]:
    """The first and the last index of each tile."""
    first = np.arange(0, length, size)
    return first, np.minimum(first + size, length) - 1


def _any_within(flags: Flags, first: Indices, last: Indices) -> Flags:
    so_far = flags.cumsum(-1, dtype=np.int32)
    more = np.take_along_axis(so_far, last, -1) > np.take_along_axis(so_far, first, -1)
    return np.take_along_axis(flags, first, -1) | more
