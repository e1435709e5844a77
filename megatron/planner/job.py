"""A config on a number of devices: what each pipeline rank holds, and how ZeRO splits it."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from megatron.backends import DTYPES, backend_of
from megatron.config import Batching, Config, Layout
from megatron.config.model import BlockSpec, Cost, Workload
from megatron.model.partition import stage_blocks
from megatron.planner.collectives import RankGroup
from megatron.planner.devices import Device
from megatron.planner.weights import LayerWeights, WeightCounts, layer_weights
from megatron.tasks import task_of


class StageLayers(NamedTuple):
    """The layers of one pipeline stage."""

    has_embedding: bool
    blocks: Counter[BlockSpec]
    has_head: bool


class RankLayers(NamedTuple):
    """The layers and weights of one pipeline rank, which has a stage for each chunk."""

    chunks: list[StageLayers]
    weights: WeightCounts
    blocks: Counter[BlockSpec]
    has_embedding: bool
    has_head: bool


def parts_of(config: Config, vocab_size: int, layers: LayerWeights) -> list[RankLayers]:
    """Each pipeline rank's layers."""
    stages, model = config.parallel.stages, config.model
    chunks: list[list[StageLayers]] = [[] for _ in range(stages.ranks)]
    for stage, blocks in enumerate(stage_blocks(config, vocab_size)):
        kinds = Counter(model.block_specs[blocks.start : blocks.stop])
        chunks[stages.rank_of(stage)].append(
            StageLayers(stage == 0, kinds, stage == stages.count - 1)
        )
    return [_part(own, layers, is_tied=not model.no_weight_tying) for own in chunks]


def _part(chunks: list[StageLayers], layers: LayerWeights, is_tied: bool) -> RankLayers:
    blocks = sum((chunk.blocks for chunk in chunks), Counter[BlockSpec]())
    has_embedding, has_head = chunks[0].has_embedding, chunks[-1].has_head
    held = [layers.blocks[kind] for kind in blocks.elements()]
    held += [layers.embedding] * has_embedding + [layers.head] * has_head
    if has_head and not (is_tied and has_embedding):
        held.append(layers.output_matrix)
    return RankLayers(chunks, WeightCounts.joined(held), blocks, has_embedding, has_head)


@dataclass(frozen=True)
class ModelPlacement:
    """A model's weights on a layout's ranks: the part of a job that no batch or device changes."""

    config: Config
    vocab_size: int
    layout: Layout
    layers: LayerWeights
    parts: list[RankLayers]

    @classmethod
    def of(cls, config: Config, vocab_size: int, layout: Layout) -> "ModelPlacement":
        layers = layer_weights(config, vocab_size, layout.tensor, layout.expert)
        return cls(config, vocab_size, layout, layers, parts_of(config, vocab_size, layers))

    @cached_property
    def value_bytes(self) -> int:
        return DTYPES[self.config.precision.compute].itemsize

    @cached_property
    def gradient_bytes(self) -> int:
        stage = self.config.parallel.zero_optimization.stage
        return DTYPES[self.config.precision.gradients(stage)].itemsize

    @cached_property
    def zero_stage(self) -> int:
        """The effective ZeRO stage, which is 0 in a group of one rank."""
        splits = self.layout.replicas > self.layout.copies
        return self.config.parallel.zero_optimization.stage * splits

    def zero_groups(self, of_experts: bool) -> tuple[RankGroup, RankGroup]:
        """The group within which ZeRO shards, and the group that replicates one shard."""
        layout, spread = self.layout, self.layout.expert if of_experts else 1
        replicas, stride = layout.replicas // spread, layout.tensor * spread
        copies = math.gcd(layout.copies, replicas) if self.zero_stage else replicas
        return RankGroup(replicas // copies, stride), RankGroup(copies, stride * replicas // copies)

    def own_share(self, weights: WeightCounts) -> float:
        """The number of these weights that one rank updates."""
        dense, experts = self._splits
        return weights.dense / dense + weights.experts / experts

    def gathered(self, weights: WeightCounts) -> WeightCounts:
        """The weights that ZeRO all-gathers. Below stage 3 it does not shard frozen ones."""
        return weights.with_frozen if self.zero_stage == 3 else weights

    def frozen_bytes(self, weights: WeightCounts) -> float:
        """The bytes of frozen weights on one rank."""
        frozen = weights.frozen
        return self.value_bytes * (self.own_share(frozen) if self.zero_stage == 3 else frozen.total)

    @cached_property
    def _splits(self) -> list[int]:
        return [self.zero_groups(of_experts)[0].size for of_experts in (False, True)]


@dataclass(frozen=True)
class Job:
    """A model on a layout, with a batch and a device: everything that an estimate needs."""

    placement: ModelPlacement
    batching: Batching
    device: Device

    @property
    def config(self) -> Config:
        return self.placement.config

    @property
    def layout(self) -> Layout:
        return self.placement.layout

    @cached_property
    def tokens(self) -> int:
        """The tokens of a micro-batch on one context rank. Packed examples may have fewer."""
        task = self.config.task
        rows = self.batching.micro * (
            len(task_of(task).text_keys) if task.objective.reads_examples else 1
        )
        return rows * self.config.seq_length // self.layout.context

    @cached_property
    def stream_bytes(self) -> float:
        """The bytes of a micro-batch's residual stream on one rank."""
        width = self.workload.residual_width(self.config.model.hidden_size)
        return self.tokens * width * self.placement.value_bytes

    @cached_property
    def workload(self) -> Workload:
        config, size, device = self.config, self.placement.value_bytes, self.device.backend
        layout, fp8 = config.parallel.layer_layout, config.precision.fp8
        return Workload(config.seq_length, layout, size, device, self.compiled, fp8)

    @cached_property
    def block_costs(self) -> dict[BlockSpec, Cost]:
        blocks = self.placement.layers.blocks
        return {block: block.cost(self.config.model, self.workload) for block in blocks}

    @property
    def on_cpu(self) -> bool:
        return self.device.backend == "cpu"

    @cached_property
    def compiled(self) -> bool:
        asked = self.config.parallel.compile
        if asked is None:
            return not self.on_cpu or backend_of("cpu").can_compile()
        return asked
