"""The update of a rank's master weights, and the state that checkpoints keep of it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from megatron.backends import backend_of, readable
from megatron.config import OptimConfig, Schedule
from megatron.errors import UserError
from megatron.fused_kernels import runs_triton
from megatron.optim.adam8bit import Quantized
from megatron.optim.muon import Muon
from megatron.optim.plain_adamw import MOMENTS, PlainAdamW
from megatron.optim.probe import check_optimizer
from megatron.optim.registry import construct
from megatron.optim.schedule import learning_rate

if TYPE_CHECKING:
    from megatron.optim.one_pass_adamw import OnePassAdamW

_MOMENTUM = "momentum_buffer"


class Optimizer:
    """Works on plain local tensors, so any elementwise optimizer runs on any layout."""

    def __init__(
        self,
        config: OptimConfig,
        schedule: Schedule,
        groups: list[dict[str, Any]],
        device: torch.device,
        split: bool,
        muon: Muon | None = None,
        copies: dict[Tensor, Tensor] | None = None,
    ) -> None:
        """`muon` updates the weights that are in none of the `groups`.

        `device` holds the weights, their gradients and the state: the host, under offload.
        `copies` maps weights to their compute copies, on any device, which each step refreshes.
        """
        self._muon = muon
        self.schedule = schedule
        self.updates = torch.zeros((), dtype=torch.int64, device=device)
        """Steps applied, so skipped ones aside: the position in the schedule."""
        self._first_update = 0
        is_plain = config.optimizer_name in ("adamw", "muon") and (
            not backend_of(device.type).has_fused_adamw
        )
        self._probe = check_optimizer(config, torch.device("cpu") if is_plain else device, split)
        self._template: dict[str, Any] = next(iter(self._probe.state.values()), {})
        self._inner = construct(config, groups)
        self._steps_on_device = (
            isinstance(self._inner, torch.optim.AdamW) and self._inner.defaults["fused"]
        )
        copies = copies or {}
        self._one_pass: OnePassAdamW | PlainAdamW | None
        if is_plain:
            self._one_pass = PlainAdamW(self._inner)
            self._template = dict.fromkeys(MOMENTS, torch.zeros((), device=device))
        else:
            self._one_pass = _one_pass_adamw(self._inner, copies, device)
        refreshed = self._one_pass.copies if self._one_pass else {}
        self._copies = {weight: copy for weight, copy in copies.items() if weight not in refreshed}

    def step(self, divisor: Tensor, skip: Tensor) -> None:
        """Apply the gradients divided by `divisor`, unless `skip`."""
        divisor, skip = divisor.to(self.updates.device), skip.to(self.updates.device)
        rate = learning_rate(self.schedule, self.updates)
        if self._one_pass:
            self._one_pass.step(rate, self.updates + (1 - self._first_update), divisor, skip)
        elif self._steps_on_device:
            self._set_rate(rate.float())
            # The fused kernel reads these two, as it does under `torch.amp.GradScaler`.
            vars(self._inner).update(grad_scale=divisor, found_inf=skip.float())
            self._inner.step()
        elif not skip:
            self._set_rate(float(rate))
            groups = self._inner.param_groups
            # Under LoRA, a pipeline rank may have nothing to train.
            if gradients := [w.grad for group in groups for w in group["params"]]:
                torch._foreach_div_(gradients, divisor)
            self._inner.step()
        if self._muon:
            self._muon.step(rate.float(), divisor, skip)
        if self._copies:
            # Host weights next change after the wait for the next `divisor`, so after this copy.
            torch._foreach_copy_([*self._copies.values()], [*self._copies], non_blocking=True)
        self.updates = self.updates + ~skip

    def state_of(self, weight: Tensor) -> dict[str, Tensor]:
        """All but the step count, which is `state_steps`."""
        if self._muon and weight in self._muon.momenta:
            return {_MOMENTUM: self._muon.momenta[weight]}
        state = self._inner.state.get(weight, {})
        return {key: _as_tensor(value) for key, value in state.items() if key != "step"}

    @property
    def state_steps(self) -> int:
        """Steps that the state has seen: fewer than `updates` after a resume without state."""
        return int(readable(self.updates)) - self._first_update

    def restore(
        self, updates: int, state_steps: int, read: Callable[[Tensor], dict[str, Tensor]]
    ) -> None:
        """`read(weight)` gives what `state_of(weight)` gave, in tensors that are ours to keep."""
        self.updates.fill_(updates)
        self._first_update = updates - state_steps
        if state_steps == 0:
            return
        for weight, momentum in self._muon.momenta.items() if self._muon else ():
            momentum.copy_(read(weight)[_MOMENTUM])
        for group in self._inner.param_groups:
            if "step" in self._probe.param_groups[0]:  # Apex counts by group
                group["step"] = _like(
                    self._probe.param_groups[0]["step"], torch.tensor(state_steps)
                )
            for weight in group["params"]:
                stored = read(weight)
                if "step" in self._template:
                    stored["step"] = torch.tensor(state_steps)
                if weight.ndim == 2 and stored.keys() != self._template.keys():  # as the probe's
                    raise UserError(
                        f"the optimizer keeps {sorted(self._template)}, but the checkpoint has "
                        f"{sorted(stored)}. Restore optimizer.params, or load it into a new save "
                        "folder with no_load_optim: true."
                    )
                self._inner.state[weight] = {
                    key: _like(self._template.get(key, weight), value)
                    for key, value in stored.items()
                }

    def _set_rate(self, rate: Tensor | float) -> None:
        for group in self._inner.param_groups:
            group["lr"] = rate


def _one_pass_adamw(
    inner: torch.optim.Optimizer, copies: dict[Tensor, Tensor], device: torch.device
) -> "OnePassAdamW | None":
    if type(inner) is not torch.optim.AdamW or not runs_triton(device.type):
        return None
    if not inner.defaults["fused"] or inner.defaults["amsgrad"] or inner.defaults["maximize"]:
        return None
    from megatron.optim.one_pass_adamw import OnePassAdamW  # needs Triton

    return OnePassAdamW(inner, copies)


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
