"""The update of a rank's master weights, and the state that checkpoints keep of it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatron.config import OptimConfig, Schedule
from megatron.errors import UserError
from megatron.optim.catalogue import construct
from megatron.optim.schedule import learning_rate

_PROBE_SHAPE = (3, 5)


def check_optimizer(config: OptimConfig, device: torch.device) -> torch.optim.Optimizer:
    """Step the optimizer on one small matrix. That checks its arguments and shows its state."""
    weight = torch.ones(_PROBE_SHAPE, device=device)
    weight.grad = torch.ones_like(weight)
    try:
        probe = construct(config, [{"params": [weight]}])
        probe.step()
    except (TypeError, ValueError, RuntimeError, IndexError) as error:
        raise UserError(
            f"optimizer: {config.optimizer.type} does not work with optimizer.params "
            f"{config.optimizer.params}: {error}"
        ) from None
    for key, value in probe.state[weight].items():
        if not (_is_elementwise(value) or _is_scalar(value)):
            raise UserError(
                f"optimizer.type: {config.optimizer.type} keeps state ({key}) that is not one "
                "number for each weight, so its result would depend on the layout. Use an "
                "elementwise optimizer."
            )
    return probe


class Optimizer:
    """Works on plain local tensors, so any elementwise optimizer runs on any layout."""

    def __init__(
        self,
        config: OptimConfig,
        schedule: Schedule,
        groups: list[dict[str, Any]],
        device: torch.device,
    ) -> None:
        self.schedule = schedule
        self.updates = torch.zeros((), dtype=torch.int64, device=device)
        """Steps applied, so skipped ones aside: the position in the schedule."""
        self._first_update = 0
        self._probe = check_optimizer(config, device)
        self._template: dict[str, Any] = next(iter(self._probe.state.values()), {})
        self._inner = construct(config, groups)
        self._steps_on_device = config.optimizer_name == "adamw"

    def step(self, divisor: Tensor, skip: Tensor) -> None:
        """Apply the gradients divided by `divisor`, unless `skip`."""
        rate = learning_rate(self.schedule, self.updates)
        if self._steps_on_device:
            self._set_rate(rate.float())
            # The fused kernel reads these two, as it does under `torch.amp.GradScaler`.
            vars(self._inner).update(grad_scale=divisor, found_inf=skip.float())
            self._inner.step()
        elif not skip:
            self._set_rate(float(rate))
            groups = self._inner.param_groups
            torch._foreach_div_([w.grad for group in groups for w in group["params"]], divisor)
            self._inner.step()
        self.updates = self.updates + ~skip

    def state_of(self, weight: Tensor) -> dict[str, Tensor]:
        """Tensors of the weight's shape, and scalars. The step count is `state_steps`."""
        state = self._inner.state.get(weight, {})
        return {key: _as_tensor(value) for key, value in state.items() if key != "step"}

    @property
    def state_steps(self) -> int:
        """Steps that the state has seen: fewer than `updates` after a resume without state."""
        return int(self.updates) - self._first_update

    def restore(
        self, updates: int, state_steps: int, read: Callable[[Tensor, str, bool], Tensor]
    ) -> None:
        """`read(weight, key, elementwise)` gives what `state_of(weight)[key]` gave."""
        self.updates.fill_(updates)
        self._first_update = updates - state_steps
        if state_steps == 0:
            return
        for group in self._inner.param_groups:
            if "step" in self._probe.param_groups[0]:  # Apex counts by group
                group["step"] = _like(
                    self._probe.param_groups[0]["step"], torch.tensor(state_steps)
                )
            for weight in group["params"]:
                self._inner.state[weight] = {
                    key: _like(
                        example,
                        torch.tensor(state_steps)
                        if key == "step"
                        else read(weight, key, _is_elementwise(example)),
                    )
                    for key, example in self._template.items()
                }

    def _set_rate(self, rate: Tensor | float) -> None:
        for group in self._inner.param_groups:
            group["lr"] = rate


def _is_elementwise(value: Any) -> bool:
    return isinstance(value, Tensor) and value.shape == _PROBE_SHAPE


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)


def _as_tensor(value: Tensor | float) -> Tensor:
    return value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)


def _like(example: Any, stored: Tensor) -> Any:
    if not isinstance(example, Tensor):
        return type(example)(stored.item())
    return (stored.reshape(example.shape) if example.numel() == 1 else stored).to(example)
