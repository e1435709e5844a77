"""Mistral: Llama with a sliding window."""

from megatron.checkpoint.huggingface.config_rules import Same, Window
from megatron.checkpoint.huggingface.families.llama import Llama, llama_rules
from megatron.config.registry import register


@register("mistral")
class Mistral(Llama):
    lm_class = "MistralForCausalLM"
    rules = (
        *llama_rules(mlp_width=14336, positions=131072, kv_heads=8),
        Same("head_dim", "head_dim", None),
        Window(switched=False),
    )
