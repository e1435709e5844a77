"""Optimizers, the learning-rate schedule and loss scaling. A plugin subclasses `OptimizerSpec`."""

from megatron.config.optim.specs import OptimizerSpec
from megatron.config.registry import register
from megatron.optim.loss_scale import LossScaler, LossScaleState
from megatron.optim.optimizer import Optimizer, learning_rate
from megatron.optim.updater import Updater, check_optimizer

__all__ = [
    "LossScaleState",
    "LossScaler",
    "Optimizer",
    "OptimizerSpec",
    "Updater",
    "check_optimizer",
    "learning_rate",
    "register",
]
