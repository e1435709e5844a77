"""From `optimizer.type` to a PyTorch optimizer."""

import pkgutil
from typing import Any

import torch

from megatron.config import OptimConfig
from megatron.config.optim import OPTIMIZERS
from megatron.errors import UserError


def construct(config: OptimConfig, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    """Each group's `weight_decay` defaults to the config's."""
    name = config.optimizer_name
    constructor = _import(OPTIMIZERS.get(name, name))
    defaults = {"fused": True} if name in ("adamw", "muon") else {}
    arguments: dict[str, Any] = defaults | config.optimizer.params | {"lr": config.lr}
    arguments.pop("weight_decay", None)
    return constructor([{"weight_decay": config.weight_decay} | g for g in groups], **arguments)


def _import(path: str) -> type[torch.optim.Optimizer]:
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"optimizer.type: cannot import {path} ({error}). Install its package, or use Adam."
        ) from None
    if not (isinstance(found, type) and issubclass(found, torch.optim.Optimizer)):
        raise UserError(f"optimizer.type: {path} is not a subclass of torch.optim.Optimizer")
    return found
