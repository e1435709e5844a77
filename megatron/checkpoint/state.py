"""Moving an engine's tensors to and from a checkpoint's global names."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from megatron.checkpoint.base import Progress, Tensors, state_name
from megatron.engines import ShardedModel, TorchEngine
from megatron.errors import UserError
from megatron.mpu import Shard
from megatron.mpu.sharding import whole


class OwnedBlock(NamedTuple):
    name: str
    shape: tuple[int, ...]
    """Of the whole tensor."""
    offsets: list[int]
    values: Tensor


def owned_blocks(engine: TorchEngine, with_optimizer: bool) -> Iterator[OwnedBlock]:
    """Views of what this rank is to save. Over all ranks, each value comes up once."""
    for shard in engine.model.shards:
        state = engine.optimizer.state_of(shard.values) if with_optimizer else {}
        tensors = {state_name(shard.name, key): value for key, value in state.items()}
        for name, tensor in {shard.name: shard.values, **tensors}.items():
            for region in shard.owned_regions:
                offsets = [side.start for side in region.box]
                if tensor.shape == shard.values.shape:
                    yield OwnedBlock(name, shard.sharding.shape, offsets, tensor[region.local])
                elif not any(offsets):
                    yield OwnedBlock(name, (), [], tensor.reshape(()))


def load_weights(model: ShardedModel, tensors: Tensors) -> None:
    for shard in model.shards:
        _fill(shard.values, shard, shard.name, tensors)


def load_optimizer(engine: TorchEngine, tensors: Tensors, progress: Progress) -> None:
    shard_of = {id(shard.values): shard for shard in engine.model.shards}

    def read(weight: Tensor, key: str, elementwise: bool) -> Tensor:
        shard = shard_of[id(weight)]
        name = state_name(shard.name, key)
        if name not in tensors.shapes:
            raise UserError(
                f"the checkpoint has no optimizer state {name}. Restore optimizer.params, or "
                "load it into a new save folder with no_load_optim: true."
            )
        if not elementwise:
            return tensors.read(name, whole(tensors.shapes[name]))
        return _fill(torch.empty_like(weight), shard, name, tensors)

    engine.optimizer.restore(progress.counters.updates, progress.optimizer_steps, read)
    engine.scaler.restore(progress.loss_scale)


def _fill(target: Tensor, shard: Shard, name: str, tensors: Tensors) -> Tensor:
    for region in shard.regions:
        target[region.local] = tensors.read(name, region.box)
    return target
