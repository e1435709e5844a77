"""Until its callers import `megatron.engines.pipeline.p2p`."""

from megatron.engines.pipeline.p2p import XlaPipelineP2P

__all__ = ["XlaPipelineP2P"]
