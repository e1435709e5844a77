"""The flat keys of attention and of position embeddings."""

from collections.abc import Sequence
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

from megatron.config.model.attention.settings import AttentionSettings, RotarySettings
from megatron.config.model.attention.spec import AttentionSpec, SoftmaxAttentionSpec
from megatron.config.model.attention_types import (
    SPARSE_TYPES,
    AttentionType,
    RopeScaling,
    SparsityConfig,
    expand_attention_config,
)
from megatron.config.model.norms import NormKeys
from megatron.config.model.shape import NOT_IN_FINGERPRINT, ShapeKeys
from megatron.config.model.specs import BlockSpec
from megatron.config.section import Probability, require

_KEYS_OF_KIND = {
    "learned": ("max_position_embeddings", "opt_pos_emb_offset"),
    "rpe": ("rpe_num_buckets", "rpe_max_distance"),
}


class PositionKeys(ShapeKeys):
    pos_emb: Literal["learned", "rotary", "sinusoidal", "rpe", "alibi", "none"] = "learned"
    """The position embedding. `alibi` adds -slope x distance to each attention logit, with a slope
    for each head. `rpe` adds sqrt(head width) times a learned value for each head and distance
    bucket, from one table that all layers share. A model without attention layers defaults to
    `none`."""
    opt_pos_emb_offset: NonNegativeInt = 0
    """With `pos_emb: learned`, add this offset to each position before the table look-up."""
    rotary_pct: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The fraction of each head's channels that rotate. It must give an even number of channels."""
    rotary_emb_base: PositiveFloat = 10000.0
    """Base of the rotary frequencies."""
    rope_scaling: RopeScaling | None = None
    """Rescales the rotary frequencies for a longer context, with the same keys and results as
    `transformers`. It needs `pos_emb: rotary`."""
    rpe_num_buckets: Annotated[int, Field(ge=2)] = 32
    """Number of distance buckets of `pos_emb: rpe`."""
    rpe_max_distance: PositiveInt = 128
    """With `pos_emb: rpe`, all distances from this one upwards share the last bucket. It must be
    more than half of `rpe_num_buckets`."""

    @property
    def rotary_width(self) -> int:
        return int(self.head_width * self.rotary_pct) if self.pos_emb == "rotary" else 0

    @property
    def rotary(self) -> RotarySettings | None:
        """The rotary embedding that the flat keys describe."""
        width = self.rotary_width
        return RotarySettings(width, self.rotary_emb_base, self.rope_scaling) if width else None

    def fingerprint(self) -> dict[str, Any]:
        unused = (keys for kind, keys in _KEYS_OF_KIND.items() if kind != self.pos_emb)
        return super().fingerprint() | {key: None for keys in unused for key in keys}

    @model_validator(mode="after")
    def _check_positions(self) -> "PositionKeys":
        require(
            self.pos_emb != "rotary" or (self.rotary_width > 0 and self.rotary_width % 2 == 0),
            f"rotary_pct ({self.rotary_pct}) rotates {self.rotary_width} of a head's "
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
    """Give the QKV projection and attention's output projection a bias."""
    use_bias_in_qkv: bool | None = None
    """Overrides `use_bias_in_attn_linear` for the QKV projection alone (Qwen2)."""
    attention_config: list[Any] | None = None
    """Each layer's attention pattern: `global` (the default; `flash` means the same), `local`,
    `sparse_fixed`, `sparse_variable`, `bigbird` or `bslongformer`. Write a list of names, or of
    entries of the form `[[names], repeats or "all"]`."""
    sparsity_config: SparsityConfig = SparsityConfig()
    """Settings of the block-sparse patterns that `attention_config` names."""
    sparsity_seed: PositiveInt | None = None
    """The seed of the sparse patterns' random blocks. By default the loaded checkpoint's value, or
    else `seed`."""
    sparsity_seq_length: PositiveInt | None = None
    """The sequence length at which the sparse patterns are defined. Shorter inputs use the start of
    a pattern, and longer ones continue its rule. By default the loaded checkpoint's value, or else
    `seq_length`."""
    sliding_window_width: PositiveInt | None = None
    """Sliding-window attention: a token attends to itself and to this many earlier tokens."""
    attention_dropout: Annotated[Probability, NOT_IN_FINGERPRINT] = 0.0
    """Dropout probability on the attention weights."""
    attention_scale: PositiveFloat | None = None
    """The factor on the query-key dot products. By default 1 / sqrt(head width)."""
    attention_softcap: PositiveFloat | None = None
    """Replace each attention logit with cap x tanh(logit / cap), before any position bias is added
    (Gemma 2)."""
    use_attention_sinks: bool = False
    """Give each head one extra learned logit, which takes part in the softmax and whose value
    vector is zero (gpt-oss)."""
    use_attention_output_gate: bool = False
    """Multiply attention's output by the sigmoid of a second projection, of the same size as the
    queries (Qwen3-Next)."""
    use_qk_projection_norm: bool = False
    """A QK norm that normalises all query heads together, and all key heads together (OLMo 2,
    MiniMax). It has a gain for each head and channel, and does not work with another QK norm or
    with `norm: scalenorm`."""
    clip_qkv: PositiveFloat | None = None
    """Clamp queries, keys and values to plus or minus this value, after any QK norm (OLMoE)."""

    @property
    def block_specs(self) -> tuple[BlockSpec, ...]:
        raise NotImplementedError

    @property
    def flat_attention(self) -> AttentionSettings:
        """The settings of an attention layer that has no keys of its own."""
        return AttentionSpec(type="attention").settings(self)

    @property
    def attention_layers(self) -> dict[int, AttentionSettings]:
        """The settings of each layer whose mixer is attention, by the layer's number."""
        return {
            index: block.mixer.settings(self)
            for index, block in enumerate(self.block_specs)
            if isinstance(block.mixer, SoftmaxAttentionSpec) and block.mixer in block.branches
        }

    @property
    def keys_set_by_layers(self) -> set[str]:
        """The flat keys that some layer's mixer overrides."""
        mixers = (block.mixer for block in self.block_specs)
        specs = (spec for spec in mixers if isinstance(spec, SoftmaxAttentionSpec))
        return {key for spec in specs for key in spec.overridden_keys()}

    @property
    def short_contexts(self) -> set[int]:
        """The lengths past which `longrope` turns a whole text by other angles."""
        rotations = (layer.rotary for layer in self.attention_layers.values() if layer.rotary)
        scalings = (rotary.scaling for rotary in rotations if rotary.scaling)
        return {s.original_max_position_embeddings for s in scalings if s.rope_type == "longrope"}

    @property
    def has_qk_norm(self) -> bool:
        return self.use_qk_layernorm or self.use_qk_head_norm or self.use_qk_projection_norm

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

    def fingerprint(self) -> dict[str, Any]:
        values = super().fingerprint() | {"use_bias_in_qkv": self.qkv_bias} | self._by_layer()
        if self.is_sparse:
            return values | {"attention_config": self.attention_types}
        patterns = ("attention_config", "sparsity_config", "sparsity_seed", "sparsity_seq_length")
        return values | dict.fromkeys(patterns)

    def _by_layer(self) -> dict[str, Any]:
        """The flat keys that layers can override, each as its values over the layers."""
        own = self.attention_layers
        # A plugin's mixer may read the flat keys.
        layers = [
            own.get(index) or self.flat_attention
            for index, block in enumerate(self.block_specs)
            if index in own or not block.mixer.is_built_in()
        ]
        rows = [layer.fingerprint() for layer in layers or [self.flat_attention]]
        values = {key: shortest_pattern([row[key] for row in rows]) for key in rows[0]}
        is_unused = self.pos_emb == "rotary" and values["rotary_emb_base"] is None
        return values | {"pos_emb": "none" if is_unused else self.pos_emb}

    @field_validator("attention_config")
    @classmethod
    def _check_types(cls, entries: list[Any] | None, info: ValidationInfo) -> list[Any] | None:
        """Runs before the checks across keys, so that GPT-NeoX's Mamba is refused by name."""
        if layers := info.data.get("num_layers"):
            expand_attention_config(entries, layers)
        return entries

    @model_validator(mode="after")
    def _check_attention(self) -> "AttentionKeys":
        self.sparsity_config.check(self.attention_types)
        require(
            not (self.use_qk_projection_norm and (self.use_qk_layernorm or self.use_qk_head_norm)),
            "use_qk_projection_norm cannot be combined with use_qk_layernorm or use_qk_head_norm",
        )
        require(
            not (self.use_qk_projection_norm and self.norm_kind == "scalenorm"),
            "use_qk_projection_norm needs an RMSNorm or a LayerNorm, not norm: scalenorm",
        )
        return self


def shortest_pattern(values: Sequence[Any]) -> Any:
    """The shortest list that repeats to `values`, or one value if all agree."""
    period = next(n for n in range(1, len(values) + 1) if values[n:] == values[:-n])
    return values[:period] if period > 1 else values[0]
