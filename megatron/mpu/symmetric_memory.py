"""Transfers between GPUs that map each other's memory, through PyTorch's private API for it.

Copy engines move the data, so unlike NCCL's kernels they take no SMs from an overlapping matmul.
"""

from collections.abc import Callable
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from megatron.mpu.mesh import Axis

_is_usable: dict[str, bool] = {}
"""The result of the start-up check, by the name of the process group."""


def is_enabled(group: str) -> bool:
    return _is_usable.get(group, False)


def enable_if_usable(axis: Axis, device: torch.device) -> bool:
    """Enable symmetric memory if NVLink joins the GPUs and a trial passes. All ranks call this."""
    assert axis.group is not None
    group = axis.group.group_name
    if group not in _is_usable:
        views = axis.all_gather_object((_visible_gpus(), device.index))
        indices = [index for _, index in views]
        # Equal lists mean one host, and one numbering of its GPUs. PyTorch needs both.
        is_possible = all(gpus == views[0][0] for gpus, _ in views) and _are_linked(indices)
        _is_usable[group] = all(axis.all_gather_object(is_possible)) and all(
            axis.all_gather_object(_passes_trial(axis, group, device))
        )
    return _is_usable[group]


def all_gather_and_consume(
    own: Tensor, consume: Callable[[Tensor, int], None], gathered: Tensor, group: str
) -> None:
    """Calls `consume(piece, rank)` for each rank's piece, on either of two streams."""
    _library()._pipelined_all_gather_and_consume(own, consume, gathered, group)


def produce_and_all_to_all(
    produce: Callable[[int, Tensor], None], received: Tensor, group: str
) -> None:
    """Calls `produce(rank, out)` for the piece that each rank gets, on either of two streams."""
    _library()._pipelined_produce_and_all2all(produce, received, group)


def _library() -> Any:
    from torch.distributed import _symmetric_memory

    return _symmetric_memory


def _visible_gpus() -> list[str]:
    count = torch.cuda.device_count()
    return [str(torch.cuda.get_device_properties(index).uuid) for index in range(count)]


def _are_linked(indices: list[int]) -> bool:
    """Whether these are different GPUs, each with an NVLink to every other."""
    c10d: Any = torch._C._distributed_c10d
    try:
        links = c10d._detect_dma_connectivity(torch._C._autograd.DeviceType.CUDA, "nvlink").matrix
    except (AttributeError, RuntimeError):  # no NVML, or a build without the detector
        return False
    return all(a != b and links[a][b] for a, b in combinations(indices, 2))


def _passes_trial(axis: Axis, group: str, device: torch.device) -> bool:
    """Whether both transfers deliver each rank's number. A container may forbid the mapping."""
    numbers = torch.arange(axis.size, dtype=torch.float32, device=device)[:, None].repeat(1, 16)
    gathered, received = torch.zeros_like(numbers), torch.zeros_like(numbers)

    def produce(rank: int, out: Tensor) -> None:
        out.fill_(axis.rank + axis.size * rank)

    try:
        all_gather_and_consume(numbers[axis.rank, None], lambda *_: None, gathered, group)
        produce_and_all_to_all(produce, received, group)
    except Exception:  # The API is private, so another PyTorch may fail in any way.
        return False
    return torch.equal(gathered, numbers) and torch.equal(received, numbers + axis.size * axis.rank)
