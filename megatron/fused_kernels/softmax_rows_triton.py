"""`softmax_rows` in Triton: one program for each row, and no fp32 copy of the logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_MAX_BLOCK = 8192
_WARPS = 8


@triton.jit
def statistics_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    log_sums: tl.tensor,
    target_logits: tl.tensor,
    columns: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    start = logits + row * columns
    peak = tl.full((), float("-inf"), tl.float32)
    total = tl.zeros((), tl.float32)
    for offset in range(0, columns, BLOCK):
        column = offset + tl.arange(0, BLOCK)
        x = tl.load(start + column, mask=column < columns, other=float("-inf")).to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(x, axis=0))
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(x - new_peak), axis=0)
        peak = new_peak
    tl.store(log_sums + row, peak + tl.log(total))
    target = tl.load(targets + row)
    picked = tl.load(start + target, mask=(target >= 0) & (target < columns), other=0.0)
    tl.store(target_logits + row, picked.to(tl.float32))


@triton.jit
def gradient_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    log_sums: tl.tensor,
    softmax_weights: tl.tensor,
    target_weights: tl.tensor,
    columns: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    start = logits + row * columns
    target = tl.load(targets + row)
    log_sum = tl.load(log_sums + row)
    softmax_weight = tl.load(softmax_weights + row)
    target_weight = tl.load(target_weights + row)
    for offset in range(0, columns, BLOCK):
        column = offset + tl.arange(0, BLOCK)
        x = tl.load(start + column, mask=column < columns, other=0.0).to(tl.float32)
        gradient = tl.exp(x - log_sum) * softmax_weight
        gradient -= tl.where(column == target, target_weight, 0.0)
        tl.store(start + column, gradient.to(logits.dtype.element_ty), mask=column < columns)


class SoftmaxRows:
    """All the tensors must be contiguous."""

    def __init__(self, logits: Tensor, targets: Tensor) -> None:
        self._logits, self._targets = logits, targets
        self.statistics = logits.new_empty((2, len(logits)), dtype=torch.float32)
        self._for_each_row(statistics_kernel, *self.statistics)

    def write_gradient(
        self, log_sum: Tensor, softmax_weight: Tensor, target_weight: Tensor
    ) -> None:
        self._for_each_row(gradient_kernel, log_sum, softmax_weight, target_weight)

    def _for_each_row(self, kernel: triton.JITFunction, *vectors: Tensor) -> None:
        rows, columns = self._logits.shape
        block = min(triton.next_power_of_2(columns), _MAX_BLOCK)
        kernel[(rows,)](
            self._logits, self._targets, *vectors, columns, BLOCK=block, num_warps=_WARPS
        )
