"""The built-in blocks, which differ in where their norms stand, and the branch `none`."""

import pkgutil
from typing import Any

from megatron.config.model.cost import Cost, LayerLayout, Workload
from megatron.config.model.specs import BlockSpec, FeedForwardSpec, LayerSpec, MixerSpec
from megatron.config.registry import ALL_FEATURES, register
from megatron.config.section import require


class _NoBranch(LayerSpec):
    supports = ALL_FEATURES

    def build(self, args: Any) -> None:
        return None

    def cost(self, model: Any, workload: Workload) -> Cost:
        return Cost(flops=0)

    def check(self, model: Any, layout: LayerLayout) -> None:
        """Only a block that counts this among its `branches` gets here."""
        raise ValueError(f"{self.kind} cannot be none, because the layer's block needs that branch")


@register("none")
class NoMixerSpec(_NoBranch, MixerSpec):
    """The block has only a feed-forward layer."""

    reads_attention_keys = False


@register("none")
class NoFeedForwardSpec(_NoBranch, FeedForwardSpec):
    """The block has only a mixer."""


@register("pre_norm")
class PreNormBlockSpec(BlockSpec):
    """A norm before each branch. The branches run in turn, or with `gpt_j_residual` in parallel."""

    supports = ALL_FEATURES

    @property
    def branches(self) -> tuple[LayerSpec, ...]:
        return tuple(branch for branch in super().branches if not isinstance(branch, _NoBranch))

    def check(self, model: Any, layout: LayerLayout) -> None:
        require(self.branches, "mixer and feed_forward are both none in one layer")

    def build(self, args: Any) -> Any:
        return pkgutil.resolve_name("megatron.model.block:TransformerBlock")(self, args)

    def cost(self, model: Any, workload: Workload) -> Cost:
        cost = super().cost(model, workload)
        if not model.gpt_j_residual or len(self.branches) < 2:
            return cost
        hidden = model.hidden_size
        memory = cost.memory_or_default(hidden, workload)
        traffic = cost.traffic_or_default(hidden, workload)
        # Both norms save one input. Tied, they have one output too, unless each branch copies it.
        is_copied = self.has_experts or workload.residual_width(hidden) < hidden
        whole = hidden * workload.value_bytes
        shared = model.norm_bytes(workload) + whole * (model.gpt_j_tied and not is_copied)
        # Without dropout or a norm of each, the branches' outputs are added before one reduction.
        reduces_once = not (model.hidden_dropout or self.norms_outputs)
        return cost._replace(
            memory=memory._replace(saved=memory.saved - shared * self.norms_inputs),
            traffic=traffic._replace(tensor=traffic.tensor - whole * reduces_once),
        )


@register("reordered_norm")
class ReorderedNormBlockSpec(PreNormBlockSpec):
    """A norm on each branch's output, and none on its input (OLMo 2)."""

    norms_inputs, norms_outputs = False, True


@register("sandwich_norm")
class SandwichNormBlockSpec(PreNormBlockSpec):
    """A norm on each branch's input, and one on its output (Gemma 2)."""

    norms_outputs = True
