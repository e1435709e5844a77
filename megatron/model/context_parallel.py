"""Context parallelism: the zigzag split of a row's tokens, and Ulysses attention over it.

The row is cut into chunks, assigned in zigzag order: to ranks 0, 1, 2, 2, 1, 0, 0, 1 and so on.
So each rank's queries see as many keys under the causal mask, and nearly so inside documents.

In attention, all-to-alls turn the split by tokens into a split by heads. Neighbouring context ranks
form Ulysses groups. Each member takes its share of the heads, with the queries of its whole group
and the keys and values of the whole row. A single group runs ordinary attention on whole rows. More
groups lift the cap that the number of heads would set. They need a masked
kernel, and balance the work inside documents only to about a chunk for each document.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed._functional_collectives import all_to_all_single_autograd

from megatron.backends.host_to_device import Indices, to_device
from megatron.config.model.attention import AttentionSettings
from megatron.mpu import Axis

ZIGZAG_CHUNK = 128
"""One tile of the attention kernels. Chunks are shorter if the length needs it."""


def held_places(length: int, ranks: int) -> Indices:
    """The [ranks, length / ranks] indices in the row of each rank's tokens, in order."""
    if length % ranks:
        raise ValueError(f"{ranks} context ranks cannot share a row of {length} tokens")
    chunk = max(math.gcd(length // ranks, 2 * ZIGZAG_CHUNK) // 2, 1)
    turn = np.arange(length) // chunk % (2 * ranks)
    holder = np.minimum(turn, 2 * ranks - 1 - turn)
    return np.argsort(holder, kind="stable").reshape(ranks, -1)


def own_places(length: int, axis: Axis, device: torch.device) -> Tensor:
    if axis.size == 1:
        return torch.arange(length, device=device)
    return _places_on_device(length, axis.rank, axis.size, device)


def zigzag_split(rows: Tensor, axis: Axis) -> Tensor:
    """This rank's tokens of [..., length] `rows`."""
    if axis.size == 1:
        return rows
    return rows.index_select(-1, own_places(rows.shape[-1], axis, rows.device))


@functools.lru_cache(maxsize=2)
def _places_on_device(length: int, rank: int, ranks: int, device: torch.device) -> Tensor:
    return to_device(held_places(length, ranks)[rank], device)


def ulysses_group_of(settings: AttentionSettings, tensor_ranks: int, context: Axis) -> Axis:
    """This rank's Ulysses group. It has no process group of its own."""
    size = settings.ulysses_size(tensor_ranks, context.size)
    return Axis(context.rank % size, size)


class _Route(NamedTuple):
    """The ranks of one all-to-all, and the permutation that sorts the tokens that they send."""

    members: tuple[int, ...]
    """1 for each context rank that takes part, and 0 for the others."""
    places: tuple[int, ...]
    """The indices in the row of the members' tokens, in order."""
    order: Tensor
    inverse: Tensor


@functools.lru_cache(maxsize=4)
def _route(length: int, ranks: int, members: range, device: torch.device) -> _Route:
    arriving: Indices = held_places(length, ranks)[members].ravel()
    order = np.argsort(arriving)
    return _Route(
        tuple(int(rank in members) for rank in range(ranks)),
        tuple(arriving[order].tolist()),
        to_device(order, device),
        to_device(np.argsort(order), device),
    )


class Ulysses:
    """The all-to-alls on [batch, tokens, heads, width] tensors, for rows of `length` tokens."""

    def __init__(self, axis: Axis, group: Axis, length: int, device: torch.device) -> None:
        self.axis = axis
        self.group = group
        first = axis.rank - group.rank
        self._queries = _route(length, axis.size, range(first, first + group.size), device)
        self._keys = _route(length, axis.size, range(axis.size), device)

    @property
    def query_places(self) -> tuple[int, ...] | None:
        """The indices in the row of this rank's queries, or None if it has them all."""
        return None if self.group.size == self.axis.size else self._queries.places

    @property
    def orders(self) -> tuple[Tensor, ...]:
        """The permutations of tokens that the all-to-alls apply."""
        return self._queries.order, self._queries.inverse, self._keys.order, self._keys.inverse

    def to_heads(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        both = self._collect(torch.cat([key, value], dim=3), self._keys)
        key, value = both.split([key.shape[3], value.shape[3]], dim=3)
        return (query if self.group.size == 1 else self._collect(query, self._queries)), key, value

    def to_tokens(self, mixed: Tensor) -> Tensor:
        if self.group.size == 1:
            return mixed
        route = self._queries
        by_holder = _Reorder.apply(mixed, route.inverse, route.order)
        parts = by_holder.unflatten(1, (self.group.size, -1)).transpose(0, 1)
        return self._all_to_all(parts, route).movedim(0, 2).flatten(2, 3)

    def _collect(self, x: Tensor, route: _Route) -> Tensor:
        # With fewer heads than members, neighbours get copies of one. So does every other group.
        shares = min(self.group.size, x.shape[2])
        by_share = x.unflatten(2, (shares, -1)).movedim(2, 0)
        copies = (sum(route.members) // self.group.size, shares, self.group.size // shares)
        parts = by_share[None, :, None].expand(*copies, -1, -1, -1, -1).flatten(0, 2)
        arrived = self._all_to_all(parts, route)
        return _Reorder.apply(arrived.transpose(0, 1).flatten(1, 2), route.order, route.inverse)

    def _all_to_all(self, parts: Tensor, route: _Route) -> Tensor:
        """Send the i-th member `parts[i]`, and put what it sends in that place."""
        counts = list(route.members)
        assert self.axis.group is not None
        return all_to_all_single_autograd(parts.contiguous(), counts, counts, self.axis.group)


class _Reorder(torch.autograd.Function):
    """A permutation of the tokens. Autograd's own backward would add into zeros, with atomics."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return x.index_select(1, order)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(1, *ctx.saved_tensors), None, None
