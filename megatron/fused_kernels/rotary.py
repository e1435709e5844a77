"""Rotary position embedding."""

from typing import Any

import torch
from torch import Tensor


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


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, cos, sin, ctx.backwards = inputs
    ctx.save_for_backward(cos, sin)


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    cos, sin = ctx.saved_tensors
    return _rotate(gradient, cos, sin, not ctx.backwards), None, None, None


_rotate.register_fake(lambda x, *_: x.new_empty(x.shape))
_rotate.register_autograd(_gradients, setup_context=_save)
