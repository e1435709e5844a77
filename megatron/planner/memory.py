"""A rank's memory at the moments of a step at which it can peak.

Weights come from the model's own declarations, and activations from each layer's `Cost`. ZeRO 3's
buffers are those of PyTorch 2.13; with 2.16, small test models held up to a fifth less.
"""

import math
from collections.abc import Iterator
from operator import mul
from typing import NamedTuple

from megatron.backends import DTYPES
from megatron.config.model.shape import FP32_BYTES
from megatron.fused_kernels.linear_cross_entropy import chunk_rows
from megatron.optim.muon_batches import VALUES_PER_RANK
from megatron.planner.devices import GIB
from megatron.planner.job import BlockKind, Job, RankLayers, StageLayers, WeightCounts
from megatron.planner.pipelines import InFlight, peak_in_flight

_SHARE_OF_ONE_SHAPE = 0.5
"""The largest share of a block's weights that one matrix has, roughly."""
_MESSAGES = 3
"""Pipeline messages in flight: two being sent, and one being received."""


class Memory(NamedTuple):
    """Bytes on one rank."""

    weights: float = 0
    gradients: float = 0
    optimizer: float = 0
    """The optimizer's state, and the fp32 master weights where those are a separate copy."""
    activations: float = 0
    buffers: float = 0
    """The buffers of collectives, and other short-lived copies."""
    runtime: float = 0

    @property
    def total(self) -> float:
        return sum(self)


class _Activations(NamedTuple):
    saved: float
    """Held from the forward pass to the backward pass."""
    temporary: float
    """Held on top of that while the layer runs."""
    deferred: float = 0
    """Held from the input's gradient to the weights' gradients, under zero-bubble schedules."""


class _Buffers(NamedTuple):
    forward: float
    backward: float
    ending: float
    """The buffers when the backward pass reaches the start of a stage."""


def peak_memory(job: Job) -> Memory:
    """The peak of the rank that needs the most memory."""
    return max(memory_by_rank(job), key=sum)


def fits(job: Job) -> bool:
    return all(memory.total <= job.device.usable_memory for memory in memory_by_rank(job))


def memory_by_rank(job: Job) -> Iterator[Memory]:
    """Each pipeline rank's peak."""
    blocks = {kind: _block_activations(job, kind) for kind in job.layers.blocks.values()}
    head = _head_activations(job)
    moments = peak_in_flight(job.config.parallel.stages, job.batching.accumulation)
    for part, lives in zip(job.parts, moments, strict=True):
        yield max(_candidates(job, part, lives, blocks, head), key=sum)


def host_memory(job: Job) -> tuple[float, float]:
    """The most bytes that a rank offloads to its host, and that it copies there for a save."""
    part = max(job.parts, key=lambda part: part.weights.total)
    masters = FP32_BYTES * job.own_share(part.weights)
    saved = masters + _optimizer_state(job, part)
    parallel = job.config.parallel
    # The masters and their gradients. DeepSpeed gets both from PyTorch's pinned allocator.
    pinned = 2 * (_as_pinned(masters) if parallel.engine == "deepspeed" else masters)
    offloaded = (saved - masters + pinned) * parallel.zero_optimization.offloads
    return offloaded + _offloaded_inputs(job), saved + job.frozen_bytes(part.weights)


def _block_activations(job: Job, block: BlockKind) -> _Activations:
    """The block's stated activations, after activation checkpointing."""
    parallel = job.config.parallel
    memory = block.cost(job.workload).memory_or_default(job.config.model.hidden_size, job.workload)
    saved, selective, temporary, deferred = (size * job.tokens for size in memory)
    if parallel.checkpoint_activations:
        kept = _checkpoint_bytes(job) * (job.on_cpu or not parallel.checkpoint_in_cpu)
        shared = kept * (kept == job.stream_bytes)  # The input is not recomputed.
        temporary += saved * parallel.checkpoint_num_layers - shared
        return _Activations(kept / parallel.checkpoint_num_layers, temporary, deferred)
    if parallel.selective_recompute:
        return _Activations(selective, temporary + max(saved - selective, 0), deferred)
    return _Activations(saved, temporary, deferred)


def _checkpoint_bytes(job: Job) -> float:
    """The bytes of a micro-batch that activation checkpointing saves at the start of a block."""
    parallel = job.config.parallel
    splits = parallel.partition_activations and not parallel.sequence_parallel
    return job.stream_bytes / (job.layout.tensor if splits else 1)


