"""The grid of ranks, and this rank's place along each of its axes."""

from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from megatron.config import Layout

_T = TypeVar("_T")
# PyTorch 2.13 renamed these two.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


@dataclass(frozen=True)
class Axis:
    """A set of ranks that this one belongs to. Collectives over a single rank do nothing."""

    rank: int = 0
    size: int = 1
    group: dist.ProcessGroup | None = None

    @classmethod
    def of(cls, group: dist.ProcessGroup | None) -> "Axis":
        return cls(group.rank(), group.size(), group) if group else cls()

    def share(self, length: int) -> range:
        """This rank's part of `range(length)`. Parts differ in size by one at most."""
        return range(length * self.rank // self.size, length * (self.rank + 1) // self.size)

    def sum_(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def sum_at_(self, tensor: Tensor, rank: int) -> None:
        """Only `rank` gets the sum. The others' tensors are left undefined."""
        if self.size > 1:
            dist.reduce(tensor, group=self.group, group_dst=rank)

    def max_(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor, op=dist.ReduceOp.MAX, group=self.group)
        return tensor

    def broadcast_(self, tensor: Tensor, source: int) -> Tensor:
        if self.size > 1:
            dist.broadcast(tensor, group=self.group, group_src=source)
        return tensor

    def gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, joined along the first dimension."""
        if self.size == 1:
            return tensor
        joined = tensor.new_empty((tensor.shape[0] * self.size, *tensor.shape[1:]))
        _all_gather(joined, tensor.contiguous(), group=self.group)
        return joined

    def gather_objects(self, value: _T) -> list[_T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def sum_and_scatter(self, tensor: Tensor) -> Tensor:
        """This rank's rows of the sum of every rank's tensor."""
        if self.size == 1:
            return tensor
        part = tensor.new_empty((tensor.shape[0] // self.size, *tensor.shape[1:]))
        _reduce_scatter(part, tensor.contiguous(), group=self.group)
        return part


ALONE = Axis()


@dataclass(frozen=True)
class Mesh:
    """Global rank = (stage x data ranks + data rank) x tensor ranks + tensor rank.

    `Mesh()` is one rank with no process group: enough to build or run a whole model.
    """

    world: Axis = ALONE
    data: Axis = ALONE
    tensor: Axis = ALONE
    pipe: Axis = ALONE
    pipe_ends: Axis = ALONE
    """The first and the last stage, which each hold a tied embedding."""
    kv_copies: Axis = ALONE
    """The tensor ranks that hold the same key/value head."""
    host: Axis = ALONE
    """All ranks again, for Python objects and CPU tensors."""
    fp32_allreduce: bool = False
    device_mesh: DeviceMesh | None = None

    @classmethod
    def connect(
        cls, layout: Layout, device_type: str, kv_copies: int = 1, fp32_allreduce: bool = False
    ) -> "Mesh":
        """Create the groups. Every rank of the default process group calls this together."""
        shape = (layout.pipe, layout.data, 1, layout.tensor)
        # FSDP replicates instead of sharding when it is given `solo` to shard over.
        names = ("pipe", "data", "solo", "tensor")
        device_mesh = init_device_mesh(device_type, shape, mesh_dim_names=names)
        ranks = torch.arange(layout.world_size).view(layout.pipe, -1)
        return cls(
            world=Axis.of(dist.group.WORLD),
            data=Axis.of(device_mesh.get_group("data")),
            tensor=Axis.of(device_mesh.get_group("tensor")),
            pipe=Axis.of(device_mesh.get_group("pipe")),
            pipe_ends=_axis_among(ranks[[0, -1]].T) if layout.pipe > 1 else ALONE,
            kv_copies=_axis_among(ranks.view(-1, kv_copies)) if kv_copies > 1 else ALONE,
            host=new_host_axis(),
            fp32_allreduce=fp32_allreduce,
            device_mesh=device_mesh,
        )

    @property
    def layout(self) -> Layout:
        return Layout(self.data.size, self.tensor.size, self.pipe.size)

    @property
    def is_first_stage(self) -> bool:
        return self.pipe.rank == 0

    @property
    def is_last_stage(self) -> bool:
        return self.pipe.rank == self.pipe.size - 1


def new_host_axis(timeout: timedelta | None = None) -> Axis:
    """All ranks, over gloo. A thread that communicates needs one of its own."""
    return Axis.of(dist.new_group(backend="gloo", timeout=timeout))


def _axis_among(rank_lists: Tensor) -> Axis:
    group, _ = dist.new_subgroups_by_enumeration(rank_lists.tolist())
    return Axis.of(group)
