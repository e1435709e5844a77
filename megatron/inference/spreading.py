"""Splitting a model too large for one device into pipeline stages, by the devices' free memory."""

import math
from collections import Counter
from collections.abc import Sequence

import torch

from megatron.backends import DTYPES, select_backend
from megatron.config import Config
from megatron.config.launch import RankInfo
from megatron.engines import ShardedModel
from megatron.inference.device_chain import DeviceChain
from megatron.inference.placement import COMFORTABLE, GIB, Weights, evenest, place, stage_memory
from megatron.model.head import EMBEDDING_NAME
from megatron.model.size import parameter_shardings
from megatron.mpu import Axis, Mesh


def spread_over_ranks(config: Config, vocab_size: int, mesh: Mesh, device: torch.device) -> Config:
    """Add a pipeline to `config` if the model needs one. All ranks call this together."""
    if mesh.pipe.size > 1:
        return config
    own = _free_memory(config, device, RankInfo.from_environment().local_rank)
    free = mesh.host.all_gather_object(own)
    copies = len(free) // config.parallel.ranks_per_model
    choices = (stage_memory(free, n) for n in range(1, copies + 1) if copies % n == 0)
    blocks = place(_weights(config, vocab_size), choices).blocks
    return _in_stages(config, blocks) if len(blocks) > 1 else config


def spread_over_devices(config: Config, vocab_size: int) -> ShardedModel:
    """Build the model in this process: on the current device, or else on the emptiest ones."""
    weights, (devices, current) = _weights(config, vocab_size), _devices(config)
    # Asking a GPU for its memory takes some of it, so the others are asked only if need be.
    if evenest(weights, [_free_memory(config, devices[current], current)]).fullness <= COMFORTABLE:
        return ShardedModel(config, vocab_size, Mesh(), devices[current], training=False)
    free = [_free_memory(config, device, number) for number, device in enumerate(devices)]
    order = sorted(range(len(devices)), key=lambda number: -free[number])
    choices = ([free[number] for number in order[: count + 1]] for count in range(len(order)))
    blocks = place(weights, choices).blocks
    staged = _in_stages(config, blocks)
    stages = [
        ShardedModel(
            staged, vocab_size, Mesh(pipe=Axis(stage, len(blocks))), devices[number], training=False
        )
        for stage, number in enumerate(order[: len(blocks)])
    ]
    return DeviceChain(config, stages)


def _devices(config: Config) -> tuple[list[torch.device], int]:
    """This host's devices, and the index of the current one."""
    backend, limits = select_backend(config.parallel.device), config.inference.inference_memory_gib
    if backend.name == "cuda":
        count = backend.device_count() or 0
        return [torch.device("cuda", index) for index in range(count)], torch.cuda.current_device()
    backend.prepare(config)  # On Trainium a process has one core, which must be claimed.
    # As with ranks, the CPU stands in for any number of devices.
    return [backend.claim_device(0)] * (len(limits) if isinstance(limits, list) else 1), 0


def _free_memory(config: Config, device: torch.device, number: int) -> float:
    limit = config.inference.inference_memory_gib
    if isinstance(limit, list):
        limit = limit[min(number, len(limit) - 1)]
    free = math.inf if limit is None else limit * GIB
    if device.type != "cuda" or not free:
        return free
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return min(free, torch.cuda.mem_get_info(device)[0] + cached)


def _weights(config: Config, vocab_size: int) -> Weights:
    """The bytes of weights on one tensor and expert rank."""
    parallel, width = config.parallel, DTYPES[config.precision.compute].itemsize
    sizes, layers = {}, Counter[str]()
    for name, spec in parameter_shardings(config, vocab_size).items():
        sharers = parallel.tensor * (parallel.expert_parallel_size if spec.is_expert else 1)
        sizes[name] = math.prod(spec.shape) * width // sharers
        layers[name.partition(".")[0]] += sizes[name]
    blocks = [layers[f"block{index}"] for index in range(config.model.num_layers)]
    is_tied = config.task.objective.has_lm_head and not config.model.no_weight_tying
    return Weights(layers["embedding"], blocks, layers["head"], sizes[EMBEDDING_NAME] * is_tied)


def _in_stages(config: Config, blocks: Sequence[int]) -> Config:
    # What is unset here serves training only, and a pipeline could refuse it.
    return config.updated(
        pipe_parallel_size=len(blocks),
        pipeline_blocks=list(blocks),
        pipeline_schedule=None,
        pipeline_chunks=None,
        engine=None,
        cuda_graphs=None,
        zero_optimization=None,
        zero_shard_size=None,
    )
