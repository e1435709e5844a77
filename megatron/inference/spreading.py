"""Splitting a model too large for one device into pipeline stages, by the devices' free memory.

It takes the fewest devices on which the weights leave room to spare, or else the roomiest choice,
and cuts the blocks so that the fullest device is as empty as possible. The tests let the CPU stand
in for several devices, and trace the moves between GPUs on fake tensors.
"""

import copy
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron.backends import DTYPES, select_backend
from megatron.config import Config
from megatron.config.launch import RankInfo
from megatron.config.pipeline import Stages
from megatron.engines import ShardedModel
from megatron.engines.pipeline.p2p import PipelineP2P
from megatron.errors import UserError
from megatron.model import Context, Transformer
from megatron.model.context import Layer
from megatron.model.head import EMBEDDING_NAME
from megatron.model.mtp import MTP_PREFIX
from megatron.model.sequential import SequentialWrapper
from megatron.model.size import parameter_shardings
from megatron.mpu import Axis, Mesh, TensorParallel

MAX_MEMORY_SHARE = 0.8
"""The share of a device's free memory for weights. Activations and caches need the rest."""
GIB = 2**30


class WeightBytes(NamedTuple):
    """The bytes of a model's weights."""

    embedding: int
    blocks: Sequence[int]
    head: int
    tied: int = 0
    """The embedding's bytes that a tied head on another device needs a copy of."""


class DeviceMap(NamedTuple):
    """An assignment of blocks to devices."""

    peak_share: float
    """The share of the fullest device's free memory that the weights take."""
    blocks: tuple[int, ...]
    """Each device's number of blocks. The first also has the embedding, and the last the head."""


def choose_map(weights: WeightBytes, choices: Iterable[Sequence[float]]) -> DeviceMap:
    """Pick the first choice that leaves memory to spare, else the best. Each lists free bytes."""
    best = DeviceMap(math.inf, ())
    for free in choices:
        best = min(best, balanced_map(weights, free))
        if best.peak_share <= MAX_MEMORY_SHARE:
            break
    if best.peak_share > 1:
        total = weights.embedding + sum(weights.blocks) + weights.head
        raise UserError(
            f"the model's weights ({total / GIB:,.3g} GiB) do not fit into the devices' free "
            "memory. Use precision: bf16, more devices, a larger inference_memory_gib, "
            "or device: cpu."
        )
    return best


def balanced_map(weights: WeightBytes, free: Sequence[float]) -> DeviceMap:
    """Give each device one or more consecutive blocks, minimising the fullest one's share."""
    totals = list(accumulate(weights.blocks, initial=0))
    extras = [weights.embedding, *[0] * (len(free) - 1)]
    extras[-1] += weights.head + (weights.tied if len(free) > 1 else 0)
    best = {0: DeviceMap(0.0, ())}  # by how many blocks the devices so far hold
    for extra, available in zip(extras, free, strict=True):
        following: dict[int, DeviceMap] = {}
        for start, before in best.items():
            for stop in range(start + 1, len(totals)):
                size = totals[stop] - totals[start] + extra
                share = size / available if available else math.inf
                option = DeviceMap(max(before.peak_share, share), (*before.blocks, stop - start))
                following[stop] = min(following.get(stop, option), option)
        best = following
    return best.get(len(weights.blocks), DeviceMap(math.inf, ()))


def spread_over_ranks(config: Config, vocab_size: int, mesh: Mesh, device: torch.device) -> Config:
    """Add a pipeline to `config` if the model needs one. All ranks call this together."""
    if mesh.pipe.size > 1:
        return config
    own = _free_memory(config, device, RankInfo.from_environment().local_rank)
    free = mesh.host.all_gather_object(own)
    copies = len(free) // config.parallel.ranks_per_model
    # A stage has the least free memory among its ranks, as all replicas are split alike.
    choices = (
        [min(free[first : first + size]) for first in range(0, len(free), size)]
        for size in (len(free) // n for n in range(1, copies + 1) if copies % n == 0)
    )
    blocks = choose_map(_weights(config, vocab_size), choices).blocks
    return _in_stages(config, blocks) if len(blocks) > 1 else config


def spread_over_devices(config: Config, vocab_size: int) -> ShardedModel:
    """Build the model in this process: on the current device, or else on the emptiest ones."""
    weights, (devices, current) = _weights(config, vocab_size), _devices(config)
    # Asking a GPU for its memory takes some of it, so the others are asked only if need be.
    alone = balanced_map(weights, [_free_memory(config, devices[current], current)])
    if alone.peak_share <= MAX_MEMORY_SHARE:
        return ShardedModel(config, vocab_size, Mesh(), devices[current], training=False)
    free = [_free_memory(config, device, number) for number, device in enumerate(devices)]
    order = sorted(range(len(devices)), key=lambda number: -free[number])
    choices = ([free[number] for number in order[: count + 1]] for count in range(len(order)))
    blocks = choose_map(weights, choices).blocks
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


def _weights(config: Config, vocab_size: int) -> WeightBytes:
    """The bytes of weights on one tensor and expert rank."""
    parallel, width = config.parallel, DTYPES[config.precision.compute].itemsize
    sizes, layers = {}, Counter[str]()
    for name, spec in parameter_shardings(config, vocab_size).items():
        if name.startswith(MTP_PREFIX):
            continue
        shards = parallel.tensor * (parallel.expert_parallel_size if spec.is_expert else 1)
        sizes[name] = math.prod(spec.shape) * width // shards
        layers[name.partition(".")[0]] += sizes[name]
    blocks = [layers[f"block{index}"] for index in range(config.model.num_layers)]
    is_tied = config.task.objective.has_lm_head and not config.model.no_weight_tying
    return WeightBytes(layers["embedding"], blocks, layers["head"], sizes[EMBEDDING_NAME] * is_tied)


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


class DeviceChain(ShardedModel):
    """A model for inference, with inputs and outputs on the head's device: logits never move."""

    def __init__(self, config: Config, stages: Sequence[ShardedModel]) -> None:
        last = stages[-1]
        self.config, self.vocab_size, self.mesh = config, last.vocab_size, Mesh()
        self.device, self.dtype = last.device, last.dtype
        self.compiled, self.attention_backend, self.zero = False, last.attention_backend, None
        self.module = _Chain(stages)
        self.p2p = PipelineP2P(self.module, self.mesh, self.dtype)
        self.parameters = {s: weight for stage in stages for s, weight in stage.parameters.items()}


class _Chain(Transformer):
    """A transformer whose layers are the stages."""

    def __init__(self, stages: Sequence[ShardedModel]) -> None:
        SequentialWrapper.__init__(self, map(_OnDevice, stages), 0, lambda run, *x: run(*x))
        self.stages, self.chunks = Stages(), {0: slice(None)}
        self.parallel = self._training_parallel = TensorParallel()
        self.eval()

    def begin(self, x: Any, labels: Tensor | None, context: Context | None) -> tuple[Any, Context]:
        """Leave the context as it is, since each stage fills in its own."""
        return x, context or Context(x, labels)


class _OnDevice(Layer):
    def __init__(self, stage: ShardedModel) -> None:
        super().__init__()
        self.stage, self.device = stage.module, stage.device

    def forward(self, x: Tensor, context: Context) -> Tensor:
        moved = copy.copy(context)
        for name, value in vars(context).items():
            if isinstance(value, Tensor):
                setattr(moved, name, value.to(self.device))
        # Triton launches its kernels on the current device, wherever their tensors are.
        with torch.accelerator.device_index(self.device.index):
            return self.stage(x.to(self.device), context=moved)
