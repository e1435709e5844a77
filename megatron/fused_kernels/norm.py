"""A residual sum and the LayerNorm or RMSNorm of it, in one pass each way."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def add_and_norm(
    x: Tensor,
    branch: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    centred: bool,
    fused: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return x + branch, and its norm over the last axis. Only a `centred` norm has a bias."""
    if fused:
        total, normed, _ = _forward(x, branch, weight, bias, epsilon, centred)
        return x if branch is None else total, normed
    total = x if branch is None else x + branch
    if centred:
        return total, F.layer_norm(total, x.shape[-1:], weight, bias, epsilon)
    return total, F.rms_norm(total, x.shape[-1:], weight, epsilon)


@torch.library.custom_op("deepy::add_and_norm", mutates_args=())
def _forward(
    x: Tensor,
    branch: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    centred: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    from megatron.fused_kernels import norm_triton

    outputs = _forward_outputs(x, branch)
    norm_triton.forward(x, branch, weight, bias, *outputs, epsilon, centred)
    return outputs


def _forward_outputs(x: Tensor, branch: Tensor | None, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The sum, empty without a branch; its norm; each row's mean and inverse deviation."""
    total = x.new_empty(0 if branch is None else x.shape)
    return total, x.new_empty(x.shape), x.new_empty((*x.shape[:-1], 2), dtype=torch.float32)


@torch.library.custom_op("deepy::add_and_norm_backward", mutates_args=())
def _backward(
    total: Tensor,
    weight: Tensor | None,
    statistics: Tensor,
    normed_gradient: Tensor,
    total_gradient: Tensor | None,
    centred: bool,
) -> tuple[Tensor, Tensor]:
    from megatron.fused_kernels import norm_triton

    return norm_triton.backward(total, weight, statistics, normed_gradient, total_gradient, centred)


def _backward_outputs(total: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return total.new_empty(total.shape), total.new_empty((2, total.shape[-1]), dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, branch, weight, bias, _, ctx.centred = inputs
    total, _, statistics = output
    ctx.adds = branch is not None
    ctx.mark_non_differentiable(statistics)
    ctx.save_for_backward(total if ctx.adds else x, weight, bias, statistics)


def _gradients(ctx: Any, of_total: Tensor, of_normed: Tensor, _: Tensor) -> tuple[Any, ...]:
    total, weight, bias, statistics = ctx.saved_tensors
    of_x, sums = _backward(
        total, weight, statistics, of_normed, of_total if ctx.adds else None, ctx.centred
    )
    of_weight = None if weight is None else sums[0].to(weight.dtype)
    of_bias = None if bias is None else sums[1].to(bias.dtype)
    return of_x, of_x if ctx.adds else None, of_weight, of_bias, None, None


_forward.register_fake(_forward_outputs)
_backward.register_fake(_backward_outputs)
_forward.register_autograd(_gradients, setup_context=_save)
