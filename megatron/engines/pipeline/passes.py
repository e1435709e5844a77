"""A step's forward and backward passes on a pipeline rank."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from megatron import mpu
from megatron.engines.pipeline.schedules import Work
from megatron.engines.sharded_model import ShardedModel
from megatron.model import Context


class Pipeline:
    def __init__(self, model: ShardedModel) -> None:
        assert model.zero is not None
        self._zero = model.zero
        self._p2p = model.p2p
        self._splits_backward = model.module.stages.splits_backward
        # Both by stage and micro-batch.
        self._graphs: dict[tuple[int, int], tuple[Tensor | None, GradientEdge]] = {}
        self._weight_matmuls: dict[tuple[int, int], list[Callable[[], None]]] = {}

    def run(self, contexts: list[Context]) -> None:
        def compute(work: Work, received: Tensor | None) -> Tensor | None:
            context = contexts[work.micro_batch]
            if work.kind == "F":
                return self._forward(work, received, context)
            if work.kind == "W":
                for product in self._weight_matmuls.pop((work.stage, work.micro_batch)):
                    product()
                return None
            # A gradient is not whole while weight products may be waiting.
            self._zero.before_backward(context is contexts[-1] and not self._splits_backward)
            return self._backward(work, context.gradient_scale if received is None else received)

        self._p2p.run(contexts, compute)

    def _forward(self, work: Work, x: Tensor | None, context: Context) -> Tensor:
        y = self._p2p.run_stage(work.stage, x if x is None else x.requires_grad_(), context)
        # The backward pass needs the output's place in the graph, and not its values.
        self._graphs[work.stage, work.micro_batch] = x, get_gradient_edge(y)
        return y

    def _backward(self, work: Work, gradient: Tensor | None) -> Tensor | None:
        x, output = self._graphs.pop((work.stage, work.micro_batch))
        if work.kind == "B":
            torch.autograd.backward([output], gradient)
        else:
            # PyTorch's own split would run a compiled block's whole backward pass twice.
            with mpu.deferred_weight_gradients() as products:
                torch.autograd.backward([output], gradient)
            self._weight_matmuls[work.stage, work.micro_batch] = products
        return None if x is None else x.grad
