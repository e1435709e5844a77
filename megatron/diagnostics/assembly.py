"""Assembly of global tensors from the ranks' shards, and their error against a reference."""

import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from megatron.backends import readable
from megatron.checkpoint.native.format import tensor_checksum
from megatron.mpu import Box, Shard

_FLOOR = 1e-3


class TensorPart(NamedTuple):
    name: str
    shape: tuple[int, ...]
    box: Box
    content: Tensor | str
    """The first copy's values. Other copies give only their checksum."""


class Assembly(NamedTuple):
    tensors: dict[str, Tensor]
    """The global tensors by name, with NaN where no rank holds a value."""
    unequal_copies: set[str]


def held_blocks(shards: Iterable[Shard], pick: Callable[[Shard], Tensor]) -> list[TensorPart]:
    """Copy this rank's parts to the host. `pick` gives a shard's values or its gradient."""
    blocks = []
    for shard in shards:
        picked = readable(pick(shard)) if shard.regions else shard.values
        for region in shard.regions:
            values = picked[region.local].to("cpu", torch.float32, copy=True).contiguous()
            content = values if region in shard.owned_regions else tensor_checksum(values)
            blocks.append(TensorPart(shard.name, shard.spec.shape, region.box, content))
    return blocks


def assemble(blocks: Iterable[TensorPart]) -> Assembly:
    tensors: dict[str, Tensor] = {}
    copies = []
    for block in blocks:
        if block.name not in tensors:
            tensors[block.name] = torch.full(block.shape, torch.nan)
        if isinstance(block.content, Tensor):
            tensors[block.name][block.box] = block.content
        else:
            copies.append(block)
    # Slices cannot be hashed before Python 3.12.
    distinct = {(copy.name, str(copy.box), copy.content): copy for copy in copies}
    unequal = {
        copy.name
        for copy in distinct.values()
        if tensor_checksum(tensors[copy.name][copy.box].contiguous()) != copy.content
    }
    return Assembly(tensors, unequal)


def total_norm(tensors: Mapping[str, Tensor]) -> float:
    return float(torch.stack([_norm(tensor) for tensor in tensors.values()]).norm())


def relative_errors(
    actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]
) -> dict[str, float]:
    """Each tensor's error over its norm, with a floor for those that are zero in theory."""
    floor = max(_FLOOR * total_norm(expected), torch.finfo().tiny)
    return {
        name: float(_norm(actual[name].to(wanted.device) - wanted) / _norm(wanted).clamp(min=floor))
        for name, wanted in expected.items()
    }


def perturb(shards: Iterable[Shard]) -> None:
    """Add the same noise on any layout: gains of 1 and biases of 0 hide a bias added twice."""
    for shard in shards:
        generator = torch.Generator().manual_seed(zlib.crc32(shard.name.encode()))
        noise = 0.1 * torch.randn(shard.spec.shape, generator=generator)
        for region in shard.regions:
            shard.values[region.local] += noise[region.box].to(shard.values.device)


def _norm(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor, dtype=torch.float64)
