"""Sorting a rank's tokens by expert, and back."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Permutation(NamedTuple):
    """A reordering in which a token may become several rows.

    Both directions and their gradients are gathers, which need no atomics and are deterministic.
    """

    sources: Tensor
    """Each row's token."""
    places: Tensor
    """Each token's rows, shaped like the keys that were sorted."""

    @classmethod
    def sorting(cls, keys: Tensor, spares: int = 0) -> "Permutation":
        """Sort by [tokens] or [tokens, k] `keys`. Each key below `spares` gets one more row.

        A spare row repeats a token, and nothing is ever read back from it.
        """
        extra = torch.arange(spares, device=keys.device)
        order = torch.cat([keys.flatten(), extra]).argsort(stable=True)
        rows = torch.arange(len(order), device=keys.device)
        places = torch.empty_like(order).scatter(0, order, rows)[: keys.numel()].view_as(keys)
        return cls((order // keys.shape[1:].numel()).clamp(max=len(keys) - 1), places)

    def to_rows(self, by_token: Tensor) -> Tensor:
        return _Take.apply(by_token, self.sources, self.places)

    def to_tokens(self, rows: Tensor) -> Tensor:
        """The sum of each token's rows."""
        return _Take.apply(rows, self.places, self.sources)


def _take(x: Tensor, index: Tensor) -> Tensor:
    """The rows at `index`, summed over its second dimension where it has one."""
    if index.ndim == 1:
        return x.index_select(0, index)
    if x.is_cpu:  # where the compiler's own gather and sum is slow
        return F.embedding_bag(index, x, mode="sum")
    return x.index_select(0, index.flatten()).unflatten(0, index.shape).sum(1)


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, reverse: Tensor) -> Tensor:
        ctx.save_for_backward(reverse)
        return _take(x, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _take(gradient, *ctx.saved_tensors), None, None
