"""A muP model as an ordinary one, with muP's multipliers folded into its weights.

With tied embeddings, the final norm's gain takes the logits' factor. The layers of multi-token
prediction then see rescaled hidden states, and match only as far as their epsilon is negligible.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from megatron.checkpoint.base import Tensors
from megatron.checkpoint.lora import MergedTensors
from megatron.config import Config, ModelConfig
from megatron.errors import UserError
from megatron.model import Norm, Transformer
from megatron.model.ffn.moe import MoE
from megatron.model.lora import sites
from megatron.model.mixers.attention.latent import LatentAttention
from megatron.model.mixers.attention.layer import Attention
from megatron.model.mtp import MTP_PREFIX
from megatron.mpu import Box, Mesh, declared_parameters
from megatron.mpu.parameters import specs_of

_Scaled = Iterator[tuple[nn.Module, float | Tensor]]
"""Modules, each with the factor that its output needs: a number, or one for each row."""
_SMALL_GAIN = 0.5


def without_mup(config: Config) -> Config:
    """The config that `folded` tensors belong to."""
    if not config.model.use_mup:
        return config
    return config.updated(use_mup=None, mup_rp_embedding_mult=None)


def folded(tensors: Tensors, config: Config) -> Tensors:
    """The weights that give the model `without_mup` the same function. Ties are kept."""
    if not config.model.use_mup:
        return tensors
    plain = without_mup(config).model
    depths = {name.split(".")[2] for name in tensors.shapes if name.startswith(MTP_PREFIX)}
    factors, zero_centered = _factors(config.updated(mtp_num_layers=len(depths)), plain)
    if not isinstance(tensors, MergedTensors):
        return _ScaledTensors(tensors, factors, zero_centered)
    for site in sites(tensors.lora, plain):
        if (factor := factors.get(site.weight)) is not None:
            rows = slice(site.rows.start, site.rows.stop)
            factors[site.factors[1]] = factor[rows] if isinstance(factor, Tensor) else factor
    return MergedTensors(
        _ScaledTensors(tensors.stored, factors, zero_centered), tensors.lora, plain
    )


def folding_needs_fp32(config: Config) -> bool:
    """Whether folding shrinks a gain that is stored minus 1, which half precision rounds badly."""
    if not (config.model.use_mup and config.model.zero_centered_norm_gain):
        return False
    factors, zero_centered = _factors(config, without_mup(config).model)
    return any(factors[name] < _SMALL_GAIN for name in zero_centered)


class _ScaledTensors:
    """Stored tensors times their factors, in fp32."""

    def __init__(
        self, stored: Tensors, factors: dict[str, float | Tensor], zero_centered: set[str]
    ) -> None:
        self._stored, self._factors, self._zero_centered = stored, factors, zero_centered
        self.shapes = stored.shapes

    def read(self, name: str, box: Box) -> Tensor:
        values, factor = self._stored.read(name, box), self._factors.get(name)
        if factor is None:
            return values
        if isinstance(factor, Tensor):
            factor = factor[box[0]].view(-1, *[1] * (values.ndim - 1))
        scaled = values.float() * factor
        return scaled + (factor - 1) if name in self._zero_centered else scaled


def _factors(config: Config, plain: ModelConfig) -> tuple[dict[str, float | Tensor], set[str]]:
    """The factors by name, and the names of the gains that are stored minus 1."""
    with torch.device("meta"):
        module = Transformer(config, config.model.make_vocab_size_divisible_by, Mesh())
    scaled = {
        layer: factor
        for layer, factor in _scaled_modules(module, config, plain)
        if isinstance(factor, Tensor) or factor != 1
    }
    if any(isinstance(layer, Norm) and layer.weight is None for layer in scaled):
        raise _unfoldable(f"norm: {plain.norm} has no gain to take them")
    factors, zero_centered = {}, set()
    for name, owner, attribute, spec in declared_parameters(module):
        # The first matrix of an expert shares its module with the second.
        is_inner = spec.is_expert and spec.init != "output"
        if owner in scaled and not is_inner:
            factors[name] = scaled[owner]
            if isinstance(owner, Norm) and owner.zero_centered and attribute == "weight":
                zero_centered.add(name)
    return factors, zero_centered


def _scaled_modules(module: Transformer, config: Config, plain: ModelConfig) -> _Scaled:
    layers: list[Any] = list(module.sequential)
    model, embedding, head = config.model, layers[0], layers[-1]
    words = model.embedding_scale / plain.embedding_scale
    yield embedding.word_embeddings, words
    if model.pos_emb == "learned":
        yield embedding.position_embeddings, model.position_scale
    elif model.pos_emb == "sinusoidal" and model.position_scale != 1:
        raise _unfoldable("pos_emb: sinusoidal has no weights to take them")
    if config.task.objective.has_lm_head:
        logits = model.logit_scale / plain.logit_scale
        if model.no_weight_tying:
            yield head, logits
        else:
            yield from ((layer.norm, logits / words) for layer in (head, *(head.mtp or ())))
    for block in module.blocks:  # Those of multi-token prediction are like the last.
        if model.block_spec(min(block.index, model.num_layers - 1)).mixer.has_attention:
            yield from _attention_modules(block.attention, model)
        for name in ("attention", "mlp"):
            norm, branch = getattr(block, f"{name}_output_norm", None), getattr(block, name)
            last = [norm] if norm else _output_modules(branch) if branch else []
            yield from ((layer, 1 / model.depth_ratio) for layer in last)


def _attention_modules(mixer: nn.Module, model: ModelConfig) -> _Scaled:
    """The last layer that the keys or the queries pass takes the softmax scale."""
    if not isinstance(mixer, Attention | LatentAttention) or model.clip_qkv:
        raise _unfoldable("clip_qkv or a plugin's attention stands between them and the weights")
    sizes = mixer.settings
    factor = model.mup_attention_factor(sizes.width)
    if isinstance(mixer, LatentAttention):
        yield (mixer.query_up if mixer.has_query_latent else mixer.query), factor
    elif mixer.key_norm is not None:
        yield mixer.key_norm, factor
    elif mixer.qk_layernorm is not None:
        yield mixer.qk_layernorm, factor**0.5
    else:
        by_row, keys = torch.ones(len(mixer.query_key_value.weight)), sizes.kv_heads * sizes.width
        by_row[-2 * keys : -keys] = factor
        yield mixer.query_key_value, by_row


def _output_modules(branch: nn.Module) -> list[Any]:
    """The modules whose outputs add up to the branch's."""
    if isinstance(branch, MoE):  # Its own parameter is the experts' output bias.
        routed: list[Any] = [branch.from_latent] if branch.from_latent else [branch.experts, branch]
        return routed + ([branch.shared.linear2] if branch.shared else [])
    layers = [m for m in branch.modules() if any(s.init == "output" for s in specs_of(m).values())]
    if len(layers) != 1:
        raise _unfoldable(f"{type(branch).__name__} has no single layer with the init `output`")
    return layers


def _unfoldable(reason: str) -> UserError:
    return UserError(
        f"muP's multipliers cannot be folded into this model: {reason}. generate.py and eval.py "
        "run it as it is."
    )
