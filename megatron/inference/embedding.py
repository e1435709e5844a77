"""Until its callers import `megatron.inference.prediction`."""

from megatron.inference.prediction import embeddings

__all__ = ["embeddings"]
