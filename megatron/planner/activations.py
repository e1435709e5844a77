"""The bytes that layers hold for one micro-batch, tensor by tensor. Experts share tokens evenly."""

import math
from typing import NamedTuple

from megatron.backends import DTYPES
from megatron.fused_kernels.linear_cross_entropy import chunk_rows
from megatron.model.context_parallel.ulysses import ulysses_group_of
from megatron.mpu import Axis
from megatron.planner.job import Job
from megatron.runtime.trainium.cores import FLASH_LENGTH

_FP32 = 4


class Activations(NamedTuple):
    kept: float
    """From the forward pass to the backward pass."""
    working: float
    """On top of that, while the layer is at work."""
    deferred: float = 0
    """From the backward pass for the input to that for the weights, under zero-bubble schedules."""
    written: float = 0
    """By a forward pass: what would be kept without recomputation."""


class Widths(NamedTuple):
    """Channels for each token on one rank."""

    stream: float
    """Of the residual stream, which sequence parallelism splits."""
    hidden: int
    query: int
    key: int
    exchanged_key: int
    """After the context ranks have traded tokens for heads."""
    routes: int
    """How many MLPs a token goes through."""
    inner: int
    """Out of their first matrices."""
    features: int
    """Into their second."""

    @classmethod
    def of(cls, job: Job, has_experts: bool) -> "Widths":
        model, tensor, context = job.config.model, job.layout.tensor, job.layout.context
        kv_heads = max(model.kv_heads // tensor, 1)
        team = ulysses_group_of(model, tensor, Axis(0, context)).size
        routes, width, gated = 1, model.ffn_width, model.gated
        if has_experts:
            routes, width, gated = model.moe_top_k, model.expert_width, model.moe_gated_experts
        features = routes * math.ceil(width / tensor)
        return cls(
            stream=job.stream_bytes / job.tokens / job.placement.value_bytes,
            hidden=model.hidden_size,
            query=model.num_attention_heads // tensor * model.head_width,
            key=kv_heads * model.head_width,
            exchanged_key=context * max(kv_heads // team, 1) * model.head_width,
            routes=routes,
            inner=features * (1 + gated),
            features=features,
        )

    @property
    def fused(self) -> int:
        return self.query + 2 * self.key


def block_activations(job: Job, has_experts: bool) -> Activations:
    parallel, widths = job.config.parallel, Widths.of(job, has_experts)
    column = job.tokens * job.placement.value_bytes
    inputs = (1 + widths.routes) * widths.hidden + widths.query + widths.features
    written = column * _values_kept(job, widths, has_experts) + _other_bytes_kept(job, widths)
    if job.config.precision.fp8:  # The two matrices that read the stream keep one byte a value.
        written -= (column - job.tokens) * (2 * widths.hidden + widths.features) * (not has_experts)
    # The gradients that reach the MLP's second matrix, and then its first.
    is_spread = has_experts or widths.stream < widths.hidden
    working = column * (widths.stream + widths.routes * widths.hidden * is_spread + widths.inner)
    # The four matrices' inputs, and their outputs' gradients.
    deferred = column * (inputs + widths.fused + widths.inner + 2 * widths.hidden)

    kept = written
    if parallel.checkpoint_activations:
        kept = kept_input_bytes(job) * (job.on_cpu or not parallel.checkpoint_in_cpu)
        shared = kept * (kept == job.stream_bytes)  # The input is not made again.
        working += written * parallel.checkpoint_num_layers - shared
        kept /= parallel.checkpoint_num_layers
    elif parallel.selective_recompute:
        kept = column * _matmuls_kept(job, widths, has_experts)
        working += max(written - kept, 0)
    return Activations(kept, working, deferred, written)


def kept_input_bytes(job: Job) -> float:
    """What activation checkpointing keeps of a micro-batch at the start of a block."""
    parallel = job.config.parallel
    splits = parallel.partition_activations and not parallel.sequence_parallel
    return job.stream_bytes / (job.layout.tensor if splits else 1)


def head_activations(job: Job) -> Activations:
    """The head computes its gradients in the forward pass, a chunk of logits at a time."""
    placement, hidden = job.placement, job.config.model.hidden_size
    size, columns = placement.value_bytes, math.ceil(placement.vocab_size / job.layout.tensor)
    states = job.tokens * hidden * size
    rows = chunk_rows(job.tokens, columns, job.device.backend, DTYPES[job.config.precision.compute])
    logits = min(rows, job.tokens) * columns if job.config.task.is_lm else 0
    matrix = placement.layers.output_matrix.total * size
    working = states + logits * size
    if job.on_cpu and size < _FP32:  # It widens the logits, and cannot add a product in place.
        working += logits * _FP32 + matrix
    adds_in_place = placement.zero_stage < 2 and placement.gradient_bytes == _FP32
    kept = _norm_bytes(job) + states + (0 if adds_in_place else matrix)
    return Activations(kept, working)


def _values_kept(job: Job, widths: Widths, has_experts: bool) -> float:
    """For each token, in the compute format, the norms' inputs aside."""
    model = job.config.model
    shares_input = model.gpt_j_residual and model.gpt_j_tied and widths.stream == widths.hidden
    values: float = widths.hidden + _attention_values(job, widths) + widths.inner + widths.features
    if has_experts:
        router = (widths.hidden + 2 * model.moe_num_experts) * _FP32 / job.placement.value_bytes
        values += router + widths.routes * widths.hidden + widths.features * (not job.compiled)
    elif not shares_input:
        values += widths.hidden
    if job.on_cpu and not job.compiled:  # No kernel fuses the gate's function with its product.
        values += widths.inner - widths.features
    return values


def _attention_values(job: Job, widths: Widths) -> int:
    """The kernel's inputs and output. A view of the fused projection keeps all of it."""
    model, queries_and_keys = job.config.model, widths.query + widths.key
    is_normed = model.use_qk_layernorm or model.use_qk_head_norm
    if job.layout.context > 1:
        # The output is traded back, and that copy is kept for the next matrix.
        return 3 * widths.query + 2 * widths.exchanged_key + widths.fused * is_normed
    if model.pos_emb == "rotary" and widths.key < widths.query and not is_normed:
        return widths.fused + widths.query  # The value is copied, and the projection let go.
    are_copies = is_normed or model.pos_emb == "rotary"
    return widths.fused + queries_and_keys * are_copies + widths.query


def _other_bytes_kept(job: Job, widths: Widths) -> float:
    model = job.config.model
    norms = _norm_bytes(job) * (1 if model.gpt_j_residual else 2)
    masks = 2 * widths.stream * bool(model.hidden_dropout)
    return norms + job.tokens * (masks + widths.query // model.head_width * _scores(job) * _FP32)


def _scores(job: Job) -> int:
    """What attention keeps for each query. A fused kernel keeps one sum."""
    length, on_trainium = job.config.seq_length, job.device.core is not None
    if job.config.model.attention_dropout and (job.on_cpu or on_trainium):
        return 3 * length  # the probabilities, the mask and their product
    has_no_kernel = length % FLASH_LENGTH or job.placement.value_bytes == _FP32
    return length if on_trainium and has_no_kernel else 1


def _norm_bytes(job: Job) -> float:
    """Its input. A norm that is put together from operators keeps that and its result, in fp32."""
    kind = job.config.model.norm_kind
    is_composite = not job.compiled and (kind == "scalenorm" or (kind == "rmsnorm" and job.on_cpu))
    return job.stream_bytes * (2 * _FP32 / job.placement.value_bytes if is_composite else 1)


def _matmuls_kept(job: Job, widths: Widths, has_experts: bool) -> float:
    """The compiler drops those that the backward pass does not read, or keeps their sum instead."""
    exchanged = 2 * (widths.query + widths.exchanged_key) * (job.layout.context > 1)
    values = widths.stream + widths.fused + exchanged + widths.query + widths.inner
    if has_experts:  # Their two products lie outside what is recomputed, and keep their inputs.
        return values + widths.stream + widths.routes * widths.hidden + widths.features
    return values + (widths.stream if job.compiled else 2 * widths.hidden)
