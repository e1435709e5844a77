"""Context parallelism inside attention: ranks trade their tokens of all heads for more of a few.

Neighbouring context ranks form teams. Each member takes its own share of the heads, with the
queries of its whole team and the keys and values of the whole row. One team of all ranks runs
ordinary attention on whole rows. More teams lift the cap that the number of heads would set.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed._functional_collectives import all_to_all_single_autograd

from megatron.backends.host_to_device import Indices, to_device
from megatron.config import ModelConfig
from megatron.model.context_parallel.zigzag import held_places
from megatron.mpu import Axis


def ulysses_group_of(config: ModelConfig, tensor_ranks: int, context: Axis) -> Axis:
    """This rank's place in its team, which has no process group of its own."""
    size = config.ulysses_size(tensor_ranks, context.size)
    return Axis(context.rank % size, size)


class _Route(NamedTuple):
    """Among which ranks tokens travel, and how they are put in order on arrival."""

    members: tuple[int, ...]
    """1 for each context rank that takes part, and 0 for the others."""
    places: tuple[int, ...]
    """Where in the row the members' tokens stand, in order."""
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
    """For rows of `length` tokens. Tensors are [batch, tokens, heads, width]."""

    def __init__(self, axis: Axis, team: Axis, length: int, device: torch.device) -> None:
        self.axis = axis
        self.team = team
        first = axis.rank - team.rank
        self._queries = _route(length, axis.size, range(first, first + team.size), device)
        self._keys = _route(length, axis.size, range(axis.size), device)

    @property
    def query_places(self) -> tuple[int, ...] | None:
        """Where this rank's queries stand after the exchange, unless they fill the row."""
        return None if self.team.size == self.axis.size else self._queries.places

    @property
    def orders(self) -> tuple[Tensor, ...]:
        """The permutations of tokens that the exchange applies."""
        return self._queries.order, self._queries.inverse, self._keys.order, self._keys.inverse

    def to_heads(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        both = self._collect(torch.cat([key, value], dim=3), self._keys)
        key, value = both.chunk(2, dim=3)
        return (query if self.team.size == 1 else self._collect(query, self._queries)), key, value

    def to_tokens(self, mixed: Tensor) -> Tensor:
        if self.team.size == 1:
            return mixed
        route = self._queries
        by_holder = _Reorder.apply(mixed, route.inverse, route.order)
        parts = by_holder.unflatten(1, (self.team.size, -1)).transpose(0, 1)
        return self._trade(parts, route).movedim(0, 2).flatten(2, 3)

    def _collect(self, x: Tensor, route: _Route) -> Tensor:
        # With fewer heads than members, neighbours get copies of one. So does every other team.
        shares = min(self.team.size, x.shape[2])
        by_share = x.unflatten(2, (shares, -1)).movedim(2, 0)
        copies = (sum(route.members) // self.team.size, shares, self.team.size // shares)
        parts = by_share[None, :, None].expand(*copies, -1, -1, -1, -1).flatten(0, 2)
        arrived = self._trade(parts, route)
        return _Reorder.apply(arrived.transpose(0, 1).flatten(1, 2), route.order, route.inverse)

    def _trade(self, parts: Tensor, route: _Route) -> Tensor:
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
