"""The fastest settings that fit, for each way to arrange the ranks."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

from megatron.config import Config, Layout
from megatron.errors import UserError
from megatron.model import flops_per_token
from megatron.planner.devices import Device
from megatron.planner.job import Job, ModelPlacement, RankLayers, parts_of
from megatron.planner.memory import Memory, fits, peak_memory
from megatron.planner.micro_batch import batchings
from megatron.planner.options import (
    TIERS,
    Keys,
    SearchTier,
    as_written,
    grids,
    plain_keys,
    variants,
)
from megatron.planner.pipelines import has_even_rounds
from megatron.planner.speed import Speed, estimate_speed, least_seconds, peak_rate
from megatron.planner.weights import layer_weights
from megatron.planner.zero_stage import reducing_once


class Estimate(NamedTuple):
    """A job's memory and speed."""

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
        flops = flops_per_token(job.config, job.placement.vocab_size, job.config.seq_length)
        return self.tokens_per_second * flops / job.layout.world_size / peak_rate(job)


class Choice(NamedTuple):
    """A layout that the search found."""

    overrides: dict[str, Any]
    """The keys to set on top of the config."""
    estimate: Estimate


class Search:
    """A search over layouts. The config's own checks decide which combinations are valid."""

    def __init__(
        self, config: Config, vocab_size: int, batch_size: int, world_size: int, device: Device
    ) -> None:
        self._config = config
        self._vocab_size = vocab_size
        self._batch_size = batch_size
        self._world_size = world_size
        self._device = device
        self._layers = cache(partial(layer_weights, config, vocab_size))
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
        for grid in grids(self._config, self._batch_size, self._world_size, self._device):
            keys = plain_keys(self._config, grid)
            if self._is_accepted(keys):
                for job in self._jobs(keys)[-1:]:
                    yield grid, least_seconds(job)

    def _best(self, grid: Layout, tier: SearchTier, limit: float) -> Choice | None:
        """The fastest variant under `limit` seconds. The cheap tests come first."""
        best = None
        for keys in variants(self._config, grid, self._device, tier):
            for job in self._jobs(keys):
                if least_seconds(job) >= limit or (speed := estimate_speed(job)).seconds >= limit:
                    continue
                if not (fits(job) and self._is_accepted(keys)):
                    break
                if not reducing_once(job):  # Otherwise it would run as the variant at stage 1.
                    best, limit = (keys, job), speed.seconds
        if best is None:
            return None
        keys, job = best
        batch = {
            "train_batch_size": job.batching.size,
            "train_micro_batch_size_per_gpu": job.batching.micro,
            "gradient_accumulation_steps": None,
        }
        return Choice(as_written(keys) | batch, Estimate.of(job))

    def _jobs(self, keys: Keys) -> list[Job]:
        """A job for each micro-batch size, smallest first. The slow full check comes later."""
        parallel = self._config.parallel.model_copy(update=keys)
        try:
            parallel.check_fits(self._config.model)
            layout = parallel.layout(self._world_size)
            self._device.check_connects(layout)
        except (ValueError, UserError):
            return []
        config = replace(self._config, parallel=parallel)
        layers = self._layers(layout.tensor, layout.expert)
        cut = (layout.tensor, layout.expert, parallel.stages, parallel.checkpoint_activations)
        if cut not in self._parts:
            self._parts[cut] = parts_of(config, self._vocab_size, layers)
        placement = ModelPlacement(config, self._vocab_size, layout, layers, self._parts[cut])
        return [
            Job(placement, batching, self._device)
            for batching in batchings(self._batch_size, layout.data)
            if (batching.micro == 1 or batching.accumulation >= layout.pipe)
            and has_even_rounds(parallel.stages, batching.accumulation)
        ]

    def _is_accepted(self, keys: Keys) -> bool:
        try:
            self._device.check_runs(self._config.updated(**as_written(keys)))
        except UserError:
            return False
        return True


def _seconds(choice: Choice) -> float:
    return choice.estimate.speed.seconds
