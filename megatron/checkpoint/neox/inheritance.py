"""What a checkpoint's weights dictate about the model, and what they rule out."""

import math
from typing import Any

import numpy as np
import torch

from megatron.checkpoint.neox.names import FIRST_BLOCK, RPE_TABLE, SPARSE_LAYOUT, StoredName
from megatron.checkpoint.neox.weights import Weights
from megatron.config import ModelConfig
from megatron.config.model.attention_types import SparsityConfig
from megatron.errors import UserError
from megatron.model.mixers.attention.sparse_layout import Flags, SparsePattern

_WITH_RANDOM_BLOCKS = ("bigbird", "sparse_variable")


def dictated_keys(weights: Weights, model: ModelConfig) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    # GPT-NeoX never reads this key.
    if any(name.ours.endswith("norm.bias") for name in weights.shapes):
        keys["use_bias_in_norms"] = True
    if model.use_qk_layernorm and model.norm_kind.endswith("layernorm") and weights.tensor_size > 1:
        keys["qk_layernorm_groups"] = weights.tensor_size
    if sparsity := _stored_sparsity(weights, model):
        keys["sparsity_config"] = sparsity.pattern()
    return keys


def check_gated_width(shapes: dict[str, tuple[int, ...]], model: ModelConfig, where: str) -> None:
    first, second = (shapes.get(f"block0.mlp.linear{number}.weight") for number in (1, 2))
    if not (model.gated and first and second and first[0] == 2 * second[-1]):
        return
    if (width := second[-1]) != model.ffn_width:
        other = f", or intermediate_size: {3 * width}" * (width % model.mlp_multiple_of == 0)
        raise UserError(
            f"the gated MLPs in {where} are {width} wide, but the config makes them "
            f"{model.ffn_width} wide (a gated intermediate_size is three times the width). "
            f"Write mlp_width: {width}{other}."
        )


def check_copies_agree(weights: Weights) -> None:
    """Refuse the two parameters that GPT-NeoX lets drift apart between ranks, if they have."""
    tables = [name for name in weights.shapes if name.name == RPE_TABLE]
    pairs = [((name, 0), (tables[0], 0), "pipeline stages") for name in tables]
    for name, shape in weights.shapes.items():
        if ".qk_layernorm." in name.ours and shape == (1,):
            pairs += [((name, r), (name, 0), "tensor ranks") for r in range(weights.tensor_size)]
    for copy, original, holders in pairs:
        if not torch.equal(weights.whole(*copy), weights.whole(*original)):
            raise UserError(
                f"{copy[0].name} in {weights.entry(*copy).path} differs between GPT-NeoX's "
                f"{holders}, and deepy keeps one value of it. To import the model anyway, "
                "write the same value into each file."
            )


def _stored_sparsity(weights: Weights, model: ModelConfig) -> SparsityConfig | None:
    """The config with the random blocks that GPT-NeoX drew. None where it drew none."""
    config = model.sparsity_config
    layouts = {
        layer: layout
        for layer, kind in enumerate(model.attention_types)
        if kind != "global" and (layout := _stored_layout(weights, model, layer)) is not None
    }
    random_blocks = [
        _pattern(model, config, layer, layouts[layer]).random_blocks_in(layouts[layer])
        if layer in layouts and kind in _WITH_RANDOM_BLOCKS
        else []
        for layer, kind in enumerate(model.attention_types)
    ]
    if any(random_blocks):
        config = config.model_copy(update={"random_blocks": random_blocks})
    for layer, layout in layouts.items():
        if (_pattern(model, config, layer, layout).layout() != np.tril(layout)).any():
            raise UserError(
                f"{weights.entry(_layout_name(layer), 0).path} holds another sparse pattern for "
                f"layer {layer} than attention_config and sparsity_config give. Restore them."
            )
    return config if any(random_blocks) else None


def _layout_name(layer: int) -> StoredName:
    return StoredName(FIRST_BLOCK + layer, SPARSE_LAYOUT)


def _stored_layout(weights: Weights, model: ModelConfig, layer: int) -> Flags | None:
    name = _layout_name(layer)
    if name not in weights.names:
        return None
    shards = []
    blocks = math.prod(weights.entry(name, 0).shape[-1:])
    for rank in range(weights.tensor_size):
        shape = (model.num_attention_heads // weights.tensor_size, blocks, blocks)
        if weights.entry(name, rank).shape != shape:
            raise weights.entry(name, rank).error(f"does not have the shape {shape}")
        shards.append(weights.whole(name, rank).bool())
    return torch.cat(shards).numpy()


def _pattern(model: ModelConfig, config: SparsityConfig, layer: int, like: Flags) -> SparsePattern:
    length = like.shape[-1] * config.block
    kind, heads = model.attention_types[layer], range(model.num_attention_heads)
    return SparsePattern(kind, config, length, length, seed=0, layer=layer, heads=heads)
