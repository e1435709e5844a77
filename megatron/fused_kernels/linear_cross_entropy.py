"""The output layer and its cross-entropy in one pass that never holds all the logits.

Tokens are taken a chunk at a time. A chunk's logits are turned into their gradient in place and
multiplied out at once, so the backward pass only returns what the forward pass computed.
"""

import math
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from megatron.backends import backend_of
from megatron.fused_kernels import softmax_rows
from megatron.fused_kernels.availability import runs_triton
from megatron.mpu import ALONE, Axis
from megatron.mpu.gradient_sink import GradientSink, add_plain_matmul_

# Each chunk rounds a half-precision weight gradient once more.
_MAX_HALF_PRECISION_CHUNKS = 16
_ROW_MULTIPLE = 64


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    axis: Axis = ALONE,
    vocab_size: int | None = None,
    z_loss: float = 0.0,
    gradient_scale: Tensor | None = None,
    sink: GradientSink | None = None,
    kernels: ModuleType | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the objective and its cross-entropy part, summed over the non-negative labels.

    `weight` is this rank's share of the `vocab_size` rows, and the gradient of `hidden` is this
    rank's part. `gradient_scale` is the gradient that the objective will receive. It changes
    no result, but lets fp16 work in the range that the loss scale was chosen for.
    A `sink` gets the weight's gradient at once, so the objective must then receive just that.
    """
    if gradient_scale is None:
        gradient_scale = hidden.new_ones((), dtype=torch.float32)
    # Autocast does not reach matmuls with `out`.
    if hidden.device.type == "xla" and torch.is_autocast_enabled("xla"):
        dtype = torch.get_autocast_dtype("xla")
        hidden, weight = hidden.to(dtype), weight.to(dtype)
    # Inside `forward`, neither the grad mode nor `needs_input_grad` tells this.
    training = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    return _LinearCrossEntropy.apply(
        hidden,
        weight.detach() if sink else weight,
        sink.anchor if sink else None,
        sink.total if sink else None,
        labels,
        axis,
        vocab_size or len(weight) * axis.size,
        z_loss,
        gradient_scale if training else None,
        kernels or _kernels_for(hidden.device.type),
    )


def _kernels_for(device_type: str) -> ModuleType:
    if runs_triton(device_type):
        from megatron.fused_kernels import softmax_rows_triton

        return softmax_rows_triton
    return softmax_rows


def chunk_rows(tokens: int, columns: int, device_type: str, dtype: torch.dtype) -> int:
    """How many tokens' logits are held at a time."""
    chunks = math.ceil(tokens * columns / backend_of(device_type).logits_per_chunk)
    if dtype != torch.float32:
        chunks = min(chunks, _MAX_HALF_PRECISION_CHUNKS)
    return math.ceil(tokens / chunks / _ROW_MULTIPLE) * _ROW_MULTIPLE


def _softmax(
    kernels: ModuleType,
    axis: Axis,
    logits: Tensor,
    targets: Tensor,
    weights: Tensor | None,
    log_sum: Tensor,
    picked: Tensor,
    z_loss: float,
) -> None:
    """Fill `log_sum` and `picked`. With the tokens' `weights`, the logits become their gradient."""
    if weights is not None and axis.size == 1 and kernels is not softmax_rows:
        kernels.loss_and_gradient(logits, targets, weights, log_sum, picked, z_loss)
        return
    softmax = kernels.SoftmaxRows(logits, targets)
    by_rank = axis.all_gather(softmax.statistics.unsqueeze(0))
    torch.logsumexp(by_rank[:, 0], 0, out=log_sum)
    torch.sum(by_rank[:, 1], 0, out=picked)
    if weights is not None:
        softmax_weights = weights * (1 + 2 * z_loss * log_sum) if z_loss else weights
        softmax.write_gradient(log_sum, softmax_weights, weights)


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        anchor: Tensor | None,
        total: Tensor | None,
        labels: Tensor,
        axis: Axis,
        vocab_size: int,
        z_loss: float,
        scale: Tensor | None,
        kernels: ModuleType,
    ) -> tuple[Tensor, Tensor]:
        scored = labels >= 0
        backend = backend_of(labels.device.type)
        targets = labels - backend.operand(axis.share(vocab_size).start, labels.device)
        log_sum, picked = hidden.new_empty((2, len(labels)), dtype=torch.float32)
        columns = math.ceil(vocab_size / axis.size)
        rows = chunk_rows(len(hidden), columns, hidden.device.type, hidden.dtype)
        workspace = hidden.new_empty((min(rows, len(labels)), len(weight)))
        if scale is not None:
            token_weight = scored * scale
            hidden_gradient = torch.empty_like(hidden)
            weight_gradient = torch.zeros_like(weight) if ctx.needs_input_grad[1] else total
            ctx.save_for_backward(
                hidden_gradient, scale, weight_gradient if total is None else None
            )

        for start in range(0, len(labels), rows):
            chunk = slice(start, start + rows)
            x = hidden[chunk]
            logits = torch.mm(x, weight.T, out=workspace[: len(x)])
            weights = None if scale is None else token_weight[chunk]
            _softmax(
                kernels,
                axis,
                logits,
                targets[chunk],
                weights,
                log_sum[chunk],
                picked[chunk],
                z_loss,
            )
            if scale is not None:
                torch.mm(logits, weight, out=hidden_gradient[chunk])
                if weight_gradient is not None:  # none for a frozen weight
                    add_plain_matmul_(weight_gradient, logits.T, x)

        cross_entropy = torch.where(scored, log_sum - picked, 0).sum()
        ctx.mark_non_differentiable(cross_entropy)
        penalty = z_loss * torch.where(scored, log_sum.square(), 0).sum() if z_loss else 0
        return cross_entropy + penalty, cross_entropy

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden_gradient, scale, weight_gradient = ctx.saved_tensors
        if ctx.needs_input_grad[2]:  # the sink's anchor
            return hidden_gradient, None, gradient, *[None] * 7
        remainder = gradient / scale
        of_weight = None if weight_gradient is None else weight_gradient * remainder
        return hidden_gradient * remainder, of_weight, *[None] * 8
