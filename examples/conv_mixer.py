"""A token mixer: the gated short causal convolution of LFM2.

Alternate it with attention by adding this to a config:

    plugins: [./conv_mixer.py]
    mixer: [{type: conv, kernel_size: 3}, attention]
"""

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor

from megatron.config import ModelConfig
from megatron.config.model import Cost, LayerLayout, MixerSpec, Workload
from megatron.config.registry import register
from megatron.model import Context, LayerArgs, Mixer
from megatron.mpu import ColumnParallelLinear, ParamSpec, RowParallelLinear


@register("conv")
class ConvSpec(MixerSpec):
    # Context parallelism is not listed, so it is refused: a rank would need its neighbour's tokens.
    supports = frozenset({"tensor", "sequence", "pipeline", "documents", "decoding"})

    kernel_size: PositiveInt = 3
    """How many tokens a channel sees, its own included."""

    def check(self, model: ModelConfig, layout: LayerLayout) -> None:
        if model.hidden_size % layout.tensor:
            raise ValueError("model_parallel_size must divide hidden_size for the mixer conv")

    def cost(self, model: ModelConfig, workload: Workload) -> Cost:
        return Cost(flops=2 * 4 * model.hidden_size**2)  # the two projections

    def build(self, args: LayerArgs) -> Mixer:
        return GatedConv(self.kernel_size, args)


class GatedConv(Mixer):
    """Channels do not mix inside the convolution, so each tensor rank takes a share of them."""

    kernel: Tensor

    def __init__(self, kernel_size: int, args: LayerArgs) -> None:
        super().__init__(args)
        hidden, parallel = args.config.hidden_size, args.parallel
        self.history = kernel_size - 1
        self.in_proj = ColumnParallelLinear(hidden, 3 * hidden, parallel, bias=False)
        shape = (hidden, kernel_size)
        self.declare("kernel", ParamSpec.split(shape, "fan_in_uniform", parallel.axis))
        self.out_proj = RowParallelLinear(hidden, hidden, parallel, bias=False)

    def new_state(self) -> dict[str, Tensor]:
        return {}

    def forward(self, x: Tensor, context: Context) -> Tensor:
        batch, length = context.tokens.shape
        # A channel's value and gates are adjacent rows of `in_proj`, so one rank has all three.
        value, in_gate, out_gate = self.in_proj(x).view(batch, length, -1, 3).unbind(-1)
        inputs = self._with_history(value * in_gate, context)
        mixed = torch.zeros_like(value)
        for lag in range(self.history + 1):
            earlier = inputs[:, self.history - lag :][:, :length]
            # Positions restart with each document, so this keeps documents apart.
            is_visible = context.positions[..., None] >= lag
            mixed = mixed + earlier * is_visible * self.kernel[:, lag]
        return self.out_proj((mixed * out_gate).flatten(0, 1))

    def _with_history(self, inputs: Tensor, context: Context) -> Tensor:
        """Prepend the earlier tokens' inputs, and when decoding, store those for the next step."""
        if context.continues:
            inputs = torch.cat([context.state["history"], inputs], dim=1)
        else:
            inputs = F.pad(inputs, (0, 0, self.history, 0))
        if context.state is not None:
            # Prompts are padded on the right, so each row ends at its own length.
            last = context.lengths[:, None] + torch.arange(self.history, device=inputs.device)
            context.state["history"] = inputs.take_along_dim(last[..., None], dim=1)
        return inputs
