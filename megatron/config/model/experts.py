"""The mixture of experts (MoE): its keys, and the feed-forward layer that reads them."""

import math
import pkgutil
from operator import add
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from megatron.config.model.cost import ActivationBytes, Cost, LayerLayout, Traffic, Workload
from megatron.config.model.mlp import MlpKeys, mlp_cost, mlp_lora_targets, saves_gate
from megatron.config.model.shape import FP32_BYTES, NOT_IN_FINGERPRINT, round_up
from megatron.config.model.specs import FeedForwardSpec
from megatron.config.registry import ALL_FEATURES, register
from megatron.config.section import Probability, require

MAX_EXPERTS = 16384


class ExpertKeys(MlpKeys):
    moe_num_experts: Annotated[int, Field(ge=1, le=MAX_EXPERTS)] = 1
    """Number of routed experts in each mixture-of-experts block, at most 16,384. With 1, the model
    is dense."""
    moe_expert_interval: PositiveInt = 1
    """Block i, counted from 0, has experts when i is a multiple of this number."""
    moe_dense_layers: list[NonNegativeInt] = []
    """Blocks, counted from 0, that keep a plain MLP regardless of `moe_expert_interval`."""
    moe_expert_width: PositiveInt | None = None
    """The inner width of one expert. By default `mlp_width`, or else `intermediate_size` as
    written, or else 4 x `hidden_size` rounded up to a multiple of 256."""
    moe_gated_experts: bool = False
    """With a gated `activation`, gate the routed experts too (Mixtral). Without this key they are
    ungated, as in GPT-NeoX: `swiglu` then gives them plain SiLU."""
    use_bias_in_experts: bool = False
    """Give both linear layers of each routed expert a bias (gpt-oss)."""
    moe_latent_size: PositiveInt | None = None
    """Project the tokens down to this width for the routed experts, and project the experts' summed
    output back up (Nemotron 3)."""
    moe_shared_width: NonNegativeInt = 0
    """The total inner width of the shared experts. They form one MLP, with the model's
    `activation`, that every token goes through."""
    moe_shared_gate: bool = False
    """Multiply the shared experts' output by the sigmoid of a learned projection (Qwen3-Next)."""
    moe_top_k: PositiveInt = 1
    """Number of routed experts that each token goes to."""
    moe_router_type: Literal["sinkhorn", "topk"] = "sinkhorn"
    """`topk` chooses the experts with the highest scores. `sinkhorn`, GPT-NeoX's default, first
    balances each training micro-batch with up to three Sinkhorn iterations, and chooses like `topk`
    in evaluation. Its scores are a softmax, or a sigmoid when `moe_top_k` is 1."""
    moe_router_score: Literal["softmax", "sigmoid"] = "softmax"
    """The function that turns the router's logits into the experts' scores. It needs
    `moe_router_type: topk`."""
    use_bias_in_router: bool = False
    """Give the router's linear layer a learned bias (gpt-oss)."""
    moe_balancing_bias: bool = False
    """Balance the load with a bias for each expert (DeepSeek-V3). The bias affects which experts
    are chosen, but not their weights, and is saved and exported in fp32. It needs `moe_router_type:
    topk`."""
    moe_balancing_rate: Annotated[NonNegativeFloat, NOT_IN_FINGERPRINT] = 0.001
    """After each training step, the balancing bias rises by this amount for experts that got fewer
    tokens than the mean, and falls by it for those that got more. 0 freezes the bias, as do LoRA
    and a parameter group that freezes the router. DPO and KTO freeze it by default."""
    moe_num_groups: PositiveInt = 1
    """Divide the experts into this many equal groups of neighbours, each scored by the sum of its
    two best scores. It needs `moe_router_type: topk`."""
    moe_top_groups: PositiveInt = 1
    """A token's experts are chosen from this many of the best groups of `moe_num_groups`."""
    moe_normalize_top_k: bool = False
    """Scale the scores of a token's chosen experts so that they sum to 1 (Mixtral)."""
    moe_routed_scale: PositiveFloat = 1.0
    """Multiply the routed experts' weights by this factor, after `moe_normalize_top_k`."""
    moe_jitter_eps: Annotated[Probability, NOT_IN_FINGERPRINT] = 0.0
    """In training, multiply the `topk` router's input by random noise between 1 - eps and 1 +
    eps."""
    moe_aux_loss_coeff: Annotated[NonNegativeFloat, NOT_IN_FINGERPRINT] = 0.0
    """Weight of the load-balancing loss, which is computed for each sample and summed over the
    blocks. A usual value is 0.01."""
    moe_z_loss_coeff: Annotated[NonNegativeFloat, NOT_IN_FINGERPRINT] = 0.0
    """Weight of the router z-loss: the mean squared log-sum-exp of the router's logits, summed over
    the blocks. A usual value is 0.001."""

    @property
    def expert_width(self) -> int:
        given = self.moe_expert_width or self.mlp_width or self.intermediate_size
        return given or round_up(4 * self.hidden_size, 256)

    @property
    def expert_input_size(self) -> int:
        """The width of the rows that the experts read and write."""
        return self.moe_latent_size or self.hidden_size

    @model_validator(mode="after")
    def _check_experts(self) -> "ExpertKeys":
        if self.moe_num_experts == 1:
            self._require_defaults("moe_num_experts above 1", "moe_shared_width", "moe_latent_size")
            return self
        require(
            self.moe_top_k <= self.moe_num_experts,
            f"moe_top_k ({self.moe_top_k}) exceeds moe_num_experts ({self.moe_num_experts})",
        )
        require(
            max(self.moe_dense_layers, default=0) < self.num_layers,
            f"moe_dense_layers counts from 0, so it must stay below num_layers ({self.num_layers})",
        )
        require(
            self.gated or not self.moe_gated_experts,
            f"moe_gated_experts needs a gated activation such as swiglu, not {self.activation}",
        )
        require(
            self.moe_gated_experts or self.activation != "clamped_swiglu",
            "activation: clamped_swiglu is always gated, so set moe_gated_experts: true",
        )
        if not self.moe_shared_width:
            self._require_defaults("moe_shared_width", "moe_shared_gate")
        self._check_router()
        return self

    def _check_router(self) -> None:
        if self.moe_router_type != "topk":
            keys = ("moe_router_score", "moe_balancing_bias", "moe_num_groups")
            self._require_defaults("moe_router_type: topk", *keys)
        if not self.moe_balancing_bias and self.moe_balancing_rate:
            self._require_defaults("moe_balancing_bias: true", "moe_balancing_rate")
        count, groups, top = self.moe_num_experts, self.moe_num_groups, self.moe_top_groups
        require(
            count % groups == 0, f"moe_num_groups ({groups}) must divide moe_num_experts ({count})"
        )
        require(top <= groups, f"moe_top_groups ({top}) exceeds moe_num_groups ({groups})")
        require(
            self.moe_top_k <= count // groups * top,
            f"moe_top_k ({self.moe_top_k}) exceeds the {count // groups * top} experts of "
            f"moe_top_groups ({top}) groups",
        )


