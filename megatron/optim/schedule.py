"""The learning rate as a function of the updates applied."""

import math
from typing import Any

import torch
from torch import Tensor

from megatron.config import Schedule

_HALVING_RATE = 0.693  # GPT-NeoX's ln 2


def scaled_rate(rate: Any, group: dict[str, Any]) -> Any:
    """A parameter group's share of the schedule's rate. The usual scale of 1 launches no kernel."""
    return rate if group.get("lr_scale", 1) == 1 else rate * group["lr_scale"]


def learning_rate(schedule: Schedule, updates: Tensor) -> Tensor:
    """The rate after `updates`. It is a tensor: only the device knows which steps it skipped."""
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
