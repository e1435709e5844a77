"""The two passes of cross-entropy over a block of logits, in PyTorch.

`softmax_rows_triton` has the same class. Between the passes, the tensor ranks combine their sums.
"""

import torch
from torch import Tensor

from megatron.mpu.cross_entropy import target_logits


class SoftmaxRows:
    """The softmax of one rank's columns of the logits, which it overwrites.

    A target outside these columns belongs to another rank, or is masked.
    """

    def __init__(self, logits: Tensor, targets: Tensor) -> None:
        self._logits, self._targets = logits, targets
        picked, peak = target_logits(logits, targets).float(), logits.amax(-1)
        # In place, the fused softmax makes one pass, and takes each exponential only once.
        self._softmax = logits.float()
        torch.softmax(self._softmax, -1, out=self._softmax)
        self.statistics = torch.stack([peak - self._softmax.amax(-1).log(), picked])
        """A [2, rows] fp32 tensor: each row's log-sum-exp, and its target's logit or 0."""

    def write_gradient(
        self, log_sum: Tensor, softmax_weight: Tensor, target_weight: Tensor
    ) -> None:
        """Write softmax x softmax_weight - one_hot(target) x target_weight to the logits."""
        own_share = (self.statistics[0] - log_sum).exp()
        gradient = self._softmax.mul_((own_share * softmax_weight)[:, None])
        column = self._targets.clamp(0, gradient.shape[1] - 1)
        at_target = torch.where(column == self._targets, -target_weight, 0)
        self._logits.copy_(gradient.scatter_add_(1, column[:, None], at_target[:, None]))
