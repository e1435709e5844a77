"""The keys of attention and of position embeddings, and the default mixer that reads them."""

import math
import pkgutil
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from megatron.config.model.attention_types import (
    SPARSE_TYPES,
    AttentionType,
    RopeScaling,
    SparsityConfig,
    expand_attention_config,
)
from megatron.config.model.cost import ActivationBytes, Cost, LayerLayout, Traffic, Workload
from megatron.config.model.norms import NormKeys
from megatron.config.model.shape import FP32_BYTES, NOT_IN_FINGERPRINT, ShapeKeys
from megatron.config.model.specs import MixerSpec
from megatron.config.registry import ALL_FEATURES, register
from megatron.config.section import Probability, require
from megatron.runtime.trainium.cores import FLASH_LENGTH

_KEYS_OF_KIND = {
    "learned": ("max_position_embeddings", "opt_pos_emb_offset"),
    "rotary": ("rotary_pct", "rotary_emb_base"),
    "rpe": ("rpe_num_buckets", "rpe_max_distance"),
}


class PositionKeys(ShapeKeys):
    pos_emb: Literal["learned", "rotary", "sinusoidal", "rpe", "alibi", "none"] = "learned"
    """The kind of position embedding."""
    opt_pos_emb_offset: NonNegativeInt = 0
    """Added to a position before the learned table is read."""
    rotary_pct: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Share of each head's channels that rotate."""
    rotary_emb_base: PositiveFloat = 10000.0
    """Base of the rotary frequencies."""
    rope_scaling: RopeScaling | None = None
    """Llama 3's rescaling of the rotary frequencies."""
    rpe_num_buckets: Annotated[int, Field(ge=2)] = 32
    """Number of distance buckets of `pos_emb: rpe`."""
    rpe_max_distance: PositiveInt = 128
    """Distances from here on share the last bucket."""

    @property
    def rotary_width(self) -> int:
        return int(self.head_width * self.rotary_pct) if self.pos_emb == "rotary" else 0

    def fingerprint(self) -> dict[str, Any]:
        values = super().fingerprint() | {"rotary_pct": self.rotary_width / self.head_width}
        unused = (keys for kind, keys in _KEYS_OF_KIND.items() if kind != self.pos_emb)
        return values | {key: None for keys in unused for key in keys}

    @model_validator(mode="after")
    def _check_positions(self) -> "PositionKeys":
        require(
            self.pos_emb != "rotary" or (self.rotary_width > 0 and self.rotary_width % 2 == 0),
            f"rotary_pct ({self.rotary_pct}) turns {self.rotary_width} of a head's "
            f"{self.head_width} channels; they rotate in pairs, so that must be an even number",
        )
        require(
            self.pos_emb == "rotary" or not self.rope_scaling, "rope_scaling needs pos_emb: rotary"
        )
        require(
            self.pos_emb != "sinusoidal" or self.hidden_size % 2 == 0,
            "pos_emb: sinusoidal needs an even hidden_size",
        )
        require(
            self.pos_emb != "rpe" or self.rpe_max_distance > self.rpe_num_buckets // 2,
            "rpe_max_distance must be more than half of rpe_num_buckets",
        )
        return self


class AttentionKeys(PositionKeys, NormKeys):
    use_bias_in_attn_linear: bool = True
    """The QKV and attention output projections have biases."""
    use_bias_in_qkv: bool | None = None
    """Overrides `use_bias_in_attn_linear` for the QKV projection alone (Qwen2)."""
    attention_config: list[Any] | None = None
    """Each layer's attention type: a list of `[[types], repeats or "all"]`, or of plain names."""
    sparsity_config: SparsityConfig = SparsityConfig()
    """The patterns of the block-sparse layers."""
    sparsity_seed: PositiveInt | None = None
    """Seeds the patterns' random blocks. By default the checkpoint's value, or else `seed`."""
    sparsity_seq_length: PositiveInt | None = None
    """The length at which the patterns are laid out: the checkpoint's, or else `seq_length`."""
    sliding_window_width: PositiveInt | None = None
    """A token attends to itself and to this many tokens before it."""
    attention_dropout: Annotated[Probability, NOT_IN_FINGERPRINT] = 0.0
    """Dropout on the attention probabilities."""

    @property
    def qkv_bias(self) -> bool:
        if self.use_bias_in_qkv is None:
            return self.use_bias_in_attn_linear
        return self.use_bias_in_qkv

    @property
    def attention_types(self) -> list[AttentionType]:
        return expand_attention_config(self.attention_config, self.num_layers)

    @property
    def is_sparse(self) -> bool:
        return not SPARSE_TYPES.isdisjoint(self.attention_types)

    def ulysses_size(self, tensor: int, context: int) -> int:
        """The number of context ranks that split a tensor rank's heads among themselves."""
        heads, kv_heads = self.num_attention_heads // tensor, max(self.kv_heads // tensor, 1)
        # Ranks that share a key/value head save no traffic. That pays only if one group of all
        # ranks results, which can use the plain kernel.
        is_one_group = heads % context == 0 and context % kv_heads == 0
        return context if is_one_group else math.gcd(context, kv_heads)

    def fingerprint(self) -> dict[str, Any]:
        values = super().fingerprint() | {"use_bias_in_qkv": self.qkv_bias}
        if self.is_sparse:
            return values | {"attention_config": self.attention_types}
        patterns = ("attention_config", "sparsity_config", "sparsity_seed", "sparsity_seq_length")
        return values | dict.fromkeys(patterns)

    @field_validator("attention_config")
    @classmethod
    def _check_types(cls, entries: list[Any] | None, info: ValidationInfo) -> list[Any] | None:
        """Runs before the checks across keys, so that GPT-NeoX's Mamba is refused by name."""
        if layers := info.data.get("num_layers"):
            expand_attention_config(entries, layers)
        return entries

    @model_validator(mode="after")
    def _check_sparsity(self) -> "AttentionKeys":
        self.sparsity_config.check(self.attention_types)
        return self


