"""The step of a `torch.optim.AdamW` in plain operators, for devices without its fused kernel.

The rate, the step count and the flag to skip are tensors, and the state exists from the start, so
every step traces the same graph. PyTorch's `capturable` step would give NaN at a rate of 0.
"""

import torch
from torch import Tensor

from megatron.errors import UserError
from megatron.optim.schedule import scaled_rate

MOMENTS = ("exp_avg", "exp_avg_sq")


class PlainAdamW:
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        for option in ("amsgrad", "maximize"):
            if optimizer.defaults[option]:
                raise UserError(f"optimizer.params: {option} does not work on this device")
        self._optimizer = optimizer
        for group in optimizer.param_groups:
            for weight in group["params"]:
                optimizer.state[weight] = {key: torch.zeros_like(weight) for key in MOMENTS}

    def step(self, rate: Tensor, step: Tensor, divisor: Tensor, skip: Tensor) -> None:
        for group in self._optimizer.param_groups:
            (beta1, beta2), lr = group["betas"], scaled_rate(rate, group)
            kept = (1 - lr * group["weight_decay"]).float()
            size = (lr / (1 - beta1 ** step.double())).float()
            root = (1 - beta2 ** step.double()).sqrt().float()
            for weight in group["params"]:
                olds = [weight, *(self._optimizer.state[weight][key] for key in MOMENTS)]
                gradient = weight.grad / divisor
                first = olds[1] + (gradient - olds[1]) * (1 - beta1)
                second = olds[2] * beta2 + gradient * gradient * (1 - beta2)
                stepped = weight * kept - size * first / (second.sqrt() / root + group["eps"])
                for old, new in zip(olds, (stepped, first, second), strict=True):
                    old.copy_(torch.where(skip, old, new))
