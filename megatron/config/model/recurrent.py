"""The keys, limits and costs of the recurrent mixers: gated DeltaNet, KDA and Mamba-2."""

import pkgutil
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from megatron.config.model.cost import ActivationBytes, Cost, LayerLayout, Traffic, Workload
from megatron.config.model.shape import FP32_BYTES
from megatron.config.model.specs import MixerSpec
from megatron.config.registry import ALL_FEATURES, Feature, register
from megatron.config.section import require

CHUNK = 64
"""The tokens that the scan takes in one step."""


class ScanShape(NamedTuple):
    """The sizes of a recurrence. Each head's state is a [key_width, value_width] matrix."""

    heads: int
    groups: int
    """The heads of a group share their queries and keys."""
    key_width: int
    value_width: int
    delta_rule: bool
    decay_width: int = 1
    """A head's decay factors for one token: 1, or `key_width`."""

    @property
    def keys(self) -> int:
        return self.groups * self.key_width

    @property
    def values(self) -> int:
        return self.heads * self.value_width

    def held_groups(self, tensor_ranks: int) -> int:
        """The groups that one tensor rank projects: all, if there are more ranks than groups."""
        return self.groups // tensor_ranks or self.groups


class RecurrentSpec(MixerSpec):
    """A mixer with a state of constant size."""

    supports = ALL_FEATURES - {"neuron"}
    remedies: ClassVar[Mapping[Feature, str]] = {"neuron": "on Trainium, use device: xla"}
    reads_attention_keys: ClassVar[bool] = False
    module: ClassVar[str]
    """The module's class, as `file:name` in `megatron.model.mixers.recurrent`."""
    groups_key: ClassVar[str] = "num_heads"

    conv_kernel_size: PositiveInt = 4
    """Number of tokens that the causal convolution sees, including the current one. The
    convolution's activation is always SiLU."""
    norm_epsilon: PositiveFloat | None = None
    """Epsilon of the gated RMSNorm. By default that of the model's `norm`."""

    @abstractmethod
    def defaults(self, model: Any) -> dict[str, Any]:
        """The values of the keys whose defaults depend on other keys."""

    @property
    @abstractmethod
    def shape(self) -> ScanShape:
        """The recurrence's sizes, for a resolved spec."""

    @abstractmethod
    def gate_weights(self, hidden: int) -> tuple[int, int]:
        """The gates' weights that tensor ranks split, and those that each of them holds whole."""

    def resolved(self, model: Any) -> Any:
        defaults = self.defaults(model) | {"norm_epsilon": model.norm_epsilon}
        unset = {key: value for key, value in defaults.items() if getattr(self, key) is None}
        return self.model_copy(update=unset)

    def build(self, args: Any) -> Any:
        module = pkgutil.resolve_name(f"megatron.model.mixers.recurrent.{self.module}")
        return module(self.resolved(args.config), args)

    def check(self, model: Any, layout: LayerLayout) -> None:
        (heads, groups, *_), tensor = self.resolved(model).shape, layout.tensor
        of_heads = f"num_heads ({heads}) of {self.label}"
        of_groups = f"{self.groups_key} ({groups})"
        require(heads % groups == 0, f"{of_groups} must divide {of_heads}")
        divide = f"model_parallel_size ({tensor}) must divide"
        require(heads % tensor == 0, f"{divide} {of_heads}")
        require(
            groups % tensor == 0 or tensor % groups == 0,
            f"{divide} {of_groups} of {self.label}, or be a multiple of it",
        )

    def cost(self, model: Any, workload: Workload) -> Cost:
        spec, hidden = self.resolved(model), model.hidden_size
        shape, (tensor, context, *_), size = spec.shape, workload.layout, workload.value_bytes
        split_gates, whole_gates = spec.gate_weights(hidden)
        weights = 2 * (shape.keys + shape.values) * hidden + split_gates + whole_gates
        # Reading and writing the state, then the scores inside a chunk and their product.
        reads = 1 + shape.delta_rule
        scan = 2 * shape.values * shape.key_width * (reads + 1)
        scan += 2 * CHUNK * (shape.keys + shape.values) * reads

        # One rank's channels.
        keys, values = shape.held_groups(tensor) * shape.key_width, shape.values // tensor
        convolved, decays = 2 * keys + values, shape.heads // tensor * shape.decay_width
        # The projection, the scan's inputs and output, and the input of the output projection.
        saved = (convolved + values) + convolved + 2 * values
        saved += convolved * FP32_BYTES / size  # the convolution's result
        if not workload.compiled:  # the fp32 intermediates of the activations and the norms
            saved += (convolved + 4 * values) * FP32_BYTES / size
        exchanged = (convolved + decays + values) * (context > 1)
        memory = ActivationBytes(
            saved=(hidden + saved + exchanged) * size + 2 * decays * FP32_BYTES,
            selective=(convolved + 2 * values + exchanged) * size,
            temporary=(2 * convolved + values) * size,
            deferred=(2 * hidden + convolved + 2 * values) * size,
        )
        repeated = 4 * (tensor * keys - shape.keys) * hidden
        repeated += 2 * whole_gates * (tensor - 1) * (not workload.layout.sequence_parallel)
        traffic = Traffic(tensor=2 * hidden * size, context=exchanged * size)
        return Cost(
            2 * weights + scan, scan, repeated_flops=repeated, memory=memory, traffic=traffic
        )


