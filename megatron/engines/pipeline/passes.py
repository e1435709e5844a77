"""A step's forward and backward passes on a pipeline rank."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from megatron import mpu
from megatron.engines.pipeline.p2p import PipelineP2P
from megatron.engines.pipeline.schedules import Work
from megatron.engines.zero import Zero
from megatron.model import Context
from megatron.model.head import Loss


class Pipeline:
    """Runs this rank's passes in the order of the pipeline schedule."""

    def __init__(self, zero: Zero, p2p: PipelineP2P, splits_backward: bool) -> None:
        self._zero = zero
        self._p2p = p2p
        self._splits_backward = splits_backward
        # Both by stage and micro-batch.
        self._graphs: dict[tuple[int, int], tuple[Tensor | None, GradientEdge]] = {}
        self._weight_matmuls: dict[tuple[int, int], list[Callable[[], None]]] = {}

    def run(self, contexts: list[Context]) -> list[list[Tensor]]:
        """Return each micro-batch's `Loss.reported`, on the rank that has the head."""
        losses: list[list[Tensor]] = []

        def compute(work: Work, received: Tensor | None) -> Tensor | None:
            context = contexts[work.micro_batch]
            if work.kind == "F":
                return self._forward(work, received, context, losses)
            if work.kind == "W":
                for matmul in self._weight_matmuls.pop((work.stage, work.micro_batch)):
                    matmul()
                return None
            # A gradient is incomplete while weight-gradient matmuls may be pending.
            self._zero.before_backward(context is contexts[-1] and not self._splits_backward)
            return self._backward(work, context.gradient_scale if received is None else received)

        self._p2p.run(contexts, compute)
        return losses

    def _forward(
        self, work: Work, x: Tensor | None, context: Context, losses: list[list[Tensor]]
    ) -> Tensor:
        y = self._p2p.run_stage(work.stage, x if x is None else x.requires_grad_(), context)
        if isinstance(y, Loss):
            losses.append(y.reported())
            y = y.total
        # The backward pass needs the output's node in the graph, and not its values.
        self._graphs[work.stage, work.micro_batch] = x, get_gradient_edge(y)
        return y

    def _backward(self, work: Work, gradient: Tensor | None) -> Tensor | None:
        x, output = self._graphs.pop((work.stage, work.micro_batch))
        if work.kind == "B":
            torch.autograd.backward([output], gradient)
        else:
            # PyTorch's own split would run a compiled block's whole backward pass twice.
            with mpu.deferred_weight_gradients() as matmuls:
                torch.autograd.backward([output], gradient)
            self._weight_matmuls[work.stage, work.micro_batch] = matmuls
        return None if x is None else x.grad
