"""The keys of the normalisation layers."""

from typing import Any, Literal

from pydantic import PositiveFloat, PositiveInt, model_validator

from megatron.config.model.cost import Workload
from megatron.config.model.shape import FP32_BYTES, ShapeKeys, without
from megatron.config.section import require


class NormKeys(ShapeKeys):
    norm: Literal[
        "layernorm",
        "rmsnorm",
        "non_parametric_layernorm",
        "scalenorm",
        "te_layernorm",
        "te_rmsnorm",
    ] = "layernorm"
    """The normalisation layer. `te_layernorm` and `te_rmsnorm` are other names for `layernorm` and
    `rmsnorm`."""
    layernorm_epsilon: PositiveFloat = 1e-5
    """Epsilon of LayerNorm."""
    rms_norm_epsilon: PositiveFloat = 1e-8
    """Epsilon of RMSNorm."""
    scalenorm_epsilon: PositiveFloat = 1e-8
    """Lower bound on the vector length by which ScaleNorm divides."""
    zero_centered_norm_gain: bool = False
    """Each norm multiplies by 1 + its weight, computed in fp32, and the weight starts at 0 (Gemma,
    Qwen3-Next). This includes QK norms, but not the gated norm inside a recurrent mixer."""
    use_qk_layernorm: bool = False
    """GPT-NeoX's QK norm: queries and keys share one norm, which has a gain for each head and
    channel. It does not work with grouped-query attention or with another QK norm."""
    qk_layernorm_groups: PositiveInt = 1
    """With `use_qk_layernorm` and LayerNorm, the heads form this many groups, and each group is
    normalised as a whole. It must divide `num_attention_heads`."""
    use_qk_head_norm: bool = False
    """A QK norm that normalises each head separately (Qwen3, Gemma 3). All query heads share one
    set of gains, and all key heads share another."""

    gpt_j_residual: bool = False
    """Run attention and the MLP in parallel, so that both read the block's input (GPT-J,
    Pythia)."""
    gpt_j_tied: bool = False
    """With `gpt_j_residual`, attention and the MLP share one input norm."""
    use_bias_in_norms: bool = True
    """Give LayerNorm a bias. The other norms never have one."""

    @property
    def norm_kind(self) -> str:
        return self.norm.removeprefix("te_")

    @property
    def norm_epsilon(self) -> float:
        return getattr(self, self._epsilon_key)

    @property
    def _epsilon_key(self) -> str:
        special = {"rmsnorm": "rms_norm_epsilon", "scalenorm": "scalenorm_epsilon"}
        return special.get(self.norm_kind, "layernorm_epsilon")

    @property
    def norm_bias(self) -> bool:
        return self.use_bias_in_norms and self.norm_kind == "layernorm"

    def norm_bytes(self, workload: Workload) -> float:
        """The bytes per token that a norm saves: its input, or if unfused two fp32 tensors."""
        kind, on_cpu = self.norm_kind, workload.device == "cpu"
        unfused = not workload.compiled and (kind == "scalenorm" or (kind == "rmsnorm" and on_cpu))
        size = 2 * FP32_BYTES if unfused else workload.value_bytes
        if self.zero_centered_norm_gain and not workload.compiled:
            size = max(size, FP32_BYTES)
        return workload.residual_width(self.hidden_size) * size

    def fingerprint(self) -> dict[str, Any]:
        epsilons = ("layernorm_epsilon", "rms_norm_epsilon", "scalenorm_epsilon")
        return without(super().fingerprint(), *epsilons) | {
            "norm": self.norm_kind,
            self._epsilon_key: self.norm_epsilon,
            "gpt_j_tied": self.gpt_j_residual and self.gpt_j_tied,
            "use_bias_in_norms": self.norm_bias,
        }

    @model_validator(mode="after")
    def _check_qk_norm(self) -> "NormKeys":
        heads = self.num_attention_heads
        require(
            not self.use_qk_layernorm or (self.kv_heads == heads and not self.use_qk_head_norm),
            "use_qk_layernorm has one gain for each query head, so it cannot be combined with "
            "fewer num_kv_heads or with use_qk_head_norm; set use_qk_head_norm alone",
        )
        require(
            heads % self.qk_layernorm_groups == 0,
            f"qk_layernorm_groups must divide num_attention_heads ({heads})",
        )
        return self
