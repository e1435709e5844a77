"""The `attention` mixer, and the keys that it shares with latent attention.

Each `model` below is the `ModelConfig`.
"""

import pkgutil
from abc import abstractmethod
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from megatron.config.model.attention.settings import AttentionSettings, RotarySettings
from megatron.config.model.attention_types import RopeScaling
from megatron.config.model.cost import ActivationBytes, Cost, LayerLayout, Traffic, Workload
from megatron.config.model.shape import FP32_BYTES, NOT_IN_FINGERPRINT
from megatron.config.model.specs import MixerSpec
from megatron.config.registry import ALL_FEATURES, register
from megatron.config.section import Section, require
from megatron.runtime.trainium.cores import FLASH_LENGTH


class RotaryKeys(Section):
    """A layer's own rotary settings."""

    base: PositiveFloat | None = None
    """This layer's base of the rotary frequencies. By default `rotary_emb_base`."""
    share: Annotated[float, Field(gt=0, le=1)] | None = None
    """The fraction of a head's channels that rotate in this layer. By default `rotary_pct`. Latent
    attention uses `qk_rope_head_dim` instead."""
    scaling: RopeScaling | Literal["none"] | None = None
    """This layer's rotary scaling, or `none`. By default `rope_scaling`."""


class SoftmaxAttentionSpec(MixerSpec):
    """A mixer that runs deepy's attention kernels.

    Its two keys enter the fingerprint under the names of the flat keys that they override.
    """

    supports = ALL_FEATURES
    has_attention = True

    window: Annotated[PositiveInt | Literal["full"] | None, NOT_IN_FINGERPRINT] = None
    """The number of earlier tokens that a token attends to in this layer, or `full` for no window.
    By default `sliding_window_width`."""
    rotary: Annotated[RotaryKeys | Literal["none"] | None, NOT_IN_FINGERPRINT] = None
    """This layer's own rotary settings, or `none` for no rotation. They need `pos_emb: rotary`."""

    @abstractmethod
    def settings(self, model: Any) -> AttentionSettings:
        """The layer's settings, from its own keys and the flat ones."""

    def check(self, model: Any, layout: LayerLayout) -> None:
        tensor, settings = layout.tensor, self.settings(model)
        heads, kv_heads = settings.heads, settings.kv_heads
        divide = f"model_parallel_size ({tensor}) must divide"
        require(heads % tensor == 0, f"{divide} num_attention_heads ({heads})")
        require(
            kv_heads % tensor == 0 or tensor % kv_heads == 0,
            f"{divide} num_kv_heads ({kv_heads}) or be a multiple of it",
        )
        require(
            model.pos_emb == "rotary" or not isinstance(self.rotary, RotaryKeys),
            f"the rotary keys of {self.label} need pos_emb: rotary",
        )
        if settings.rotary:
            settings.rotary.check()

    def overridden_keys(self) -> set[str]:
        """The flat keys for which the layer has a value of its own."""
        own: dict[str, Any] = {"sliding_window_width": self.window}
        if isinstance(rotary := self.rotary, RotaryKeys):
            own |= {"rotary_emb_base": rotary.base, "rotary_pct": rotary.share}
            own |= {"rope_scaling": rotary.scaling}
        return {key for key, value in own.items() if value is not None}

    def _window(self, model: Any) -> int | None:
        return None if self.window == "full" else self.window or model.sliding_window_width

    def _rotary(self, model: Any, width: int) -> RotarySettings | None:
        """The rotation of `width` channels, unless the layer has its own `share` of a head."""
        own = self.rotary
        if model.pos_emb != "rotary" or isinstance(own, str):
            return None
        if own is None:
            return RotarySettings(width, model.rotary_emb_base, model.rope_scaling)
        scaling = None if isinstance(own.scaling, str) else own.scaling or model.rope_scaling
        width = int(model.head_width * own.share) if own.share else width
        return RotarySettings(width, own.base or model.rotary_emb_base, scaling)

    def _softmax_bytes(self, model: Any, workload: Workload) -> int:
        """The bytes a token that a rank's softmax saves. A fused kernel saves one log-sum-exp."""
        length = workload.length
        changes_scores = model.attention_softcap or model.use_attention_sinks
        has_no_kernel = length % FLASH_LENGTH or workload.value_bytes == FP32_BYTES
        values = 1
        if model.attention_dropout and workload.device != "cuda":
            values = 3 * length  # the probabilities, the mask and their product
        elif workload.device in ("xla", "neuron") and (has_no_kernel or changes_scores):
            values = length * (2 if model.attention_softcap else 1)
        return model.num_attention_heads // workload.layout.tensor * values * FP32_BYTES


