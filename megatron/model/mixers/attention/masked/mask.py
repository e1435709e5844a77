"""Which keys a query sees, token by token and tile by tile."""

import hashlib
import itertools
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron.backends.host_to_device import Indices, to_device
from megatron.model.context_parallel import ZIGZAG_CHUNK
from megatron.model.mixers.attention.sparse_layout import Flags, SparsePattern

_TILE = 64
_LEAST_FILL = 0.75
"""No tile joins a chunk if it needs less than this share of the chunk's width."""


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
        top, bottom = (places[end, None] for end in ends)
        left, right = _spans(queries.length, width)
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


class Chunk(NamedTuple):
    """Query tiles that see about as many key blocks, and share a call of the gathered kernel."""

    rows: Tensor
    """[tiles]: each tile's row of the batch, or 0 where all rows have one mask."""
    tiles: Tensor
    """[tiles]."""
    blocks: Tensor
    """[heads or 1, tiles, width]. Short lists are filled up with blocks that the mask hides."""


class Chunks:
    """A mask and its queries, with their chunks for each chunk size that has been asked for."""

    def __init__(self, mask: Mask, queries: Queries) -> None:
        self.mask = mask
        self.queries = queries
        self._by_size: dict[int, list[Chunk]] = {}

    @property
    def sizes(self) -> tuple[int, int]:
        """Tokens in a tile of queries, and in a block of keys."""
        mask, length = self.mask, self.queries.length
        if mask.layout is not None:
            return max(_TILE // mask.block, 1) * mask.block, mask.block
        # Larger tiles copy less, but compute more hidden scores along the edges of the mask.
        band = min(mask.window or length, length // 2)
        largest = 4 * _TILE if self.queries.are_plain else ZIGZAG_CHUNK
        tile = min(_TILE * max(band // (2 * _TILE), 1), largest)
        return tile, tile

    def of_size(self, scores_per_head: int) -> list[Chunk]:
        if scores_per_head in self._by_size:
            return self._by_size[scores_per_head]
        tile, block = self.sizes
        by_row, _ = self.mask.tiles(self.queries, tile, block)
        touched = np.concatenate(by_row, axis=1)
        blocks, widths = flagged_first(touched), touched.sum(2).max(0)
        waiting = np.argsort(-widths, kind="stable")
        chunks = []
        while len(waiting):
            width = widths[waiting[0]]
            alike = np.count_nonzero(widths[waiting] >= _LEAST_FILL * width)
            fitting = max(scores_per_head // (tile * width * block), 1)
            tiles, waiting = np.split(waiting, [min(alike, fitting)])
            fields = (*np.divmod(tiles, by_row.shape[2]), blocks[:, tiles, :width])
            chunks.append(Chunk(*(to_device(field, self.mask.device) for field in fields)))
        return self._by_size.setdefault(scores_per_head, chunks)


_by_handle: dict[int, Chunks] = {}
_handle_numbers = itertools.count()


@torch.inference_mode(False)
def handle_for(mask: Mask, queries: Queries) -> Tensor:
    """A host tensor that identifies the chunks while it lives. Operators take no objects."""
    number = next(_handle_numbers)
    handle = torch.tensor([number], device="cpu")
    _by_handle[number] = Chunks(mask, queries)
    # Watch the storage, since autograd may keep an alias in its place.
    weakref.finalize(handle.untyped_storage(), _by_handle.pop, number)
    return handle


def chunks_of(handle: Tensor) -> Chunks:
    return _by_handle[int(handle)]
