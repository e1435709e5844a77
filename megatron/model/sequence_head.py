"""Until `transformer.py` calls `build_head`."""

from megatron.model.head import SequenceHead

__all__ = ["SequenceHead"]
