"""A plugin whose layer has every kind of declaration, and layers with an author's mistakes."""

import random

import torch
from torch import nn

from megatron.config.registry import ALL_FEATURES, register
from megatron.model import Cost, FeedForward, FeedForwardSpec
from megatron.mpu import (
    ALONE,
    ColumnParallelLinear,
    ParamSpec,
    RowParallelLinear,
    replicate,
    update_specs,
)

MISTAKES = {
    "parameter": lambda layer: setattr(layer, "extra", nn.Parameter(torch.ones(3))),
    "linear": lambda layer: setattr(layer, "extra", nn.Linear(3, 3)),
    "buffer": lambda layer: layer.register_buffer("extra", torch.ones(3)),
    "written": lambda layer: nn.init.zeros_(layer.up.weight),
    "axis": lambda layer: layer.declare("extra", ParamSpec.replicated((3,), 1.0, ALONE)),
    "scheme": lambda layer: update_specs(layer, "gain", init="kaiming"),
    "unseeded": lambda layer: update_specs(layer, "gain", init=lambda w: w.fill_(random.random())),
    "unfilled": lambda layer: update_specs(layer, "gain", init=lambda w: None),
    "role": lambda layer: update_specs(layer, "gain", role="matrix"),
}


@register("declared")
class DeclaredSpec(FeedForwardSpec):
    supports = ALL_FEATURES
    mistake: str | None = None

    def cost(self, model, workload):
        return Cost(flops=6 * model.hidden_size**2)

    def lora_targets(self, model):
        return {"up": ("up", range(model.hidden_size))}

    def build(self, args):
        layer = DeclaredLayer(args)
        if self.mistake:
            MISTAKES[self.mistake](layer)
        return layer


class DeclaredLayer(FeedForward):
    def __init__(self, args):
        super().__init__(args)
        hidden, parallel, axis = args.config.hidden_size, args.parallel, args.parallel.axis
        self.replicas = args.mesh.replicas.all
        plain = nn.Sequential(nn.Linear(hidden, hidden), nn.LayerNorm(hidden))
        self.plain = replicate(plain, axis, partial=parallel.sequence)
        self.up = ColumnParallelLinear(hidden, hidden, parallel)
        self.down = update_specs(RowParallelLinear(hidden, hidden, parallel), lr_scale=3.0)
        cube = ParamSpec.split((3, hidden, 5), "xavier_normal", axis, dim=1, decays=False)
        self.declare("cube", cube)
        self.declare("gain", ParamSpec.split((hidden,), _log_uniform, axis, lr_scale=0.25))
        self.declare("scalar", ParamSpec.replicated((), 0.5, axis, partial=True, decays=True))
        self.declare("unused", ParamSpec.replicated((5,), "normal", axis))
        self.declare("offset", ParamSpec.split((hidden,), 1 / 3, axis, role="state"))
        self.declare("total", ParamSpec.split((hidden,), "zeros", axis, role="state"))

    def forward(self, x, context):
        inner = self.up(self.plain(x))
        if self.training:
            self.total.add_(inner.detach().float().sum(0))
        scale = self.cube.square().sum((0, 2)) + self.gain * self.scalar
        return self.down(((inner + self.offset).tanh() * scale).to(inner.dtype))

    def update_state(self, skipped):
        self.offset -= torch.where(skipped, 0, self.replicas.sum_(self.total) * 1e-3)
        self.total.zero_()


def _log_uniform(values):
    values.uniform_(1, 16).log_()
