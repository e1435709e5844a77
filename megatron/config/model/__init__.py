"""The keys that define the model's function and its initial weights, and the specs of layers."""

import importlib
import math
import pkgutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import cycle
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    SerializeAsAny,
    WithJsonSchema,
    model_validator,
)

from megatron.config.model.activations import GATE_FUNCTIONS
from megatron.config.model.attention import AttentionKeys, AttentionSpec, shortest_pattern
from megatron.config.model.blocks import NoFeedForwardSpec, NoMixerSpec, PreNormBlockSpec
from megatron.config.model.cost import ActivationBytes, Cost, LayerLayout, Traffic, Workload
from megatron.config.model.experts import ExpertKeys, MoESpec
from megatron.config.model.mlp import MlpKeys, MlpSpec
from megatron.config.model.multipliers import MultiplierKeys
from megatron.config.model.norms import NormKeys
from megatron.config.model.shape import NOT_IN_FINGERPRINT, round_up, without
from megatron.config.model.specs import BlockSpec, FeedForwardSpec, LayerSpec, MixerSpec
from megatron.config.registry import Feature
from megatron.config.section import Probability, require

__all__ = [
    "GATE_FUNCTIONS",
    "NOT_IN_FINGERPRINT",
    "ActivationBytes",
    "BlockSpec",
    "Cost",
    "FeedForwardSpec",
    "LayerLayout",
    "MixerSpec",
    "ModelConfig",
    "Traffic",
    "Workload",
    "round_up",
]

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
_SpecT = TypeVar("_SpecT", bound=LayerSpec)
_PerLayer = Annotated[
    list[SerializeAsAny[_SpecT]],
    Field(min_length=1),
    BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value]),
    WithJsonSchema({"anyOf": [{"type": "string"}, {"type": "object"}, {"type": "array"}]}),
]
_ATTENTION, _PRE_NORM = AttentionSpec(type="attention"), PreNormBlockSpec(type="pre_norm")
_MLP, _MOE = MlpSpec(type="mlp"), MoESpec(type="moe")
_NO_MIXER, _NO_FEED_FORWARD = NoMixerSpec(type="none"), NoFeedForwardSpec(type="none")
_ADDED_POSITIONS = ("learned", "sinusoidal")
_ATTENTION_KEYS = (AttentionKeys.model_fields.keys() - NormKeys.model_fields.keys()).union(
    ("num_attention_heads", "num_kv_heads", "head_dim"),
    (key for key in NormKeys.model_fields if "qk_" in key),
) - {"pos_emb", "opt_pos_emb_offset"}
"""The keys that only attention layers read."""


def _either_branch(value: Any) -> Any:
    """The mixer or the feed-forward spec that a value names."""
    if isinstance(value, MixerSpec | FeedForwardSpec):
        return value
    name = str(value.get("type") if isinstance(value, Mapping) else value).lower()
    seams = [seam for seam in (MixerSpec, FeedForwardSpec) if name in seam.registry]
    choices = sorted(MixerSpec.registry.keys() ^ FeedForwardSpec.registry.keys())
    require(len(seams) == 1, f"{name} is not one of {', '.join(choices)}")
    return seams[0].model_validate(value)