def _head_activations(job: Job) -> _Activations:
    """The head's activations. Its forward pass computes gradients, a chunk of logits at a time."""
    model = job.config.model
    size, columns = job.value_bytes, math.ceil(job.vocab_size / job.layout.tensor)
    states = job.tokens * model.hidden_size * size
    rows = chunk_rows(job.tokens, columns, job.device.backend, DTYPES[job.config.precision.compute])
    logits = min(rows, job.tokens) * job.config.task.objective.logit_columns(columns)
    matrix = job.layers.output_matrix.total * size
    temporary = states + logits * size
    if job.on_cpu and size < FP32_BYTES:  # It upcasts the logits, and cannot accumulate in place.
        temporary += logits * FP32_BYTES + matrix
    adds_in_place = job.zero_stage < 2 and job.gradient_bytes == FP32_BYTES
    saved = job.tokens * model.norm_bytes(job.workload) + states + (0 if adds_in_place else matrix)
    # Each depth of multi-token prediction adds two norms and a projection to another head.
    depth = saved + 2 * job.tokens * model.norm_bytes(job.workload) + 2 * states
    return _Activations(saved + job.config.training.mtp_num_layers * depth, temporary)


def _offloaded_inputs(job: Job) -> float:
    """The most bytes that `checkpoint_in_cpu` holds for a rank."""
    parallel = job.config.parallel
    if not (parallel.checkpoint_activations and parallel.checkpoint_in_cpu):
        return 0
    moments = peak_in_flight(parallel.stages, job.batching.accumulation)
    blocks = max(
        sum(map(mul, (chunk.blocks.total() for chunk in part.chunks), live.forwarded))
        for part, lives in zip(job.parts, moments, strict=True)
        for live in lives
    )
    return math.ceil(blocks / parallel.checkpoint_num_layers) * _as_pinned(_checkpoint_bytes(job))


def _as_pinned(size: float) -> float:
    """The size after PyTorch's pinned allocator has rounded it up to a power of two."""
    return 2 ** math.ceil(math.log2(max(size, 1)))


def _candidates(
    job: Job,
    part: RankLayers,
    lives: list[InFlight],
    blocks: dict[BlockKind, _Activations],
    head: _Activations,
) -> Iterator[Memory]:
    state, buffers = _state(job, part), _buffers(job, part)
    saved = [_sum(chunk, blocks, "saved") + head.saved * chunk.has_head for chunk in part.chunks]
    deferred = [_sum(chunk, blocks, "deferred") for chunk in part.chunks]
    temporary = max((blocks[kind].temporary for kind in part.blocks), default=0)
    defers = job.config.parallel.stages.splits_backward
    messages = _MESSAGES * job.stream_bytes * (job.layout.pipe > 1)
    # FSDP allocates each gradient in the first backward pass.
    is_first_pass = job.zero_stage >= 2 and job.batching.accumulation == 1
    stored = state._replace(weights=_stored_weights(job, part))
    early = state._replace(gradients=0) if is_first_pass else state
    # After its last backward pass it drops the weights that stage 2 has gathered.
    late = stored if is_first_pass else state

    def at(moment: Memory, activations: float, passing: float) -> Memory:
        return Memory(*moment[:3], activations, moment.buffers + passing, moment.runtime)

    for live in lives:
        held = messages + sum(map(mul, saved, live.forwarded))
        held += sum(map(mul, deferred, live.deferred))
        has_head = part.chunks[live.chunk].has_head
        if has_head:
            yield at(early, held + head.temporary, buffers.forward)
        yield at(early, held - head.saved * has_head + temporary, buffers.backward)
        held += deferred[live.chunk] * defers - saved[live.chunk]
        yield at(late, held + temporary * defers, buffers.ending)
    yield at(stored, 0, _update_buffers(job, part))


def _update_buffers(job: Job, part: RankLayers) -> float:
    optimizer = job.config.optim.optimizer_spec
    own = job.own_share(part.weights)
    widened = own * (job.zero_stage < 2 and job.gradient_bytes < FP32_BYTES)
    largest = part.weights.largest * own / max(part.weights.total, 1)
    if optimizer.gathers_matrices:
        matrices = (kind.weights.largest for kind in part.blocks)
        largest = max(matrices, default=0) * job.layout.tensor
        # A rank's part of a batch of equal ones.
        largest = max(largest, min(own * _SHARE_OF_ONE_SHAPE, VALUES_PER_RANK))
    return FP32_BYTES * (widened + optimizer.update_copies * largest)


def _sum(chunk: StageLayers, blocks: dict[BlockKind, _Activations], field: str) -> float:
    return sum(getattr(blocks[kind], field) * count for kind, count in chunk.blocks.items())


