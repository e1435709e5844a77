"""The train loop, its callbacks and its logs."""

from megatron.training.loop import pretrain

__all__ = ["pretrain"]
