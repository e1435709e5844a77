"""Optimizers that keep less state than AdamW: 8-bit Adam and Lion."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.adamw import adamw

_BLOCK = 256


class Quantized:
    """A tensor in one byte a value: its block's largest magnitude times a power of the code."""

    def __init__(self, values: Tensor, signed: bool) -> None:
        self.shape = values.shape
        self.signed = signed
        # The second moment is a square, so it spans more orders of magnitude.
        self._levels, self._power, dtype = (127, 3, torch.int8) if signed else (255, 5, torch.uint8)
        blocks = F.pad(values.flatten(), (0, -values.numel() % _BLOCK)).view(-1, _BLOCK)
        self.scales = blocks.abs().amax(1, keepdim=True)
        ratios = (blocks.abs() / self.scales).nan_to_num_(0)
        codes = ratios.pow_(1 / self._power).mul_(self._levels).round_()
        # A second moment that rounded to 0 would make the update explode.
        self.codes = (codes if signed else codes.clamp_(min=1)).mul_(blocks.sign()).to(dtype)

    def decode(self) -> Tensor:
        blocks = (self.codes / self._levels).pow_(self._power).mul_(self.scales)
        return blocks.flatten()[: self.shape.numel()].view(self.shape)


class Adam8bit(torch.optim.Optimizer):
    """AdamW with moments of one byte each.

    The codes of bitsandbytes and torchao change when a moment is decoded and encoded again, so with
    them a checkpoint could be exact or free of the layout, but not both.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                first, second = (
                    state[key].decode() if state else torch.zeros_like(weight)
                    for key in ("exp_avg", "exp_avg_sq")
                )
                step = state.setdefault("step", weight.new_zeros(()))
                adamw(
                    *([weight], [weight.grad], [first], [second], [], [step]),
                    fused=True,
                    amsgrad=False,
                    maximize=False,
                    beta1=group["betas"][0],
                    beta2=group["betas"][1],
                    **{key: group[key] for key in ("lr", "eps", "weight_decay")},
                )
                state["exp_avg"] = Quantized(first, signed=True)
                state["exp_avg_sq"] = Quantized(second, signed=False)


class Lion(torch.optim.Optimizer):
    """Lion (Chen et al., 2023): steps of fixed size along the sign of a momentum."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            lr, (direction_beta, momentum_beta) = group["lr"], group["betas"]
            for weight in group["params"]:
                state = self.state[weight]
                if not state:
                    state["exp_avg"] = torch.zeros_like(weight)
                direction = torch.lerp(weight.grad, state["exp_avg"], direction_beta).sign_()
                weight.mul_(1 - lr * group["weight_decay"]).add_(direction, alpha=-lr)
                state["exp_avg"].lerp_(weight.grad, 1 - momentum_beta)
