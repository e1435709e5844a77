"""Settings that define the model's function and its initial weights: a file for each part."""

from typing import Any, Literal

from pydantic import NonNegativeFloat

from megatron.config.model.activations import GATE_FUNCTIONS
from megatron.config.model.attention import AttentionKeys
from megatron.config.model.experts import ExpertKeys
from megatron.config.model.norms import NormKeys
from megatron.config.model.positions import PositionKeys
from megatron.config.model.shape import round_up
from megatron.config.section import Probability

__all__ = ["GATE_FUNCTIONS", "ModelConfig", "round_up"]

InitMethod = Literal[
    "normal",
    "scaled_normal",
    "single_residual_scaled_normal",
    "small_init",
    "wang_init",
    "xavier_uniform",
    "xavier_normal",
    "orthogonal",
    "scaled_orthogonal",
]


# The reference lists the keys from the last base to the first.
class ModelConfig(AttentionKeys, PositionKeys, NormKeys, ExpertKeys):
    """Model"""

    attention_dropout: Probability = 0.0
    """Dropout on the attention probabilities."""
    hidden_dropout: Probability = 0.0
    """Dropout on the embeddings and on each branch's output."""

    init_method: InitMethod = "normal"
    """How the embeddings, QKV, the first MLP matrix and the output layer are drawn."""
    output_layer_init_method: InitMethod = "scaled_normal"
    """How the two matrices that write to the residual stream are drawn."""
    init_method_std: NonNegativeFloat = 0.02
    """Standard deviation of `normal`, and of the scaled normals before scaling."""

    def block_weights(self, index: int, active: bool = False) -> int:
        """The size of a block's matrices: all, or those that one token is multiplied by."""
        rows = 2 * (self.num_attention_heads + self.kv_heads) * self.head_width
        if self.has_experts(index):
            experts = self.moe_top_k if active else self.moe_num_experts
            rows += self.moe_num_experts  # the router's
            rows += experts * (2 + self.moe_gated_experts) * self.expert_width
        else:
            rows += (2 + self.gated) * self.ffn_width
        return rows * self.hidden_size

    def fingerprint(self) -> dict[str, Any]:
        """What weights are tied to, by key: equal for two configs that spell one model."""
        rotary, sparse = self.pos_emb == "rotary", self.is_sparse
        rpe, learned = self.pos_emb == "rpe", self.pos_emb == "learned"
        return {
            "num_layers": self.num_layers,
            "hidden_size": self.hidden_size,
            "num_attention_heads": self.num_attention_heads,
            "num_kv_heads": self.kv_heads,
            "head_dim": self.head_width,
            "no_weight_tying": self.no_weight_tying,
            "activation": "silu" if self.activation == "swish" else self.activation,
            "bias_gelu_fusion": self.activation_function == "gelu_tanh",
            **self._mlp_fingerprint(),
            "norm": self.norm_kind,
            self._epsilon_key: self.norm_epsilon,
            "use_qk_layernorm": self.use_qk_layernorm,
            "qk_layernorm_groups": self.qk_layernorm_groups,
            "use_qk_head_norm": self.use_qk_head_norm,
            "gpt_j_residual": self.gpt_j_residual,
            "gpt_j_tied": self.gpt_j_residual and self.gpt_j_tied,
            "use_bias_in_norms": self.norm_bias,
            "use_bias_in_attn_linear": self.use_bias_in_attn_linear,
            "use_bias_in_qkv": self.qkv_bias,
            "pos_emb": self.pos_emb,
            "max_position_embeddings": self.max_position_embeddings if learned else None,
            "opt_pos_emb_offset": self.opt_pos_emb_offset if learned else None,
            "rotary_pct": self.rotary_width / self.head_width if rotary else None,
            "rotary_emb_base": self.rotary_emb_base if rotary else None,
            "rope_scaling": self.rope_scaling and self.rope_scaling.model_dump(),
            "rpe_num_buckets": self.rpe_num_buckets if rpe else None,
            "rpe_max_distance": self.rpe_max_distance if rpe else None,
            "attention_config": self.attention_types if sparse else None,
            "sparsity_config": self.sparsity_config.pattern() if sparse else None,
            "sparsity_seed": self.sparsity_seed if sparse else None,
            "sparsity_seq_length": self.sparsity_seq_length if sparse else None,
            "sliding_window_width": self.sliding_window_width,
        }

    def _mlp_fingerprint(self) -> dict[str, Any]:
        """The keys of the plain MLPs and of the experts, where the model has any."""
        plain = {"mlp_width": self.ffn_width, "use_bias_in_mlp": self.use_bias_in_mlp}
        if not self.is_moe:
            return plain | {"moe_num_experts": 1}
        return (plain if self.dense_layers else {}) | {
            "moe_num_experts": self.moe_num_experts,
            "moe_dense_layers": self.dense_layers,
            "moe_expert_width": self.expert_width,
            "moe_gated_experts": self.moe_gated_experts,
            "moe_top_k": self.moe_top_k,
            "moe_router_type": self.moe_router_type,
            "moe_normalize_top_k": self.moe_normalize_top_k,
        }
