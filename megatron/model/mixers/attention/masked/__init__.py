"""Causal attention inside documents, or under a sparse pattern, a window or a position bias.

The first kernel that fits runs:

| Kernel | Case |
|---|---|
| all scores | XLA, cached decoding, or GPT-NeoX's `attn_mask` and `rpe` matrices |
| `varlen` | only documents or a window, where a flash kernel was chosen at start-up |
| `flex` | CUDA, where FlexAttention supports the call |
| `tiled` | a cap or sinks, or on a CPU a window or two head widths; no pattern, bias or dropout |
| `by_document` | only documents, on a CPU |
| `gathered` | everything else |
"""

from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from megatron.backends import backend_of
from megatron.model.mixers.attention.masked import by_document, flex, gathered, tiled, varlen
from megatron.model.mixers.attention.masked.mask import Mask, Queries, handle_for, shared_mask
from megatron.model.mixers.attention.score_mod import PLAIN_SCORES, ScoreMod
from megatron.model.mixers.attention.sdpa import at_one_width, dense_attention, grouped_matmul
from megatron.model.mixers.attention.sparse_layout import SparsePattern


class MaskMetadata(NamedTuple):
    """What the kernels need to know of one mask on one micro-batch.

    Its tensors' shapes don't depend on the documents, so one compiled graph serves all batches.
    """

    queries: Queries
    handle: Tensor
    flex_tiles: flex.Tiles | None


class MaskMetadataCache:
    """A micro-batch's metadata, computed on the host once for each distinct mask."""

    def __init__(self, queries: Queries) -> None:
        self.queries = queries
        self._by_mask: dict[tuple[Mask, bool], MaskMetadata] = {}

    def under(self, mask: Mask, lists_tiles: bool = True) -> MaskMetadata:
        """The metadata for `mask`. Only FlexAttention needs the tiles listed."""
        queries = self.queries
        key = (mask, lists_tiles and flex.runs_on(queries.device))
        if key not in self._by_mask:
            tiles = flex.list_tiles(mask, queries) if key[1] else None
            self._by_mask[key] = MaskMetadata(queries, handle_for(mask, queries), tiles)
        return self._by_mask[key]


@lru_cache(maxsize=2)
def masks_without_documents(
    length: int, device: torch.device, places: tuple[int, ...] | None = None
) -> MaskMetadataCache:
    """The metadata of rows without document boundaries, which all micro-batches share."""
    return MaskMetadataCache(Queries(length, device, places))


class Positions:
    """Where queries and keys are when they are not the same tokens, as in cached decoding.

    All layers of a pass share one, so that each distinct mask is computed once.
    """

    def __init__(self, queries: Tensor, keys: Tensor | int) -> None:
        """Both are [batch or 1, tokens]. A number of `keys` puts key j at position j."""
        if isinstance(keys, int):
            keys = torch.arange(keys, device=queries.device)[None]
        self.queries, self.keys = queries[:, None, :, None], keys[:, None, None, :]
        self._allowed: dict[Mask, Tensor] = {}

    def allowed_by(self, mask: Mask) -> Tensor:
        if mask not in self._allowed:
            heads = torch.arange(mask.heads, device=self.keys.device)[:, None, None]
            self._allowed[mask] = mask.allows(heads, self.queries, self.keys)
        return self._allowed[mask]


