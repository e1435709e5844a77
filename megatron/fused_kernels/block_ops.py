"""A block's activation, norm, rotary embedding and softmax: in PyTorch, or `fused` in Triton.

The Triton kernels are custom operators, so a compiled graph launches just what an eager run does.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.config.model.activations import FUNCTIONS

FUSED_ACTIVATIONS = ("gelu", "gelu_tanh", "silu")


def activate(
    x: Tensor, bias: Tensor | None, function: str, gated: bool, fused: bool = False
) -> Tensor:
    """Apply `function` to x + bias. When `gated`, a row is all values and then all gates."""
    if fused:
        return _activate(x, bias, function, gated)
    x = x if bias is None else x + bias
    if not gated:
        return FUNCTIONS[function](x, F)
    value, gate = x.chunk(2, dim=-1)
    return value * FUNCTIONS[function](gate, F)


@torch.library.custom_op("deepy::activate", mutates_args=())
def _activate(x: Tensor, bias: Tensor | None, function: str, gated: bool) -> Tensor:
    from megatron.fused_kernels import activation_triton

    return activation_triton.forward(x, bias, function, gated)


@_activate.register_fake
def _activate_output(x: Tensor, bias: Tensor | None, function: str, gated: bool) -> Tensor:
    return x.new_empty((*x.shape[:-1], x.shape[-1] // (1 + gated)))


@torch.library.custom_op("deepy::activate_backward", mutates_args=())
def _activate_backward(
    x: Tensor, bias: Tensor | None, gradient: Tensor, function: str, gated: bool
) -> tuple[Tensor, Tensor]:
    from megatron.fused_kernels import activation_triton

    return activation_triton.backward(x, bias, gradient, function, gated)


@_activate_backward.register_fake
def _activate_backward_outputs(x: Tensor, bias: Tensor | None, *_: Any) -> tuple[Tensor, Tensor]:
    bias_width = 0 if bias is None else len(bias)
    return x.new_empty(x.shape), x.new_empty(bias_width, dtype=torch.float32)


def _activate_save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, bias, ctx.function, ctx.gated = inputs
    ctx.save_for_backward(x, bias)


def _activate_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    x, bias = ctx.saved_tensors
    of_x, of_bias = _activate_backward(x, bias, gradient, ctx.function, ctx.gated)
    return of_x, None if bias is None else of_bias.to(bias.dtype), None, None


_activate.register_autograd(_activate_gradients, setup_context=_activate_save)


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
        total, normed, _ = _norm(x, branch, weight, bias, epsilon, centred)
        return x if branch is None else total, normed
    total = x if branch is None else x + branch
    if centred:
        return total, F.layer_norm(total, x.shape[-1:], weight, bias, epsilon)
    return total, F.rms_norm(total, x.shape[-1:], weight, epsilon)


@torch.library.custom_op("deepy::add_and_norm", mutates_args=())
def _norm(
    x: Tensor,
    branch: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    centred: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    from megatron.fused_kernels import norm_triton

    outputs = _norm_outputs(x, branch)
    norm_triton.forward(x, branch, weight, bias, *outputs, epsilon, centred)
    return outputs


def _norm_outputs(x: Tensor, branch: Tensor | None, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The sum, empty without a branch; its norm; each row's mean and inverse deviation."""
    total = x.new_empty(0 if branch is None else x.shape)
    return total, x.new_empty(x.shape), x.new_empty((*x.shape[:-1], 2), dtype=torch.float32)


@torch.library.custom_op("deepy::add_and_norm_backward", mutates_args=())
def _norm_backward(
    total: Tensor,
    weight: Tensor | None,
    statistics: Tensor,
    normed_gradient: Tensor,
    total_gradient: Tensor | None,
    centred: bool,
) -> tuple[Tensor, Tensor]:
    from megatron.fused_kernels import norm_triton

    return norm_triton.backward(total, weight, statistics, normed_gradient, total_gradient, centred)


