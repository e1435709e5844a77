"""One layer's attention, after its own keys have overridden the flat ones."""

import math
from typing import Any, NamedTuple

from megatron.config.model.attention_types import RopeScaling
from megatron.config.section import require


class RotarySettings(NamedTuple):
    """A rotary position embedding."""

    width: int
    """The channels of a head that rotate."""
    base: float
    scaling: RopeScaling | None

    def check(self) -> None:
        require(
            self.width > 0 and self.width % 2 == 0,
            f"a mixer's settings rotate {self.width} of a head's channels; they rotate in pairs, "
            "so that must be an even number",
        )
        if self.scaling and self.scaling.rope_type == "yarn":
            require(self.base > 1, "rope_type yarn needs a rotary base above 1")
        if self.scaling and self.scaling.rope_type == "longrope":
            require(
                len(self.scaling.short_factor) == len(self.scaling.long_factor) == self.width // 2,
                f"short_factor and long_factor each need {self.width // 2} numbers, one for each "
                "pair of channels that rotate",
            )


class AttentionSettings(NamedTuple):
    """The heads, mask and positions of one layer's attention."""

    heads: int
    kv_heads: int
    width: int
    """The width of a query or key head."""
    value_width: int
    window: int | None
    """A token attends to itself and to this many before it."""
    rotary: RotarySettings | None
    scale: float | None
    """The factor on q.k. By default 1 / sqrt(width)."""
    yarn_gain: float = 1.0
    """A further factor on q.k, which follows from the rotary scaling."""

    @property
    def factor(self) -> float:
        """The whole factor on q.k."""
        return (self.scale or self.width**-0.5) * self.yarn_gain

    def ulysses_size(self, tensor: int, context: int) -> int:
        """The number of context ranks that split a tensor rank's heads among themselves."""
        heads, kv_heads = self.heads // tensor, max(self.kv_heads // tensor, 1)
        # Ranks that share a key/value head save no traffic. That pays only if one group of all
        # ranks results, which can use the plain kernel.
        is_one_group = heads % context == 0 and context % kv_heads == 0
        return context if is_one_group else math.gcd(context, kv_heads)

    def exchanged_values(self, tensor: int, context: int) -> int:
        """The values a token that a context rank sends, to exchange its tokens for whole rows."""
        kv_heads = max(self.kv_heads // tensor // self.ulysses_size(tensor, context), 1)
        heads = self.heads // tensor + context * kv_heads
        return heads * (self.width + self.value_width) * (context > 1)

    def score_flops(self, length: int) -> float:
        """The FLOPs of a token's q.k and of its sum over values, in rows of `length` tokens."""
        window = min(self.window or math.inf, length)
        mean_keys_seen = window - window**2 / (2 * length)
        return 2 * self.heads * (self.width + self.value_width) * mean_keys_seen

    def fingerprint(self) -> dict[str, Any]:
        """The settings as values of the flat keys."""
        rotary, scale = self.rotary, self.scale
        is_usual = scale is None or math.isclose(scale, self.width**-0.5)
        scaling = rotary.scaling.fingerprint() if rotary and rotary.scaling else None
        if scaling and self.yarn_gain != 1:
            scaling["softmax_gain"] = round(self.yarn_gain, 12)
        return {
            "head_dim": self.width,
            "sliding_window_width": self.window,
            "rotary_pct": rotary and rotary.width / self.width,
            "rotary_emb_base": rotary and rotary.base,
            "rope_scaling": scaling,
            "attention_scale": None if is_usual else float(f"{scale:.12g}"),
        }
