"""The `latent_attention` mixer: multi-head latent attention (MLA), with `transformers`' keys."""

import pkgutil
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from megatron.config.model.attention.settings import AttentionSettings
from megatron.config.model.attention.spec import AttentionSpec, RotaryKeys, SoftmaxAttentionSpec
from megatron.config.model.cost import ActivationBytes, Cost, LayerLayout, Traffic, Workload
from megatron.config.registry import register
from megatron.config.section import require


@register("latent_attention")
class LatentAttentionSpec(SoftmaxAttentionSpec):
    """Attention whose keys and values are projected up from one small vector a token."""

    kv_lora_rank: PositiveInt = 512
    """Width of the latent vector from which keys and values are projected."""
    q_lora_rank: PositiveInt | None = None
    """Width of the queries' latent vector. By default queries are projected from the input."""
    qk_nope_head_dim: PositiveInt = 128
    """Number of channels in a query or key head that do not rotate."""
    qk_rope_head_dim: PositiveInt = 64
    """Number of channels in a query or key head that rotate. All heads share this part of the
    key."""
    v_head_dim: PositiveInt = 128
    """Width of a value head."""
    rope_interleave: bool = True
    """Rotate neighbouring channels as pairs. If false, each channel in the first half is paired
    with one in the second half."""
    latent_norm_epsilon: PositiveFloat = 1e-6
    """Epsilon of the norms on the latent vectors."""

    def settings(self, model: Any) -> AttentionSettings:
        heads, width = model.num_attention_heads, self.qk_nope_head_dim + self.qk_rope_head_dim
        rotary, gain = self._rotary(model, self.qk_rope_head_dim), 1.0
        if rotary and rotary.scaling and rotary.scaling.mscale_all_dim:
            gain = rotary.scaling.yarn_gain(rotary.scaling.mscale_all_dim) ** 2
        own = (self._window(model), rotary, model.attention_scale, gain)
        return AttentionSettings(heads, heads, width, self.v_head_dim, *own)

    def check(self, model: Any, layout: LayerLayout) -> None:
        require(
            not (isinstance(self.rotary, RotaryKeys) and self.rotary.share),
            f"{self.label} does not accept rotary.share; set its qk_rope_head_dim instead",
        )
        super().check(model, layout)
        if any(isinstance(block.mixer, AttentionSpec) for block in model.distinct_blocks):
            return
        unread = {
            "num_kv_heads": model.kv_heads < model.num_attention_heads,
            "rotary_pct": model.pos_emb == "rotary" and model.rotary_pct < 1,
        }
        for key in ("use_qk_layernorm", "use_qk_head_norm", "use_qk_projection_norm"):
            unread[key] = getattr(model, key)
        unread |= {key: getattr(model, key) for key in ("use_attention_output_gate", "clip_qkv")}
        for key, is_set in unread.items():
            require(not is_set, f"{key} does not apply to {self.label}; remove it")

    def build(self, args: Any) -> Any:
        layer = pkgutil.resolve_name("megatron.model.mixers.attention.latent:LatentAttention")
        return layer(args, self)

    def shapes(self, model: Any) -> dict[str, tuple[int, int]]:
        """Each matrix's outputs and inputs, by its attribute."""
        hidden, heads, rank = model.hidden_size, model.num_attention_heads, self.q_lora_rank
        query = heads * (self.qk_nope_head_dim + self.qk_rope_head_dim)
        shapes = {"query": (query, hidden)}
        if rank:
            shapes = {"query_down": (rank, hidden), "query_up": (query, rank)}
        return shapes | {
            "key_value_down": (self.kv_lora_rank + self.qk_rope_head_dim, hidden),
            "key_value_up": (heads * (self.qk_nope_head_dim + self.v_head_dim), self.kv_lora_rank),
            "dense": (hidden, heads * self.v_head_dim),
        }

    def lora_targets(self, model: Any) -> dict[str, tuple[str, range]]:
        """The names that `peft` has for a DeepSeek-V3."""
        shapes = self.shapes(model).items()
        return {_PEFT_NAMES[layer]: (layer, range(rows)) for layer, (rows, _) in shapes}

    def cost(self, model: Any, workload: Workload) -> Cost:
        hidden, settings, shapes = model.hidden_size, self.settings(model), self.shapes(model)
        scores = settings.score_flops(workload.length)
        flops = 2 * sum(rows * columns for rows, columns in shapes.values()) + scores

        # One rank's channels. Sequence parallelism splits the tokens of the down-projections.
        (tensor, context, _, is_split), size = workload.layout, workload.value_bytes
        latents = (self.q_lora_rank or 0) + self.kv_lora_rank + self.qk_rope_head_dim
        own_tokens = workload.residual_width(hidden) / hidden
        inputs = hidden * (own_tokens if self.q_lora_rank else 1 + own_tokens * is_split)
        heads, exchanged = settings.heads // tensor, settings.exchanged_values(tensor, context)
        query, value = heads * settings.width, heads * settings.value_width
        projected = query + heads * self.qk_nope_head_dim + value
        # The kernel saves queries, whole keys, a copy of the values, and its output.
        saved = inputs + latents * (1 + own_tokens) + (exchanged or 2 * query + value) + value
        memory = ActivationBytes(
            saved=saved * size + self._softmax_bytes(model, workload),
            selective=(latents * own_tokens + projected + exchanged + value) * size,
            temporary=(projected + query) * size,
            deferred=(inputs + hidden + 2 * latents + projected + value) * size,
        )
        gathered = latents + hidden * (not self.q_lora_rank) if is_split else hidden
        traffic = Traffic(tensor=(gathered + hidden) * size, context=exchanged * size)
        repeated = 0 if is_split else 2 * (tensor - 1) * latents * hidden
        return Cost(flops, scores, repeated_flops=repeated, memory=memory, traffic=traffic)


_PEFT_NAMES = {
    "query": "q_proj",
    "query_down": "q_a_proj",
    "query_up": "q_b_proj",
    "key_value_down": "kv_a_proj_with_mqa",
    "key_value_up": "kv_b_proj",
    "dense": "o_proj",
}