def _state(job: Job, part: RankLayers) -> Memory:
    """The memory that is held for the whole step."""
    config, device = job.config, job.device
    count, own = part.weights.total, job.own_share(part.weights)
    offloads, uses_fsdp = config.parallel.zero_optimization.offloads, job.zero_stage >= 2
    moments = _optimizer_state(job, part)
    has_masters = offloads or (job.value_bytes < FP32_BYTES and not uses_fsdp)
    optimizer = own * FP32_BYTES * has_masters + moments
    gathered = {2: count, 3: _root(job, part).with_frozen.total}.get(job.zero_stage, 0)
    # A CPU rank's host memory is all that it has, and training goes on during a save.
    saved = own * FP32_BYTES + moments + job.frozen_bytes(part.weights)
    saved *= job.on_cpu and bool(config.checkpoint.save)
    return Memory(
        weights=_stored_weights(job, part) + gathered * job.value_bytes + _fp8_copies(job, part),
        gradients=own * FP32_BYTES if uses_fsdp else count * job.gradient_bytes,
        optimizer=optimizer if job.on_cpu or not offloads else 0,
        buffers=saved,
        runtime=(device.runtime_gib + device.compiler_gib * job.compiled) * GIB,
    )


def _fp8_copies(job: Job, part: RankLayers) -> float:
    """The blocks' FP8 weights, cast once a step in two layouts. ZeRO 3 keeps none."""
    if not job.config.precision.fp8 or job.zero_stage == 3:
        return 0
    return 2 * sum(kind.weights.with_frozen.total * count for kind, count in part.blocks.items())


def _stored_weights(job: Job, part: RankLayers) -> float:
    """The bytes of weights between passes. FSDP stores its shard in fp32, and all-gathers it."""
    frozen = job.frozen_bytes(part.weights)
    if job.zero_stage >= 2:
        return frozen + FP32_BYTES * job.own_share(part.weights)
    return frozen + job.value_bytes * part.weights.total


def _optimizer_state(job: Job, part: RankLayers) -> float:
    """The optimizer's bytes, with the blocks' weights taken as matrices."""
    optimizer = job.config.optim.optimizer_spec
    matrices = sum(job.own_share(kind.weights) * count for kind, count in part.blocks.items())
    matrix, other = (optimizer.for_role(role).state_bytes for role in ("matrix", "embedding"))
    return matrix * matrices + other * (job.own_share(part.weights) - matrices)


def _root(job: Job, part: RankLayers) -> WeightCounts:
    """FSDP's root unit, which stays unsharded for a whole pass: the head and a tied embedding."""
    layers = job.layers
    if not part.has_head:
        return WeightCounts()
    is_tied_here = part.has_embedding and not job.config.model.no_weight_tying
    matrix = layers.embedding if is_tied_here else layers.output_matrix
    return WeightCounts.joined([layers.head, matrix])


def _buffers(job: Job, part: RankLayers) -> _Buffers:
    value, gradient = job.value_bytes, job.gradient_bytes
    block = max((kind.weights.total for kind in part.blocks), default=0)
    root = _root(job, part).total
    edge = max(root, job.layers.embedding.total * part.has_embedding)
    if job.zero_stage < 2:
        # Half-precision gradients pass through a tensor of their own, which under FP8 is fp32.
        temporary = FP32_BYTES if job.config.precision.fp8 else value * (gradient < FP32_BYTES)
        passing = temporary * part.weights.largest
        # Gloo copies a reduce-scatter's input, and about two blocks are being reduced at once.
        copied = gradient * (job.device.copies_to_scatter and job.zero_stage == 1)
        in_flight = min(part.weights.total, 2 * block + edge)
        return _Buffers(0, passing, passing + copied * in_flight)
    # A unit is gathered into one flat tensor and copied out. Its gradients are copied into another,
    # which is kept until the next unit's are, and which gloo copies once more.
    reducing = gradient * (1 + job.device.copies_to_scatter)
    unit = max((job.gathered(kind.weights).total for kind in part.blocks), default=0)
    regathers = value * unit * (job.zero_stage == 3)
    # Where gradients are few, the peak is while the flat tensor of the unit before is still held.
    in_block = max(max(value + gradient, reducing) * block, regathers) + 2 * regathers
    # The first unit prefetches too: the unit with which the previous micro-batch ended.
    ahead = value * _root(job, part).with_frozen.total * (job.zero_stage == 3)
    at_edge = max(value + gradient, reducing) * edge + ahead
    waiting = value * root  # The root's gradient is reduced last.
    return _Buffers(value * unit, waiting + in_block, waiting + max(in_block, at_edge))