# The reference lists the keys from the last base to the first.
class ModelConfig(MultiplierKeys, AttentionKeys, ExpertKeys):
    """Model"""

    hidden_dropout: Annotated[Probability, NOT_IN_FINGERPRINT] = 0.0
    """Dropout probability on the embeddings, and on the output of each mixer and feed-forward
    layer."""
    mixer: _PerLayer[MixerSpec] | None = None
    """The layer that mixes tokens: `attention` (the default), `latent_attention`, `gated_deltanet`,
    `kda`, `mamba2`, `none` or a plugin. Write a name, `{type: name, key: value}`, or a list of
    these that repeats over the layers."""
    feed_forward: _PerLayer[FeedForwardSpec] | None = None
    """The feed-forward layer: `mlp`, `moe`, `none`, a plugin, or a list of these that repeats over
    the layers. By default `moe` if `moe_num_experts` is above 1, and otherwise `mlp`."""
    layer_pattern: _PerLayer[Annotated[LayerSpec, BeforeValidator(_either_branch)]] | None = None
    """A repeating list of layers that are each a single mixer or feed-forward layer, such as
    `[mamba2, mlp, attention, mlp]`. It replaces `mixer` and `feed_forward`."""
    block: _PerLayer[BlockSpec] | None = None
    """Where a block's norms are: `pre_norm` (the default), `reordered_norm` or `sandwich_norm`. It
    may also be a plugin, or a list that repeats over the layers."""

    init_method: Annotated[InitMethod, NOT_IN_FINGERPRINT] = "normal"
    """Initialisation of the embeddings, the QKV projection, the first MLP matrix and the output
    layer."""
    output_layer_init_method: Annotated[InitMethod, NOT_IN_FINGERPRINT] = "scaled_normal"
    """Initialisation of the matrices that write to the residual stream, such as attention's output
    projection and the second MLP matrix."""
    init_method_std: Annotated[NonNegativeFloat, NOT_IN_FINGERPRINT] = 0.02
    """Standard deviation of `normal`. `scaled_normal` divides it by sqrt(2 x `num_layers`), and
    `single_residual_scaled_normal` by sqrt(`num_layers`)."""

    def block_spec(self, index: int) -> BlockSpec:
        """The spec of one layer's block, with its mixer and feed-forward layer filled in."""
        return self.block_specs[index]

    @property
    def block_specs(self) -> tuple[BlockSpec, ...]:
        return _block_specs(
            self.num_layers,
            tuple(self.block or [_PRE_NORM]),
            self._mixers,
            self._feed_forwards,
            self.moe_expert_interval,
            tuple(self.moe_dense_layers),
        )

    @property
    def _mixers(self) -> tuple[MixerSpec, ...]:
        if self.layer_pattern:
            return tuple(s if isinstance(s, MixerSpec) else _NO_MIXER for s in self.layer_pattern)
        return tuple(self.mixer or [_ATTENTION])

    @property
    def _feed_forwards(self) -> tuple[FeedForwardSpec, ...]:
        if pattern := self.layer_pattern:
            return tuple(s if isinstance(s, FeedForwardSpec) else _NO_FEED_FORWARD for s in pattern)
        return tuple(self.feed_forward or [_MOE if self.moe_num_experts > 1 else _MLP])

    @property
    def distinct_blocks(self) -> Collection[BlockSpec]:
        # Equal specs are one object, and hashing each layer's would slow the planner down.
        return {id(block): block for block in self.block_specs}.values()

    def components(self) -> Iterator[LayerSpec]:
        """Each distinct block, mixer and feed-forward spec that the model uses."""
        specs = (spec for block in self.distinct_blocks for spec in (block, *block.branches))
        return iter(dict.fromkeys(specs))

    def supports(self, feature: Feature) -> bool:
        return all(spec.works_with(feature) for spec in self.components())

    @property
    def has_attention(self) -> bool:
        return any(isinstance(s, MixerSpec) and s.has_attention for s in self.components())

    def has_experts(self, index: int) -> bool:
        return self.block_spec(index).has_experts

    @property
    def is_moe(self) -> bool:
        return any(block.has_experts for block in self.distinct_blocks)

    @property
    def dense_layers(self) -> list[int]:
        """The layers without experts."""
        return [index for index, block in enumerate(self.block_specs) if not block.has_experts]

    def block_weights(self, index: int) -> int:
        """The size of a block's matrices, as its cost states it."""
        cost = self.block_spec(index).cost(self, Workload(self.max_position_embeddings))
        return cost.active_weights + cost.idle_weights

    def check_layout(self, layout: LayerLayout) -> None:
        """Raise `ValueError` if some layer cannot be split like this."""
        require(
            layout.expert == 1 or self.is_moe,
            "expert_parallel_size needs blocks with moe_num_experts above 1",
        )
        for spec in self.components():
            spec.check(self, layout)

    def fingerprint(self) -> dict[str, Any]:
        blocks, dense = self.block_specs, self.dense_layers
        feed_forwards = [block.feed_forward for block in blocks]
        values = without(super().fingerprint(), "moe_expert_interval", "layer_pattern") | {
            "mixer": _pattern([block.mixer.resolved(self) for block in blocks]),
            # `moe_dense_layers` already tells the two built-in ones apart.
            "feed_forward": _pattern(feed_forwards)
            if set(feed_forwards) - {_MLP, _MOE}
            else "mlp or moe",
            "block": _pattern(blocks),
            "moe_dense_layers": dense,
            "moe_expert_width": self.expert_width,
        }
        if not any(block.mixer.reads_attention_keys for block in blocks):
            values = without(values, *_ATTENTION_KEYS)
            values["pos_emb"] = self.pos_emb if self.pos_emb in _ADDED_POSITIONS else "none"
        if len(dense) == self.num_layers:
            expert_keys = ExpertKeys.model_fields.keys() - MlpKeys.model_fields.keys()
            return without(values, *expert_keys) | {"moe_num_experts": 1}
        is_all_moe = set(feed_forwards) == {_MOE}
        if is_all_moe and not (self.moe_shared_width or self.moe_latent_size):
            del values["use_bias_in_mlp"]
        return without(values, "mlp_width") if is_all_moe else values

    @model_validator(mode="before")
    @classmethod
    def _default_without_attention(cls, values: Any) -> Any:
        """A model whose mixers are all recurrent needs neither attention's heads nor positions."""
        entries = values.get("layer_pattern") or values.get("mixer") or "attention"
        for entry in entries if isinstance(entries, list | tuple) else [entries]:
            name = (
                entry.get("type") if isinstance(entry, Mapping) else getattr(entry, "type", entry)
            )
            if getattr(MixerSpec.registry.get(str(name).lower()), "reads_attention_keys", False):
                return values
        defaults = {"num_attention_heads": 1, "pos_emb": "none"}
        return values | {key: value for key, value in defaults.items() if values.get(key) is None}

    @model_validator(mode="after")
    def _check_layers(self) -> "ModelConfig":
        require(
            not (self.layer_pattern and (self.mixer or self.feed_forward)),
            "layer_pattern cannot be combined with mixer or feed_forward; remove one of them",
        )
        for key in ("mixer", "feed_forward", "layer_pattern", "block"):
            count = len(getattr(self, key) or ())
            require(
                count <= self.num_layers,
                f"{key} lists {count} layers, but num_layers is {self.num_layers}",
            )
        require(
            not any(block.mixer or block.feed_forward for block in self.block or ()),
            "mixer and feed_forward are top-level keys; move them out of block",
        )
        require(
            self.moe_num_experts == 1 or any(s.has_experts for s in self._feed_forwards),
            "moe_num_experts is above 1, but feed_forward names no layer with experts",
        )
        self.check_layout(LayerLayout())
        for block in self.distinct_blocks:
            for spec in (*block.branches, block):
                cost = spec.cost(self, Workload(self.max_position_embeddings))
                require(
                    isinstance(cost, Cost) and 0 <= cost.weightless_flops <= cost.flops < math.inf,
                    f"the cost of {spec.label} must be a Cost whose flops include its "
                    f"weightless_flops, but is {cost!r:.80}",
                )
        return self


@lru_cache  # The planner asks for every layout that it tries.
def _block_specs(
    num_layers: int,
    blocks: tuple[BlockSpec, ...],
    mixers: tuple[MixerSpec, ...],
    feed_forwards: tuple[FeedForwardSpec, ...],
    expert_interval: int,
    dense_layers: tuple[int, ...],
) -> tuple[BlockSpec, ...]:
    """Each layer's spec. Equal specs are one object, which makes look-ups quick."""
    specs, layers = [], zip(range(num_layers), cycle(blocks), cycle(mixers), cycle(feed_forwards))
    for index, block, mixer, feed_forward in layers:
        if feed_forward.has_experts and (index % expert_interval or index in dense_layers):
            feed_forward = _MLP
        specs.append(block.model_copy(update={"mixer": mixer, "feed_forward": feed_forward}))
    distinct = {spec: spec for spec in specs}
    return tuple(distinct[spec] for spec in specs)


def _pattern(specs: Sequence[LayerSpec]) -> Any:
    """The specs' fingerprints as the shortest list that repeats, or as one value if all agree."""
    return shortest_pattern([spec.fingerprint() for spec in specs])


# Importing a file of this package registers its specs.
for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