@register("attention")
class AttentionSpec(MixerSpec):
    """Causal self-attention. Block-sparse layers are costed as dense ones."""

    supports = ALL_FEATURES
    has_attention = True

    def build(self, args: Any) -> Any:
        return pkgutil.resolve_name("megatron.model.mixers.attention.layer:Attention")(args)

    def check(self, model: AttentionKeys, layout: LayerLayout) -> None:
        tensor, heads, kv_heads = layout.tensor, model.num_attention_heads, model.kv_heads
        divide = f"model_parallel_size ({tensor}) must divide"
        require(heads % tensor == 0, f"{divide} num_attention_heads ({heads})")
        require(
            kv_heads % tensor == 0 or tensor % kv_heads == 0,
            f"{divide} num_kv_heads ({kv_heads}) or be a multiple of it",
        )

    def lora_targets(self, model: Any) -> dict[str, tuple[str, range]]:
        """The names that `peft` has for a Llama if the MLP is gated, or else for a GPT-NeoX."""
        query, key = (n * model.head_width for n in (model.num_attention_heads, model.kv_heads))
        fused, dense = range(query + 2 * key), ("dense", range(model.hidden_size))
        if not model.gated:
            return {"query_key_value": ("query_key_value", fused), "dense": dense}
        rows = {"q_proj": fused[:query], "k_proj": fused[query:-key], "v_proj": fused[-key:]}
        return {name: ("query_key_value", own) for name, own in rows.items()} | {"o_proj": dense}

    def cost(self, model: AttentionKeys, workload: Workload) -> Cost:
        hidden, width, heads = model.hidden_size, model.head_width, model.num_attention_heads
        window = min(model.sliding_window_width or math.inf, workload.length)
        mean_keys_seen = window - window**2 / (2 * workload.length)
        scores = 4 * heads * width * mean_keys_seen
        flops = 4 * (heads + model.kv_heads) * width * hidden + scores

        # One rank's channels. Context ranks exchange their tokens of all heads for whole rows.
        (tensor, context, *_), size = workload.layout, workload.value_bytes
        kv_heads = max(model.kv_heads // tensor, 1)
        query, key = heads // tensor * width, kv_heads * width
        exchanged_key = context * max(kv_heads // model.ulysses_size(tensor, context), 1) * width
        qkv, exchanged = query + 2 * key, 2 * (query + exchanged_key) * (context > 1)
        # The kernel saves its inputs and output, and a view of the QKV projection holds all of it.
        is_normed = model.use_qk_layernorm or model.use_qk_head_norm
        is_rotary = model.pos_emb == "rotary"
        if context > 1:  # The output is exchanged back, and the next matmul saves that copy.
            saved = exchanged + query + qkv * is_normed
        elif is_rotary and key < query and not is_normed:
            saved = qkv + query  # The value is copied, which frees the projection.
        else:
            saved = qkv + (query + key) * (is_normed or is_rotary) + query
        softmax = heads // tensor * _scores_saved(model, workload) * FP32_BYTES
        memory = ActivationBytes(
            saved=hidden * (1 if workload.fp8 else size) + saved * size + softmax,
            selective=(qkv + exchanged + query) * size,
            temporary=qkv * size,
            deferred=(2 * hidden + qkv + query) * size,
        )
        traffic = Traffic(tensor=2 * hidden * size, context=exchanged * size)
        repeated = 4 * (tensor * kv_heads - model.kv_heads) * width * hidden
        return Cost(flops, scores, repeated_flops=repeated, memory=memory, traffic=traffic)


def _scores_saved(model: AttentionKeys, workload: Workload) -> int:
    """The fp32 values saved for each query and head. A fused kernel saves one log-sum-exp."""
    length = workload.length
    if model.attention_dropout and workload.device != "cuda":
        return 3 * length  # the probabilities, the mask and their product
    has_no_kernel = length % FLASH_LENGTH or workload.value_bytes == FP32_BYTES
    return length if workload.device in ("xla", "neuron") and has_no_kernel else 1
