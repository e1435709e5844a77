"""Callbacks: the work that a run does around its steps. A plugin needs only these names."""

from megatron.config.callbacks import CallbackSpec
from megatron.config.registry import register
from megatron.training.trainer import Callback, Trainer

__all__ = ["Callback", "CallbackSpec", "Trainer", "register"]