@register("gated_deltanet")
class GatedDeltaNetSpec(RecurrentSpec):
    """Gated DeltaNet: the delta rule, with one decay for each head and token."""

    module = "gated_deltanet:GatedDeltaNet"
    groups_key = "num_key_heads"

    num_heads: PositiveInt | None = None
    """Number of value heads. By default `hidden_size / head_dim`."""
    num_key_heads: PositiveInt | None = None
    """Number of query and key heads, each shared by neighbouring value heads. It must divide
    `num_heads`, which is also its default."""
    head_dim: PositiveInt = 128
    """Width of a query or key head."""
    value_head_dim: PositiveInt | None = None
    """Width of a value head. By default `head_dim`."""
    allow_negative_eigenvalues: bool = False
    """Let the delta rule's write strength (beta) range up to 2 instead of 1 (OLMo Hybrid)."""

    def defaults(self, model: Any) -> dict[str, Any]:
        heads = self.num_heads or max(model.hidden_size // self.head_dim, 1)
        return {"num_heads": heads, "num_key_heads": heads, "value_head_dim": self.head_dim}

    @property
    def shape(self) -> ScanShape:
        assert self.num_heads and self.num_key_heads and self.value_head_dim
        widths = self.head_dim, self.value_head_dim
        return ScanShape(self.num_heads, self.num_key_heads, *widths, delta_rule=True)

    def gate_weights(self, hidden: int) -> tuple[int, int]:
        return self.shape.values * hidden, 2 * self.shape.heads * hidden

    def lora_targets(self, model: Any) -> dict[str, tuple[str, range]]:
        """The names that `peft` has for Qwen3.5."""
        shape = self.resolved(model).shape
        rows = range(2 * (shape.keys + shape.values))
        return {
            "in_proj_qkv": ("in_proj", rows[: -shape.values]),
            "in_proj_z": ("in_proj", rows[-shape.values :]),
            "out_proj": ("out_proj", range(model.hidden_size)),
        }


@register("kda")
class KdaSpec(RecurrentSpec):
    """Kimi Delta Attention: gated DeltaNet with one decay for each key channel and token."""

    module = "kda:Kda"

    num_heads: PositiveInt | None = None
    """Number of heads. By default `hidden_size / head_dim`."""
    head_dim: PositiveInt = 128
    """Width of a head. It is also the rank of the low-rank decay and output-gate projections."""

    def defaults(self, model: Any) -> dict[str, Any]:
        return {"num_heads": max(model.hidden_size // self.head_dim, 1)}

    @property
    def shape(self) -> ScanShape:
        assert self.num_heads
        heads, width = self.num_heads, self.head_dim
        return ScanShape(heads, heads, width, width, delta_rule=True, decay_width=width)

    def gate_weights(self, hidden: int) -> tuple[int, int]:
        shape = self.shape
        return 2 * shape.values * self.head_dim, (shape.heads + 2 * self.head_dim) * hidden

    def lora_targets(self, model: Any) -> dict[str, tuple[str, range]]:
        """The names that `peft` has for Kimi Linear."""
        width = self.resolved(model).shape.values
        rows = {f"{name}_proj": range(n * width, (n + 1) * width) for n, name in enumerate("qkv")}
        output = {"o_proj": ("out_proj", range(model.hidden_size))}
        return {name: ("in_proj", own) for name, own in rows.items()} | output


@register("mamba2")
class Mamba2Spec(RecurrentSpec):
    """Mamba-2: a selective state space, with one decay for each head and token."""

    module = "mamba2:Mamba2"
    groups_key = "num_groups"

    num_heads: PositiveInt | None = None
    """Number of heads. By default `2 * hidden_size / head_dim`."""
    head_dim: PositiveInt = 64
    """Width of a head."""
    state_size: PositiveInt = 128
    """Size of the state for each channel of a head, which is the width of Mamba-2's B and C."""
    num_groups: PositiveInt = 1
    """Number of groups of neighbouring heads, which must divide `num_heads`. The heads of a group
    share B, C and the gated RMSNorm's statistics."""
    use_bias: bool = False
    """Give the input and output projections a bias."""
    use_conv_bias: bool = True
    """Give the convolution a bias."""
    min_time_step: NonNegativeFloat = 0.0
    """Lower bound on each token's time step (dt)."""
    max_time_step: PositiveFloat | None = None
    """Upper bound on each token's time step (dt)."""

    def defaults(self, model: Any) -> dict[str, Any]:
        return {"num_heads": max(2 * model.hidden_size // self.head_dim, 1)}

    @property
    def shape(self) -> ScanShape:
        assert self.num_heads
        widths = self.state_size, self.head_dim
        return ScanShape(self.num_heads, self.num_groups, *widths, delta_rule=False)

    def gate_weights(self, hidden: int) -> tuple[int, int]:
        return (self.shape.values + self.shape.heads) * hidden, 0

    def check(self, model: Any, layout: LayerLayout) -> None:
        super().check(model, layout)
        require(
            self.max_time_step is None or self.min_time_step <= self.max_time_step,
            f"min_time_step of {self.label} is above its max_time_step",
        )

    def lora_targets(self, model: Any) -> dict[str, tuple[str, range]]:
        """The names that `peft` has for Mamba-2."""
        shape = self.resolved(model).shape
        return {
            "in_proj": ("in_proj", range(2 * (shape.keys + shape.values) + shape.heads)),
            "out_proj": ("out_proj", range(model.hidden_size)),
        }
