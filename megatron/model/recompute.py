"""Activation checkpointing, and where the inputs that it keeps are stored."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from megatron.backends import backend_of
from megatron.config import ParallelConfig
from megatron.mpu import ALONE, Axis


class Recompute:
    """Runs a function now, keeping only its inputs, and again during the backward pass."""

    def __init__(self, config: ParallelConfig, tensor_axis: Axis) -> None:
        # Sequence parallelism has split the inputs already.
        splits = config.partition_activations and not config.sequence_parallel
        self.axis = tensor_axis if splits else ALONE
        self.on_host = config.checkpoint_in_cpu

    def __call__(self, function: Callable[..., Any], *inputs: Tensor) -> Any:
        with saved_tensors_hooks(self._store, self._fetch):
            # The blocks seed their own dropout.
            return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)

    def _store(self, x: Tensor) -> Callable[[], Tensor]:
        shape, device = x.shape, x.device
        axis = self.axis if x.numel() and x.numel() % self.axis.size == 0 else ALONE
        kept = x.detach()
        if axis.size > 1:
            kept = kept.flatten().chunk(axis.size)[axis.rank].clone()
        if self.on_host and backend_of(device.type).pins_memory:
            kept = kept.to("cpu", non_blocking=True)
        return lambda: axis.gather(kept.to(device, non_blocking=True)).view(shape)

    @staticmethod
    def _fetch(stored: Callable[[], Tensor]) -> Tensor:
        return stored()
