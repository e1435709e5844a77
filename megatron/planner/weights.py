"""How many weights each layer has on one rank, read from the model's own declarations."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch

from megatron.config import Config
from megatron.config.model import BlockSpec
from megatron.model import Transformer
from megatron.model.head import EMBEDDING_NAME
from megatron.model.lora import add_adapters
from megatron.mpu import Axis, Mesh, ParamSpec, declared_parameters


class WeightCounts(NamedTuple):
    """Numbers of weights on one rank, before ZeRO shards them."""

    dense: int = 0
    experts: int = 0
    largest: int = 0
    """The size of the largest parameter."""
    frozen_dense: int = 0
    """Weights that LoRA freezes. The counts above, and `total`, are of trained weights only."""
    frozen_experts: int = 0

    @property
    def total(self) -> int:
        return self.dense + self.experts

    @property
    def frozen(self) -> "WeightCounts":
        return WeightCounts(self.frozen_dense, self.frozen_experts)

    @property
    def with_frozen(self) -> "WeightCounts":
        return WeightCounts.joined([WeightCounts(*self[:3]), self.frozen])

    @classmethod
    def joined(cls, parts: Iterable["WeightCounts"]) -> "WeightCounts":
        dense, experts, largest, *frozen = zip(cls(), *parts, strict=True)
        return cls(sum(dense), sum(experts), max(largest), *map(sum, frozen))


class LayerWeights(NamedTuple):
    """The weight counts of each kind of layer."""

    embedding: WeightCounts
    blocks: dict[BlockSpec, WeightCounts]
    """The weights of one block, for each spec that the model has."""
    head: WeightCounts
    """The head without the output matrix, which may be the embedding's."""
    output_matrix: WeightCounts


def layer_weights(config: Config, vocab_size: int, tensor: int, expert: int) -> LayerWeights:
    """The counts on the last tensor rank, which has the largest shards."""
    with torch.device("meta"):
        mesh = Mesh(tensor=Axis(tensor - 1, tensor), expert=Axis(expert - 1, expert))
        model = Transformer(config, vocab_size, mesh)
        add_adapters(model, config.lora)
    parameters = {
        each.name: _weights(each.spec, each.tensor.requires_grad)
        for each in declared_parameters(model)
    }
    parameters.pop("head.weight", None)
    layers: dict[str, list[WeightCounts]] = defaultdict(list)
    for name, weights in parameters.items():
        layers[name.partition(".")[0]].append(weights)
    examples = {block: index for index, block in enumerate(config.model.block_specs)}
    return LayerWeights(
        WeightCounts.joined(layers["embedding"]),
        {kind: WeightCounts.joined(layers[f"block{index}"]) for kind, index in examples.items()},
        WeightCounts.joined(layers["head"]),
        parameters[EMBEDDING_NAME] if config.task.objective.has_lm_head else WeightCounts(),
    )


def _weights(spec: ParamSpec, is_trained: bool) -> WeightCounts:
    count = math.prod(spec.local_shape)
    counts = (0, count) if spec.is_expert else (count, 0)
    return WeightCounts(*counts, count) if is_trained else WeightCounts(0, 0, 0, *counts)
