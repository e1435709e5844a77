"""Until its callers import `megatron.model.packing`."""

from megatron.model.packing import for_any_length

__all__ = ["for_any_length"]
