"""The gathered kernel's schedule: query tiles that see about as many key blocks form a chunk."""

import itertools
import weakref
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron.backends.host_to_device import to_device
from megatron.model.context_parallel.zigzag import ZIGZAG_CHUNK
from megatron.model.mixers.attention.masked.mask import Mask, Queries, flagged_first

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
