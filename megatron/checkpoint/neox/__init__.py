"""GPT-NeoX's checkpoints, read in place. See docs/neox-checkpoints.md."""

from megatron.checkpoint.neox.checkpoint import NeoxCheckpoint

__all__ = ["NeoxCheckpoint"]
