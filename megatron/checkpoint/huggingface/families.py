"""Each family's config keys and tensor names, declared once for import and export."""

from dataclasses import replace

from megatron.checkpoint.huggingface.config_rules import (
    Activation,
    BalancingLoss,
    ExpertCount,
    ExpertLayers,
    LlamaHeadWidth,
    Only,
    Rotary,
    Rule,
    Same,
    Tying,
    Window,
)
from megatron.checkpoint.huggingface.family import Family
from megatron.checkpoint.huggingface.tensor_rules import (
    EachExpert,
    Modules,
    halves,
    head_by_head,
    query_key_value,
)

_PLAIN_DECODER: tuple[Rule, ...] = (
    Only("quantization_config", None),
    Only("auto_map", None),
    Only("is_causal", True),
    Only("add_cross_attention", False),
)

NEOX = Family(
    model_type="gpt_neox",
    model_class="GPTNeoXForCausalLM",
    default_vocab_size=50432,
    fixed={},
    rules=(
        *_PLAIN_DECODER,
        Same("num_layers", "num_hidden_layers", 44),
        Same("hidden_size", "hidden_size", 6144),
        Same("num_attention_heads", "num_attention_heads", 64),
        Same("mlp_width", "intermediate_size", 24576),
        Same("max_position_embeddings", "max_position_embeddings", 2048),
        Same("layernorm_epsilon", "layer_norm_eps", 1e-5),
        Same("gpt_j_residual", "use_parallel_residual", True),
        Same("use_bias_in_attn_linear", "attention_bias", True),
        Same("attention_dropout", "attention_dropout", 0.0),
        Same("hidden_dropout", "hidden_dropout", 0.0),
        Activation("hidden_act", "gelu", gated=False),
        Rotary("rotary_emb_base", "rotary_pct", default_share=0.25),
        Tying(default=False),
    ),
    trunk="gpt_neox.",
    outer_modules={
        "embedding.word_embeddings": Modules("embed_in"),
        "head.norm": Modules("final_layer_norm"),
    },
    blocks="layers",
    block_modules={
        "input_layernorm": Modules("input_layernorm"),
        "attention.query_key_value": Modules("attention.query_key_value", deal=head_by_head),
        "attention.dense": Modules("attention.dense"),
        "post_attention_layernorm": Modules("post_attention_layernorm"),
        "mlp.linear1": Modules("mlp.dense_h_to_4h"),
        "mlp.linear2": Modules("mlp.dense_4h_to_h"),
    },
    output_layer="embed_out",
)

GPT2 = Family(
    model_type="gpt2",
    model_class="GPT2LMHeadModel",
    default_vocab_size=50257,
    fixed={"pos_emb": "learned"},
    rules=(
        *_PLAIN_DECODER,
        Only("scale_attn_weights", True),
        Only("scale_attn_by_inverse_layer_idx", False),
        Same("num_layers", "n_layer", 12),
        Same("hidden_size", "n_embd", 768),
        Same("num_attention_heads", "n_head", 12),
        Same("mlp_width", "n_inner", None),
        Same("max_position_embeddings", "n_positions", 1024),
        Same("layernorm_epsilon", "layer_norm_epsilon", 1e-5),
        Same("attention_dropout", "attn_pdrop", 0.1),
        # Our one rate is written to both. On reading, the later rule wins.
        Same("hidden_dropout", "embd_pdrop", 0.1),
        Same("hidden_dropout", "resid_pdrop", 0.1),
        Activation("activation_function", "gelu_new", gated=False),
        Tying(default=True),
    ),
    trunk="transformer.",
    outer_modules={
        "embedding.word_embeddings": Modules("wte"),
        "embedding.position_embeddings": Modules("wpe"),
        "head.norm": Modules("ln_f"),
    },
    blocks="h",
    block_modules={
        "input_layernorm": Modules("ln_1"),
        "attention.query_key_value": Modules("attn.c_attn", transposed=True),
        "attention.dense": Modules("attn.c_proj", transposed=True),
        "post_attention_layernorm": Modules("ln_2"),
        "mlp.linear1": Modules("mlp.c_fc", transposed=True),
        "mlp.linear2": Modules("mlp.c_proj", transposed=True),
    },
)


def _llama_rules(
    mlp_width: int,
    positions: int,
    kv_heads: int | None,
    layers: int = 32,
    hidden: int = 4096,
    epsilon: float = 1e-6,
    rotary_base: float = 10000.0,
) -> tuple[Rule, ...]:
    """What Llama's relatives share, given the defaults in which they differ."""
    return (
        *_PLAIN_DECODER,
        Only("rope_interleaved", False),
        Same("num_layers", "num_hidden_layers", layers),
        Same("hidden_size", "hidden_size", hidden),
        Same("num_attention_heads", "num_attention_heads", 32),
        Same("num_kv_heads", "num_key_value_heads", kv_heads),
        Same("mlp_width", "intermediate_size", mlp_width),
        Same("max_position_embeddings", "max_position_embeddings", positions),
        Same("rms_norm_epsilon", "rms_norm_eps", epsilon),
        Same("attention_dropout", "attention_dropout", 0.0),
        Activation("hidden_act", "silu", gated=True),
        Rotary(default_base=rotary_base),
        Tying(default=False),
    )


