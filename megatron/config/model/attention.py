"""Attention: its biases, and which tokens each layer sees."""

from typing import Any

from pydantic import PositiveInt, ValidationInfo, field_validator, model_validator

from megatron.config.model.attention_types import (
    SPARSE_TYPES,
    AttentionType,
    SparsityConfig,
    expand_attention_config,
)
from megatron.config.model.shape import ShapeKeys


class AttentionKeys(ShapeKeys):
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

    @field_validator("attention_config")
    @classmethod
    def _check_types(cls, entries: list[Any] | None, info: ValidationInfo) -> list[Any] | None:
        """Ahead of the checks across keys, which a model that is no transformer may fail."""
        if layers := info.data.get("num_layers"):
            expand_attention_config(entries, layers)
        return entries

    @model_validator(mode="after")
    def _check_sparsity(self) -> "AttentionKeys":
        self.sparsity_config.check(self.attention_types)
        return self
