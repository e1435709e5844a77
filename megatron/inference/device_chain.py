"""Pipeline stages on several devices of one process, as one model."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megatron.config import Config
from megatron.config.pipeline import Stages
from megatron.engines import ShardedModel
from megatron.engines.pipeline.p2p import PipelineP2P
from megatron.model import Context, Transformer
from megatron.model.context import Layer
from megatron.model.sequential import SequentialWrapper
from megatron.mpu import Mesh, TensorParallel


class DeviceChain(ShardedModel):
    """A model for inference, with inputs and outputs on the head's device: logits never move."""

    def __init__(self, config: Config, stages: Sequence[ShardedModel]) -> None:
        last = stages[-1]
        self.config, self.vocab_size, self.mesh = config, last.vocab_size, Mesh()
        self.device, self.dtype = last.device, last.dtype
        self.compiled, self.attention_backend, self.zero = False, last.attention_backend, None
        self.module = _Chain(stages)
        self.p2p = PipelineP2P(self.module, self.mesh, self.dtype)
        self.parameters = {s: weight for stage in stages for s, weight in stage.parameters.items()}


class _Chain(Transformer):
    """A transformer whose layers are the stages."""

    def __init__(self, stages: Sequence[ShardedModel]) -> None:
        SequentialWrapper.__init__(self, map(_OnDevice, stages), 0, lambda run, *x: run(*x))
        self.stages, self.chunks = Stages(), {0: slice(None)}
        self.parallel = self._training_parallel = TensorParallel()
        self.eval()

    def begin(self, x: Any, labels: Tensor | None, context: Context | None) -> tuple[Any, Context]:
        """Leave the context as it is, since each stage fills in its own."""
        return x, context or Context(x, labels)


class _OnDevice(Layer):
    def __init__(self, stage: ShardedModel) -> None:
        super().__init__()
        self.stage, self.device = stage.module, stage.device

    def forward(self, x: Tensor, context: Context) -> Tensor:
        moved = copy.copy(context)
        for name, value in vars(context).items():
            if isinstance(value, Tensor):
                setattr(moved, name, value.to(self.device))
        # Triton launches its kernels on the current device, wherever their tensors are.
        with torch.accelerator.device_index(self.device.index):
            return self.stage(x.to(self.device), context=moved)
