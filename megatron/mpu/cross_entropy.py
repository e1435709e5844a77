"""Cross-entropy on logits whose vocabulary is split over the tensor ranks."""

import torch
from torch import Tensor

from megatron.mpu.mesh import Axis
from megatron.mpu.state import get_mesh
from megatron.mpu.tensor_parallel import TensorParallel


def target_logits(logits: Tensor, local_target: Tensor) -> Tensor:
    """Each row's logit at its target, or 0 where the target is not among these columns."""
    column = local_target.clamp(0, logits.shape[-1] - 1)
    return torch.where(column == local_target, logits.gather(-1, column[..., None])[..., 0], 0)


def vocab_parallel_cross_entropy(
    vocab_parallel_logits: Tensor,
    target: Tensor,
    axis: Axis | None = None,
    first_id: int | None = None,
) -> Tensor:
    """Each token's loss, in fp32, with two numbers a token exchanged instead of the logits.

    `first_id` is the id of this rank's first column, needed where the shares are unequal.
    """
    axis = axis or get_mesh().tensor
    logits = vocab_parallel_logits.float()
    if first_id is None:
        first_id = axis.rank * logits.shape[-1]
    logits = logits - axis.max_(logits.detach().amax(-1, keepdim=True))
    partial = torch.stack([logits.exp().sum(-1), target_logits(logits, target - first_id)])
    total, picked = TensorParallel(axis).leave(partial)
    return total.log() - picked
