"""What is worked out once for a micro-batch, and read by every layer."""

import torch
from torch import Tensor

from megatron.backends import backend_of
from megatron.config import ModelConfig
from megatron.model.context import Context
from megatron.model.context_parallel.ulysses import Ulysses, ulysses_group_of
from megatron.model.dropout import token_keys
from megatron.model.mixers.attention.masked import (
    MaskMetadataCache,
    Queries,
    plans_without_documents,
)
from megatron.model.positions import angle_tables
from megatron.mpu import TensorParallel


def add_shared_inputs(
    context: Context, config: ModelConfig, seed: int, parallel: TensorParallel, training: bool
) -> None:
    _place_queries(context, config, parallel)
    if config.pos_emb == "rotary":
        cos, sin = angle_tables(
            config.max_position_embeddings,
            config.rotary_width,
            config.rotary_emb_base,
            config.rope_scaling,
            context.tokens.device,
        )
        context.rotary = cos[context.positions, None], sin[context.positions, None]
    if training and (config.hidden_dropout or config.moe_jitter_eps):
        layers = config.num_layers + 1  # the last keys are the embedding's
        context.dropout_keys = parallel.own_tokens(
            token_keys(seed, *_samples_and_places(context), layers)
        )


def _samples_and_places(context: Context) -> tuple[Tensor, Tensor]:
    if context.samples is not None:
        return context.samples, context.positions
    rows, device = len(context.tokens), context.tokens.device
    first = backend_of(device.type).operand(context.first_sample, device)
    return (torch.arange(rows, device=device) + first)[:, None], context.places


def _place_queries(context: Context, config: ModelConfig, parallel: TensorParallel) -> None:
    axis, length, device = context.cut_over, context.row_length, context.tokens.device
    places = None
    if axis.size > 1:
        team = ulysses_group_of(config, parallel.axis.size, axis)
        context.exchange = Ulysses(axis, team, length, device)
        places = context.exchange.query_places
    if context.documents is None:
        context.plans = plans_without_documents(length, device, places)
    else:
        context.plans = MaskMetadataCache(Queries(length, device, places, context.documents))
