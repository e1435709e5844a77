"""Trying an optimizer on one small matrix, to check its arguments and learn about its state."""

from typing import Any

import torch
from torch import Tensor

from megatron.config import OptimConfig
from megatron.config.optim.specs import OptimizerSpec
from megatron.errors import UserError


def check_optimizer(config: OptimConfig, device: torch.device, split: bool) -> None:
    """Refuse an unusable optimizer. With `split`, each rank has only shards of the weights."""
    spec = config.optimizer_spec
    probe(spec.fallback if spec.gathers_matrices else spec, device, split)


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
