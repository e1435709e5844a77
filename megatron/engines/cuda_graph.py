"""The `cuda_graphs` key: a micro-batch's forward and backward passes as one CUDA graph."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from megatron.backends import backend_of
from megatron.config.task import Objective
from megatron.engines.fp8_weights import Fp8Weights
from megatron.engines.zero import ResidentZero
from megatron.model import Context


class CudaGraph:
    """Captures and replays a micro-batch. Only its inputs are copied, as weights never move."""

    def __init__(self, zero: ResidentZero, fp8_weights: Fp8Weights | None) -> None:
        self._zero = zero
        self._fp8_weights = fp8_weights
        self._inputs: list[Tensor] = []
        self._replay: Callable[[], Tensor] | None = None

    def run_micro_batch(self, model: nn.Module, context: Context) -> list[Tensor]:
        """Return `Loss.reported`. No gradient reduction starts here, as it would be captured."""
        assert context.labels is not None and context.gradient_scale is not None
        inputs = [context.tokens, context.labels, context.gradient_scale]
        self._zero.await_weights()
        if self._fp8_weights:
            self._fp8_weights.refresh_all()
        if self._replay and inputs[0].shape == self._inputs[0].shape:
            for fixed, given in zip(self._inputs, inputs, strict=True):
                fixed.copy_(given)
            loss = self._replay()
        else:
            self._inputs, self._replay = [given.clone() for given in inputs], None
            backend = backend_of(context.tokens.device.type)
            loss, self._replay = backend.run_and_record(lambda: self._run(model, context.objective))
        return list(loss.clone())

    def _run(self, model: nn.Module, objective: Objective | None) -> Tensor:
        tokens, labels, scale = self._inputs
        context = Context(tokens, labels, gradient_scale=scale)
        context.objective = objective
        return torch.stack(self._zero.run_micro_batch(model, context, is_last=False).reported())
