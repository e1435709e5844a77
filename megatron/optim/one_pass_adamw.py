"""Two implementations of the step of a `torch.optim.AdamW`, on that optimizer's own state."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from megatron.errors import UserError

MOMENTS = ("exp_avg", "exp_avg_sq")


def scaled_rate(rate: Any, group: dict[str, Any]) -> Any:
    """A parameter group's share of the schedule's rate. The usual scale of 1 launches no kernel."""
    return rate if group.get("lr_scale", 1) == 1 else rate * group["lr_scale"]


class OnePassAdamW:
    """The step as one Triton kernel, which also refreshes the compute copies."""

    def __init__(self, optimizer: torch.optim.Optimizer, copies: dict[Tensor, Tensor]) -> None:
        from megatron.fused_kernels import adamw_triton  # needs Triton

        self._state, self._kernel = optimizer.state, adamw_triton
        self.copies: dict[Tensor, Tensor] = {}
        """The compute copies that a step refreshes."""
        self._launches: list[tuple[Any, list[Tensor], dict[str, Any]]] = []
        for group in optimizer.param_groups:
            by_copy_dtype: dict[torch.dtype | None, list[Tensor]] = defaultdict(list)
            for weight in group["params"]:
                copy, dtype = copies.get(weight), None
                if copy is not None and copy.device == weight.device:
                    self.copies[weight], dtype = copy, copy.dtype
                by_copy_dtype[dtype].append(weight)
            for dtype, weights in by_copy_dtype.items():
                sizes = [weight.numel() for weight in weights]
                launch = adamw_triton.AdamWLaunch(sizes, dtype, weights[0].device)
                self._launches.append((launch, weights, group))

    def step(self, rate: Tensor, step: Tensor, divisor: Tensor, skip: Tensor) -> None:
        for launch, weights, group in self._launches:
            operands = list(map(self._operands, weights))
            launch(operands, group, scaled_rate(rate, group), step, divisor, skip)

    def _operands(self, weight: Tensor) -> Any:
        state = self._state[weight]
        if not state:
            state.update(exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
        assert weight.grad is not None
        return self._kernel.Operands(
            weight, weight.grad, state["exp_avg"], state["exp_avg_sq"], self.copies.get(weight)
        )


class PlainAdamW:
    """The step in plain operators, for devices without PyTorch's fused kernel.

    The scalars are tensors and the state exists from the start, so every step traces the same
    graph. PyTorch's `capturable` step would give NaN at a rate of 0.
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        for option in ("amsgrad", "maximize"):
            if optimizer.defaults[option]:
                raise UserError(f"optimizer.params: {option} does not work on this device")
        self._optimizer = optimizer
        for group in optimizer.param_groups:
            for weight in group["params"]:
                optimizer.state[weight] = {key: torch.zeros_like(weight) for key in MOMENTS}

    def step(self, rate: Tensor, step: Tensor, divisor: Tensor, skip: Tensor) -> None:
        for group in self._optimizer.param_groups:
            (beta1, beta2), lr = group["betas"], scaled_rate(rate, group)
            kept = (1 - lr * group["weight_decay"]).float()
            size = (lr / (1 - beta1 ** step.double())).float()
            root = (1 - beta2 ** step.double()).sqrt().float()
            for weight in group["params"]:
                olds = [weight, *(self._optimizer.state[weight][key] for key in MOMENTS)]
                gradient = weight.grad / divisor
                first = olds[1] + (gradient - olds[1]) * (1 - beta1)
                second = olds[2] * beta2 + gradient * gradient * (1 - beta2)
                stepped = weight * kept - size * first / (second.sqrt() / root + group["eps"])
                for old, new in zip(olds, (stepped, first, second), strict=True):
                    old.copy_(torch.where(skip, old, new))