class MaskedAttention(nn.Module):
    """A layer's mask, and the choice of kernel for each call."""

    mask: Mask

    def __init__(
        self, pattern: SparsePattern | None, window: int | None = None, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.pattern = pattern
        self.window = window
        self.dropout = dropout
        self.fused_softmax = False
        self.varlen = False
        """Use the variable-length kernel. It is set only for models whose scores are plain."""
        self.finds_largest = False
        """In training, `largest_logits` is called too."""
        self.computes_all_scores = False
        """Compute every score, for XLA, where skipping would make shapes depend on the mask."""
        self.device: torch.device | None = None

    def prepare(self, masks: MaskMetadataCache) -> MaskMetadata:
        """Return the `metadata` for `forward`. Call it outside any compiled graph."""
        pattern, length, device = self.pattern, masks.queries.length, masks.queries.device
        # Packed examples each restart the layout, so their row may be longer.
        if pattern and length > pattern.max_length and masks.queries.starts is None:
            raise ValueError(f"{length} tokens exceed the sparse layout's {pattern.max_length}")
        if device != self.device:
            self.mask, self.device = shared_mask(pattern, self.window, device), device
            self.computes_all_scores = backend_of(device.type).compiles_every_shape
        searches = self.training and self.finds_largest
        metadata = masks.under(self.mask, searches or not self._takes_varlen(masks.queries))
        if self.training and metadata.queries.starts is None:
            # A CUDA graph goes on reading it, even after evaluation has pushed it out of the cache.
            self._training_metadata = metadata
        return metadata

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        rpe: Tensor | None = None,
        *,
        attn_mask: Tensor | None = None,
        mod: ScoreMod = PLAIN_SCORES,
        metadata: MaskMetadata | None = None,
        positions: Positions | None = None,
    ) -> Tensor:
        """Attend over [batch, heads, length, width] tensors.

        `rpe` and `attn_mask` are GPT-NeoX's: whole matrices that are added to the scores.
        """
        if metadata is None:
            metadata = self.prepare(masks_without_documents(query.shape[2], query.device))
        dropout = self.dropout if self.training else 0.0
        is_usual = positions is None and rpe is None and attn_mask is None
        if is_usual and not self.computes_all_scores:
            return self._skip_hidden(query, key, value, metadata, mod, dropout)

        if positions is None:
            heads, rows, columns = self._positions(query, key, metadata.queries)
            allowed = self.mask.allows(heads, rows, columns)
        else:
            rows, columns = positions.queries, positions.keys
            allowed = positions.allowed_by(self.mask)
        bias = mod.bias_at(rows - columns) if mod.has_bias else None
        terms = [term for term in (bias, rpe, attn_mask) if term is not None]
        added = sum(terms[1:], terms[0]) if terms else None
        return dense_attention(query, key, value, allowed, added, dropout, self.fused_softmax, mod)

    def largest_logits(self, query: Tensor, key: Tensor, metadata: MaskMetadata) -> Tensor:
        """Each head's largest unscaled q.k that the mask allows.

        A document's first token is left out: it sees only itself, and so does any padding.
        """
        queries, tiles = metadata.queries, metadata.flex_tiles
        if self.computes_all_scores:
            allowed = self.mask.allows(*self._positions(query, key, queries))
            largest = torch.where(allowed, grouped_matmul(query, key.mT), -torch.inf).amax(3)
        elif tiles is not None and flex.supports(query, key, PLAIN_SCORES, 0.0):
            largest = flex.largest_logits(query, key, self.mask, queries, tiles)
        else:
            largest = tiled.largest_logits(query, key, metadata.handle)
        _, rows, _ = self._positions(query, key[:, :, :1], queries)
        return torch.where(rows[..., 0] > 0, largest, -torch.inf).amax((0, 2))

    def _positions(
        self, query: Tensor, key: Tensor, queries: Queries
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The arguments of `Mask.allows` for all [batch, heads, queries, keys]."""
        count = partial(torch.arange, device=query.device)
        heads, columns = count(self.mask.heads)[:, None, None], count(key.shape[2])
        batch, own = count(query.shape[0]), count(query.shape[2])
        return heads, *queries.locate(batch[:, None, None, None], own[None, None, :, None], columns)

    def _takes_varlen(self, queries: Queries) -> bool:
        return self.varlen and self.pattern is None and queries.places is None

    def _skip_hidden(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        metadata: MaskMetadata,
        mod: ScoreMod,
        dropout: float,
    ) -> Tensor:
        queries = metadata.queries
        if self._takes_varlen(queries) and not dropout:
            return at_one_width(varlen.attend, query, key, value, metadata.handle, mod)
        if metadata.flex_tiles is not None and flex.supports(query, value, mod, dropout):
            return flex.attend(query, key, value, self.mask, queries, metadata.flex_tiles, mod)
        is_band = not (dropout or mod.has_bias or self.pattern)
        tiled_is_faster = self.window is not None or key.shape[3] != value.shape[3]
        if is_band and (mod.changes_softmax or (query.is_cpu and tiled_is_faster)):
            return tiled.attend(query, key, value, metadata.handle, mod)
        only_causal = is_band and queries.places is None and self.window is None
        if only_causal and queries.starts is not None and query.is_cpu:
            return by_document.attend(query, key, value, queries.starts, mod)
        return at_one_width(gathered.attend, query, key, value, metadata.handle, mod, dropout)
