"""Collectives on XLA tensors.

`torch.distributed` does not serve: gloo returns XLA tensors unchanged, and the functional
collectives ignore their group.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from megatron.backends.base import RankLists, Reduction

_GLOO_OPERATIONS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX}


class DeviceCollectives:
    """XLA's own collectives, which become part of the graph."""

    def __init__(self, rank_lists: RankLists, world_size: int) -> None:
        self._size = size = len(rank_lists[0])
        # XLA wants every rank in some list, even those that never run the collective.
        rest = sorted(set(range(world_size)).difference(*rank_lists))
        self.rank_lists = rank_lists + [rest[at : at + size] for at in range(0, len(rest), size)]

    def reduce_(self, tensor: Tensor, reduction: Reduction) -> Tensor:
        import torch_xla.core.xla_model as xm

        total = xm.all_reduce(reduction, tensor.detach(), groups=self.rank_lists, pin_layout=False)
        return tensor.copy_(total)

    def all_gather(self, tensor: Tensor) -> Tensor:
        import torch_xla.core.xla_model as xm

        return xm.all_gather(tensor, groups=self.rank_lists, pin_layout=False)

    def reduce_scatter(self, tensor: Tensor) -> Tensor:
        import torch_xla.core.xla_model as xm

        return xm.reduce_scatter(
            "sum", tensor, 1.0, 0, self._size, groups=self.rank_lists, pin_layout=False
        )


class IsolatedCollectives:
    """Collectives that each get their own graph. Stages run different graphs, and could hang."""

    def __init__(self, inner: DeviceCollectives, cut_graph: Callable[[], None]) -> None:
        self._inner = inner
        self._cut_graph = cut_graph

    def reduce_(self, tensor: Tensor, reduction: Reduction) -> Tensor:
        return self._alone(lambda: self._inner.reduce_(tensor, reduction))

    def all_gather(self, tensor: Tensor) -> Tensor:
        return self._alone(lambda: self._inner.all_gather(tensor))

    def reduce_scatter(self, tensor: Tensor) -> Tensor:
        return self._alone(lambda: self._inner.reduce_scatter(tensor))

    def _alone(self, collective: Callable[[], Tensor]) -> Tensor:
        self._cut_graph()
        result = collective()
        self._cut_graph()
        return result


class StagedCollectives:
    """Collectives through the host and gloo, for XLA's CPU device, which has none."""

    def __init__(self, group: dist.ProcessGroup, cut_graph: Callable[[], None]) -> None:
        self._group = group
        self._cut_graph = cut_graph

    def reduce_(self, tensor: Tensor, reduction: Reduction) -> Tensor:
        return tensor.copy_(self._reduced(tensor, reduction).to(tensor.device))

    def all_gather(self, tensor: Tensor) -> Tensor:
        own = self._on_host(tensor)
        parts = [torch.empty_like(own) for _ in range(self._group.size())]
        dist.all_gather(parts, own, group=self._group)
        return torch.cat(parts).to(tensor.device)

    def reduce_scatter(self, tensor: Tensor) -> Tensor:
        parts = self._reduced(tensor, "sum").chunk(self._group.size())
        return parts[self._group.rank()].to(tensor.device)

    def _reduced(self, tensor: Tensor, reduction: Reduction) -> Tensor:
        total = self._on_host(tensor)
        dist.all_reduce(total, _GLOO_OPERATIONS[reduction], group=self._group)
        return total

    def _on_host(self, tensor: Tensor) -> Tensor:
        self._cut_graph()  # or whatever led to the tensor would be computed again
        return tensor.cpu().detach()
