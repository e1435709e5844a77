"""The MLP: its keys, and the default feed-forward layer that reads them."""

import math
import pkgutil
from typing import Any

from pydantic import PositiveFloat, PositiveInt, model_validator

from megatron.config.model.activations import GATE_FUNCTIONS, Activation
from megatron.config.model.cost import ActivationBytes, Cost, LayerLayout, Workload
from megatron.config.model.shape import ShapeKeys, round_up, without
from megatron.config.model.specs import FeedForwardSpec
from megatron.config.registry import ALL_FEATURES, register
from megatron.config.section import require


class MlpKeys(ShapeKeys):
    activation: Activation = "gelu"
    """The MLP's activation function. `relu2` is squared ReLU. `swiglu`, `geglu`, `geglu_tanh`,
    `reglu`, `glu`, `bilinear` and `clamped_swiglu` are gated."""
    swiglu_limit: PositiveFloat = 7.0
    """`clamped_swiglu` (gpt-oss) clamps the gates to at most this limit, and the values to plus or
    minus this limit."""
    swiglu_alpha: PositiveFloat = 1.702
    """The alpha in `clamped_swiglu`, which computes (value + 1) x gate x sigmoid(alpha x gate)."""
    bias_gelu_fusion: bool = False
    """With `activation: gelu`, use the tanh approximation. Despite its name, this key selects no
    kernel."""
    mlp_width: PositiveInt | None = None
    """The MLP's inner width, gated or not. Set at most one of `mlp_width`, `intermediate_size` and
    `expansion_factor`."""
    intermediate_size: PositiveInt | None = None
    """GPT-NeoX's key for the MLP's inner width, by default 4 x `hidden_size`. With a gated
    activation the real width is a third of this number, so prefer `mlp_width`."""
    expansion_factor: PositiveFloat | None = None
    """Sets `intermediate_size` to this multiple of `hidden_size`."""
    mlp_multiple_of: PositiveInt = 1
    """Round the MLP's inner width up to a multiple of this number. `mlp_width` is never rounded."""
    use_bias_in_mlp: bool = True
    """Give both linear layers of the MLP a bias. This also applies to shared experts and to the
    projections of `moe_latent_size`."""

    @property
    def gated(self) -> bool:
        return self.activation in GATE_FUNCTIONS

    @property
    def activation_function(self) -> str:
        """The elementwise function itself: the gate's, when the MLP is gated."""
        if self.activation == "gelu" and self.bias_gelu_fusion:
            return "gelu_tanh"
        return (GATE_FUNCTIONS | {"swish": "silu"}).get(self.activation, self.activation)

    @property
    def ffn_width(self) -> int:
        """The MLP's true width."""
        if self.mlp_width:
            return self.mlp_width
        width = self._nominal_width * 2 // 3 // 2 if self.gated else self._nominal_width
        return round_up(width, self.mlp_multiple_of)

    @property
    def _nominal_width(self) -> int:
        return self.intermediate_size or int((self.expansion_factor or 4) * self.hidden_size)

    def fingerprint(self) -> dict[str, Any]:
        spellings_of_width = ("intermediate_size", "expansion_factor", "mlp_multiple_of")
        return without(super().fingerprint(), *spellings_of_width) | {
            "activation": "silu" if self.activation == "swish" else self.activation,
            "bias_gelu_fusion": self.activation_function == "gelu_tanh",
            "mlp_width": self.ffn_width,
        }

    @model_validator(mode="after")
    def _check_mlp(self) -> "MlpKeys":
        width_keys = ("mlp_width", "intermediate_size", "expansion_factor")
        given = [key for key in width_keys if getattr(self, key)]
        require(len(given) < 2, f"{' and '.join(given)} each set the MLP's width; keep one")
        require(self.ffn_width > 0, "intermediate_size is too small to give the MLP any width")
        if self.activation != "clamped_swiglu":
            self._require_defaults("activation: clamped_swiglu", "swiglu_limit", "swiglu_alpha")
        return self

    def _require_defaults(self, needed: str, *keys: str) -> None:
        """Refuse a value for any of `keys`, which would be ignored without `needed`."""
        for key in keys:
            is_default = getattr(self, key) == type(self).model_fields[key].default
            require(is_default, f"{key} needs {needed}")


@register("mlp")
class MlpSpec(FeedForwardSpec):
    """Two matrices with a nonlinearity between them, which may be gated."""

    supports = ALL_FEATURES

    def build(self, args: Any) -> Any:
        return pkgutil.resolve_name("megatron.model.ffn.mlp:Mlp")(args)

    def check(self, model: MlpKeys, layout: LayerLayout) -> None:
        width, nominal = model.ffn_width, model.intermediate_size
        require(
            layout.tensor <= width,
            f"model_parallel_size ({layout.tensor}) exceeds mlp_width ({width})",
        )
        if model.gated and nominal:
            # GPT-NeoX sizes the second matrix by rounding up where it rounds the first down.
            require(
                round_up(math.ceil(nominal * 2 // 3 / 2), model.mlp_multiple_of) == width,
                f"with activation: {model.activation}, intermediate_size is three times the MLP's "
                f"width, and {nominal} gives no whole width. If {nominal} is the real "
                f"width, write mlp_width: {nominal} instead",
            )

    def lora_targets(self, model: MlpKeys) -> dict[str, tuple[str, range]]:
        return mlp_lora_targets(model, model.ffn_width)

    def cost(self, model: MlpKeys, workload: Workload) -> Cost:
        return mlp_cost(model, model.ffn_width, workload)


def mlp_lora_targets(model: MlpKeys, width: int, path: str = "") -> dict[str, tuple[str, range]]:
    """The LoRA targets of an MLP of that width, whose layers' attributes begin with `path`."""
    first, down = f"{path}linear1", (f"{path}linear2", range(model.hidden_size))
    up, gate = (first, range(width)), (first, range(width, 2 * width))
    if model.gated:
        return {"up_proj": up, "gate_proj": gate, "down_proj": down}
    return {"dense_h_to_4h": up, "dense_4h_to_h": down}


def mlp_cost(model: MlpKeys, width: int, workload: Workload) -> Cost:
    hidden, size = model.hidden_size, workload.value_bytes
    features = math.ceil(width / workload.layout.tensor)  # into the second matrix
    inner = features * (1 + model.gated)  # out of the first
    residual = workload.residual_width(hidden)
    memory = ActivationBytes(
        saved=(hidden + features) * (1 if workload.fp8 else size)
        + (inner + features * saves_gate(model.gated, workload)) * size,
        # The compiler saves the branches' sum with the residual, and not each one's output.
        selective=(inner + (residual if workload.compiled else 2 * hidden)) * size,
        temporary=(inner + hidden * (residual < hidden)) * size,
        deferred=(2 * hidden + inner + features) * size,
    )
    return Cost(2 * (2 + model.gated) * width * hidden, memory=memory)


def saves_gate(gated: bool, workload: Workload) -> bool:
    """Whether the activated gate is saved, because no kernel fuses it with the multiplication."""
    return gated and workload.device == "cpu" and not workload.compiled
