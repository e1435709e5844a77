"""Mixtral: Mistral with gated experts in every block.

In `transformers`, `router_jitter_noise` perturbs the experts' input too. Here only the router's is.
"""

from megatron.checkpoint.huggingface.config_rules import BalancingLoss, ExpertCount, Same
from megatron.checkpoint.huggingface.families.llama import Llama, llama_rules
from megatron.checkpoint.huggingface.layer_rules import Window
from megatron.checkpoint.huggingface.tensor_rules import (
    EachExpert,
    Either,
    Modules,
    StackedExperts,
    gates_first,
    halves,
)
from megatron.config.registry import register

GATED_TOP_K = {"moe_router_type": "topk", "moe_gated_experts": True}


def expert_modules(module: str, value: str, gate: str, output: str) -> dict[str, Modules]:
    """The router and the gated experts, given their names in `transformers`.

    Most models store each expert's matrices. `transformers` 5 can also save them in two stacks.
    """
    expert = f"{module}.experts.{{}}"
    return {
        "mlp.router": Either(Modules(f"{module}.gate"), Modules("mlp.gate")),
        "mlp.experts.w1": Either(
            EachExpert(f"{expert}.{value}", f"{expert}.{gate}", split=halves),
            StackedExperts("mlp.experts.gate_up_proj", split=gates_first),
        ),
        "mlp.experts.w2": Either(
            EachExpert(f"{expert}.{output}", transposed=True),
            StackedExperts("mlp.experts.down_proj", transposed=True),
        ),
    }


@register("mixtral")
class Mixtral(Llama):
    lm_class = "MixtralForCausalLM"
    fixed = Llama.fixed | GATED_TOP_K | {"moe_normalize_top_k": True}
    rules = BalancingLoss.after(
        *llama_rules(mlp_width=14336, positions=131072, kv_heads=8, epsilon=1e-5, rotary_base=1e6),
        Same("head_dim", "head_dim", None),
        Window(switched=False, default=None, by_layer=False),
        ExpertCount("num_local_experts", 8),
        Same("moe_top_k", "num_experts_per_tok", 2),
        Same("moe_expert_width", "intermediate_size", 14336),
        Same("moe_jitter_eps", "router_jitter_noise", 0.0),
    )
    block_modules = Llama.block_modules | expert_modules("block_sparse_moe", "w3", "w1", "w2")
