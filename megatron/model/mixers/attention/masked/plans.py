"""What the kernels need to know of a micro-batch: made on the host, once for each distinct mask."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from megatron.model.mixers.attention.masked import chunks, flex
from megatron.model.mixers.attention.masked.mask import Mask
from megatron.model.mixers.attention.masked.queries import Queries


class MaskMetadata(NamedTuple):
    """Its tensors' shapes don't depend on the documents, so one compiled graph serves all."""

    queries: Queries
    ticket: Tensor
    flex_tiles: flex.Tiles | None


class MaskMetadataCache:
    def __init__(self, queries: Queries) -> None:
        self.queries = queries
        self._by_mask: dict[tuple[Mask, bool], MaskMetadata] = {}

    def under(self, mask: Mask, lists_tiles: bool = True) -> MaskMetadata:
        """Only FlexAttention needs the tiles."""
        queries = self.queries
        key = (mask, lists_tiles and flex.runs_on(queries.device))
        if key not in self._by_mask:
            tiles = flex.list_tiles(mask, queries) if key[1] else None
            self._by_mask[key] = MaskMetadata(queries, chunks.ticket_for(mask, queries), tiles)
        return self._by_mask[key]


@functools.lru_cache(maxsize=2)
def plans_without_documents(
    length: int, device: torch.device, places: tuple[int, ...] | None = None
) -> MaskMetadataCache:
    """These serve every micro-batch."""
    return MaskMetadataCache(Queries(length, device, places))
