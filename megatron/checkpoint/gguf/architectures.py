"""The models that llama.cpp computes as deepy does, with their GGUF keys and tensor names.

llama.cpp hard-codes much of each architecture and ignores keys that it does not know. A model that
differs would load and give wrong logits, so each architecture lists what it requires.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from gguf import GGUFWriter, RopeScalingType

from megatron.checkpoint.huggingface.parts import Part
from megatron.checkpoint.huggingface.tensor_rules import (
    Modules,
    StackedExperts,
    halves,
    in_turns,
    query_key_value,
    sections,
)
from megatron.config import ModelConfig
from megatron.config.model.attention_types import RopeScaling

_QKV = "attention.query_key_value"
_PROJECTIONS = ("attn_q", "attn_k", "attn_v")
_FUSED = {
    "embedding.word_embeddings": Modules("token_embd"),
    "embedding.position_embeddings": Modules("position_embd"),
    "head.norm": Modules("output_norm"),
    "head": Modules("output"),
    "input_layernorm": Modules("attn_norm"),
    _QKV: Modules("attn_qkv"),
    "attention.dense": Modules("attn_output"),
    "post_attention_layernorm": Modules("ffn_norm"),
    "mlp.linear1": Modules("ffn_up"),
    "mlp.linear2": Modules("ffn_down"),
}
_GATED = _FUSED | {
    _QKV: Modules(*_PROJECTIONS, split=query_key_value),
    "attention.query_norm": Modules("attn_q_norm"),
    "attention.key_norm": Modules("attn_k_norm"),
    "attention_output_norm": Modules("post_attention_norm"),
    "mlp_output_norm": Modules("post_ffw_norm"),
    "mlp.linear1": Modules("ffn_up", "ffn_gate", split=halves),
    "mlp.router": Modules("ffn_gate_inp"),
    "mlp.experts.w1": StackedExperts("ffn_up_exps.weight", "ffn_gate_exps.weight", split=halves),
    "mlp.experts.w2": StackedExperts("ffn_down_exps.weight", transposed=True),
}


def _rotary_pairs(model: ModelConfig, rows: int) -> list[list[range]]:
    """Queries, keys and values, for an architecture that rotates neighbouring channels together.

    deepy pairs channel i of a head with channel i + width / 2.
    """
    [queries], [keys], values = query_key_value(model, rows)
    half = model.head_width // 2
    runs = sections(*[half] * (keys.stop // half))
    paired = [row for at in range(0, len(runs), 2) for row in in_turns(runs[at : at + 2], half)]
    return [paired[: queries.stop], paired[queries.stop :], values]


_LLAMA = _GATED | {_QKV: Modules(*_PROJECTIONS, split=_rotary_pairs)}
_Required = Callable[[ModelConfig], dict[str, Any]]


def _plain_heads(model: ModelConfig) -> dict[str, Any]:
    """Heads that add up to the hidden size, and no bias on the attention's output."""
    width = model.hidden_size // model.num_attention_heads
    return {"head_dim": model.head_dim and width, "use_bias_in_attn_linear": False}


