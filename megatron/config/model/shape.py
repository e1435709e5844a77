"""The base of the model's keys: its sizes, and the fingerprint that resuming and export compare."""

import math
from typing import Annotated, Any

from pydantic import PositiveInt, model_validator

from megatron.config.section import Section, require

NOT_IN_FINGERPRINT = "not in the fingerprint"
"""Marks a key that the trained weights do not depend on: `Annotated[float, NOT_IN_FINGERPRINT]`."""
FP32_BYTES = 4


def fingerprint_of(value: Any) -> Any:
    """A value as plain data, with each section as a dict of its keys that are not marked."""
    if isinstance(value, Section):
        fields = type(value).model_fields
        keys = [key for key in fields if NOT_IN_FINGERPRINT not in fields[key].metadata]
        return {key: fingerprint_of(getattr(value, key)) for key in keys}
    if isinstance(value, dict):
        return {key: fingerprint_of(entry) for key, entry in value.items()}
    return list(map(fingerprint_of, value)) if isinstance(value, list | tuple) else value


def without(values: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}


def round_up(value: int, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple


class ShapeKeys(Section):
    num_layers: PositiveInt
    """Number of transformer blocks."""
    hidden_size: PositiveInt
    """Width of the residual stream."""
    num_attention_heads: PositiveInt
    """Number of query heads. It must divide `hidden_size` unless `head_dim` is set. A model without
    attention layers does not need it."""
    max_position_embeddings: PositiveInt
    """The longest sequence that the model accepts, and the size of a learned position table. A
    Hugging Face `mamba2` model states none, and gets 2,048."""
    num_kv_heads: PositiveInt | None = None
    """Number of key/value heads, for grouped-query attention. It must divide `num_attention_heads`,
    which is also its default."""
    head_dim: PositiveInt | None = None
    """Width of one attention head. By default `hidden_size / num_attention_heads`."""
    make_vocab_size_divisible_by: Annotated[PositiveInt, NOT_IN_FINGERPRINT] = 128
    """The vocabulary is padded to a multiple of this number. The padded size does not depend on the
    parallel layout."""
    no_weight_tying: bool = False
    """Give the output layer its own weight matrix. By default it shares the embedding's."""

    @property
    def kv_heads(self) -> int:
        return self.num_kv_heads or self.num_attention_heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def padded_vocab_size(self, tokenizer_size: int) -> int:
        return round_up(tokenizer_size, self.make_vocab_size_divisible_by)

    def fingerprint(self) -> dict[str, Any]:
        """Every key that is not marked `NOT_IN_FINGERPRINT`, with its value.

        Subclasses rewrite the keys that have several spellings, so that equal models compare equal.
        """
        return fingerprint_of(self) | {"num_kv_heads": self.kv_heads, "head_dim": self.head_width}

    @model_validator(mode="after")
    def _check_heads(self) -> "ShapeKeys":
        heads = self.num_attention_heads
        require(
            self.head_dim or self.hidden_size % heads == 0,
            f"num_attention_heads ({heads}) must divide hidden_size ({self.hidden_size}), "
            "unless head_dim is given",
        )
        require(
            heads % self.kv_heads == 0,
            f"num_kv_heads ({self.kv_heads}) must divide num_attention_heads ({heads})",
        )
        return self
