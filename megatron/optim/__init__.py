"""Optimizers, the learning-rate schedule and loss scaling. None of it waits for the device."""

from megatron.optim.loss_scale import LossScaler, LossScaleState
from megatron.optim.optimizer import Optimizer
from megatron.optim.probe import check_optimizer
from megatron.optim.schedule import learning_rate

__all__ = ["LossScaleState", "LossScaler", "Optimizer", "check_optimizer", "learning_rate"]