LLAMA = Family(
    model_type="llama",
    model_class="LlamaForCausalLM",
    default_vocab_size=32000,
    fixed={"norm": "rmsnorm", "use_bias_in_attn_linear": False, "use_bias_in_mlp": False},
    rules=(
        *_llama_rules(mlp_width=11008, positions=2048, kv_heads=None),
        Only("sliding_window", None),
        LlamaHeadWidth(),
        Same("use_bias_in_attn_linear", "attention_bias", False),
        Same("use_bias_in_mlp", "mlp_bias", False),
    ),
    trunk="model.",
    outer_modules={
        "embedding.word_embeddings": Modules("embed_tokens"),
        "head.norm": Modules("norm"),
    },
    blocks="layers",
    block_modules={
        "input_layernorm": Modules("input_layernorm"),
        "attention.query_key_value": Modules(
            "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", deal=query_key_value
        ),
        "attention.query_norm": Modules("self_attn.q_norm"),
        "attention.key_norm": Modules("self_attn.k_norm"),
        "attention.dense": Modules("self_attn.o_proj"),
        "post_attention_layernorm": Modules("post_attention_layernorm"),
        "mlp.linear1": Modules("mlp.up_proj", "mlp.gate_proj", deal=halves),
        "mlp.linear2": Modules("mlp.down_proj"),
    },
)

MISTRAL = replace(
    LLAMA,
    model_type="mistral",
    model_class="MistralForCausalLM",
    rules=(
        *_llama_rules(mlp_width=14336, positions=131072, kv_heads=8),
        Same("head_dim", "head_dim", None),
        Window(switched=False),
    ),
)

_QWEN_RULES = (*_llama_rules(mlp_width=22016, positions=32768, kv_heads=32), Window(switched=True))

QWEN2 = replace(
    LLAMA,
    model_type="qwen2",
    model_class="Qwen2ForCausalLM",
    default_vocab_size=151936,
    fixed=LLAMA.fixed | {"use_bias_in_qkv": True},
    rules=(*_QWEN_RULES, Same("head_dim", "head_dim", None)),
)

QWEN3 = replace(
    QWEN2,
    model_type="qwen3",
    model_class="Qwen3ForCausalLM",
    fixed=LLAMA.fixed | {"use_qk_head_norm": True},
    rules=(
        *_QWEN_RULES,
        Same("head_dim", "head_dim", 128),
        Same("use_bias_in_attn_linear", "attention_bias", False),
    ),
)

_GATED_TOP_K = {"moe_router_type": "topk", "moe_gated_experts": True}


def _with_balancing_loss(*rules: Rule) -> tuple[Rule, ...]:
    return (*rules, BalancingLoss(rules))


def _with_experts(module: str, value: str, gate: str, output: str) -> dict[str, Modules]:
    expert = f"{module}.experts.{{}}"
    return LLAMA.block_modules | {
        "mlp.router": Modules(f"{module}.gate"),
        "mlp.experts.w1": EachExpert(f"{expert}.{value}", f"{expert}.{gate}", deal=halves),
        "mlp.experts.w2": EachExpert(f"{expert}.{output}", transposed=True),
    }


MIXTRAL = replace(
    LLAMA,
    model_type="mixtral",
    model_class="MixtralForCausalLM",
    fixed=LLAMA.fixed | _GATED_TOP_K | {"moe_normalize_top_k": True},
    rules=_with_balancing_loss(
        *_llama_rules(mlp_width=14336, positions=131072, kv_heads=8, epsilon=1e-5, rotary_base=1e6),
        Same("head_dim", "head_dim", None),
        Window(switched=False, default=None, by_layer=False),
        ExpertCount("num_local_experts", 8),
        Same("moe_top_k", "num_experts_per_tok", 2),
        Same("moe_expert_width", "intermediate_size", 14336),
        Same("moe_jitter_eps", "router_jitter_noise", 0.0),
    ),
    block_modules=_with_experts("block_sparse_moe", value="w3", gate="w1", output="w2"),
)

QWEN3_MOE = replace(
    QWEN3,
    model_type="qwen3_moe",
    model_class="Qwen3MoeForCausalLM",
    fixed=QWEN3.fixed | _GATED_TOP_K,
    rules=_with_balancing_loss(
        *_llama_rules(mlp_width=6144, positions=32768, kv_heads=4, layers=24, hidden=2048),
        Same("head_dim", "head_dim", None),
        Same("use_bias_in_attn_linear", "attention_bias", False),
        Window(switched=True, by_layer=False),
        ExpertCount("num_experts", 128),
        Same("moe_top_k", "num_experts_per_tok", 8),
        Same("moe_expert_width", "moe_intermediate_size", 768),
        Same("moe_normalize_top_k", "norm_topk_prob", False),
        ExpertLayers(default_layers=24),
    ),
    block_modules=_with_experts("mlp", value="up_proj", gate="gate_proj", output="down_proj"),
)

FAMILIES = {
    "neox": NEOX,
    "gpt2": GPT2,
    "llama": LLAMA,
    "mistral": MISTRAL,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "mixtral": MIXTRAL,
    "qwen3_moe": QWEN3_MOE,
}
"""By `--architecture`, in the order in which an export tries them."""
