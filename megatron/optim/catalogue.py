"""From `optimizer.type` to a PyTorch optimizer."""

import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from megatron.config import OptimConfig
from megatron.errors import UserError
from megatron.optim.adam8bit import Adam8bit
from megatron.optim.lion import Lion

_Constructor = Callable[..., torch.optim.Optimizer]
_FUSED_ADAMW = partial(torch.optim.AdamW, fused=True)

OPTIMIZERS: dict[str, _Constructor] = {
    "adamw": _FUSED_ADAMW,
    "muon": _FUSED_ADAMW,  # for what `Muon` leaves
    "adam8bit": Adam8bit,
    "sgd": torch.optim.SGD,
    "lion": Lion,
}


def construct(config: OptimConfig, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    """Each group's `weight_decay` defaults to the config's."""
    name = config.optimizer_name
    constructor = OPTIMIZERS.get(name) or _import(name)
    arguments = config.optimizer.params | {"lr": config.lr}
    arguments.pop("weight_decay", None)
    return constructor([{"weight_decay": config.weight_decay} | g for g in groups], **arguments)


def _import(path: str) -> _Constructor:
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"optimizer.type: cannot import {path} ({error}). Install its package, or use Adam."
        ) from None
    if not (isinstance(found, type) and issubclass(found, torch.optim.Optimizer)):
        raise UserError(f"optimizer.type: {path} is not a subclass of torch.optim.Optimizer")
    return found
