"""The transformer, defined once for every layout and device, and the base classes of its layers."""

from megatron.config.model import BlockSpec, Cost, FeedForwardSpec, MixerSpec
from megatron.model.block import Block
from megatron.model.branch import FeedForward, LayerArgs, Mixer, RoutedFeedForward
from megatron.model.context import Context
from megatron.model.norms import Norm
from megatron.model.size import count_parameters, flops_per_token, parameter_shapes
from megatron.model.transformer import Transformer

__all__ = [
    "Block",
    "BlockSpec",
    "Context",
    "Cost",
    "FeedForward",
    "FeedForwardSpec",
    "LayerArgs",
    "Mixer",
    "MixerSpec",
    "Norm",
    "RoutedFeedForward",
    "Transformer",
    "count_parameters",
    "flops_per_token",
    "parameter_shapes",
]
