"""`zero_reduce_once`: ZeRO 2 runs as ZeRO 1 where whole gradients fit.

The two stages compute the same. Stage 1 accumulates whole gradients and reduces them once a step,
and stage 2 saves that memory by reducing after every micro-batch.
"""

from dataclasses import replace

import torch

from megatron import print_rank_0
from megatron.config import Batching, Config
from megatron.mpu import Mesh
from megatron.planner.job import Job, ModelPlacement
from megatron.planner.memory import peak_memory
from megatron.planner.micro_batch import fit_micro_batch, smallest_device

REDUCES_ONCE = "ZeRO 2: whole gradients fit, so it runs as stage 1 and reduces them once a step"
_SHARE_OF_USABLE_MEMORY = 0.85
"""A margin, so that an error in the estimate cannot make a working config run out of memory."""


def fit_zero_stage(
    config: Config, vocab_size: int, batching: Batching, mesh: Mesh, device: torch.device
) -> Config:
    """The config to build the model from. A collective."""
    if not _may_switch(config):
        return config
    placement = ModelPlacement.of(config, vocab_size, mesh.layout)
    batching = fit_micro_batch(config, vocab_size, batching, mesh, device)
    smallest = smallest_device(config, mesh, device, only_free=True)
    job = reducing_once(Job(placement, batching, smallest))
    if job:
        print_rank_0(REDUCES_ONCE)
    return job.config if job else config


def reducing_once(job: Job) -> Job | None:
    """The job at stage 1, if that is how its stage 2 runs."""
    config = job.config
    if not _may_switch(config) or job.placement.zero_stage != 2:
        return None
    zero = config.parallel.zero_optimization.model_copy(update={"stage": 1})
    parallel = config.parallel.model_copy(update={"zero_optimization": zero})
    switched = _with_config(job, replace(config, parallel=parallel))
    jobs, length, size = [switched], config.seq_length, job.batching.size
    for phase in config.data.data_phases or ():
        length, size = phase.seq_length or length, phase.train_batch_size or size
        later = _with_config(job, replace(config.updated(seq_length=length), parallel=parallel))
        jobs.append(replace(later, batching=job.batching.resized(size, length / config.seq_length)))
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


def _with_config(job: Job, config: Config) -> Job:
    return replace(job, placement=replace(job.placement, config=config))
