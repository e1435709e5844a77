"""GPT-2, whose matrices are stored transposed.

`hidden_dropout` is its `resid_pdrop`, and also stands in for `embd_pdrop`.
"""

from megatron.checkpoint.huggingface.config_rules import (
    PLAIN_DECODER,
    Activation,
    Only,
    Same,
    Tying,
)
from megatron.checkpoint.huggingface.family import Family
from megatron.checkpoint.huggingface.tensor_rules import Modules
from megatron.config.registry import register


@register("gpt2")
class GPT2(Family):
    lm_class = "GPT2LMHeadModel"
    default_vocab_size = 50257
    fixed = {"pos_emb": "learned"}
    rules = (
        *PLAIN_DECODER,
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
    )
    trunk = "transformer."
    outer_modules = {
        "embedding.word_embeddings": Modules("wte"),
        "embedding.position_embeddings": Modules("wpe"),
        "head.norm": Modules("ln_f"),
    }
    blocks = "h"
    block_modules = {
        "input_layernorm": Modules("ln_1"),
        "attention.query_key_value": Modules("attn.c_attn", transposed=True),
        "attention.dense": Modules("attn.c_proj", transposed=True),
        "post_attention_layernorm": Modules("ln_2"),
        "mlp.linear1": Modules("mlp.c_fc", transposed=True),
        "mlp.linear2": Modules("mlp.c_proj", transposed=True),
    }
