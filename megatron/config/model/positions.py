"""The keys of the position embeddings."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from megatron.config.model.attention_types import RopeScaling
from megatron.config.model.shape import ShapeKeys
from megatron.config.section import require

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
