"""Loss scaling, which keeps fp16 gradients in range."""

from dataclasses import dataclass

import torch
from torch import Tensor

from megatron.config import PrecisionConfig


@dataclass(frozen=True)
class LossScaleState:
    scale: float
    clean_steps: int
    """Steps since the last overflow or doubling."""
    hysteresis: int
    """Overflows to go before the scale halves."""


class LossScaler:
    """The loss scale. It is dynamic for fp16 without a fixed `loss_scale`, and 1 outside fp16."""

    scale: Tensor
    _clean_steps: Tensor
    _hysteresis: Tensor

    def __init__(self, precision: PrecisionConfig, device: torch.device) -> None:
        self._config = config = precision.fp16
        self._device = device
        self._adapts = precision.compute == "fp16" and not config.loss_scale
        scale = config.loss_scale or 2.0**config.initial_scale_power
        self._set(LossScaleState(scale if precision.compute == "fp16" else 1, 0, config.hysteresis))

    def update(self, overflowed: Tensor) -> None:
        if not self._adapts:
            return
        config = self._config
        clean_steps = torch.where(overflowed, 0, self._clean_steps + 1)
        grows = clean_steps >= config.loss_scale_window
        shrinks = overflowed & (self._hysteresis <= 1)
        halved = (self.scale / 2).clamp(min=config.min_loss_scale)
        self.scale = torch.where(shrinks, halved, torch.where(grows, self.scale * 2, self.scale))
        self._clean_steps = torch.where(grows, 0, clean_steps)
        left = (self._hysteresis - overflowed.long()).clamp(min=1)
        self._hysteresis = torch.where(grows, config.hysteresis, left)

    def state(self) -> LossScaleState | None:
        if not self._adapts:
            return None
        return LossScaleState(float(self.scale), int(self._clean_steps), int(self._hysteresis))

    def restore(self, state: LossScaleState | None) -> None:
        if state and self._adapts:
            self._set(state)

    def _set(self, state: LossScaleState) -> None:
        self.scale = torch.tensor(state.scale, dtype=torch.float32, device=self._device)
        self._clean_steps = torch.tensor(state.clean_steps, device=self._device)
        self._hysteresis = torch.tensor(state.hysteresis, device=self._device)
