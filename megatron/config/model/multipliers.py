"""The constant factors in the model's function, and the keys of muP, which changes them."""

from typing import Annotated, Any

from pydantic import PositiveFloat, PositiveInt, model_validator

from megatron.config.model.shape import NOT_IN_FINGERPRINT, ShapeKeys
from megatron.config.section import require


class MultiplierKeys(ShapeKeys):
    """Layers read the properties, which include muP's factors, and not the keys."""

    embedding_multiplier: PositiveFloat = 1.0
    """Multiply the token embeddings by this factor (Gemma, Granite). Gemma's is
    sqrt(`hidden_size`), and does not follow when you override the `hidden_size` of `hf_config`."""
    residual_multiplier: PositiveFloat = 1.0
    """Multiply the output of each mixer and feed-forward layer by this factor, just before it is
    added to the residual stream (Granite)."""
    logit_multiplier: PositiveFloat = 1.0
    """Multiply the output layer's logits by this factor, before `logit_soft_cap` applies."""
    logit_soft_cap: PositiveFloat | None = None
    """Replace the output layer's logits with cap x tanh(logits / cap) (Gemma 2)."""

    use_mup: bool = False
    """Use muP, with CompleteP's rule for depth, so that a learning rate tuned on a small model
    suits a large one. It needs `mup_base_hidden_size`."""
    mup_base_hidden_size: PositiveInt | None = None
    """The `hidden_size` of the model on which the learning rate and the initialisation were tuned.
    It replaces GPT-NeoX's `base_shapes_file` and `mup_width_scale`."""
    mup_base_num_layers: PositiveInt | None = None
    """The `num_layers` of the model on which the learning rate was tuned. By default this model's
    own, so that muP scales for width alone."""
    mup_init_scale: Annotated[PositiveFloat, NOT_IN_FINGERPRINT] = 1.0
    """Under muP, multiply the randomly initialised weights by this factor."""
    mup_attn_temp: PositiveFloat = 1.0
    """Under muP, the attention logits are divided by the head width and by this number. With a QK
    norm, set it to 1 / sqrt(head width)."""
    mup_output_temp: PositiveFloat = 1.0
    """Under muP, divide the output layer's logits by this number."""
    mup_embedding_mult: PositiveFloat = 1.0
    """Under muP, multiply the sum of the token and position embeddings by this factor."""
    mup_rp_embedding_mult: PositiveFloat = 1.0
    """Under muP, multiply the position embeddings by this factor, on top of
    `mup_embedding_mult`."""

    @property
    def base_hidden_size(self) -> int:
        return self.mup_base_hidden_size or self.hidden_size

    @property
    def base_num_layers(self) -> int:
        return self.mup_base_num_layers or self.num_layers

    @property
    def width_ratio(self) -> float:
        return self.hidden_size / self.base_hidden_size

    @property
    def depth_ratio(self) -> float:
        return self.num_layers / self.base_num_layers

    @property
    def embedding_scale(self) -> float:
        return self.embedding_multiplier * self.mup_embedding_mult

    @property
    def position_scale(self) -> float:
        """The factor on learned and sinusoidal position embeddings."""
        return self.mup_embedding_mult * self.mup_rp_embedding_mult

    @property
    def residual_scale(self) -> float:
        return self.residual_multiplier / self.depth_ratio

    @property
    def logit_scale(self) -> float:
        return self.logit_multiplier / (self.width_ratio * self.mup_output_temp)

    def mup_attention_factor(self, head_width: int) -> float:
        """The factor on the softmax scale of heads whose queries have this width."""
        return head_width**-0.5 / self.mup_attn_temp if self.use_mup else 1.0

    def fingerprint(self) -> dict[str, Any]:
        layers = self.base_num_layers if self.use_mup else None
        return super().fingerprint() | {"mup_base_num_layers": layers}

    @model_validator(mode="after")
    def _check_mup(self) -> "MultiplierKeys":
        """Without `use_mup` the other keys take their defaults, so it alone switches muP off."""
        if self.use_mup:
            require(
                self.mup_base_hidden_size,
                "use_mup needs mup_base_hidden_size: the hidden_size of the model on which the "
                "learning rate is tuned. No file of base shapes is read",
            )
            return self
        require(  # GPT-NeoX applies this one without muP too.
            self.mup_rp_embedding_mult == 1, "mup_rp_embedding_mult needs use_mup: true"
        )
        vars(self).update({key: MultiplierKeys.model_fields[key].default for key in MUP_KEYS})
        return self


MUP_KEYS = tuple(key for key in MultiplierKeys.model_fields if key.startswith("mup_"))
"""The keys that have an effect only with `use_mup`."""
