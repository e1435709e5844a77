"""Until its callers import `megatron.engines.batch`."""

from megatron.engines.batch import MicroBatch, PackedBatch

__all__ = ["MicroBatch", "PackedBatch"]
