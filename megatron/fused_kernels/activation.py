"""The bias, nonlinearity and gate between an MLP's two matrices."""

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
        return _forward(x, bias, function, gated)
    x = x if bias is None else x + bias
    if not gated:
        return FUNCTIONS[function](x, F)
    value, gate = x.chunk(2, dim=-1)
    return value * FUNCTIONS[function](gate, F)


@torch.library.custom_op("deepy::activate", mutates_args=())
def _forward(x: Tensor, bias: Tensor | None, function: str, gated: bool) -> Tensor:
    from megatron.fused_kernels import activation_triton

    output = _forward_output(x, bias, function, gated)
    activation_triton.forward(x, bias, output, function, gated)
    return output


def _forward_output(x: Tensor, bias: Tensor | None, function: str, gated: bool) -> Tensor:
    return x.new_empty((*x.shape[:-1], x.shape[-1] // (1 + gated)))


@torch.library.custom_op("deepy::activate_backward", mutates_args=())
def _backward(
    x: Tensor, bias: Tensor | None, gradient: Tensor, function: str, gated: bool
) -> tuple[Tensor, Tensor]:
    from megatron.fused_kernels import activation_triton

    return activation_triton.backward(x, bias, gradient, function, gated)


def _backward_outputs(x: Tensor, bias: Tensor | None, *_: Any) -> tuple[Tensor, Tensor]:
    bias_width = 0 if bias is None else len(bias)
    return x.new_empty(x.shape), x.new_empty(bias_width, dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, bias, ctx.function, ctx.gated = inputs
    ctx.save_for_backward(x, bias)


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    x, bias = ctx.saved_tensors
    of_x, of_bias = _backward(x, bias, gradient, ctx.function, ctx.gated)
    return of_x, None if bias is None else of_bias.to(bias.dtype), None, None


_forward.register_fake(_forward_output)
_backward.register_fake(_backward_outputs)
_forward.register_autograd(_gradients, setup_context=_save)
