"""The fastest settings that fit, for each way to arrange the ranks. The global batch stays.

The search covers tensor, pipeline, context and expert ranks, every schedule but GPipe, ZeRO 1 to 3,
hybrid sharding, activation checkpointing and the micro-batch size. It tries only the layouts that
every layer supports.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

from megatron.config import Config, Layout
from megatron.config.parallel import Offload, ZeroConfig
from megatron.config.training import divisors
from megatron.errors import UserError
from megatron.model import flops_per_token
from megatron.planner.devices import Device
from megatron.planner.fitting import batchings, reducing_once
from megatron.planner.job import Job, RankLayers, layer_weights, parts_of
from megatron.planner.memory import Memory, fits, peak_memory
from megatron.planner.pipelines import has_even_rounds
from megatron.planner.speed import Speed, estimate_speed, least_seconds, peak_rate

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


def _plain_keys(config: Config, grid: Layout) -> Keys:
    lengths = [config.seq_length, *(phase.seq_length for phase in config.data.data_phases or ())]
    factors = map(config.training.curriculum_learning.common_factor, filter(None, lengths))
    ranks = grid.tensor * grid.context
    splits_tokens = grid.tensor > 1 and all(factor % ranks == 0 for factor in factors)
    return {
        "model_parallel_size": grid.tensor,
        "sequence_parallel": splits_tokens and config.model.supports("sequence"),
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
    defers = stages == (1,) and config.precision.gradients(1) == "fp32" and not device.core
    schedules = _WHOLE_BACKWARD + _SPLIT_BACKWARD * defers
    plain = _plain_keys(config, grid)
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


class Estimate(NamedTuple):
    job: Job
    memory: Memory
    speed: Speed

    @classmethod
    def of(cls, job: Job) -> "Estimate":
        return cls(job, peak_memory(job), estimate_speed(job))

    @property
    def tokens_per_second(self) -> float:
        return self.job.batching.size * self.job.config.seq_length / self.speed.seconds

    @property
    def mfu(self) -> float:
        job = self.job
        flops = flops_per_token(job.config, job.vocab_size, job.config.seq_length)
        return self.tokens_per_second * flops / job.layout.world_size / peak_rate(job)


class Choice(NamedTuple):
    overrides: dict[str, Any]
    """The keys to set on top of the config."""
    estimate: Estimate

    @classmethod
    def of(cls, keys: Keys, job: Job) -> "Choice":
        batch = {
            "train_batch_size": job.batching.size,
            "train_micro_batch_size_per_gpu": job.batching.micro,
            "gradient_accumulation_steps": None,
        }
        return cls(as_written(keys) | batch, Estimate.of(job))


@dataclass
class Search:
    """A search over layouts. The config's own checks decide which combinations are valid."""

    config: Config
    vocab_size: int
    batch_size: int
    world_size: int
    device: Device

    def __post_init__(self) -> None:
        self._layers = cache(partial(layer_weights, self.config, self.vocab_size))
        self._parts: dict[tuple[object, ...], list[RankLayers]] = {}

    def ranked(self, count: int) -> list[Choice]:
        """The best choice for each of the `count` fastest arrangements that fit."""
        floors = sorted(self._floors(), key=lambda entry: entry[1])
        found: dict[Layout, Choice] = {}
        limit = math.inf
        for tier in TIERS:
            for grid, floor in floors:
                if floor >= limit or grid in found:
                    continue
                if best := self._best(grid, tier, limit):
                    found[grid] = best
                if len(found) >= count:
                    limit = sorted(map(_seconds, found.values()))[count - 1]
            if len(found) >= count:
                break
        return sorted(found.values(), key=_seconds)[:count]

    def _floors(self) -> Iterator[tuple[Layout, float]]:
        """Each arrangement, with a time that it cannot beat."""
        for grid in grids(self.config, self.batch_size, self.world_size, self.device):
            keys = _plain_keys(self.config, grid)
            if self._is_accepted(keys):
                for job in self._jobs(keys)[-1:]:
                    yield grid, least_seconds(job)

    def _best(self, grid: Layout, tier: SearchTier, limit: float) -> Choice | None:
        """The fastest variant under `limit` seconds. The cheap tests come first."""
        best = None
        for keys in variants(self.config, grid, self.device, tier):
            for job in self._jobs(keys):
                if least_seconds(job) >= limit or (speed := estimate_speed(job)).seconds >= limit:
                    continue
                if not (fits(job) and self._is_accepted(keys)):
                    break
                if not reducing_once(job):  # Otherwise it would run as the variant at stage 1.
                    best, limit = (keys, job), speed.seconds
        return Choice.of(*best) if best else None

    def _jobs(self, keys: Keys) -> list[Job]:
        """A job for each micro-batch size, smallest first. The slow full check comes later."""
        parallel = self.config.parallel.model_copy(update=keys)
        try:
            parallel.check_fits(self.config.model)
            layout = parallel.layout(self.world_size)
            self.device.check_connects(layout)
        except (ValueError, UserError):
            return []
        config = replace(self.config, parallel=parallel)
        layers = self._layers(layout.tensor, layout.expert)
        cut = (layout.tensor, layout.expert, parallel.stages, parallel.checkpoint_activations)
        if cut not in self._parts:
            self._parts[cut] = parts_of(config, self.vocab_size, layers)
        return [
            Job(config, self.vocab_size, layout, batching, self.device, layers, self._parts[cut])
            for batching in batchings(self.batch_size, layout.data)
            if (batching.micro == 1 or batching.accumulation >= layout.pipe)
            and has_even_rounds(parallel.stages, batching.accumulation)
        ]

    def _is_accepted(self, keys: Keys) -> bool:
        try:
            self.device.check_runs(self.config.updated(**as_written(keys)))
        except UserError:
            return False
        return True


def _seconds(choice: Choice) -> float:
    return choice.estimate.speed.seconds
