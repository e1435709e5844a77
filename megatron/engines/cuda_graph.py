"""`cuda_graphs`: a micro-batch's forward and backward passes, launched as one piece."""

from collections.abc import Callable

from torch import Tensor, nn

from megatron.backends import backend_of
from megatron.engines.fp8_weights import Fp8Weights
from megatron.engines.zero import ResidentZero
from megatron.model import Context


class CudaGraph:
    """Weights and gradients never move, so only the inputs need copying to fixed places."""

    def __init__(self, zero: ResidentZero, fp8_weights: Fp8Weights | None) -> None:
        self._zero = zero
        self._fp8_weights = fp8_weights
        self._inputs: list[Tensor] = []
        self._replay: Callable[[], Tensor] | None = None

    def run_micro_batch(self, model: nn.Module, context: Context, is_last: bool) -> None:
        """No sum over the replicas starts here, since it would be recorded too."""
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
            loss, self._replay = backend.run_and_record(lambda: self._run(model))
        context.cross_entropies.append(loss.clone())

    def _run(self, model: nn.Module) -> Tensor:
        tokens, labels, scale = self._inputs
        context = Context(tokens, labels, gradient_scale=scale)
        self._zero.run_micro_batch(model, context, is_last=False)
        return context.cross_entropies[0]
