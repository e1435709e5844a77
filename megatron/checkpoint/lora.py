"""Reading a LoRA checkpoint as a merged model, except in a run that has the same adapters."""

from collections import defaultdict

import torch
from torch import Tensor

from megatron.checkpoint.base import Checkpoint, Tensors
from megatron.checkpoint.new_parameters import WithNewParameters
from megatron.config import LoraConfig, ModelConfig, Settings, build_section
from megatron.engines import ShardedModel
from megatron.model.lora import Site, sites
from megatron.mpu import Box
from megatron.mpu.sharding import overlap, within


def stored_lora(checkpoint: Checkpoint) -> LoraConfig:
    return build_section(LoraConfig, Settings().updated(checkpoint.settings, checkpoint.location))


def merged(stored: Tensors, checkpoint: Checkpoint, model: ModelConfig) -> Tensors:
    lora = stored_lora(checkpoint)
    return MergedTensors(stored, lora, model) if lora.lora_rank else stored


class MergedTensors:
    """Stored tensors with their adapters merged in. Adapted matrices are read as fp32."""

    def __init__(self, stored: Tensors, lora: LoraConfig, model: ModelConfig) -> None:
        self.stored = stored
        self.lora = lora
        self._sites: dict[str, list[Site]] = defaultdict(list)
        self.shapes = dict(stored.shapes)
        for site in sites(lora, model):
            self._sites[site.weight].append(site)
            for name in site.factors:
                self.shapes.pop(name, None)

    def read(self, name: str, box: Box) -> Tensor:
        values = self.stored.read(name, box)
        if name not in self._sites:
            return values
        values, ranks = values.to(torch.float32, copy=True), slice(0, self.lora.lora_rank)
        for site in self._sites[name]:
            adapted = (slice(site.rows.start, site.rows.stop), box[1])
            if common := overlap(adapted, box):
                a, b = site.factors
                values[within(common, box)].addmm_(
                    self.stored.read(b, (within(common, adapted)[0], ranks)),
                    self.stored.read(a, (ranks, box[1])),
                    alpha=self.lora.scale,
                )
        return values


def with_adapters(tensors: Tensors, model: ShardedModel) -> Tensors:
    """The tensors to load: the stored adapters if it has the same, and else new ones."""
    config = model.config
    names = {name for site in sites(config.lora, config.model) for name in site.factors}
    factors = {shard.name: shard.spec for shard in model.shards if shard.name in names}
    if not factors:
        return tensors
    wanted = config.lora.fingerprint(config.model)
    if isinstance(tensors, MergedTensors) and tensors.lora.fingerprint(config.model) == wanted:
        return tensors.stored
    return WithNewParameters(tensors, factors, config)
