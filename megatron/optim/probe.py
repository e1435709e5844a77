"""Trying an optimizer on one small matrix, to check its arguments and learn about its state."""

import torch
from torch import Tensor

from megatron.config import OptimConfig
from megatron.errors import UserError
from megatron.optim.registry import construct

_KNOWN_TO_SPLIT = ("adamw", "adam8bit", "sgd", "lion", "muon")


def check_optimizer(
    config: OptimConfig, device: torch.device, split: bool
) -> torch.optim.Optimizer:
    """The optimizer after a step. With `split`, each rank will have only parts of the weights."""
    generator = torch.Generator().manual_seed(0)
    weight, gradient = torch.randn(2, 4, 6, generator=generator).to(device)
    whole, parts = [weight.clone()], [part.clone() for part in weight.chunk(2)]
    probe = _stepped(config, whole, [gradient])
    if split and config.optimizer_name not in _KNOWN_TO_SPLIT:
        _stepped(config, parts, list(gradient.chunk(2)))
        if not torch.allclose(torch.cat(parts), whole[0], rtol=1e-6, atol=0):
            raise UserError(
                f"optimizer.type: {config.optimizer.type} does not update each weight on its own, "
                "so its result would depend on the layout. It needs model_parallel_size: 1 and "
                "zero_optimization.stage: 0."
            )
    _stepped(config, [weight[0].clone()], [gradient[0]])  # as a norm's gain
    return probe


def _stepped(
    config: OptimConfig, weights: list[Tensor], gradients: list[Tensor]
) -> torch.optim.Optimizer:
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient.clone()
    try:
        optimizer = construct(config.model_copy(update={"lr": 0.1}), [{"params": weights}])
        optimizer.step()
    except (TypeError, ValueError, RuntimeError, IndexError) as error:
        raise UserError(
            f"optimizer: {config.optimizer.type} does not work with optimizer.params "
            f"({', '.join(config.optimizer.params) or 'none'}): {error}"
        ) from None
    return optimizer
