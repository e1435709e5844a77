"""The one train loop, and what it reports."""

from megatron.training.loop import pretrain

__all__ = ["pretrain"]
