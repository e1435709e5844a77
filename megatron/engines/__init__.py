"""The engines that run a training step: forward and backward passes, ZeRO and the update."""

from megatron.config import Schedule
from megatron.engines.batch import Batch
from megatron.engines.sharded_model import ShardedModel
from megatron.engines.torch_engine import StepResult, TorchEngine
from megatron.engines.xla_engine import XlaEngine

__all__ = ["Batch", "ShardedModel", "StepResult", "TorchEngine", "engine_for"]


def engine_for(model: ShardedModel, schedule: Schedule) -> TorchEngine:
    return (XlaEngine if model.device.type == "xla" else TorchEngine)(model, schedule)
