"""FP8 copies of the blocks' weights, cast once a step."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from megatron.backends import backend_of
from megatron.model import Transformer
from megatron.model.ffn.moe.experts import Experts
from megatron.mpu.fp8 import Fp8Weight
from megatron.mpu.layers import ParallelLinear, WeightedLayer


class Fp8Weights:
    """Casts a module's weights just before it runs, when ZeRO has gathered them.

    A copy is reused only inside `unchanged`, so no update, load or rollback can leave one stale.
    Copies keep their addresses, for CUDA graphs.
    """

    def __init__(self, model: Transformer, device: torch.device, compiles: bool) -> None:
        self._cast = backend_of(device.type).compile(_cast_into) if compiles else _cast_into
        self._layers: dict[nn.Module, list[WeightedLayer]] = {}
        self._fresh: set[nn.Module] | None = None
        for block in model.blocks:
            self._layers[block] = [m for m in block.modules() if isinstance(m, ParallelLinear)]
            # FSDP gathers the experts apart from their block.
            self._layers |= {m: [m] for m in block.modules() if isinstance(m, Experts)}
        for module in self._layers:
            module.register_forward_pre_hook(lambda module, _: self._refresh(module))

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Reuse the copies within this block, in which the weights must not change."""
        self._fresh = set()
        try:
            yield
        finally:
            self._fresh = None

    def refresh_all(self) -> None:
        """Cast all weights now, for passes that run no hooks."""
        for module in self._layers:
            self._refresh(module)

    def _refresh(self, module: nn.Module) -> None:
        if not module.training or module in (self._fresh or ()):
            return
        for layer in self._layers[module]:
            for name, weight in layer.fp8_matrices().items():
                if name not in layer.fp8_weights:
                    layer.fp8_weights[name] = Fp8Weight.empty_like(weight)
                # `.data`, since a pass that is still on its way may have saved the copy.
                with torch.no_grad():
                    self._cast(weight.data, *(part.data for part in layer.fp8_weights[name]))
        if self._fresh is not None:
            self._fresh.add(module)


def _cast_into(weight: Tensor, *parts: Tensor) -> None:
    for part, values in zip(parts, Fp8Weight.of(weight), strict=True):
        part.copy_(values)
