"""The activation bytes that a block or the head holds for one micro-batch."""

import math
from typing import NamedTuple

from megatron.backends import DTYPES
from megatron.config.model import BlockSpec
from megatron.config.model.cost import FP32_BYTES
from megatron.fused_kernels.linear_cross_entropy import chunk_rows
from megatron.planner.job import Job


class Activations(NamedTuple):
    saved: float
    """Held from the forward pass to the backward pass."""
    temporary: float
    """Held on top of that while the layer runs."""
    deferred: float = 0
    """Held from the input's gradient to the weights' gradients, under zero-bubble schedules."""


def block_activations(job: Job, block: BlockSpec) -> Activations:
    """The block's stated activations, after activation checkpointing."""
    parallel = job.config.parallel
    memory = job.block_costs[block].memory_or_default(job.config.model.hidden_size, job.workload)
    saved, selective, temporary, deferred = (size * job.tokens for size in memory)
    if parallel.checkpoint_activations:
        kept = checkpointed_input_bytes(job) * (job.on_cpu or not parallel.checkpoint_in_cpu)
        shared = kept * (kept == job.stream_bytes)  # The input is not recomputed.
        temporary += saved * parallel.checkpoint_num_layers - shared
        return Activations(kept / parallel.checkpoint_num_layers, temporary, deferred)
    if parallel.selective_recompute:
        return Activations(selective, temporary + max(saved - selective, 0), deferred)
    return Activations(saved, temporary, deferred)


def checkpointed_input_bytes(job: Job) -> float:
    """The bytes of a micro-batch that activation checkpointing saves at the start of a block."""
    parallel = job.config.parallel
    splits = parallel.partition_activations and not parallel.sequence_parallel
    return job.stream_bytes / (job.layout.tensor if splits else 1)


def head_activations(job: Job) -> Activations:
    """The head's activations. Its forward pass computes gradients, a chunk of logits at a time."""
    placement, model = job.placement, job.config.model
    size, columns = placement.value_bytes, math.ceil(placement.vocab_size / job.layout.tensor)
    states = job.tokens * model.hidden_size * size
    rows = chunk_rows(job.tokens, columns, job.device.backend, DTYPES[job.config.precision.compute])
    logits = min(rows, job.tokens) * job.config.task.objective.logit_columns(columns)
    matrix = placement.layers.output_matrix.total * size
    temporary = states + logits * size
    if job.on_cpu and size < FP32_BYTES:  # It upcasts the logits, and cannot accumulate in place.
        temporary += logits * FP32_BYTES + matrix
    adds_in_place = placement.zero_stage < 2 and placement.gradient_bytes == FP32_BYTES
    saved = job.tokens * model.norm_bytes(job.workload) + states + (0 if adds_in_place else matrix)
    return Activations(saved, temporary)
