"""Checks that keep broken weights from being served, exported or trained on."""

import torch
from torch import Tensor

from megatron.checkpoint.base import Checkpoint, Tensors
from megatron.errors import UserError
from megatron.mpu import Box


def read_finite(tensors: Tensors, name: str, dtype: torch.dtype, box: Box) -> Tensor:
    """Read a block of a weight, and refuse it unless it is finite in `dtype`."""
    # `aminmax` would copy a strided block. This way the caller's copy starts from that one.
    values = tensors.read(name, box).contiguous()
    if not values.numel():
        return values
    extremes = torch.stack(values.aminmax())
    if not extremes.to(dtype).isfinite().all():
        remedy = "Set a wider precision" if extremes.isfinite().all() else "Load an earlier step"
        raise UserError(f"the checkpoint's {name} is not finite in {dtype}. {remedy}.")
    return values


def require_finite_losses(checkpoint: Checkpoint) -> None:
    """Refuse a step whose weights are finite but gave losses that were not."""
    counters = checkpoint.progress.counters if checkpoint.progress else None
    if counters and counters.non_finite_losses_in_a_row > 1:
        count = counters.non_finite_losses_in_a_row
        raise UserError(
            f"the loss was not finite in the last {count} steps of {checkpoint.location}, so its "
            f"weights are broken. Take a step before {counters.step - count}."
        )
