"""The learning rate as a function of the updates applied."""

import math

import torch
from torch import Tensor

from megatron.config import Schedule

_HALVING_RATE = 0.693  # GPT-NeoX's ln 2


def learning_rate(schedule: Schedule, updates: Tensor) -> Tensor:
    """In tensors, because only the device knows at once whether a step was skipped."""
    n = updates.double()
    peak, floor = schedule.lr, schedule.min_lr
    warmup, length = schedule.warmup_iters, schedule.lr_decay_iters
    progress = (n - warmup) / max(length - warmup, 1e-9)
    match schedule.lr_decay_style:
        case "linear":
            rate = peak * (1 - progress)
        case "cosine":
            rate = floor + (peak - floor) * (1 + torch.cos(math.pi * progress.clamp(max=1))) / 2
        case "exponential":
            rate = peak * torch.exp(-_HALVING_RATE * progress)
        case "wsd":
            rate = floor + (peak - floor) * ((length - n) / schedule.wsd_decay_iters).clamp(max=1)
        case "constant":
            rate = torch.full_like(n, peak)
    rate = rate.clamp(min=floor)
    if not warmup:
        return rate
    return torch.where(n <= warmup, peak * (n.clamp(min=1) / warmup).clamp(max=1), rate)
