"""The two passes of cross-entropy over a block of logits, in PyTorch.

`softmax_rows_triton` has the same two functions. A target outside the block's columns belongs to
another rank, or is masked.
"""

import torch
from torch import Tensor

from megatron.mpu.cross_entropy import target_logits


def statistics(logits: Tensor, targets: Tensor) -> Tensor:
    """[2, rows] in fp32: each row's log-sum-exp, and its target's logit or 0."""
    # The fused softmax reads a row while it is in cache, which `logsumexp` does not.
    log_probabilities = torch.log_softmax(logits, -1, dtype=torch.float32)
    log_sum = logits.amax(-1) - log_probabilities.amax(-1)
    return torch.stack([log_sum, target_logits(logits, targets).float()])


def to_gradient_(
    logits: Tensor, targets: Tensor, log_sum: Tensor, softmax_weight: Tensor, target_weight: Tensor
) -> None:
    """Overwrite the logits with softmax x softmax_weight - one_hot(target) x target_weight."""
    gradient = logits.float().sub_(log_sum[:, None]).exp_().mul_(softmax_weight[:, None])
    column = targets.clamp(0, logits.shape[1] - 1)
    at_target = torch.where(column == targets, -target_weight, 0)
    logits.copy_(gradient.scatter_add_(1, column[:, None], at_target[:, None]))
