"""The gathered kernel's plan: tiles of queries that see about as many blocks form a chunk."""

import itertools
import weakref
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron.backends.host_to_device import to_device
from megatron.model.context_parallel.zigzag import ZIGZAG_CHUNK
from megatron.model.mixers.attention.masked.mask import Mask, flagged_first
from megatron.model.mixers.attention.masked.queries import Queries

_TILE = 64
_LEAST_FILL = 0.75
"""No tile joins a chunk if it needs less than this share of the chunk's width."""


class Chunk(NamedTuple):
    rows: Tensor
    """[tiles]: each tile's row of the batch, or 0 where all rows have one mask."""
    tiles: Tensor
    """[tiles]."""
    blocks: Tensor
    """[heads or 1, tiles, width]. Short lists are filled up with blocks that the mask hides."""


class Chunks:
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
        if scores_per_head not in self._by_size:
            self._by_size[scores_per_head] = self._list(scores_per_head)
        return self._by_size[scores_per_head]

    def _list(self, scores_per_head: int) -> list[Chunk]:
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
        return chunks


_by_ticket: dict[int, Chunks] = {}
_ticket_numbers = itertools.count()


@torch.inference_mode(False)
def ticket_for(mask: Mask, queries: Queries) -> Tensor:
    """A host tensor that stands for the chunks while it lives, as operators take no objects."""
    number = next(_ticket_numbers)
    ticket = torch.tensor([number], device="cpu")
    _by_ticket[number] = Chunks(mask, queries)
    # Its memory, since autograd may keep an alias in its place.
    weakref.finalize(ticket.untyped_storage(), _by_ticket.pop, number)
    return ticket


def chunks_of(ticket: Tensor) -> Chunks:
    return _by_ticket[int(ticket)]
