"""A plugin optimizer: Signum on the hidden matrices, and AdamW on the rest."""

import torch
from pydantic import Field

from megatron.optim import OptimizerSpec, register


@register("signum")
class SignumSpec(OptimizerSpec):
    momentum: float = Field(0.9, ge=0, lt=1)

    def takes(self, role):
        return role == "matrix"

    @property
    def state_bytes(self):
        return 4

    def build(self, groups, lr):
        return Signum(groups, {"momentum": self.momentum})


class Signum(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                average = self.state[weight].setdefault("average", torch.zeros_like(weight))
                average.lerp_(weight.grad, 1 - group["momentum"])
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(average.sign(), alpha=group["lr"])