@register("attention")
class AttentionSpec(SoftmaxAttentionSpec):
    """Causal self-attention. Block-sparse layers are costed as dense ones."""

    def settings(self, model: Any) -> AttentionSettings:
        return AttentionSettings(
            model.num_attention_heads,
            model.kv_heads,
            model.head_width,
            model.head_width,
            self._window(model),
            self._rotary(model, model.rotary_width),
            model.attention_scale,
        )

    def build(self, args: Any) -> Any:
        layer = pkgutil.resolve_name("megatron.model.mixers.attention.layer:Attention")
        return layer(args, self.settings(args.config))

    def lora_targets(self, model: Any) -> dict[str, tuple[str, range]]:
        """The names that `peft` has for a Llama if the MLP is gated, or else for a GPT-NeoX."""
        query, key = (n * model.head_width for n in (model.num_attention_heads, model.kv_heads))
        query *= 1 + model.use_attention_output_gate
        fused, dense = range(query + 2 * key), ("dense", range(model.hidden_size))
        if not model.gated:
            return {"query_key_value": ("query_key_value", fused), "dense": dense}
        rows = {"q_proj": fused[:query], "k_proj": fused[query:-key], "v_proj": fused[-key:]}
        return {name: ("query_key_value", own) for name, own in rows.items()} | {"o_proj": dense}

    def cost(self, model: Any, workload: Workload) -> Cost:
        hidden, width, heads = model.hidden_size, model.head_width, model.num_attention_heads
        settings, is_gated = self.settings(model), model.use_attention_output_gate
        scores = settings.score_flops(workload.length)
        flops = 2 * ((2 + is_gated) * heads + 2 * model.kv_heads) * width * hidden + scores

        # One rank's channels.
        (tensor, context, *_), size = workload.layout, workload.value_bytes
        kv_heads = max(model.kv_heads // tensor, 1)
        query, key = heads // tensor * width, kv_heads * width
        qkv, exchanged = (
            query * (1 + is_gated) + 2 * key,
            settings.exchanged_values(tensor, context),
        )
        # The kernel saves its inputs and output, and a view of the QKV projection holds all of it.
        keeps_projection = bool(model.has_qk_norm or is_gated or model.clip_qkv)
        is_rotary = settings.rotary is not None
        if context > 1:  # The output is exchanged back, and the next matmul saves that copy.
            saved = exchanged + query + qkv * keeps_projection
        elif is_rotary and key < query and not keeps_projection:
            saved = qkv + query  # The value is copied, which frees the projection.
        else:
            saved = qkv + (query + key) * (model.has_qk_norm or is_rotary) + query
        saved += query * is_gated
        softmax = self._softmax_bytes(model, workload)
        memory = ActivationBytes(
            saved=hidden * (1 if workload.fp8 else size) + saved * size + softmax,
            selective=(qkv + exchanged + query) * size,
            temporary=qkv * size,
            deferred=(2 * hidden + qkv + query) * size,
        )
        traffic = Traffic(tensor=2 * hidden * size, context=exchanged * size)
        repeated = 4 * (tensor * kv_heads - model.kv_heads) * width * hidden
        return Cost(flops, scores, repeated_flops=repeated, memory=memory, traffic=traffic)
