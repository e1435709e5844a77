"""The largest micro-batch that fits, for `train_micro_batch_size_per_gpu: auto`."""

import math
from collections.abc import Iterator

import torch

from megatron.config import Batching, Config
from megatron.config.training import divisors
from megatron.errors import UserError
from megatron.mpu import Mesh
from megatron.planner.devices import GIB, Device, device_in_use
from megatron.planner.job import Job, ModelPlacement
from megatron.planner.memory import fits, peak_memory

_PASSES_FOR_A_PIPELINE_RANK = 4
"""The fewest micro-batches. With fewer, the bubble costs more than their size gains."""


def fit_micro_batch(
    config: Config, vocab_size: int, batching: Batching, mesh: Mesh, device: torch.device
) -> Batching:
    """The batching to use, which is `batching` unless the config says `auto`. A collective."""
    if config.training.train_micro_batch_size_per_gpu != "auto":
        return batching
    placement = ModelPlacement.of(config, vocab_size, mesh.layout)
    job = largest_that_fits(placement, batching.size, smallest_device(config, mesh, device))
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


def largest_that_fits(placement: ModelPlacement, batch_size: int, device: Device) -> Job:
    """The job with the largest micro-batch that fits, or with one sample if none does."""
    pipe = placement.layout.pipe
    fewest = _PASSES_FOR_A_PIPELINE_RANK * pipe if pipe > 1 else 1
    smallest, *larger = (
        Job(placement, batching, device)
        for batching in batchings(batch_size, placement.layout.data)
    )
    for job in reversed(larger):
        if job.batching.accumulation >= fewest and fits(job):
            return job
    return smallest


def batchings(batch_size: int, data_ranks: int) -> Iterator[Batching]:
    """Every way to divide the batch into micro-batches, smallest first."""
    samples = batch_size // data_ranks
    return (Batching(batch_size, micro, samples // micro) for micro in divisors(samples))
