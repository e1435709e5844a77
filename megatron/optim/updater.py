"""`Updater`, which steps one set of weights, and its implementation over `torch.optim`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor

from megatron.backends import backend_of
from megatron.config import OptimConfig
from megatron.config.optim.specs import OptimizerSpec
from megatron.errors import UserError
from megatron.fused_kernels import runs_triton
from megatron.optim.low_memory import Quantized
from megatron.optim.one_pass_adamw import MOMENTS, OnePassAdamW, PlainAdamW, scaled_rate

ReadState = Callable[[Tensor], dict[str, Tensor]]
"""Gives what `state_of(weight)` gave, in tensors that the caller may keep."""


class Updater(ABC):
    """Updates fp32 master weights from their `grad`, and holds their optimizer state."""

    copied: Container[Tensor] = ()
    """The weights whose compute copies `step` refreshes itself."""

    @abstractmethod
    def step(self, rate: Tensor, step: Tensor, divisor: Tensor, skip: Tensor) -> None:
        """Apply the gradients divided by `divisor`, unless `skip`. All four are device scalars.

        `rate` is the schedule's, in fp64, before any `lr_scale`. `step` counts from 1.
        """

    @abstractmethod
    def state_of(self, weight: Tensor) -> dict[str, Tensor]:
        """A weight's state without the step count. Empty for another updater's weight."""

    @abstractmethod
    def restore(self, steps: int, read: ReadState) -> None:
        """Load state that has seen `steps` steps."""


class TorchUpdater(Updater):
    """Runs a `torch.optim.Optimizer` on plain local tensors, with AdamW in one pass if possible."""

    def __init__(
        self,
        spec: OptimizerSpec,
        config: OptimConfig,
        groups: list[dict[str, Any]],
        device: torch.device,
        split: bool,
        copies: dict[Tensor, Tensor],
    ) -> None:
        self._inner = inner = construct(spec, groups, None, config.lr, config.weight_decay)
        for group in inner.param_groups:
            if isinstance(group.get("eps"), float):
                group["eps"] *= group.get("eps_scale", 1)
        self._is_fused = isinstance(inner, torch.optim.AdamW) and inner.defaults["fused"]
        is_adamw = type(inner) is torch.optim.AdamW
        is_plain = is_adamw and not backend_of(device.type).has_fused_adamw
        self._probe = probe(spec, torch.device("cpu") if is_plain else device, split)
        self._template: dict[str, Any] = next(iter(self._probe.state.values()), {})
        self._one_pass: OnePassAdamW | PlainAdamW | None = None
        has_options = inner.defaults.get("amsgrad") or inner.defaults.get("maximize")
        if is_plain:
            self._one_pass = PlainAdamW(inner)
            self._template = dict.fromkeys(MOMENTS, torch.zeros((), device=device))
        elif is_adamw and self._is_fused and not has_options and runs_triton(device.type):
            self._one_pass = OnePassAdamW(inner, copies)
            self.copied = self._one_pass.copies

    def step(self, rate: Tensor, step: Tensor, divisor: Tensor, skip: Tensor) -> None:
        groups = self._inner.param_groups
        if self._one_pass:
            self._one_pass.step(rate, step, divisor, skip)
        elif self._is_fused:
            for group in groups:
                group["lr"] = scaled_rate(rate, group).float()
            # The fused kernel reads these two, as it does under `torch.amp.GradScaler`.
            vars(self._inner).update(grad_scale=divisor, found_inf=skip.float())
            self._inner.step()
        elif not skip:
            host_rate = float(rate)
            for group in groups:
                group["lr"] = scaled_rate(host_rate, group)
            # Under LoRA, a pipeline rank may have nothing to train.
            if gradients := [w.grad for group in groups for w in group["params"]]:
                torch._foreach_div_(gradients, divisor)
            self._inner.step()

    def state_of(self, weight: Tensor) -> dict[str, Tensor]:
        state = self._inner.state.get(weight, {})
        return {key: _as_tensor(value) for key, value in state.items() if key != "step"}

    def restore(self, steps: int, read: ReadState) -> None:
        for group in self._inner.param_groups:
            if "step" in self._probe.param_groups[0]:  # Apex counts by group
                group["step"] = _like(self._probe.param_groups[0]["step"], torch.tensor(steps))
            for weight in group["params"]:
                stored = read(weight)
                if "step" in self._template:
                    stored["step"] = torch.tensor(steps)
                if weight.ndim == 2 and stored.keys() != self._template.keys():  # as the probe's
                    raise UserError(
                        f"the optimizer keeps {sorted(self._template)}, but the checkpoint has "
                        f"{sorted(stored)}. Restore optimizer.params, or load the checkpoint with "
                        "no_load_optim: true and a new save folder."
                    )
                self._inner.state[weight] = {
                    key: _like(self._template.get(key, weight), value)
                    for key, value in stored.items()
                }


def _as_tensor(value: Tensor | Quantized | float) -> Tensor:
    if isinstance(value, Quantized):
        return value.decode()
    return value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)


def _like(example: Any, stored: Tensor) -> Any:
    if isinstance(example, Quantized):
        return Quantized(stored, example.signed)
    if not isinstance(example, Tensor):
        return type(example)(stored.item())
    return stored.to(example)


def check_optimizer(config: OptimConfig, device: torch.device, split: bool) -> None:
    """Refuse an unusable optimizer. With `split`, each rank has only shards of the weights."""
    for spec in config.optimizer_specs:
        if not spec.gathers_matrices:
            probe(spec, device, split)


def probe(spec: OptimizerSpec, device: torch.device, split: bool) -> torch.optim.Optimizer:
    """The optimizer after a step on a small matrix."""
    generator = torch.Generator().manual_seed(0)
    weight, gradient = torch.randn(2, 4, 6, generator=generator).to(device)
    whole, parts = [weight.clone()], [part.clone() for part in weight.chunk(2)]
    stepped = construct(spec, [{"params": whole}], [gradient])
    if split and not spec.is_elementwise:
        construct(spec, [{"params": parts}], list(gradient.chunk(2)))
        if not torch.allclose(torch.cat(parts), whole[0], rtol=1e-6, atol=0):
            raise UserError(
                f"optimizer.type: {spec.type} does not update each weight on its own, "
                "so its result would depend on the layout. It needs model_parallel_size: 1 and "
                "zero_optimization.stage: 0."
            )
    if spec.takes("norm"):
        construct(spec, [{"params": [weight[0].clone()]}], [gradient[0]])
    return stepped


def construct(
    spec: OptimizerSpec,
    groups: list[dict[str, Any]],
    gradients: list[Tensor] | None = None,
    lr: float = 0.1,
    weight_decay: float = 0.1,
) -> torch.optim.Optimizer:
    """Build the optimizer. With `gradients` for the first group, also take a step."""
    try:
        optimizer = spec.build([{"lr": lr, "weight_decay": weight_decay} | g for g in groups], lr)
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise UserError(f"{spec.label}: build must return a torch.optim.Optimizer")
        if gradients:
            for weight, gradient in zip(groups[0]["params"], gradients, strict=True):
                weight.grad = gradient.clone()
            optimizer.step()
    except (TypeError, ValueError, RuntimeError, IndexError) as error:
        raise UserError(
            f"optimizer: {spec.type} does not work with optimizer.params "
            f"({', '.join(spec.params) or 'none'}): {error}"
        ) from None
    return optimizer
