"""Hugging Face models, read and written without `transformers`. See docs/huggingface.md."""

from megatron.checkpoint.huggingface.checkpoint import HuggingFaceCheckpoint

__all__ = ["HuggingFaceCheckpoint"]