@_norm_backward.register_fake
def _norm_backward_outputs(total: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return total.new_empty(total.shape), total.new_empty((2, total.shape[-1]), dtype=torch.float32)


def _norm_save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, branch, weight, bias, _, ctx.centred = inputs
    total, _, statistics = output
    ctx.adds = branch is not None
    ctx.mark_non_differentiable(statistics)
    ctx.save_for_backward(total if ctx.adds else x, weight, bias, statistics)


def _norm_gradients(ctx: Any, of_total: Tensor, of_normed: Tensor, _: Tensor) -> tuple[Any, ...]:
    total, weight, bias, statistics = ctx.saved_tensors
    of_x, sums = _norm_backward(
        total, weight, statistics, of_normed, of_total if ctx.adds else None, ctx.centred
    )
    of_weight = None if weight is None else sums[0].to(weight.dtype)
    of_bias = None if bias is None else sums[1].to(bias.dtype)
    return of_x, of_x if ctx.adds else None, of_weight, of_bias, None, None


_norm.register_fake(_norm_outputs)
_norm.register_autograd(_norm_gradients, setup_context=_norm_save)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, fused: bool = False) -> Tensor:
    """Rotate channel i with channel i + half, in fp32. Channels past the tables are unchanged.

    `x` is [batch, length, heads, width], and the tables are [batch or 1, length, 1, half].
    """
    if fused:
        return _rotate(x, cos, sin, False)
    half = cos.shape[-1]
    first, second, rest = x.split([half, half, x.shape[-1] - 2 * half], dim=-1)
    rotated = [first * cos - second * sin, second * cos + first * sin]
    return torch.cat([*(part.to(x.dtype) for part in rotated), rest], dim=-1)


@torch.library.custom_op("deepy::rotate", mutates_args=())
def _rotate(x: Tensor, cos: Tensor, sin: Tensor, backwards: bool) -> Tensor:
    from megatron.fused_kernels import rotary_triton

    return rotary_triton.rotate(x, cos, sin, backwards)


def _rotate_save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, cos, sin, ctx.backwards = inputs
    ctx.save_for_backward(cos, sin)


def _rotate_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    cos, sin = ctx.saved_tensors
    return _rotate(gradient, cos, sin, not ctx.backwards), None, None, None


def _empty_like_first(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


_rotate.register_fake(_empty_like_first)
_rotate.register_autograd(_rotate_gradients, setup_context=_rotate_save)


def scaled_softmax(
    scores: Tensor,
    scale: float,
    allowed: Tensor | None = None,
    causal: bool = False,
    fused: bool = False,
) -> Tensor:
    """softmax(scale x scores) in fp32, over the keys of [batch, heads, queries, keys].

    `allowed` broadcasts to the scores. Under `causal`, query i sees no key after key i.
    A query that sees nothing gets zeros.
    """
    if fused:
        return _softmax(scores, allowed, scale, causal)
    scaled = scores.to(torch.promote_types(scores.dtype, torch.float32)) * scale
    if allowed is not None:
        scaled = scaled.masked_fill(~allowed, -torch.inf)
    if causal:
        later = scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        scaled = scaled.masked_fill(later, -torch.inf)
    fully_masked = scaled.isneginf().all(-1, keepdim=True)
    return (
        scaled.masked_fill(fully_masked, 0)
        .softmax(-1)
        .masked_fill(fully_masked, 0)
        .to(scores.dtype)
    )


@torch.library.custom_op("deepy::scaled_softmax", mutates_args=())
def _softmax(scores: Tensor, allowed: Tensor | None, scale: float, causal: bool) -> Tensor:
    from megatron.fused_kernels import softmax_triton

    return softmax_triton.forward(scores, allowed, scale, causal)


@torch.library.custom_op("deepy::scaled_softmax_backward", mutates_args=())
def _softmax_backward(
    probabilities: Tensor, gradient: Tensor, scale: float, causal: bool
) -> Tensor:
    from megatron.fused_kernels import softmax_triton

    return softmax_triton.backward(probabilities, gradient, scale, causal)


def _softmax_save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, _, ctx.scale, ctx.causal = inputs
    ctx.save_for_backward(output)


def _softmax_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return (
        _softmax_backward(ctx.saved_tensors[0], gradient, ctx.scale, ctx.causal),
        None,
        None,
        None,
    )


_softmax.register_fake(_empty_like_first)
_softmax_backward.register_fake(_empty_like_first)
_softmax.register_autograd(_softmax_gradients, setup_context=_softmax_save)
