"""Embeddings from a model of any task."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megatron.config.task import TaskConfig
from megatron.engines import ShardedModel
from megatron.engines.outputs import sequence_outputs
from megatron.model.head import SequenceHead
from megatron.tasks import task_of


def embeddings(model: ShardedModel, sequences: Sequence[Sequence[int]]) -> Tensor:
    """Embed with a model that is whole in this process, by swapping its head for the call."""
    layers: Any = next(module for module in model.module.modules() if hasattr(module, "head"))
    own = layers.head
    with torch.device("meta"):
        head = SequenceHead(
            model.config.model,
            task_of(TaskConfig.model_validate({"task": "embedding"})),
            own.parallel,
        )
    head.norm, layers.head = own.norm, head
    try:
        return sequence_outputs(model, sequences)
    finally:
        layers.head = own