@register("moe")
class MoESpec(FeedForwardSpec):
    """A router and its experts. The cost assumes that the experts get equal shares of tokens."""

    supports = ALL_FEATURES - {"xla", "neuron", "cuda_graphs"}
    remedies: ClassVar = dict.fromkeys(
        ("xla", "neuron"), "each new tensor shape would need a compilation"
    )
    has_experts = True

    @property
    def label(self) -> str:
        return "moe_num_experts"

    def build(self, args: Any) -> Any:
        return pkgutil.resolve_name("megatron.model.ffn.moe.layer:MoE")(args)

    def check(self, model: ExpertKeys, layout: LayerLayout) -> None:
        count, width = model.moe_num_experts, model.expert_width
        require(count > 1, "feed_forward: moe needs moe_num_experts above 1")
        require(
            count % layout.expert == 0,
            f"expert_parallel_size ({layout.expert}) must divide moe_num_experts ({count})",
        )
        for key, size in ("moe_expert_width", width), ("moe_shared_width", model.moe_shared_width):
            require(
                not 0 < size < layout.tensor,
                f"model_parallel_size ({layout.tensor}) exceeds {key} ({size})",
            )

    def lora_targets(self, model: ExpertKeys) -> dict[str, tuple[str, range]]:
        width = model.moe_shared_width
        return mlp_lora_targets(model, width, "shared.") if width else {}

    def cost(self, model: ExpertKeys, workload: Workload) -> Cost:
        hidden, size, gated = model.hidden_size, workload.value_bytes, model.moe_gated_experts
        count, top_k = model.moe_num_experts, model.moe_top_k
        expert_weights = (2 + gated) * model.expert_width * model.expert_input_size
        latent = model.moe_latent_size or 0
        features = top_k * math.ceil(model.expert_width / workload.layout.tensor)
        inner, routed = features * (1 + gated), top_k * model.expert_input_size
        # The experts' matmuls lie outside what is recomputed, so their inputs are always saved.
        # Without expert ranks, the weight gradient gathers the rows from the tokens again.
        rows = routed if workload.layout.expert > 1 else latent
        is_input_saved = workload.layout.expert == 1 or latent or model.moe_shared_width
        always = hidden * bool(is_input_saved) + rows + inner + features + latent
        router = 2 * count + hidden * (size < FP32_BYTES or not is_input_saved)
        unfused = features * ((not workload.compiled) + saves_gate(gated, workload))
        memory = ActivationBytes(
            saved=(always + unfused) * size + router * FP32_BYTES,
            selective=(always + workload.residual_width(hidden)) * size,
            temporary=(routed + max(inner, routed - rows)) * size,  # the rows and the outputs
            deferred=(always + hidden) * size,
        )
        projections = 2 * 2 * latent * hidden  # which every tensor rank holds whole
        flops = 2 * ((count + model.moe_shared_gate) * hidden + top_k * expert_weights)
        if model.moe_shared_width:
            shared = mlp_cost(model, model.moe_shared_width, workload)
            flops += int(shared.flops)
            memory = ActivationBytes(*map(add, memory, shared.memory_or_default(hidden, workload)))
            memory = memory._replace(saved=memory.saved - hidden * size)  # their input is the same
        return Cost(
            flops=flops + projections,
            idle_weights=(count - top_k) * expert_weights,
            repeated_flops=projections * (workload.layout.tensor - 1),
            memory=memory,
            traffic=Traffic(tensor=2 * hidden * size, expert=2 * routed * size),
        )
