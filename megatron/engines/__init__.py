"""How a step runs."""

from megatron.engines.batch import Batch
from megatron.engines.sharded_model import ShardedModel
from megatron.engines.torch_engine import StepResult, TorchEngine

__all__ = ["Batch", "ShardedModel", "StepResult", "TorchEngine"]
