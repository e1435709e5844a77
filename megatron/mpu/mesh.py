"""The grid of ranks, and this rank's place along each of its axes."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from megatron.backends import Backend
from megatron.backends.base import Collectives, RankLists
from megatron.config import LaunchConfig, Layout
from megatron.runtime import launcher_events

_T = TypeVar("_T")
# PyTorch 2.13 renamed these two.
all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
# Three times NCCL's own: a pipeline's last stage waits while all the others compile in turn.
_UNWATCHED = timedelta(minutes=30)
# The watchdog tells a hang from long work, which a timeout cannot.
_WATCHED = timedelta(hours=4)
_timeout = _UNWATCHED


@dataclass(frozen=True)
class Axis:
    """A set of ranks that this one belongs to. Collectives over a single rank do nothing."""

    rank: int = 0
    size: int = 1
    group: dist.ProcessGroup | None = None
    collectives: Collectives | None = None
    """The collectives for device tensors, where `group` sends only host tensors."""

    @classmethod
    def of(cls, group: dist.ProcessGroup | None) -> "Axis":
        return cls(group.rank(), group.size(), group) if group else cls()

    def share(self, length: int) -> range:
        """This rank's part of `range(length)`. Parts differ in size by one at most."""
        return range(length * self.rank // self.size, length * (self.rank + 1) // self.size)

    def sum_(self, tensor: Tensor) -> Tensor:
        """All-reduce in place."""
        if self.collectives and not tensor.is_cpu:
            return self.collectives.reduce_(tensor, "sum")
        if self.size > 1:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def max_(self, tensor: Tensor) -> Tensor:
        if self.collectives and not tensor.is_cpu:
            return self.collectives.reduce_(tensor, "max")
        if self.size > 1:
            dist.all_reduce(tensor, op=dist.ReduceOp.MAX, group=self.group)
        return tensor

    def broadcast_(self, tensor: Tensor, source: int) -> Tensor:
        assert tensor.is_cpu or not self.collectives
        if self.size > 1:
            dist.broadcast(tensor, group=self.group, group_src=source)
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, concatenated along the first dimension."""
        if self.size == 1:
            return tensor
        if self.collectives and not tensor.is_cpu:
            return self.collectives.all_gather(tensor)
        joined = tensor.new_empty((tensor.shape[0] * self.size, *tensor.shape[1:]))
        all_gather(joined, tensor.contiguous(), group=self.group)
        return joined

    def all_gather_object(self, value: _T) -> list[_T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def reduce_scatter(self, tensor: Tensor) -> Tensor:
        """This rank's rows of the sum of every rank's tensor."""
        if self.size == 1:
            return tensor
        if self.collectives and not tensor.is_cpu:
            return self.collectives.reduce_scatter(tensor)
        part = tensor.new_empty((tensor.shape[0] // self.size, *tensor.shape[1:]))
        reduce_scatter(part, tensor.contiguous(), group=self.group)
        return part


ALONE = Axis()
_Along = Callable[[Tensor, int], Axis]
"""Makes the axis that runs along one dimension of a grid of ranks."""


@dataclass(frozen=True)
class Replicas:
    """The ranks that compute with the same weights on other tokens, and reduce their gradients."""

    all: Axis = ALONE
    within: Axis = ALONE
    """The ranks that ZeRO shards over: all, or under hybrid sharding a group of neighbours."""
    across: Axis = ALONE
    """This rank's counterparts in the other groups."""

    @classmethod
    def among(cls, rank_lists: Tensor, copies: int, along: _Along) -> "Replicas":
        everyone = along(rank_lists, 1)
        if copies == 1:
            return cls(everyone, everyone)
        grouped = rank_lists.unflatten(1, (copies, -1))
        return cls(everyone, along(grouped, 2), along(grouped, 1))


@dataclass(frozen=True)
class Mesh:
    """This rank's axes, one for each kind of parallelism.

    From slowest to fastest, the global rank counts stages, data, context and tensor ranks.
    `Mesh()` is one rank with no process group: enough to build or run a whole model.
    """

    world: Axis = ALONE
    data: Axis = ALONE
    """The ranks that read other samples."""
    context: Axis = ALONE
    """The ranks that take other tokens of the same samples."""
    replicas: Replicas = Replicas()
    """The data and context ranks together."""
    expert: Axis = ALONE
    """The neighbouring replicas that hold the other experts."""
    expert_replicas: Replicas = Replicas()
    """The replicas that hold the same experts."""
    tensor: Axis = ALONE
    pipe: Axis = ALONE
    pipe_p2p: dict[tuple[int, int], Axis] = field(default_factory=dict, hash=False)
    """This rank and a neighbour, by the pipeline ranks of a message's sender and its receiver."""
    pipe_links: dict[int, Axis] = field(default_factory=dict, hash=False)
    """This rank and each neighbour, by its pipeline rank, on devices without send and receive."""
    pipe_ends: Axis = ALONE
    """The ranks of the first and the last stage, which each hold a tied embedding."""
    kv_copies: Axis = ALONE
    """The tensor ranks that hold the same key/value head."""
    host: Axis = ALONE
    """All ranks again, for Python objects and CPU tensors."""
    fp32_allreduce: bool = False
    folded: bool = False
    """The pipeline runs down the ranks and back."""

    @classmethod
    def connect(
        cls, layout: Layout, backend: Backend, kv_copies: int = 1, fp32_allreduce: bool = False
    ) -> "Mesh":
        """Create the groups. Every rank of the default process group calls this together."""
        ranks = backend.rank_order(layout)
        by_stage = ranks.view(layout.pipe, -1)
        own_stage = set(by_stage[(by_stage == dist.get_rank()).any(1)].flatten().tolist())
        along = partial(_axis_along, backend, own_stage)
        grid = ranks.view(layout.pipe, layout.data, layout.context, layout.tensor)
        by_replica = grid.movedim(3, 1).reshape(-1, layout.replicas)
        replicas = expert_replicas = Replicas.among(by_replica, layout.copies, along)
        context = expert = ALONE
        if layout.context > 1:
            context = along(grid, 2)
        if layout.expert > 1:
            by_expert = by_replica.unflatten(1, (-1, layout.expert))
            expert = along(by_expert, 2)
            copies = math.gcd(layout.copies, by_expert.shape[1])
            expert_replicas = Replicas.among(by_expert.mT.flatten(0, 1), copies, along)
        has_two_ends = layout.pipe > 1 and not layout.folded
        pipe = along(grid, 0)
        return cls(
            world=_axis_of(backend, own_stage, dist.group.WORLD, [list(range(layout.world_size))]),
            data=along(grid, 1) if layout.context > 1 else replicas.all,
            context=context,
            replicas=replicas,
            expert=expert,
            expert_replicas=expert_replicas,
            tensor=along(grid, 3),
            pipe=pipe,
            pipe_p2p={} if pipe.collectives else _p2p_axes(grid, pipe.rank, along),
            pipe_links=_links(grid, pipe.rank, along) if pipe.collectives else {},
            pipe_ends=along(grid[[0, -1]], 0) if has_two_ends else ALONE,
            kv_copies=along(ranks.view(-1, kv_copies), 1) if kv_copies > 1 else ALONE,
            host=new_host_axis(),
            fp32_allreduce=fp32_allreduce,
            folded=layout.folded,
        )

    @property
    def layout(self) -> Layout:
        axes = (self.data, self.tensor, self.pipe, self.context, self.expert, self.replicas.across)
        data, tensor, pipe, context, expert, copies = (axis.size for axis in axes)
        return Layout(data, tensor, pipe, context, expert, copies, self.folded)

    def replicas_of(self, is_expert: bool) -> Replicas:
        return self.expert_replicas if is_expert else self.replicas

    @property
    def is_first_stage(self) -> bool:
        return self.pipe.rank == 0

    @property
    def is_last_stage(self) -> bool:
        """Whether this rank has the head."""
        return self.pipe.rank == self.head_rank

    @property
    def head_rank(self) -> int:
        """The pipeline rank that has the head."""
        return 0 if self.folded else self.pipe.size - 1


def new_host_axis(timeout: timedelta | None = None, description: str = "host") -> Axis:
    """A new gloo group of all ranks. A thread that communicates needs one of its own."""
    # Gloo would otherwise open a socket to every rank, which is more than a process may have.
    os.environ.setdefault("TORCH_GLOO_LAZY_INIT", "1")
    # `dist.new_group` may be torch-xla's replacement, which takes fewer arguments.
    group = dist.distributed_c10d.new_group(
        backend="gloo", timeout=timeout or collective_timeout(), group_desc=description
    )
    return Axis.of(group)


def _links(grid: Tensor, rank: int, along: _Along) -> dict[int, Axis]:
    """A group with each neighbour. The last rank neighbours the first, for interleaved stages."""
    pairs = sorted({tuple(sorted((at, (at + 1) % len(grid)))) for at in range(len(grid))})
    axes = {pair: along(grid[list(pair)], 0) for pair in pairs}
    return {sum(pair) - rank: axis for pair, axis in axes.items() if rank in pair}


def _p2p_axes(grid: Tensor, rank: int, along: _Along) -> dict[tuple[int, int], Axis]:
    """A group for each pair of neighbours and each direction.

    NCCL runs the sends and receives of a group that is bound to a device one after another, so in
    a shared group a send would wait behind an unrelated receive. Disjoint pairs are made at once.
    """
    size, axes = len(grid), {}
    neighbours = [(at, at + 1) for at in range(size - 1)]
    ends = [(0, size - 1)] if size > 2 else []  # for interleaved stages
    for pairs in filter(None, [neighbours[::2], neighbours[1::2], ends]):
        ranks = grid[grid.new_tensor(pairs)]
        up, down = along(ranks, 1), along(ranks, 1)
        for low, high in (pair for pair in pairs if rank in pair):
            axes[low, high], axes[high, low] = up, down
    return axes


def _axis_along(backend: Backend, own_stage: set[int], ranks: Tensor, dim: int) -> Axis:
    rank_lists, rank = ranks.movedim(dim, -1).flatten(0, -2).tolist(), dist.get_rank()
    own = next((members for members in rank_lists if rank in members), [rank])
    group = backend.new_group(rank_lists, own, collective_timeout())
    return _axis_of(backend, own_stage, group, rank_lists)


def _axis_of(backend: Backend, own_stage: set[int], group: Any, rank_lists: RankLists) -> Axis:
    if group.size() == 1:
        return Axis.of(group)
    own = next(members for members in rank_lists if dist.get_rank() in members)
    collectives = backend.collectives(rank_lists, group, not own_stage.issuperset(own))
    # A process group sorts its ranks, and a backend's order need not be sorted.
    return Axis(own.index(dist.get_rank()), len(own), group, collectives)


def collective_timeout() -> timedelta:
    return _timeout


def set_collective_timeout(launch: LaunchConfig) -> None:
    """Set the timeout of the groups that are created from now on."""
    global _timeout
    if launch.collective_timeout:
        _timeout = timedelta(seconds=launch.collective_timeout)
    elif launcher_events.listener and launcher_events.activity.is_watched and launch.hang_timeout:
        _timeout = _WATCHED
    else:
        _timeout = _UNWATCHED
