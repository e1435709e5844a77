"""`ScoreMod`, which says how q.k becomes an attention score, and the position biases."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class ScoreMod(NamedTuple):
    """What is done to q.k before the softmax. Every attention kernel is given this one value.

    It has at most one position bias, in fp32 or wider: bf16 cannot tell 256 from 257.
    """

    scale: float | None = None
    """The factor on q.k. By default 1 / sqrt(head width)."""
    slopes: Tensor | None = None
    """[heads], for ALiBi. The bias is -slope x distance."""
    table: Tensor | None = None
    """[heads, distances]. The last entry serves all longer distances."""
    softcap: float | None = None
    """The scaled q.k becomes cap x tanh(q.k / cap), before the bias is added."""
    sinks: Tensor | None = None
    """[heads]: one more logit in each softmax, whose value is zero. In fp32 or wider."""

    @property
    def changes_softmax(self) -> bool:
        """Whether SDPA and FlashAttention cannot compute it."""
        return self.softcap is not None or self.sinks is not None

    @property
    def has_bias(self) -> bool:
        return self.slopes is not None or self.table is not None

    def capped(self, scores: Tensor) -> Tensor:
        return scores if self.softcap is None else (scores / self.softcap).tanh() * self.softcap

    def with_sinks(self, mixed: Tensor, log_sums: Tensor) -> Tensor:
        """Attention with sinks, from that without and its [batch, heads, queries] log-sum-exp."""
        assert self.sinks is not None
        return (mixed * (log_sums - self.sinks[:, None]).sigmoid()[..., None]).to(mixed.dtype)

    def bias_at(self, distance: Tensor) -> Tensor | None:
        """The position bias at [any, heads or 1, queries, keys] distances."""
        if self.slopes is not None:
            return -self.slopes[:, None, None] * distance
        if self.table is None:
            return None
        heads, size = self.table.shape
        index = distance.clamp(0, size - 1).flatten(2).expand(-1, heads, -1)
        # Unlike that of indexing, the CPU backward of `gather` adds in a fixed order.
        picked = self.table.expand(len(index), -1, -1).gather(2, index)
        return picked.unflatten(2, distance.shape[2:])

    def add_bias(self, score: Tensor, head: Tensor, distance: Tensor) -> Tensor:
        """Add the position bias to one scaled score, as FlexAttention needs it."""
        if self.slopes is not None:
            return score - self.slopes[head] * distance
        if self.table is None:
            return score
        return score + self.table[head, distance.clamp(0, self.table.shape[1] - 1)]


PLAIN_SCORES = ScoreMod()


def alibi_slopes(heads: int) -> list[float]:
    power = 1 << (heads.bit_length() - 1)
    slopes = [2 ** (-8 * (head + 1) / power) for head in range(power)]
    return slopes + [2 ** (-4 * (2 * head + 1) / power) for head in range(heads - power)]


def rpe_bucket(distance: int, buckets: int, max_distance: int) -> int:
    exact = buckets // 2
    if distance < exact:
        return distance
    share = math.log(distance / exact) / math.log(max_distance / exact)
    # A distance on the very edge of a bucket must not be rounded into the one below.
    return min(buckets - 1, exact + int(share * (buckets - exact) + 1e-9))


def rpe_by_distance(bucket_table: Tensor, bucket_of_distance: Tensor, head_width: int) -> Tensor:
    """Compute [heads, distances] biases from the [buckets, heads] parameter."""
    wide = bucket_table.to(torch.promote_types(bucket_table.dtype, torch.float32))
    buckets = torch.arange(len(wide), device=wide.device)
    # A sum, as the compiled backward of a look-up would add with atomics, in no fixed order.
    picked = torch.where(bucket_of_distance[:, None] == buckets, wide.T[:, None], 0).sum(2)
    return picked * math.sqrt(head_width)
