"""The settings that a run fits to its memory: the `auto` micro-batch and `zero_reduce_once`."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from megatron import print_rank_0
from megatron.config import Batching, Config
from megatron.config.training import divisors
from megatron.errors import UserError
from megatron.mpu import Mesh
from megatron.planner.devices import GIB, Device, device_in_use
from megatron.planner.job import Job
from megatron.planner.memory import fits, peak_memory

_PASSES_FOR_A_PIPELINE_RANK = 4
"""The fewest micro-batches. With fewer, the bubble costs more than their size gains."""
REDUCES_ONCE = "ZeRO 2: whole gradients fit, so it runs as stage 1 and reduces them once a step"
_SHARE_OF_USABLE_MEMORY = 0.85
"""A margin, so that an error in the estimate cannot make a working config run out of memory."""


def fit_micro_batch(
    config: Config, vocab_size: int, batching: Batching, mesh: Mesh, device: torch.device
) -> Batching:
    """The batching to use, which is `batching` unless the config says `auto`. A collective."""
    if config.training.train_micro_batch_size_per_gpu != "auto":
        return batching
    smallest = smallest_device(config, mesh, device)
    job = largest_that_fits(Job.of(config, vocab_size, mesh.layout, batching, smallest))
    if not fits(job):
        needed = peak_memory(job).total
        raise UserError(
            f"train_micro_batch_size_per_gpu: auto finds no size that fits. One sample needs an "
            f"estimated {needed / GIB:,.2f} GiB, and a rank may fill "
            f"{job.device.usable_memory / GIB:,.2f} of its {job.device.memory_gib:,.2f} GiB. "
            "`deepy plan` lists layouts that fit; or set the size yourself."
        )
    return job.batching


def smallest_device(
    config: Config, mesh: Mesh, device: torch.device, only_free: bool = False
) -> Device:
    """This rank's device with the least memory of any rank's. A collective.

    With `only_free`, what other processes now hold of a GPU does not count.
    """
    own, free_gib = device_in_use(device, mesh.world.size), math.inf
    if device.type == "cuda":
        card = str(torch.cuda.get_device_properties(device).uuid)
        sharers = mesh.host.all_gather_object(card).count(card)
        own = own.with_memory(own.memory_gib / sharers)
        if only_free:  # The estimate counts CUDA's and NCCL's memory, which is taken already.
            free_gib = torch.cuda.mem_get_info(device)[0] / GIB / sharers + own.runtime_gib
    memory_gib = min(config.training.memory_per_rank_gib or own.memory_gib, free_gib)
    least = -mesh.host.max_(torch.tensor(-memory_gib, dtype=torch.float64))
    return own.with_memory(float(least))


def largest_that_fits(job: Job) -> Job:
    """The job with the largest micro-batch that fits, or with one sample if none does."""
    pipe = job.layout.pipe
    fewest = _PASSES_FOR_A_PIPELINE_RANK * pipe if pipe > 1 else 1
    smallest, *larger = batchings(job.batching.size, job.layout.data)
    jobs = (replace(job, batching=each) for each in reversed(larger) if each.accumulation >= fewest)
    return next(filter(fits, jobs), replace(job, batching=smallest))


def batchings(batch_size: int, data_ranks: int) -> Iterator[Batching]:
    """Every way to divide the batch into micro-batches, smallest first."""
    samples = batch_size // data_ranks
    return (Batching(batch_size, micro, samples // micro) for micro in divisors(samples))


def fit_zero_stage(
    config: Config, vocab_size: int, batching: Batching, mesh: Mesh, device: torch.device
) -> Config:
    """The config to build from: ZeRO 2 runs as ZeRO 1 where whole gradients fit. A collective."""
    if not _may_switch(config):
        return config
    batching = fit_micro_batch(config, vocab_size, batching, mesh, device)
    smallest = smallest_device(config, mesh, device, only_free=True)
    job = reducing_once(Job.of(config, vocab_size, mesh.layout, batching, smallest))
    if job:
        print_rank_0(REDUCES_ONCE)
    return job.config if job else config


def reducing_once(job: Job) -> Job | None:
    """The job at stage 1, if that is how its stage 2 runs.

    The two stages compute the same. Stage 1 accumulates whole gradients and reduces them once a
    step, and stage 2 saves that memory by reducing after every micro-batch.
    """
    config = job.config
    if not _may_switch(config) or job.zero_stage != 2:
        return None
    zero = config.parallel.zero_optimization.model_copy(update={"stage": 1})
    parallel = config.parallel.model_copy(update={"zero_optimization": zero})
    switched = replace(job, config=replace(config, parallel=parallel))
    jobs, length, size = [switched], config.seq_length, job.batching.size
    for phase in config.data.data_phases or ():
        length, size = phase.seq_length or length, phase.train_batch_size or size
        later = replace(config.updated(seq_length=length), parallel=parallel)
        batching = job.batching.resized(size, length / config.seq_length)
        jobs.append(replace(job, config=later, batching=batching))
    if all(each.batching.accumulation == 1 for each in jobs):  # Stage 2 reduces once too.
        return None
    room = job.device.usable_memory * _SHARE_OF_USABLE_MEMORY
    return switched if all(peak_memory(each).total <= room for each in jobs) else None


def _may_switch(config: Config) -> bool:
    parallel = config.parallel
    is_ours = parallel.engine == "torch" and parallel.device != "xla"
    is_asked = parallel.zero_optimization.stage == 2 and parallel.zero_reduce_once
    # Stage 2 adds up the micro-batches in fp32, whatever the dtype in which it sends them.
    return is_ours and is_asked and config.precision.gradients(zero_stage=1) == "fp32"
