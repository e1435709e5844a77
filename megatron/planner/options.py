"""The settings that the search tries. None of them changes the global batch."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from megatron.config import Config, Layout
from megatron.config.parallel import Offload, ZeroConfig
from megatron.config.training import divisors
from megatron.planner.devices import Device

_MAX_PIPELINE_RANKS = 32
_MIN_CONTEXT_TOKENS = 1024
"""The fewest tokens of a sample that a context rank gets."""
_HOSTS_IN_A_ZERO_GROUP = (1, 8, 64)
_WHOLE_BACKWARD = [("1f1b", None), ("interleaved", 2), ("interleaved", 4)]
_SPLIT_BACKWARD = [("zero_bubble", 2), ("zbv", None), ("dualpipev", None)]
_RECOMPUTATION = [
    {"checkpoint_activations": whole, "selective_recompute": selective}
    for whole, selective in [(False, False), (False, True), (True, False)]
]

Keys = dict[str, Any]
"""Fields of `ParallelConfig`."""


class SearchTier(NamedTuple):
    """The ZeRO settings that one round of the search tries."""

    zero_stages: tuple[int, ...]
    zero_stages_in_a_pipeline: tuple[int, ...]
    offloads: bool = False


TIERS = [
    SearchTier((1, 2, 3), (1,)),
    SearchTier((), (2, 3)),
    SearchTier((1, 3), (1, 3), offloads=True),
]
"""Later tiers are slower, and are tried only where too few layouts fit without them."""


def grids(config: Config, batch_size: int, world_size: int, device: Device) -> Iterator[Layout]:
    """The ways to arrange the ranks, with each tensor group inside a host."""
    phases, axes = config.data.data_phases or (), divisors(world_size)
    batch_sizes = [batch_size, *(phase.train_batch_size or 0 for phase in phases)]
    for tensor, pipe, context, expert in itertools.product(
        [size for size in axes if device.per_host % size == 0 or world_size <= device.per_host],
        [size for size in axes if size <= _MAX_PIPELINE_RANKS],
        [size for size in axes if size <= max(config.seq_length // _MIN_CONTEXT_TOKENS, 1)],
        divisors(config.model.moe_num_experts),
    ):
        data, spare = divmod(world_size, tensor * pipe * context)
        if not (spare or data * context % expert or any(size % data for size in batch_sizes)):
            yield Layout(data, tensor, pipe, context, expert)


def plain_keys(config: Config, grid: Layout) -> Keys:
    lengths = [config.seq_length, *(phase.seq_length for phase in config.data.data_phases or ())]
    factors = map(config.training.curriculum_learning.common_factor, filter(None, lengths))
    splits_tokens = all(factor % (grid.tensor * grid.context) == 0 for factor in factors)
    return {
        "model_parallel_size": grid.tensor,
        "sequence_parallel": grid.tensor > 1
        and splits_tokens
        and config.model.supports("sequence"),
        "pipe_parallel_size": grid.pipe,
        "pipeline_schedule": "1f1b",
        "pipeline_chunks": None,
        "context_parallel_size": grid.context,
        "expert_parallel_size": grid.expert,
        "zero_optimization": ZeroConfig(stage=1),
        "zero_shard_size": None,
        **_RECOMPUTATION[0],
        "checkpoint_num_layers": 1,
    }


def variants(config: Config, grid: Layout, device: Device, tier: SearchTier) -> Iterator[Keys]:
    if tier.offloads and device.backend == "cpu":
        return
    stages = tier.zero_stages_in_a_pipeline if grid.pipe > 1 else tier.zero_stages
    offload = {"offload_optimizer": Offload(device="cpu")} if tier.offloads else {}
    sizes = [hosts * device.per_host // grid.tensor for hosts in _HOSTS_IN_A_ZERO_GROUP]
    groups = [size for size in sizes if 1 < size < grid.replicas and not tier.offloads]
    # Only gradients that are added in place can be deferred.
    defers = stages == (1,) and config.precision.gradients(1) == "fp32"
    defers = defers and not device.core
    schedules = _WHOLE_BACKWARD + _SPLIT_BACKWARD * defers
    plain = plain_keys(config, grid)
    # Bucket sizes and the like stay, for `engine: deepspeed`.
    entries = (config.parallel.zero_optimization.model_extra or {}) | offload
    for zero, group, (schedule, chunks), recomputation in itertools.product(
        [ZeroConfig(stage=stage, **entries) for stage in stages if stage == 1 or grid.replicas > 1],
        [None, *groups],
        schedules if grid.pipe > 1 else schedules[:1],
        _RECOMPUTATION,
    ):
        pipeline = {"pipeline_schedule": schedule, "pipeline_chunks": chunks}
        sharding = {"zero_optimization": zero, "zero_shard_size": group}
        yield plain | pipeline | sharding | recomputation


def as_written(keys: Keys) -> dict[str, Any]:
    """The keys in the form that a config file takes."""
    return keys | {"zero_optimization": keys["zero_optimization"].model_dump(exclude_unset=True)}
