"""The step of a `torch.optim.AdamW`, made by the Triton kernel on that optimizer's own state."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from megatron.fused_kernels.adamw_triton import AdamWLaunch, Operands
from megatron.optim.schedule import scaled_rate


class OnePassAdamW:
    def __init__(self, optimizer: torch.optim.Optimizer, copies: dict[Tensor, Tensor]) -> None:
        self._state = optimizer.state
        self.copies: dict[Tensor, Tensor] = {}
        """The compute copies that a step refreshes."""
        self._launches: list[tuple[AdamWLaunch, list[Tensor], dict[str, Any]]] = []
        for group in optimizer.param_groups:
            by_copy_dtype: dict[torch.dtype | None, list[Tensor]] = defaultdict(list)
            for weight in group["params"]:
                copy, dtype = copies.get(weight), None
                if copy is not None and copy.device == weight.device:
                    self.copies[weight], dtype = copy, copy.dtype
                by_copy_dtype[dtype].append(weight)
            for dtype, weights in by_copy_dtype.items():
                launch = AdamWLaunch([w.numel() for w in weights], dtype, weights[0].device)
                self._launches.append((launch, weights, group))

    def step(self, rate: Tensor, step: Tensor, divisor: Tensor, skip: Tensor) -> None:
        for launch, weights, group in self._launches:
            operands = list(map(self._operands, weights))
            launch(operands, group, scaled_rate(rate, group), step, divisor, skip)

    def _operands(self, weight: Tensor) -> Operands:
        state = self._state[weight]
        if not state:
            state.update(exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
        assert weight.grad is not None
        return Operands(
            weight, weight.grad, state["exp_avg"], state["exp_avg_sq"], self.copies.get(weight)
        )