@dataclass(frozen=True)
class Architecture:
    """One value of `general.architecture`."""

    name: str
    modules: dict[str, Modules] = field(default_factory=lambda: _GATED)
    """The GGUF tensors for each module or parameter of deepy's."""
    required: _Required = lambda _: {}
    """The values that config keys must have, beyond what the Hugging Face family fixes."""
    activations: tuple[str, ...] = ("silu",)
    can_tie: bool = True
    """Whether llama.cpp uses the embedding where the file has no output layer."""
    has_rope_factors: bool = False
    """Whether llama.cpp reads a divisor for each rotary frequency, which `llama3` scaling needs."""

    def unsupported_keys(self, model: ModelConfig) -> Iterator[str]:
        """Describe each key that llama.cpp would not honour, in a model that the family fits."""
        for key, value in self.required(model).items():
            if getattr(model, key) != value:
                yield f"{key} is {getattr(model, key)}, and not {value}"
        if model.activation_function not in self.activations:
            yield f"activation is {model.activation}"
        windows = (layer.window for layer in model.attention_layers.values())
        if any(window and window + 1 < model.max_position_embeddings for window in windows):
            yield "sliding_window_width is set"
        if model.is_moe and model.dense_layers:
            yield "moe_dense_layers has layers without experts"
        if (scaling := _rope_scaling(model)) and not self._has_scaling(scaling):
            yield f"rope_scaling is {scaling.model_dump(mode='json')}"

    def _has_scaling(self, scaling: RopeScaling) -> bool:
        if scaling.rope_type == "yarn":
            return (scaling.beta_fast, scaling.beta_slow, scaling.truncate) == (32, 1, True)
        return {"linear": True, "llama3": self.has_rope_factors}.get(scaling.rope_type, False)

    def parts(self, model: ModelConfig, name: str, rows: int) -> list[Part]:
        """The GGUF tensors for the first `rows` rows of deepy's tensor `name`."""
        block = re.match(r"block(\d+)\.", name)
        prefix, name = (f"blk.{block[1]}.", name[block.end() :]) if block else ("", name)
        module, _, kind = name.rpartition(".")
        modules = self.modules.get(name) or self.modules[module]
        return modules.parts(model, prefix, kind, rows, {})

    def add_keys(self, writer: GGUFWriter, model: ModelConfig) -> None:
        writer.add_block_count(model.num_layers)
        writer.add_context_length(model.max_position_embeddings)
        writer.add_embedding_length(model.hidden_size)
        writer.add_feed_forward_length(model.expert_width if model.is_moe else model.ffn_width)
        writer.add_head_count(model.num_attention_heads)
        writer.add_head_count_kv(model.kv_heads)
        writer.add_key_length(model.head_width)
        writer.add_value_length(model.head_width)
        if model.norm == "rmsnorm":
            writer.add_layer_norm_rms_eps(model.rms_norm_epsilon)
        else:
            writer.add_layer_norm_eps(model.layernorm_epsilon)
        if model.is_moe:
            writer.add_expert_count(model.moe_num_experts)
            writer.add_expert_used_count(model.moe_top_k)
            writer.add_expert_feed_forward_length(model.expert_width)
        if rotary := model.attention_layers[0].rotary:
            writer.add_rope_dimension_count(rotary.width)
            writer.add_rope_freq_base(rotary.base)
        if (scaling := _rope_scaling(model)) and scaling.rope_type != "llama3":
            writer.add_rope_scaling_type(RopeScalingType(scaling.rope_type))
            writer.add_rope_scaling_factor(scaling.factor)
            if scaling.rope_type == "yarn":  # llama.cpp applies YaRN's usual gain by itself
                writer.add_rope_scaling_orig_ctx_len(scaling.original_max_position_embeddings)
                writer.add_rope_scaling_attn_factors(scaling.amplitude / scaling.yarn_gain(1))
        if self.name == "gptneox":
            writer.add_parallel_residual(model.gpt_j_residual)
        if self.name == "granite":
            writer.add_embedding_scale(model.embedding_multiplier)
            writer.add_residual_scale(model.residual_multiplier)
            writer.add_attention_scale(model.flat_attention.factor)
            writer.add_logit_scale(1 / model.logit_multiplier)


def _rope_scaling(model: ModelConfig) -> RopeScaling | None:
    rotary = model.attention_layers[0].rotary
    return rotary.scaling if rotary else None


# llama.cpp has only the tanh approximation of GELU, and runs Pythia's exact GELU with it too.
_GELU = ("gelu", "gelu_tanh")
_ANY_LLAMA = Architecture("llama", _LLAMA, has_rope_factors=True)
ARCHITECTURES = {
    "neox": Architecture(
        "gptneox", _FUSED, lambda _: {"use_bias_in_attn_linear": True}, _GELU, can_tie=False
    ),
    "gpt2": Architecture("gpt2", _FUSED, activations=_GELU),
    "llama": _ANY_LLAMA,
    "mistral": _ANY_LLAMA,
    "mixtral": _ANY_LLAMA,
    "granite": Architecture("granite", _LLAMA, has_rope_factors=True),
    "qwen2": Architecture("qwen2", required=_plain_heads),
    "qwen3": Architecture("qwen3", required=lambda _: {"use_bias_in_attn_linear": False}),
    "qwen3_moe": Architecture(
        "qwen3moe",
        required=lambda _: {"use_bias_in_attn_linear": False, "moe_normalize_top_k": True},
    ),
    "olmo2": Architecture("olmo2", required=_plain_heads, can_tie=False),
    "olmoe": Architecture(
        "olmoe",
        required=lambda model: (
            _plain_heads(model)
            | {"num_kv_heads": model.num_kv_heads and model.num_attention_heads}
            | {"moe_normalize_top_k": False, "clip_qkv": None}
        ),
        can_tie=False,
    ),
}
"""By the name of the Hugging Face family."""
