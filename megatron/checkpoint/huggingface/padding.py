"""Until its callers import `megatron.checkpoint.huggingface.heads`."""

from megatron.checkpoint.huggingface.heads import WithVocabulary, padding_id

__all__ = ["WithVocabulary", "padding_id"]
